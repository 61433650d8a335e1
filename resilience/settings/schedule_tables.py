"""`[schedules]` and `[units]`."""

import datetime as dt
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from resilience._internal.durations import Duration
from resilience.policy.values import Table, Text

TRIGGERS = ("cron", "every", "at", "on", "trigger")


def _parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    for name, value in parameters.items():
        if secret_source(value) is not None and (
            len(value) > 1 or not isinstance(value["env"], str)
        ):
            raise ValueError(f'has a secret {name}, which should look like {{ env = "NAME" }}')
    return parameters


def secret_source(value: object) -> Any:
    """The variable that a parameter is read from, if it is a secret."""
    return value.get("env") if isinstance(value, dict) else None


Parameters = Annotated[dict[str, Any], AfterValidator(_parameters), Field(default_factory=dict)]


class ScheduleTable(Table):
    """`[schedules.NAME]`."""

    run: Text | None = None
    """The name of the job, unit or workflow to start."""
    cron: Text | None = None
    """A trigger: a cron expression, in Quartz's or Unix's form."""
    every: Annotated[Duration, Field(ge=1)] | None = None
    """A trigger: an interval of whole seconds."""
    at: Any = None
    """A trigger: a time of each day, or a list of them."""
    on: dict[str, Any] | None = None
    """A trigger: calendar fields, such as `{ month = 12 }`."""
    trigger: Text | Callable[[dt.datetime], dt.datetime | None] | None = None
    """A trigger: "module:function" for a function from the last firing to the next."""
    timezone: Text = "UTC"
    """The time zone that the trigger is read in."""
    enabled: bool = True
    """Whether it fires. `[schedules] enabled = false` turns every schedule off."""
    input: Any = None
    """The job's input. It is stored in Temporal."""
    parameters: Parameters
    """What the job reads as `context.parameters`. They stay on the worker, so they can be secret."""
    start_delay: Duration = 0.0
    """Nothing fires until this long after the schedule is created or changed."""
    overlap: Annotated[
        Literal["skip", "queue", "allow"], BeforeValidator(lambda v: str(v).lower())
    ] = "skip"
    """What a firing does while the last run goes on: "skip", "queue" (one firing waits) or "allow"."""

    @model_validator(mode="after")
    def _one_trigger(self) -> Self:
        if len(self.triggers) > 1:
            raise ValueError(f"has both {' and '.join(self.triggers[:2])}; keep one")
        return self

    @property
    def triggers(self) -> list[str]:
        return [key for key in TRIGGERS if getattr(self, key) is not None]

    def overruled_by(self, other: ScheduleTable) -> Self:
        given = {key: getattr(other, key) for key in other.model_fields_set}
        cleared = dict.fromkeys(TRIGGERS if other.triggers else ())
        parameters = self.parameters | other.parameters
        return self.model_copy(update=cleared | given | {"parameters": parameters})


class SchedulesTable(Table):
    """`[schedules]`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, ScheduleTable]

    enabled: bool = True

    @property
    def named(self) -> dict[str, ScheduleTable]:
        return self.__pydantic_extra__


class StepTable(Table):
    """`[[units.NAME.steps]]`."""

    job: Text
    """The name of the job that it runs."""
    order: int = 0
    """Steps run from the lowest to the highest, and equal ones as they are listed."""
    enabled: bool = True
    """Whether it runs. `[units]` and each unit have this key too."""
    parameters: Parameters
    """What the job reads as `context.parameters`, over those of the unit."""
    continue_on_error: bool = False
    """Whether the unit goes on after this step has failed."""


class UnitTable(Table):
    """`[units.NAME]`."""

    enabled: bool = True
    parameters: Parameters
    steps: Annotated[list[StepTable], Field(min_length=1, max_length=200)]


class UnitsTable(Table):
    """`[units]`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, UnitTable]

    enabled: bool = True
    parameters: Parameters

    @property
    def named(self) -> dict[str, UnitTable]:
        return self.__pydantic_extra__
