import asyncio
import fcntl
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import httpx
import psycopg
import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from resilience.devserver.process import Port
from resilience.devserver.stack import LocalStack
from resilience.errors import SetupError
from tests.waiting import eventually, until

OWNER = """
import os, sys
from resilience.devserver.stack import LocalStack

with LocalStack(sys.argv[1]):
    if os.fork() == 0:
        print("up", flush=True)
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my project" / ".resilience"
    yield folder
    shutil.rmtree((folder / "postgres").resolve())  # under root, a link to a folder elsewhere


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_claimed(folder):
    with (folder / "stack.json").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


def ports_of(folder):
    return json.loads((folder / "ports.json").read_text())


@contextmanager
def owner_of(folder):
    """Another process that runs a stack, and has forked a child that outlives it."""
    command = [sys.executable, "-c", OWNER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"up\n"
        yield owner


def test_postgres_is_utf8_and_only_on_loopback(sql):
    expected = {
        "server_encoding": "UTF8",
        "max_connections": "200",
        "listen_addresses": "127.0.0.1",
        "unix_socket_directories": "",
    }
    assert {name: sql(f"SHOW {name}")[0][0] for name in expected} == expected


def test_postgres_wants_its_password(url):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(url, password="wrong")


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_postgres_comes_back_with_its_data(stack, url, sql, ending):
    sql("CREATE TABLE kept AS SELECT 7")
    with closing(psycopg.connect(url)):
        logged = stack.postgres.log.stat().st_size
        getattr(stack.postgres, ending)()
    getattr(stack.postgres, ending)()
    assert not is_listening(stack.postgres.port)

    stack.postgres.start()
    stack.postgres.start()

    assert sql("TABLE kept") == [(7,)]
    recovered = b"automatic recovery" in stack.postgres.log.read_bytes()[logged:]
    assert recovered == (ending == "crash")


@pytest.mark.parametrize("ending", ["restart", "crash"])
async def test_temporal_comes_back_with_its_workflows(stack, client, queue, ending):
    await client.start_workflow("waits", id=queue, task_queue=queue)
    before = stack.temporal.pid

    getattr(stack.temporal, ending)()
    stack.temporal.start()

    handle = (await Client.connect(stack.temporal.address)).get_workflow_handle(queue)
    assert stack.temporal.pid != before
    assert (await handle.describe()).status == WorkflowExecutionStatus.RUNNING
    await handle.terminate()


def test_the_web_ui_shows_the_default_namespace(stack):
    page = f"{stack.temporal.ui_url}/api/v1/namespaces/default"
    # The UI first dials the server before it is up, and dials again a second later.
    namespace = until(lambda: httpx.get(page, trust_env=False).json().get("namespaceInfo"))
    assert namespace["name"] == "default"


def test_ctrl_c_at_a_terminal_does_not_reach_the_servers(stack):
    for server in (stack.postgres, stack.temporal):
        assert os.getsid(server.pid) == server.pid


def test_a_stopped_server_keeps_its_port(stack, url):
    stack.postgres.stop()
    with closing(Port(stack.postgres.port)) as port:
        assert port.number != stack.postgres.port


def test_a_server_that_cannot_start_shows_its_log(stack, url):
    stack.postgres.stop()
    with (
        socket.create_server(("127.0.0.1", stack.postgres.port)),
        pytest.raises(SetupError, match="could not bind"),
    ):
        stack.postgres.start()


def test_a_running_stack_announces_its_settings_to_its_user_alone(stack):
    announcement = stack.folder / "stack.json"
    assert is_claimed(stack.folder)
    assert stat.S_IMODE(announcement.stat().st_mode) == 0o600
    assert json.loads(announcement.read_text()) == stack.settings
    assert stack.settings == {
        "postgres": {"url": stack.postgres.url},
        "temporal": {"address": stack.temporal.address},
    }


def test_a_second_stack_on_a_folder_is_refused(stack):
    with pytest.raises(SetupError, match="already running"):
        LocalStack(stack.folder).start()
    assert json.loads((stack.folder / "stack.json").read_text()) == stack.settings


def test_temporary_stacks_start_together_and_leave_nothing():
    stacks = [LocalStack() for _ in range(3)]
    with ExitStack() as cleanup:
        with ThreadPoolExecutor() as pool:
            list(pool.map(cleanup.enter_context, stacks))
        ports = {port for stack in stacks for port in ports_of(stack.folder).values()}
        assert len(ports) == 15
        assert all(map(is_listening, ports))
        pids = [server.pid for stack in stacks for server in (stack.postgres, stack.temporal)]

    assert not any(stack.folder.exists() for stack in stacks)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_folder_keeps_data_and_ports_between_runs(folder, tmp_path):
    mode = tmp_path.stat().st_mode
    async with LocalStack(folder) as first:
        with psycopg.connect(first.postgres.url) as connection:
            connection.execute("CREATE TABLE kept AS SELECT 7")
            assert connection.execute("SHOW fsync").fetchall() == [("on",)]
        client = await Client.connect(first.temporal.address)
        await client.start_workflow("waits", id="kept", task_queue="nobody")
    assert not is_claimed(folder)
    assert (folder / "stack.json").read_text() == ""

    async with LocalStack(str(folder)) as second:
        assert second.settings == first.settings
        with psycopg.connect(second.postgres.url) as connection:
            assert connection.execute("TABLE kept").fetchall() == [(7,)]
        client = await Client.connect(second.temporal.address)
        assert await client.get_workflow_handle("kept").describe()

    assert (folder / ".gitignore").read_text() == "*\n"
    assert tmp_path.stat().st_mode == mode


def test_a_remembered_port_that_is_taken_is_replaced(folder):
    folder.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        taken = squatter.getsockname()[1]
        (folder / "ports.json").write_text(json.dumps({"postgres": taken}))
        with LocalStack(folder) as stack:
            assert urlsplit(stack.postgres.url).port != taken


def test_a_passing_probe_does_not_stop_a_start(folder):
    folder.mkdir(parents=True)
    with (folder / "stack.json").open("w") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        threading.Timer(0.1, probe.close).start()
        with LocalStack(folder):
            assert is_claimed(folder)


def test_the_servers_of_a_killed_owner_end(folder):
    with owner_of(folder) as owner:
        owner.kill()
        owner.wait()
        assert not is_claimed(folder)
        until(lambda: not any(map(is_listening, ports_of(folder).values())))


def test_a_folder_starts_again_straight_after_its_owner_is_killed(folder):
    with owner_of(folder) as owner:
        settings = json.loads((folder / "stack.json").read_text())
        owner.kill()
        with LocalStack(folder) as stack:
            assert stack.settings == settings


def test_a_first_start_that_was_cut_short_is_made_again(folder):
    with subprocess.Popen([sys.executable, "-c", OWNER, folder], stdin=subprocess.PIPE) as owner:
        until((folder / "temporal" / "state.db").exists, timeout=90)
        owner.kill()
    with LocalStack(folder) as stack:
        psycopg.connect(stack.postgres.url).close()


async def test_a_cancelled_start_leaves_nothing_running(folder):
    entering = asyncio.create_task(LocalStack(folder).__aenter__())
    await eventually((folder / "ports.json").exists)
    entering.cancel()
    with pytest.raises(asyncio.CancelledError):
        await entering
    assert not is_claimed(folder)
    assert not is_listening(ports_of(folder)["postgres"])


def test_when_one_server_fails_the_other_is_stopped(folder, tmp_path, monkeypatch):
    broken = tmp_path / "temporal"
    broken.write_text("#!/bin/sh\necho no such command >&2\nexit 3\n")
    broken.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        with pytest.raises(SetupError, match=r"(?s)temporal.*status 3.*no such command"):
            LocalStack(folder).start()
    assert not is_claimed(folder)
    assert not is_listening(ports_of(folder)["postgres"])


def test_a_missing_program_names_the_extra_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("resilience.devserver.programs._cache", lambda: tmp_path)
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(SetupError, match=r"workflow-resilience\[local\]"):
        LocalStack().start()


def test_importing_loads_no_client_library():
    script = (
        "import sys, resilience.devserver.stack, resilience.devserver.proxy; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"temporalio", "psycopg", "rattler"} & set(loaded)
