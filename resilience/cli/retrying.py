"""`resilience retry --failed`."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from typing import Any

import typer

from resilience.cli.exits import FAILED
from resilience.cli.following import showing_progress
from resilience.cli.output import print_json, print_rows, tell
from resilience.errors import JobError, UnreadablePayload
from resilience.jobs.client.jobs import Jobs
from resilience.jobs.definition import Job
from resilience.jobs.map.protocol import MAP
from resilience.jobs.messages import SCHEDULED_WORKFLOW
from resilience.jobs.status import JobState, JobStatus, Progress

AT_ONCE = 8


async def retry_failed(
    jobs: Jobs,
    name: str | None,
    since: datetime | None,
    known: Mapping[str, Any],
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    """The list is read to its end first, so that a retry which fails is not retried in its turn."""
    failed: list[JobStatus] = []
    retried: dict[str, str] = {}
    refused: dict[str, str] = {}
    skipped = Counter[str]()
    with showing_progress() as show:
        async for job in _failed(jobs, name, since):
            if why := _reason_to_skip(job, name, known):
                skipped[why] += 1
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
    tell("; ".join(summary + [f"skipped {n} {why}" for why, n in skipped.items()]))
    if refused:
        raise typer.Exit(FAILED)


async def _failed(jobs: Jobs, name: str | None, since: datetime | None) -> AsyncIterator[JobStatus]:
    """A job's name stands for its maps too."""
    until = datetime.now(UTC)
    for listed in (name, MAP) if name and name != MAP else (name,):
        async for job in jobs.list(
            name=listed, state=JobState.FAILED, since=since, until=until, limit=None
        ):
            if listed == name or job.step == name:
                yield job


def _reason_to_skip(job: JobStatus, name: str | None, known: Mapping[str, Any]) -> str | None:
    if job.retried_as:
        return "already retried"
    if job.parent_id:  # its workflow has seen the failure, and acted on it
        return "part of a workflow"
    thing = known.get(job.name)
    is_workflow = (
        job.step is None if thing is None else isinstance(thing, type) and not Job.of(thing)
    )
    if (is_workflow or job.name == SCHEDULED_WORKFLOW) and not name:
        return "of your own workflows, which would repeat every step (use --name)"
    return None
