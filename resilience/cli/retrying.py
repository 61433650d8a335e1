"""`resilience retry --failed`."""

import asyncio
from datetime import UTC, datetime

import typer

from resilience.cli.exits import FAILED
from resilience.cli.following import showing_progress
from resilience.cli.output import print_json, print_rows, tell
from resilience.errors import JobError, UnreadablePayload
from resilience.jobs.client.jobs import Jobs
from resilience.jobs.status import JobState, JobStatus, Progress

AT_ONCE = 8


async def retry_failed(
    jobs: Jobs, name: str | None, since: datetime | None, *, dry_run: bool, as_json: bool
) -> None:
    """The list is read to its end first, so that a retry which fails is not retried in its turn."""
    failed: list[JobStatus] = []
    retried: dict[str, str] = {}
    refused: dict[str, str] = {}
    skipped = {"already retried": 0, "part of a workflow": 0}
    with showing_progress() as show:
        async for job in jobs.list(
            name=name, state=JobState.FAILED, since=since, until=datetime.now(UTC), limit=None
        ):
            if job.retried_as or job.parent_id:  # a workflow has seen the failure, and acted on it
                skipped["already retried" if job.retried_as else "part of a workflow"] += 1
            else:
                failed.append(job)
                if len(failed) % 200 == 0:
                    show(f"found {len(failed)} failed jobs so far", None)
        failed.sort(key=lambda job: job.created_at)
        left = iter(() if dry_run else failed)

        async def retry_some() -> None:
            for job in left:
                try:
                    retried[job.id] = (await jobs.retry(job.id)).id
                except (JobError, UnreadablePayload) as error:
                    refused[job.id] = str(error)
                if (done := len(retried) + len(refused)) % max(len(failed) // 20, 1) == 0:
                    show(f"retrying: {done}/{len(failed)}", Progress(done, len(failed)))

        await asyncio.gather(*(retry_some() for _ in range(AT_ONCE)))
    if as_json:
        print_json(
            [
                {
                    "id": job.id,
                    "name": job.name,
                    "error": job.error,
                    "retried_as": retried.get(job.id),
                    "refused": refused.get(job.id),
                }
                for job in failed
            ]
        )
    else:
        last = retried | {id: f"not retried: {why}" for id, why in refused.items()}
        print_rows(
            [(job.id, job.error.type if job.error else "", last.get(job.id, "")) for job in failed]
        )
    summary = [
        f"would retry {len(failed)}" if dry_run else f"retried {len(retried)} of {len(failed)}"
    ]
    tell("; ".join(summary + [f"skipped {n} {why}" for why, n in skipped.items() if n]))
    if refused:
        raise typer.Exit(FAILED)
