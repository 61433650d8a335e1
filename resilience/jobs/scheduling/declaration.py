"""The schedules of a task queue: those beside their jobs, overruled by those in the settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import time
from typing import Any, Literal, TypedDict

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from resilience import settings
from resilience._internal.durations import DurationLike
from resilience.errors import InvalidInput, SettingsError
from resilience.jobs import messages
from resilience.jobs.definition import NAME
from resilience.jobs.options import StartOptions, startable_id
from resilience.jobs.target import NO_INPUT, Target
from resilience.policy.values import explain, suggest
from resilience.schedules.triggers import Trigger, checked_trigger, refusal
from resilience.settings.schedule_tables import ScheduleTable
from resilience.settings.tables import fold

_MARK = "__resilience_schedules__"


def schedule[T](name: str | None = None, **keys: Any) -> Callable[[T], T]:
    """Declare a schedule beside its job or workflow: `@schedule(at="2:30", timezone="Europe/Berlin")`.

    `keys` are those of `[schedules.NAME]`, which overrules them. `name` defaults to the job's.
    """

    def declare(thing: T) -> T:
        setattr(thing, _MARK, [*vars(thing).get(_MARK, ()), (name, keys)])
        return thing

    return declare


class ScheduleKeys(TypedDict, total=False):
    """The keys of `[schedules.NAME]` that a schedule made at run time can have."""

    cron: str
    every: DurationLike
    at: str | time | Sequence[str | time]
    on: dict[str, Any]
    timezone: str
    enabled: bool
    start_delay: DurationLike
    overlap: Literal["skip", "queue", "allow"]


@dataclass(frozen=True)
class Declared:
    """A schedule that has been checked, and can be stored in Temporal."""

    name: str
    task_queue: str
    """The one that it is named after. Its job may run on another."""
    table: ScheduleTable
    trigger: Trigger
    target: Target
    workflow_type: str
    input: str | None
    options: StartOptions
    timetable: str | None = None
    """Its keys as JSON, if it was made at run time. Each run carries them to its worker."""

    @property
    def id(self) -> str:
        return schedule_id(self.task_queue, self.name)

    @property
    def run(self) -> str:
        return self.target.name


def schedule_id(task_queue: str, name: str) -> str:
    return f"{task_queue}/{name}"


def declared(
    task_queue: str, startable: Mapping[str, Any], *, is_complete: bool = True
) -> list[Declared]:
    """`startable` has each job, workflow and (as its own name) unit. Raises `SettingsError`.

    Unless that `is_complete`, a schedule of anything else is left out.
    """
    tables: dict[str, ScheduleTable] = {}
    for run, thing in startable.items():
        for name, keys in getattr(thing, "__dict__", {}).get(_MARK, ()):
            if (name := name or run) in tables:
                raise SettingsError(f"two schedules are named {name}; give one a name of its own")
            tables[name] = _checked(name, {**keys, "run": run})
    if settings.current().speaks_for(task_queue):
        in_code = {fold(name): name for name in tables}
        for name, table in settings.current().schedules.named.items():
            name = in_code.get(fold(name), name)
            tables[name] = tables[name].overruled_by(table) if name in tables else table
    if not settings.current().schedules.enabled:
        tables = {
            name: table.model_copy(update={"enabled": False}) for name, table in tables.items()
        }
    return [
        _declare(name, task_queue, table, startable)
        for name, table in tables.items()
        if is_complete or table.run in startable
    ]


def made_at_run_time(
    name: str, task_queue: str, job: Any, input: object, keys: ScheduleKeys
) -> Declared:
    """Raises `InvalidInput`."""
    startable_id(name, "a schedule's name", reserve=len(task_queue.encode()) + 100)
    for key in keys.keys() - ScheduleKeys.__annotations__.keys():
        hint = suggest(key, ScheduleKeys.__annotations__)
        raise InvalidInput(f"a schedule that is made at run time can't have {key}; {hint}")
    target = Target.of(job)
    json = target.encode(input)
    try:
        trigger = checked_trigger(name, table := _checked(name, dict(keys)))
    except SettingsError as error:
        raise InvalidInput(str(error)) from None
    timetable = to_json({"name": name, "keys": table.model_dump(exclude_unset=True)}).decode()
    options = target.options_for(json)
    return Declared(name, task_queue, table, trigger, target, target.name, json, options, timetable)


def read_timetable(timetable: str) -> tuple[str, ScheduleTable]:
    stored = from_json(timetable)
    return stored["name"], _checked(stored["name"], stored["keys"])


def _declare(
    name: str, task_queue: str, table: ScheduleTable, startable: Mapping[str, Any]
) -> Declared:
    if not NAME.fullmatch(name):
        raise refusal(name, None, "should have a name of up to 100 letters, digits, _, . and -")
    if table.run is None or table.run not in startable:
        what = (
            "is missing" if table.run is None else f"names {table.run}, which this worker can't run"
        )
        raise refusal(name, "run", f"{what}; {suggest(table.run or name, startable)}")
    thing = startable[table.run]
    try:
        target = Target.of(thing)
        input = target.encode(table.input if "input" in table.model_fields_set else NO_INPUT)
        options = target.options_for(input)
    except InvalidInput as error:
        raise refusal(name, "input", f"is wrong: {error}") from None
    workflow_type = (
        table.run if isinstance(thing, str) or target.job else messages.SCHEDULED_WORKFLOW
    )
    if options.task_queue:  # every worker must give it the same id, or it would fire twice
        task_queue = settings.current().temporal.task_queue
    trigger = checked_trigger(name, table)
    return Declared(name, task_queue, table, trigger, target, workflow_type, input, options)


def _checked(name: str, keys: dict[str, Any]) -> ScheduleTable:
    try:
        return ScheduleTable.model_validate(keys)
    except ValidationError as error:
        path, words = explain(error.errors()[0])
        raise SettingsError(" ".join([f"the schedule {name}:", *path, words])) from None
