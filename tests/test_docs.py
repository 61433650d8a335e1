"""Runs every example in the manual, page by page, in a fresh folder with servers in its environment.

A fence with a title is written to that file. Other Python fences run in order in one process, and
other TOML fences must be valid settings. The `$ ` lines of console fences must exit 0.
A page about an existing application starts from its folder in `tests/applications`.
"""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.project import ROOT
from tests.waiting import until

FENCE = re.compile(r'^```(\w+)(?: title="([^"\n]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if "```" in page.read_text()
]
SERVERS = {"worker": "worker.started", "serve": "api.started"}
RUN_PYTHON = """
import ast, asyncio, inspect, pathlib
source = pathlib.Path("page.txt").read_text()
running = eval(compile(source, "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals())
if inspect.iscoroutine(running):
    asyncio.run(running)
"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_the_examples_run(served, page):
    if (ROOT / "tests/applications" / page.stem).exists():
        served.copy_application(page.stem)
    served.environment["PATH"] = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    python, results = [], []
    for language, title, body in FENCE.findall(page.read_text()):
        if title:
            served.write(title, body)
        elif language == "python":
            python.append(body)
        elif language == "toml":
            served.write("example.toml", body)
            results.append(shell(served, "RESILIENCE_SETTINGS=example.toml resilience config"))
        elif language == "console":
            results += [
                shell(served, line) for line in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)", body)
            ]
    if python:
        served.write("page.txt", "\n".join(python))
        results.append(served.python(RUN_PYTHON))
    assert [f"{r.args[-1]}\n{r.stdout}\n{r.stderr}" for r in results if r and r.returncode] == []
    drills = [r.stdout for r in results if r and "resilience drill" in r.args[-1]]
    assert all("under 4 of the faults" in output for output in drills)
    if page.stem == "sqlalchemy":
        check_the_route(served)


def test_the_first_example_of_the_readme_charges_and_books_once(served, sql):
    served.copy_application("README")
    (_, title, code), (_, _, limits), *_ = FENCE.findall((ROOT / "README.md").read_text())
    served.write(title, code)
    served.write("settings.toml", limits + '[worker]\nmodules = ["activities", "shop"]')
    sql("CREATE TABLE payments (id serial, order_id int)")
    served.worker()
    assert served.run("run", "Checkout", '{"id": 7}', "--wait").returncode == 0
    first, second = (served.folder / "keys").read_text().split()
    assert (first, sql("SELECT order_id FROM payments")) == (second, [(7,)])


def check_the_route(project):
    assert shell(project, "alembic upgrade head").returncode == 0
    project.worker()
    posted = project.python("""
        from fastapi.testclient import TestClient
        from main import app
        with TestClient(app) as client:
            print(client.post("/orders").json())
    """)
    assert posted.returncode == 0, posted.stderr
    until(lambda: "SUCCEEDED" in project.run("status", posted.stdout.strip()).stdout)


def shell(project, line):
    words = shlex.split(line, comments=True)
    if words[0] == "resilience" and words[1] in SERVERS:
        if "--local" in words:
            project.environment = {"PATH": project.environment["PATH"]}
        project.start(*words[1:]).wait_for(SERVERS[words[1]])
        return None
    return project.run(line, command=["bash", "-c"])
