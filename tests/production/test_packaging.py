import json
import os
import shlex
import sys
import tarfile
import tempfile
from pathlib import Path
from zipfile import ZipFile

import pytest

from resilience.devserver.programs import (
    _from_conda_forge,
    as_postgres_account,
    give_to_postgres_account,
)
from resilience.devserver.programs import postgres_account_reaches as ordinary_user_reaches
from tests.production.application import check_it_runs, succeeds, tool
from tests.project import ROOT, Project

pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    tool("uv", "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


class Newcomer(Project):
    """Never root, and with nothing on PATH but a new virtual environment: no server program."""

    @property
    def _place(self):
        trust = {name: value for name, value in os.environ.items() if name.startswith("SSL_")}
        own = {"HOME": str(self.folder), "PATH": str(self.folder / "venv/bin")}
        return {"cwd": self.folder, "env": trust | own, **as_postgres_account()}


@pytest.fixture
def newcomer():
    python = Path(sys.executable).resolve()
    if not ordinary_user_reaches(python):
        python = _from_conda_forge("python=3.15") / "python"
    with tempfile.TemporaryDirectory() as home, Newcomer(Path(home)) as newcomer:
        give_to_postgres_account(Path(home))
        tool("uv", "venv", "--python", python, Path(home, "venv"))
        yield newcomer


def test_the_wheel_holds_the_whole_package_and_nothing_else(built):
    with ZipFile(built["wheel"]) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {
        str(path.relative_to(ROOT))
        for pattern in ("*.py", "*.sql", "templates/*.toml", "py.typed")
        for path in (ROOT / "resilience").rglob(pattern)
    }


def test_the_sdist_holds_no_stray_file(built):
    with tarfile.open(built["sdist"]) as sdist:
        top = {name.split("/")[1] for name in sdist.getnames()} - {".gitignore", "PKG-INFO"}
    assert top == {"resilience", "pyproject.toml", "README.md", "CHANGELOG.md", "LICENSE"}


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_ordinary_user_runs_the_quick_start(newcomer, built, source):
    python = newcomer.folder / "venv/bin/python"
    if source == "git":
        # An older pip takes a named URL only if it has a host.
        requirement = f"workflow-resilience[local] @ git+file://localhost{ROOT}"
        tool("pip", "--python", python, "install", "--no-compile", requirement)
    else:
        tool("uv", "pip", "install", "--python", python, f"{built[source]}[local]")

    printed = succeeds(newcomer.run("init", command=["resilience"])).splitlines()
    start, run = [shlex.split(line) for line in printed if line.startswith("  resilience ")]
    worker = newcomer.start(command=start)
    try:
        worker.wait_for("worker.started", timeout=150)
        assert Path(f"/proc/{worker.pid}").stat().st_uid != 0
        assert json.loads(succeeds(newcomer.run(command=run))) == {"account": "ada", "cents": 900}
    finally:
        worker.terminate()
        status = worker.wait(60)
    assert status == 0


def test_the_oldest_dependencies_that_we_allow_will_do(served, rows, built, tmp_path):
    venv, manifest = tmp_path / "venv", ROOT / "pyproject.toml"
    extras = ["api", "local", "otel"]
    install = ("uv", "pip", "install", "--python", venv)
    tool("uv", "venv", "--python", sys.executable, venv)
    tool(*install, "--resolution=lowest-direct", "-r", manifest, *(f"--extra={e}" for e in extras))
    tool(*install, "--no-deps", built["wheel"])
    python = venv / "bin/python"
    succeeds(served.run("-c", "import resilience.api.server", command=[python]))
    check_it_runs(served, rows, python)
