"""Makes Temporal's schedules for a task queue match what is declared."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from temporalio.client import (
    Client,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleDescription,
    ScheduleListDescription,
    ScheduleUpdate,
    ScheduleUpdateInput,
)

from resilience.errors import JobConflict, SetupError
from resilience.jobs import messages
from resilience.jobs.scheduling import compiling
from resilience.jobs.scheduling.declaration import Declared, schedule_id
from resilience.schedules.triggers import Custom
from resilience.telemetry import log
from resilience.telemetry.redaction import Redacted
from resilience.temporal.connection import if_found

OWNER_MEMO = "resilience.task_queue"
MAKER_MEMO = "resilience.made_for"
"""Takes the place of `OWNER_MEMO` on a schedule made at run time, which no prune may delete."""
AT_ONCE = 16
MAX_NAP = 60.0

Change = Literal["created", "updated", "unchanged", "deleted", "undeclared"]


async def sync(
    client: Client, schedules: Sequence[Declared], *, dry_run: bool = False
) -> dict[str, Change]:
    """Create and update; never delete, since an older worker may be about to start."""
    limit = asyncio.Semaphore(AT_ONCE)

    async def one(schedule: Declared) -> Change:
        async with limit:
            return await _sync_one(client, schedule, dry_run)

    changes = await asyncio.gather(*map(one, schedules))
    return {schedule.name: change for schedule, change in zip(schedules, changes, strict=True)}


async def _sync_one(client: Client, schedule: Declared, dry_run: bool) -> Change:
    handle = client.get_schedule_handle(schedule.id)
    memo = MAKER_MEMO if schedule.timetable else OWNER_MEMO
    if (described := await if_found(handle.describe())) is None:
        with suppress(ScheduleAlreadyRunningError):  # somebody else was quicker
            if not dry_run:
                owner = {memo: schedule.task_queue}
                await client.create_schedule(schedule.id, compiling.compiled(schedule), memo=owner)
            return "created"
        described = await handle.describe()
    if await _memo(described, memo) != schedule.task_queue:
        if schedule.timetable:
            raise _not_made_at_run_time(schedule.name)
        is_made = await described.memo_value(MAKER_MEMO, None)
        what = "was made at run time" if is_made else "is not ours"
        raise SetupError(f"Temporal has a schedule {schedule.id} that {what}; rename one")
    if await _fingerprint(described) == compiling.fingerprint(schedule):
        return "unchanged"

    def keeping_the_pause(now: ScheduleUpdateInput) -> ScheduleUpdate:
        return ScheduleUpdate(
            replace(compiling.compiled(schedule), state=now.description.schedule.state)
        )

    if not dry_run:
        await handle.update(keeping_the_pause)
    return "updated"


async def delete_made(client: Client, task_queue: str, name: str) -> bool:
    """Delete a schedule that was made at run time. False if there is none."""
    handle = client.get_schedule_handle(schedule_id(task_queue, name))
    if (described := await if_found(handle.describe())) is None:
        return False
    if await _memo(described, MAKER_MEMO) != task_queue:
        raise _not_made_at_run_time(name)
    await if_found(handle.delete())
    return True


def _not_made_at_run_time(name: str) -> JobConflict:
    return JobConflict(f"the schedule {name} is declared in code or settings, or was made by hand")


async def _memo(schedule: ScheduleDescription | ScheduleListDescription, name: str) -> object:
    try:
        return await schedule.memo_value(name, None)
    except KeyError:  # the converter does not know its encoding
        raise messages.unreadable(f"the schedule {schedule.id}") from None


async def _fingerprint(described: ScheduleDescription) -> object:
    action = described.schedule.action
    memo = action.memo if isinstance(action, ScheduleActionStartWorkflow) else None
    payload = (memo or {}).get(messages.FINGERPRINT_MEMO)
    return payload and (await described.data_converter.decode([payload]))[0]


async def owned(
    client: Client, task_queue: str, memos: Sequence[str] = (OWNER_MEMO,)
) -> AsyncIterator[tuple[str, ScheduleListDescription]]:
    """Our schedules for this task queue, by name. The list lags a second or so behind."""
    async for entry in await client.list_schedules():
        is_named_so = entry.id.startswith(f"{task_queue}/")  # others' memos may need other codecs
        if is_named_so and task_queue in [await _memo(entry, memo) for memo in memos]:
            yield entry.id.removeprefix(f"{task_queue}/"), entry


async def keep_armed(client: Client, schedule: Declared) -> None:
    """After each firing of a custom trigger, give Temporal the next. Any number of workers may."""
    trigger, nap = schedule.trigger, 0.0
    assert isinstance(trigger, Custom)

    def rearm(current: ScheduleUpdateInput) -> ScheduleUpdate | None:
        nonlocal nap
        now, stored = datetime.now(UTC), current.description.schedule
        firing = compiling.armed_firing(stored.spec)
        if firing is None or current.description.info.next_action_times or firing > now:
            nap = min(max((firing - now).total_seconds(), 0.1), MAX_NAP) if firing else MAX_NAP
            return None
        nap = 0.1
        spec = compiling.armed_for(trigger.first_from(firing, now + compiling.ARMING_MARGIN))
        return ScheduleUpdate(replace(stored, spec=spec))

    while True:
        try:
            await client.get_schedule_handle(schedule.id).update(rearm)
        except Exception as error:
            shown = Redacted.of(error)
            log.error(
                "schedule.not_armed",
                schedule=schedule.name,
                error_type=shown.type,
                error=shown.message,
            )
            nap = 5
        await asyncio.sleep(nap)
