"""`resilience status` and `resilience list`."""

import json
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from resilience.cli.arguments import Delay, Id, Json, Wait, read_delay, read_json
from resilience.cli.exits import exit_as, with_jobs
from resilience.cli.output import AsJson, describe_progress, print_json, print_rows, printable, tell
from resilience.jobs.status import JobState, JobStatus

if TYPE_CHECKING:
    from resilience.jobs.client.jobs import Jobs


def status(id: Id, as_json: AsJson = False) -> None:
    """Show where a job is. Exits 1 if it failed or was cancelled."""

    async def show(jobs: "Jobs") -> None:
        found = await jobs.status(id)
        if as_json:
            print_json(found)
        else:
            print_rows([(label, value) for label, value in _details(found).items() if value])
        exit_as(found)

    with_jobs(show, as_json)


def list_(
    name: Annotated[str | None, typer.Option(help="Only jobs with this name.")] = None,
    state: Annotated[
        JobState | None, typer.Option(case_sensitive=False, help="Only jobs in this state.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List this task queue's jobs, newest first."""

    async def show(jobs: "Jobs") -> None:
        found = [job async for job in jobs.list(name=name, state=state, limit=limit)]
        if as_json:
            print_json(found)
        elif found:
            rows = [(job.state, _local(job.created_at), job.name, job.id) for job in found]
            print_rows([("STATE", "CREATED", "NAME", "ID"), *rows])
        else:
            tell("no jobs")

    with_jobs(show, as_json)


def _details(job: JobStatus) -> dict[str, object]:
    return {
        "id": job.id,
        "name": job.name,
        "state": job.state,
        "created": _local(job.created_at),
        "finished": job.finished_at and _local(job.finished_at),
        "step": job.step,
        "attempt": job.attempt,
        "progress": job.progress and describe_progress(job.progress),
        "waits at": ", ".join(job.bookmarks),
        "problem": job.problem,
        "error": job.error and f"{job.error.type}: {job.error.message}",
        "result": job.state is JobState.SUCCEEDED and json.dumps(job.result, ensure_ascii=False),
    }


def _local(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "seconds")


if TYPE_CHECKING:
    from resilience.jobs.client.jobs import Jobs


def resume(
    id: Id,
    bookmark: Annotated[str, typer.Argument(metavar="BOOKMARK", help="The bookmark's name.")],
    payload: Json = None,
    delay: Delay = None,
    as_json: AsJson = False,
) -> None:
    """Give a workflow's bookmark its payload."""
    from resilience._internal.codec import codec_for
    from resilience.jobs import messages

    async def send(jobs: "Jobs") -> None:
        json, wait = read_json(payload), read_delay(delay)
        value = None if json is None else messages.decode(codec_for(Any), json, "the payload")
        await jobs.resume(id, bookmark, value, delay=wait)
        if as_json:
            print_json({"id": id, "bookmark": bookmark, "delay": wait})
        else:
            print(printable(f"sent {bookmark} to {id}" + (f", due in {delay}" if wait else "")))

    with_jobs(send, as_json)


def cancel(id: Id, as_json: AsJson = False) -> None:
    """Ask a job to stop. One that has ended is left as it is."""

    async def ask(jobs: "Jobs") -> None:
        await jobs.cancel(id)
        status = await jobs.status(id)
        if as_json:
            print_json(status)
        elif status.state.is_final:
            print(f"{id} has ended: {status.state}")
        else:
            print(printable("; ".join(filter(None, (f"asked {id} to stop", status.problem)))))

    with_jobs(ask, as_json)


def retry(id: Id, wait: Wait = False, as_json: AsJson = False) -> None:
    """Start a linked job where a failed or cancelled one stopped."""
    from resilience.cli.following import report_start

    async def start(jobs: "Jobs") -> None:
        handle = await jobs.retry(id)
        await report_start(jobs, handle.id, wait=wait, as_json=as_json)

    with_jobs(start, as_json)
