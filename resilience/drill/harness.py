"""Servers, a proxy, workers and a client, all of them ours to break."""

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Self

import psycopg

from resilience import settings
from resilience._internal.credentials import hide_secrets
from resilience.devserver.stack import LocalStack
from resilience.drill.breakpoints import BreakpointProxy
from resilience.drill.isolation import fenced_environment, pointed_at
from resilience.drill.report import Timeline
from resilience.drill.worker_process import WorkerProcess
from resilience.errors import SetupError
from resilience.jobs.client.jobs import Jobs
from resilience.jobs.messages import ROWS
from resilience.jobs.outbox.table import JobTable


class Harness:
    """Within `async with`, this process's settings name the harness's servers.

    Workers reach PostgreSQL through `proxy`; `jobs` and `url` go straight to it.
    """

    def __init__(self, timeline: Timeline, *, workers: int = 1, setup: Sequence[str] = ()) -> None:
        self.timeline = timeline
        self._size = workers
        self._setup = setup

    @property
    def url(self) -> str:
        return self.stack.postgres.url

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            self.timeline.add("step", "Starting a temporary PostgreSQL and Temporal")
            self.stack = await cleanup.enter_async_context(LocalStack())
            address = self.stack.temporal.address
            cleanup.enter_context(pointed_at(self.url, address))
            self.proxy = cleanup.enter_context(BreakpointProxy(self.url))
            await self._prepare_database()
            command = [sys.executable, "-m", __package__, settings.current().temporal.task_queue]
            environment = fenced_environment(self.proxy.url, address)
            self.workers = [
                WorkerProcess(command, environment, self.timeline.add_event)
                for _ in range(self._size)
            ]
            for worker in self.workers:
                cleanup.callback(worker.kill)
            await self.start_workers()
            self.jobs = await cleanup.enter_async_context(Jobs.connect())
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def start_workers(self) -> None:
        """Start those that are not running."""
        await asyncio.gather(*(worker.start() for worker in self.workers))

    async def count_unfinished(self) -> int:
        """How many jobs are due and have not ended. One that has a row and a workflow counts twice."""
        query = "SELECT id FROM resilience.jobs WHERE finished_at IS NULL AND due_at <= now()"
        with psycopg.connect(self.url) as connection:
            ids = [id for (id,) in connection.execute(query)]
        rows = sum([not (await self.jobs.status(id)).state.is_final for id in ids])
        due = f"ExecutionTime <= '{datetime.now(UTC).isoformat()}'"
        running = f"ExecutionStatus = 'Running' AND WorkflowType != '{ROWS}' AND {due}"
        return rows + (await (await self.jobs.temporal_client()).count_workflows(running)).count

    async def _prepare_database(self) -> None:
        with closing(JobTable("default")) as table:
            await table.write("exists")  # or a fault would be spent on our own migration
        for step in self._setup:
            if _is_command(step):
                await self._run_command(step)
            else:
                self._run_sql(Path(step))

    def _run_sql(self, path: Path) -> None:
        try:
            with psycopg.connect(self.url, autocommit=True) as connection:
                connection.execute(path.read_text("utf-8-sig").encode())
        except OSError as error:
            raise SetupError(f"{path}: can't be read: {error.strerror}") from None
        except (psycopg.Error, UnicodeDecodeError) as error:
            raise SetupError(f"{path}: {error}") from None

    async def _run_command(self, command: str) -> None:
        self.timeline.add("step", f"Running {hide_secrets(command)}")
        environment = fenced_environment(self.url, self.stack.temporal.address)
        # So that `python` and `alembic` are this environment's, even if it is not activated.
        environment["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), *os.get_exec_path()]
        )
        process = await asyncio.create_subprocess_shell(
            command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT
        )
        output, _ = await process.communicate()
        if process.returncode:
            last_words = output.decode(errors="replace").splitlines()[-15:]
            heading = f"--setup {command}: exited with status {process.returncode}"
            raise SetupError(hide_secrets("\n".join([heading, *last_words])))


def _is_command(step: str) -> bool:
    """A file is SQL, unless it is a program. So is a missing file that could be nothing else."""
    if os.path.isfile(step):  # noqa: PTH113 (`Path` raises for a command that is too long to be one)
        return os.access(step, os.X_OK) and Path(step).read_bytes()[:2] == b"#!"
    return " " in step.strip() or not step.lower().endswith(".sql")
