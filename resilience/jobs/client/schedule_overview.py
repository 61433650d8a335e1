"""Schedules as an operator sees them."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from temporalio.client import ScheduleActionExecutionStartWorkflow, ScheduleDescription

from resilience.errors import JobNotFound, UnreadablePayload
from resilience.jobs.client.jobs import Jobs
from resilience.jobs.scheduling.declaration import Declared, schedule_id
from resilience.jobs.scheduling.sync import AT_ONCE, MAKER_MEMO, OWNER_MEMO, owned
from resilience.policy.values import suggest
from resilience.schedules.calendars import zone_named
from resilience.temporal.connection import if_found, suppress_not_found

OURS = (OWNER_MEMO, MAKER_MEMO)


@dataclass(frozen=True)
class ScheduleStatus:
    """One row of `resilience schedules list`."""

    name: str
    run: str
    state: str
    next: list[datetime] = field(default_factory=list)
    last_id: str | None = None
    last_outcome: str | None = None


async def overview(jobs: Jobs, declared: Sequence[Declared] | None) -> list[ScheduleStatus]:
    client, limit = await jobs.temporal_client(), asyncio.Semaphore(AT_ONCE)
    here = {schedule.name: schedule for schedule in declared or ()}

    async def status(name: str) -> ScheduleStatus:
        async with limit:
            handle = client.get_schedule_handle(schedule_id(jobs.task_queue, name))
            if (described := await if_found(handle.describe())) is None:
                return ScheduleStatus(name, here[name].run if name in here else "", "not synced")
            ours, spec = here.get(name), described.schedule.spec
            is_made = await described.memo_value(MAKER_MEMO, None)
            if declared is not None and ours is None and not is_made:
                state = "undeclared"
            elif described.schedule.state.paused:
                state = "paused"
            else:
                state = (
                    "active"
                    if (
                        ours.table.enabled
                        if ours
                        else spec.calendars or spec.intervals or not is_made
                    )
                    else "disabled"
                )
            zone = ours.table.timezone if ours else spec.time_zone_name
            firings = [
                at.astimezone(zone_named(zone) if zone else UTC)
                for at in described.info.next_action_times
            ]
            run = ours.run if ours else getattr(described.schedule.action, "workflow", "")
            return ScheduleStatus(name, run, state, firings[:5], *await _last_run(jobs, described))

    names = here.keys() | {name async for name, _ in owned(client, jobs.task_queue, OURS)}
    return await asyncio.gather(*map(status, sorted(names)))


async def _last_run(jobs: Jobs, described: ScheduleDescription) -> tuple[str | None, str | None]:
    for result in described.info.recent_actions[-1:]:
        assert isinstance(result.action, ScheduleActionExecutionStartWorkflow)
        with suppress(JobNotFound, UnreadablePayload):
            last = await jobs.status(result.action.workflow_id)
            why = last.error.message if last.error else last.problem
            return last.id, f"{last.state}: {why}" if why else last.state.value
    return None, None


async def operate(jobs: Jobs, name: str, operation: str) -> None:
    """`operation` is "pause", "unpause" or "trigger"."""
    client = await jobs.temporal_client()
    with suppress_not_found():
        await getattr(client.get_schedule_handle(schedule_id(jobs.task_queue, name)), operation)()
        return
    known = [known async for known, _ in owned(client, jobs.task_queue, OURS)]
    raise JobNotFound(f"there is no schedule named {name}; {suggest(name, known)}")
