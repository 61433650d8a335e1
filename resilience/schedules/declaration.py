"""The schedules of a task queue: those beside their jobs, overruled by those in the settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from pydantic import ValidationError

from resilience import settings
from resilience.errors import InvalidInput, SettingsError
from resilience.jobs import messages
from resilience.jobs.definition import NAME, Job
from resilience.jobs.request import NO_INPUT, Target
from resilience.jobs.runtime.catalog import Scheduled, resolved
from resilience.policy.values import explain, suggest
from resilience.schedules.triggers import Custom, Trigger, checked_trigger, refusal
from resilience.settings.schedule_tables import ScheduleTable
from resilience.settings.tables import fold

T = TypeVar("T")

_MARK = "__resilience_schedules__"


def schedule(name: str | None = None, **keys: Any) -> Callable[[T], T]:
    """Declare a schedule beside its job or workflow: `@schedule(at="2:30", timezone="Europe/Berlin")`.

    `keys` are those of `[schedules.NAME]`, which overrules them. `name` defaults to the job's.
    """

    def declare(thing: T) -> T:
        setattr(thing, _MARK, [*vars(thing).get(_MARK, ()), (name, keys)])
        return thing

    return declare


@dataclass(frozen=True)
class Declared:
    """A schedule that has been checked, and can be stored in Temporal."""

    name: str
    task_queue: str
    table: ScheduleTable
    trigger: Trigger
    run: str
    workflow_type: str
    input: str | None

    @property
    def id(self) -> str:
        return schedule_id(self.task_queue, self.name)

    def for_its_runs(self) -> Scheduled | None:
        """None if it is disabled and lacks a secret, which should not stop the worker."""
        try:
            parameters = resolved(self.table.parameters, ("schedules", self.name))
        except SettingsError:
            if self.table.enabled:
                raise
            return None
        return Scheduled(
            self.name, self.run, parameters, self._is_superseded, self.table.overlap == "allow"
        )

    def _is_superseded(self, firing: datetime, began: float) -> bool:
        """Firings that piled up in a downtime become one. With "skip", Temporal sees to that."""
        if self.table.overlap == "skip" or isinstance(self.trigger, Custom):
            return False
        following = self.trigger.next_after(firing)
        if following is None or following > datetime.now(UTC):
            return False
        # With "queue", a firing waits behind this run only if it came after this run began.
        return self.table.overlap == "allow" or began < following.timestamp()


def schedule_id(task_queue: str, name: str) -> str:
    return f"{task_queue}/{name}"


def declared(task_queue: str, startable: Mapping[str, Any]) -> list[Declared]:
    """`startable` has each job, workflow and (as its own name) unit. Raises `SettingsError`."""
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
    return [_declare(name, task_queue, table, startable) for name, table in tables.items()]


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
        input = Target.of(thing).encode(
            table.input if "input" in table.model_fields_set else NO_INPUT
        )
    except InvalidInput as error:
        raise refusal(name, "input", f"is wrong: {error}") from None
    is_ours = isinstance(thing, str) or Job.of(thing)
    workflow_type = table.run if is_ours else messages.SCHEDULED_WORKFLOW
    return Declared(
        name, task_queue, table, checked_trigger(name, table), table.run, workflow_type, input
    )


def _checked(name: str, keys: dict[str, Any]) -> ScheduleTable:
    try:
        return ScheduleTable.model_validate(keys)
    except ValidationError as error:
        path, words = explain(error.errors()[0])
        raise SettingsError(" ".join([f"the schedule {name}:", *path, words])) from None
