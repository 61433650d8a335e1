import json
import socket

import pytest


@pytest.fixture
def away(project):
    """Both servers' address is a port of ours that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        project.environment |= {
            "RESILIENCE_POSTGRES__URL": f"postgresql://ada:hunter2@{address}/app",
            "RESILIENCE_TEMPORAL__ADDRESS": address,
            "RESILIENCE_RETRY__MAX_RETRIES": "0",
        }
        yield address


@pytest.mark.parametrize(("command", "server"), [("run x", "Temporal"), ("migrate", "PostgreSQL")])
def test_a_server_that_is_away_is_named(project, away, command, server):
    result = project.run(*command.split(), "--json")
    assert result.returncode == 3, result.stderr
    assert f"{server} at {away} can't be reached" in json.loads(result.stdout)["error"]["message"]
    assert "hunter2" not in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "doubel\x1b"], "doubel\\x1b; did you mean double"),
        (["run", "double", '"two"'], "the input of double is not valid"),
        (["run", "double", "@absent.json"], "absent.json: can't be read"),
        (["resume", "a", "b", "--delay", "soon"], "--delay"),
    ],
)
def test_bad_input_is_refused_before_any_server_is_asked(project, away, arguments, message):
    project.write("activities.py", "from resilience import job\n@job\ndef double(n: int): ...")
    result = project.run(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_broken_module_is_reported_with_its_line(project, away):
    project.write("activities.py", "\n1 / 0")
    result = project.run("run", "x")
    assert result.returncode == 2
    assert "activities.py, line 2: ZeroDivisionError" in result.stderr


def test_help_loads_nothing_heavy(project):
    heavy = {"temporalio", "psycopg", "pydantic", "structlog", "rich", "fastapi"}
    loaded = project.python("import sys, resilience.cli; print(*sys.modules)").stdout.split()
    assert "typer" in loaded
    assert not heavy & set(loaded)
