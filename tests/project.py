"""A user's folder, and our commands run in it as real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from tests.waiting import until

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "resilience"]


class Running(subprocess.Popen):
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    def events(self, name):
        lines = self.output.splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [entry for entry in entries if entry.get("event") == name]

    def wait_for(self, name, timeout=60):
        until(lambda: self.events(name) or self.poll() is not None, timeout)
        assert self.events(name), self.output
        return self.events(name)[0]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {}
        self._started = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def copy_application(self, name):
        """One of `tests/applications`, on the database that is served."""
        shutil.copytree(ROOT / "tests/applications" / name, self.folder, dirs_exist_ok=True)
        url = self.environment["RESILIENCE_POSTGRES__URL"]
        self.environment["DATABASE_URL"] = url.replace("postgresql:", "postgresql+asyncpg:")

    def run(self, *arguments, command=COMMAND, timeout=120):
        return subprocess.run(
            [*command, *arguments], capture_output=True, text=True, timeout=timeout, **self._place
        )

    def python(self, code):
        return self.run("-c", textwrap.dedent(code), command=[sys.executable])

    def start(self, *arguments, command=COMMAND):
        log = self.folder / f"process-{len(self._started)}.log"
        with log.open("w") as file:
            process = Running(
                [*command, *arguments],
                stdout=file,
                stderr=file,
                start_new_session=True,
                **self._place,
            )
        process.log = log
        self._started.append(process)
        return process

    def worker(self, *arguments):
        process = self.start("worker", *arguments)
        process.wait_for("worker.started")
        return process

    @property
    def _place(self):
        return {"cwd": self.folder, "env": os.environ | self.environment}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(process.output[-6000:])  # shown if the test failed
