"""Schedules as an operator sees them."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from temporalio.client import ScheduleActionExecutionStartWorkflow, ScheduleDescription
from temporalio.service import RPCError

from resilience.errors import JobNotFound
from resilience.jobs.client.backend import Backend, is_not_found
from resilience.policy.values import suggest
from resilience.schedules.calendars import zone_named
from resilience.schedules.declaration import Declared, schedule_id
from resilience.schedules.sync import AT_ONCE, owned


@dataclass(frozen=True)
class ScheduleStatus:
    name: str
    run: str
    state: str
    next: list[datetime] = field(default_factory=list)
    last_id: str | None = None
    last_outcome: str | None = None


async def overview(backend: Backend, declared: Sequence[Declared] | None) -> list[ScheduleStatus]:
    client, limit = await backend.temporal(), asyncio.Semaphore(AT_ONCE)
    here = {schedule.name: schedule for schedule in declared or ()}

    async def status(name: str) -> ScheduleStatus:
        async with limit:
            try:
                described = await client.get_schedule_handle(
                    schedule_id(backend.task_queue, name)
                ).describe()
            except RPCError as error:
                if not is_not_found(error):
                    raise
                return ScheduleStatus(name, here[name].run if name in here else "", "not synced")
            ours = here.get(name)
            if declared is not None and ours is None:
                state = "undeclared"
            elif described.schedule.state.paused:
                state = "paused"
            else:
                state = "disabled" if ours and not ours.table.enabled else "active"
            zone = ours.table.timezone if ours else described.schedule.spec.time_zone_name
            firings = [
                at.astimezone(zone_named(zone) if zone else UTC)
                for at in described.info.next_action_times
            ]
            run = ours.run if ours else getattr(described.schedule.action, "workflow", "")
            return ScheduleStatus(
                name, run, state, firings[:5], *await _last_run(backend, described)
            )

    names = here.keys() | {name async for name, _ in owned(client, backend.task_queue)}
    return await asyncio.gather(*map(status, sorted(names)))


async def _last_run(
    backend: Backend, described: ScheduleDescription
) -> tuple[str | None, str | None]:
    for result in described.info.recent_actions[-1:]:
        assert isinstance(result.action, ScheduleActionExecutionStartWorkflow)
        with suppress(JobNotFound):
            last = (await backend.record(result.action.workflow_id)).status
            why = last.error.message if last.error else last.problem
            return last.id, f"{last.state}: {why}" if why else last.state.value
    return None, None


async def operate(backend: Backend, name: str, operation: str) -> None:
    """`operation` is "pause", "unpause" or "trigger"."""
    client = await backend.temporal()
    try:
        await getattr(
            client.get_schedule_handle(schedule_id(backend.task_queue, name)), operation
        )()
    except RPCError as error:
        if not is_not_found(error):
            raise
        known = [known async for known, _ in owned(client, backend.task_queue)]
        raise JobNotFound(f"there is no schedule named {name}; {suggest(name, known)}") from None
