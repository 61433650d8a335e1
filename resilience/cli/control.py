"""`resilience resume`, `cancel` and `retry`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from resilience.cli.arguments import Delay, Id, Json, Wait, read_delay, read_json
from resilience.cli.exits import with_jobs
from resilience.cli.output import AsJson, print_json, printable

if TYPE_CHECKING:
    from resilience.jobs.client import Jobs


def resume(
    id: Id,
    bookmark: Annotated[str, typer.Argument(metavar="BOOKMARK", help="The bookmark's name.")],
    payload: Json = None,
    delay: Delay = None,
    as_json: AsJson = False,
) -> None:
    """Give a workflow's bookmark its payload."""
    from resilience.codec import codec_for
    from resilience.jobs import wire

    async def send(jobs: "Jobs") -> None:
        json, wait = read_json(payload), read_delay(delay)
        value = None if json is None else wire.decode(codec_for(Any), json, "the payload")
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
