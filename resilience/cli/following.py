"""What `run` and `retry` do once the job has started."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import typer
from rich import progress as bars
from rich.console import Console

from resilience.cli.exits import FAILED, exit_as, explain
from resilience.cli.inputs import read_inputs
from resilience.cli.output import describe_progress, print_json, printable, tell
from resilience.errors import JobFailed, JobStalled
from resilience.jobs.client.jobs import Jobs
from resilience.jobs.map.uploading import MapOptions
from resilience.jobs.status import JobStatus, Progress
from resilience.jobs.target import RawJson, Target

INTERVAL = 0.5

type Show = Callable[[str, Progress | None], None]


async def report_start(jobs: Jobs, id: str, *, wait: bool, as_json: bool) -> None:
    if wait:
        await _follow(jobs, id, as_json)
    elif as_json:
        print_json({"id": id})
    else:
        print(id)


async def _follow(jobs: Jobs, id: str, as_json: bool) -> None:
    try:
        tell(f"waiting for {id}")
        result = await result_with_progress(jobs, id)
    except asyncio.CancelledError:
        tell(f"stopped waiting; {id} is left running. See `resilience status` or `cancel`")
        if as_json:
            print_json({"id": id})
        raise
    except JobStalled:
        tell(f"{id} goes on if a worker comes that can run it; `resilience cancel` ends it")
        raise
    except JobFailed as failure:
        if not as_json:
            raise
        tell(failure)
        result = None
    if as_json:
        print_json(status := await jobs.status(id))
        exit_as(status)
    else:
        print_json(result)


def showing_progress() -> AbstractContextManager[Show]:
    return _bar() if sys.stderr.isatty() else _lines()


async def result_with_progress(jobs: Jobs, id: str) -> object:
    with showing_progress() as show:
        watching = asyncio.create_task(_watch(jobs, id, show))
        try:
            return await jobs.handle(id).result()
        finally:
            watching.cancel()


async def _watch(jobs: Jobs, id: str, show: Show) -> None:
    while True:
        await asyncio.sleep(INTERVAL)
        try:
            status = await jobs.status(id, retry=False)
        except Exception as error:
            if not (explained := explain(error)):
                raise
            show(f"still waiting; {explained[1]}", None)
        else:
            show(_summary(status), status.progress)


def _summary(status: JobStatus) -> str:
    parts = [
        status.state.lower(),
        status.step != status.name and status.step,
        (status.attempt or 1) > 1 and f"attempt {status.attempt}",
        status.progress and describe_progress(status.progress),
        status.bookmarks and f"waits at {', '.join(status.bookmarks)}",
        status.problem,
    ]
    return "; ".join(str(part) for part in parts if part)


@contextmanager
def _lines() -> Iterator[Show]:
    last = ""

    def show(text: str, _: Progress | None) -> None:
        nonlocal last
        if text != last:
            tell(last := text)

    yield show


@contextmanager
def _bar() -> Iterator[Show]:
    columns = (
        bars.TimeElapsedColumn(),
        bars.BarColumn(20),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)

        def show(text: str, progress: Progress | None) -> None:
            bar.update(task, description=printable(text))
            if progress and progress.total:
                bar.update(task, completed=progress.done, total=progress.total)

        yield show


MAX_FAILURES_SHOWN = 100


async def run_each(
    jobs: Jobs, target: Target, path: Path, options: MapOptions, as_json: bool
) -> None:
    """An item's index is its line's number."""
    handle = await jobs.map(
        target, (RawJson(line.json, line.number) for line in read_inputs(path)), **options
    )
    tell(f"waiting for {handle.id}; it goes on if you stop waiting")
    try:
        await result_with_progress(jobs, handle.id)
    except JobFailed as failure:
        if isinstance(failure, JobStalled):
            raise
    progress, failures = await handle.progress(), []
    if progress.failed:
        async for outcome in handle.failures():
            failures.append({"line": outcome.index, **vars(outcome.error)})
            if len(failures) == MAX_FAILURES_SHOWN:
                break
    failures.sort(key=lambda failure: failure["line"])
    if as_json:
        print_json({"id": handle.id, **vars(progress), "failures": failures})
    else:
        for failed in failures:
            print(
                printable(f"{path}: line {failed['line']}: {failed['type']}: {failed['message']}")
            )
        print(f"{progress.succeeded} of {progress.total} succeeded, {progress.failed} failed")
    if progress.succeeded < progress.total:
        tell(f"`resilience retry {handle.id} --wait` runs the rest again")
        raise typer.Exit(FAILED)
