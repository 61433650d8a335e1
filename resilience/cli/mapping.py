"""`resilience run JOB --inputs FILE`."""

from pathlib import Path

import typer

from resilience.cli.exits import FAILED
from resilience.cli.following import result_with_progress
from resilience.cli.inputs import read_inputs
from resilience.cli.output import print_json, printable, tell
from resilience.errors import JobFailed, JobStalled
from resilience.jobs.bulk.uploading import each
from resilience.jobs.client import Jobs
from resilience.jobs.submission import Target

MOST_FAILURES_SHOWN = 100


async def run_each(jobs: Jobs, target: Target, path: Path, id: str | None, as_json: bool) -> None:
    """An item's index is its line's number."""
    handle = await jobs._map(
        target, each((line.number, line.json) for line in read_inputs(path)), id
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
            if len(failures) == MOST_FAILURES_SHOWN:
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
