"""The commands that start a job, show it and act on it."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from resilience.cli.exits import exit_as, reporting, with_jobs
from resilience.cli.inputs import (
    Delay,
    Id,
    Json,
    Since,
    Wait,
    read_delay,
    read_json,
    read_moment,
    read_past,
)
from resilience.cli.output import AsJson, describe_progress, print_json, print_rows, printable, tell
from resilience.errors import InvalidInput, SetupError
from resilience.jobs.status import JobState, JobStatus
lazy from resilience._internal.codec import codec_for
lazy from resilience.cli.following import report_start, run_each
lazy from resilience.cli.retrying import retry_failed
lazy from resilience.cli.targets import startable, target_named
lazy from resilience.jobs import messages
lazy from resilience.jobs.client.jobs import Jobs
lazy from resilience.jobs.target import NO_INPUT, RawJson


def run(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A job or a workflow.")],
    input: Json = None,
    id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="An id starts one job, however often it is sent."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run it for each line of JSON, and wait.")
    ] = None,
    delay: Delay = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help='Not before then, such as "2027-03-01 08:00".'),
    ] = None,
    priority: Annotated[
        int | None, typer.Option(min=1, max=5, help="1 is the most urgent.")
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Start a job, and print its id or wait for its result."""
    with reporting(as_json):  # outside the event loop, which a module's own code may not expect
        target = target_named(name)
        if inputs and (input is not None or delay or at):
            raise InvalidInput("--inputs takes neither a JSON argument nor --delay or --at")
    if inputs:
        with_jobs(
            lambda jobs: run_each(jobs, target, inputs, {"id": id, "priority": priority}, as_json),
            as_json,
        )
        return
    with reporting(as_json):
        json = target.checked(read_json(input))
        value = NO_INPUT if json is None else RawJson(json)
        wait_for, moment = read_delay(delay) if delay else None, read_moment(at, "--at")

    async def start(jobs: Jobs) -> None:
        handle = await jobs.run(target, value, id=id, delay=wait_for, at=moment, priority=priority)
        await report_start(jobs, handle.id, wait=wait, as_json=as_json)

    with_jobs(start, as_json)


def status(id: Id, as_json: AsJson = False) -> None:
    """Show where a job is. Exits 1 if it failed or was cancelled."""

    async def show(jobs: Jobs) -> None:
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
    since: Since = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only jobs created before then.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    _load_code(as_json)

    async def show(jobs: Jobs) -> None:
        first, last = read_past(since, "--since"), read_past(until, "--until")
        listed = jobs.list(name=name, state=state, since=first, until=last, limit=limit)
        found = sorted([job async for job in listed], key=lambda job: job.created_at, reverse=True)
        if as_json:
            print_json(found)
        elif found:
            rows = [(job.state, _local(job.created_at), job.name, job.id) for job in found]
            print_rows([("STATE", "CREATED", "NAME", "ID"), *rows])
        else:
            tell("no jobs")

    with_jobs(show, as_json)


def _load_code(as_json: bool) -> dict[str, Any]:
    """A list covers the queues of the jobs that have been imported."""
    with reporting(as_json):
        try:
            return startable()
        except SetupError as error:
            tell(f"jobs on queues of their own are left out, since {error}")
            return {}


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
        "retried as": job.retried_as,
        "part of": job.parent_id,
        "result": job.state is JobState.SUCCEEDED and json.dumps(job.result, ensure_ascii=False),
    }


def _local(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "seconds")


def resume(
    id: Id,
    bookmark: Annotated[str, typer.Argument(metavar="BOOKMARK", help="The bookmark's name.")],
    payload: Json = None,
    delay: Delay = None,
    as_json: AsJson = False,
) -> None:
    """Give a workflow's bookmark its payload."""

    async def send(jobs: Jobs) -> None:
        json, wait = read_json(payload), read_delay(delay)
        value = None if json is None else messages.decode(codec_for(Any), json, "the payload")
        await jobs.resume(id, bookmark, value, delay=wait)
        if as_json:
            print_json({"id": id, "bookmark": bookmark, "delay": wait})
        else:
            print(printable(f"sent {bookmark} to {id}" + (f", due in {delay}" if wait else "")))

    with_jobs(send, as_json)


def cancel(
    id: Id,
    force: Annotated[
        bool, typer.Option("--force", help="End its workflow at once, with no cleanup.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Ask a job to stop. One that has ended is left as it is."""

    async def ask(jobs: Jobs) -> None:
        await jobs.cancel(id, force=force)
        status = await jobs.status(id)
        if as_json:
            print_json(status)
        elif status.state.is_final:
            print(f"{id} has ended: {status.state}")
        else:
            print(printable("; ".join(filter(None, (f"asked {id} to stop", status.problem)))))

    with_jobs(ask, as_json)


def retry(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The job's id.")] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Retry every failed job that has not been retried.")
    ] = False,
    since: Since = None,
    name: Annotated[str | None, typer.Option(help="Only jobs with this name.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show which.")] = False,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Start a linked job where a failed or cancelled one stopped."""

    async def start(jobs: Jobs) -> None:
        if failed and not (id or wait):
            first = read_past(since, "--since")
            await retry_failed(jobs, name, first, known, dry_run=dry_run, as_json=as_json)
        elif id and not (failed or since or name or dry_run):
            await report_start(jobs, (await jobs.retry(id)).id, wait=wait, as_json=as_json)
        else:
            raise InvalidInput(
                "write `retry ID [--wait]`, or `retry --failed [--since 1d] [--name X] [--dry-run]`"
            )

    known = _load_code(as_json) if failed else {}
    with_jobs(start, as_json)
