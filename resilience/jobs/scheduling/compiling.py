"""A declared schedule as Temporal's."""

from datetime import UTC, datetime, timedelta
from hashlib import blake2b

from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleCalendarSpec,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleRange,
    ScheduleSpec,
)

from resilience.jobs import messages
from resilience.jobs.options import StartOptions
from resilience.jobs.scheduling.declaration import Declared
from resilience.schedules.spec import to_spec
from resilience.schedules.triggers import Custom, Interval

ARMING_MARGIN = timedelta(seconds=1)
"""Temporal ignores a firing that is already past when it hears of it."""

_OVERLAP = {
    "skip": ScheduleOverlapPolicy.SKIP,
    "queue": ScheduleOverlapPolicy.BUFFER_ONE,
    "allow": ScheduleOverlapPolicy.ALLOW_ALL,
}


def fingerprint(declared: Declared) -> str:
    """Changes when Temporal's copy should. Parameters aren't in it, since they stay on the worker."""
    table, trigger = declared.table, declared.trigger
    if isinstance(trigger, Custom):
        when: object = (getattr(trigger.function, "__qualname__", ""), trigger.zone.key)
    else:
        when = _spec(declared, datetime.now(UTC))
    facts = (
        when,
        declared.workflow_type,
        declared.input,
        table.enabled,
        table.overlap,
        table.start_delay,
        *([declared.options] if declared.options != StartOptions() else []),
        *filter(None, [declared.timetable]),
    )
    return blake2b(repr(facts).encode(), digest_size=12).hexdigest()


def compiled(declared: Declared) -> Schedule:
    now, table = datetime.now(UTC), declared.table
    spec = _spec(declared, now) if table.enabled else ScheduleSpec()
    spec.start_at = now + timedelta(seconds=table.start_delay) if table.start_delay else None
    made = {messages.TIMETABLE_MEMO: messages.raw(declared.timetable)} if declared.timetable else {}
    action = ScheduleActionStartWorkflow(
        declared.workflow_type,
        args=[] if declared.input is None else [messages.raw(declared.input)],
        id=f"{declared.task_queue}-{declared.name}",
        task_queue=declared.options.task_queue or declared.task_queue,
        priority=declared.options.temporal_priority,
        memo={messages.FINGERPRINT_MEMO: fingerprint(declared), **made},
    )
    return Schedule(action, spec, SchedulePolicy(overlap=_OVERLAP[table.overlap]))


def _spec(declared: Declared, now: datetime) -> ScheduleSpec:
    trigger = declared.trigger
    if isinstance(trigger, Interval):
        return ScheduleSpec(intervals=[ScheduleIntervalSpec(trigger.every)])
    if isinstance(trigger, Custom):
        start = now.replace(microsecond=0) + timedelta(seconds=declared.table.start_delay)
        return armed_for(trigger.first_from(start, now + ARMING_MARGIN))
    return to_spec(trigger, now.year)


def armed_for(firing: datetime | None) -> ScheduleSpec:
    """A custom trigger's spec holds one firing: the next until it is past, and then the last."""
    if firing is None:
        return ScheduleSpec()
    at = firing.astimezone(UTC)
    fields = (at.second, at.minute, at.hour, at.day, at.month, at.year)
    second, minute, hour, day, month, year = ([ScheduleRange(value)] for value in fields)
    return ScheduleSpec([ScheduleCalendarSpec(second, minute, hour, day, month, year)])


def armed_firing(spec: ScheduleSpec) -> datetime | None:
    if len(spec.calendars) != 1 or not (c := spec.calendars[0]).year:
        return None
    year, month, day, hour, minute, second = (
        field[0].start for field in (c.year, c.month, c.day_of_month, c.hour, c.minute, c.second)
    )
    return datetime(year, month, day, hour, minute, second, tzinfo=UTC)
