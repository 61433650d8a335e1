"""What a worker can run, and how a name becomes a list of steps."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from resilience import settings
from resilience._internal.credentials import Secret
from resilience.errors import JobError, SettingsError, SetupError
from resilience.jobs import messages
from resilience.jobs.definition import NAME, Job
from resilience.jobs.messages import MAX_CRASHES, Plan, Request, Step
from resilience.jobs.runtime.inputs import MAX_FILLED, with_generated_defaults
from resilience.jobs.scheduling.declaration import Declared, read_timetable
from resilience.policy.values import suggest
from resilience.schedules.triggers import Custom, Trigger, checked_trigger
from resilience.settings.schedule_tables import (
    ScheduleTable,
    StepTable,
    UnitsTable,
    UnitTable,
    secret_source,
)
from resilience.settings.sources import dotenv_variable


class UndeclaredSchedule(JobError):
    """A firing of a schedule that this worker does not have."""


@dataclass(frozen=True)
class Scheduled:
    """What a run needs to know about the schedule that started it."""

    name: str
    table: ScheduleTable
    trigger: Trigger
    parameters: Mapping[str, Any]

    @property
    def may_overlap(self) -> bool:
        return self.table.overlap == "allow"

    def is_superseded(self, firing: datetime, began: float) -> bool:
        """Firings that piled up in a downtime become one. With "skip", Temporal sees to that."""
        if self.table.overlap == "skip" or isinstance(self.trigger, Custom):
            return False
        following = self.trigger.next_after(firing)
        if following is None or following > datetime.now(UTC):
            return False
        # With "queue", a firing waits behind this run only if it came after this run began.
        return self.may_overlap or began < following.timestamp()


@lru_cache(maxsize=256)
def _made_at_run_time(timetable: str) -> Scheduled:
    name, table = read_timetable(timetable)
    return Scheduled(name, table, checked_trigger(name, table), {})


class Catalog:
    """A worker's jobs, units and schedules, by name.

    A worker that `only_helps` is on the queue of some jobs, and runs just their steps of a unit.
    """

    def __init__(
        self,
        jobs: Iterable[Job],
        units: UnitsTable,
        task_queue: str = "",
        *,
        only_helps: bool = False,
    ) -> None:
        self._task_queue, self._only_helps = task_queue, only_helps
        self.jobs: dict[str, Job] = {}
        for job in jobs:
            if (first := self.jobs.setdefault(job.name, job)) is not job:
                raise SetupError(
                    f"{first.path} and {job.path} are both named {job.name}; rename one"
                )
        self._units = units
        self._unit_parameters: dict[str, Any] = {}
        self._step_parameters: dict[tuple[str, str], dict[str, Any]] = {}
        self._schedules: dict[str, Scheduled] = {}
        """By their ids in Temporal."""

    @property
    def names(self) -> list[str]:
        return [*self.jobs, *(() if self._only_helps else self._units.named)]

    def add_schedules(self, schedules: Iterable[Declared]) -> None:
        for each in schedules:
            try:
                parameters = resolved(each.table.parameters, ("schedules", each.name))
            except SettingsError:
                if each.table.enabled:  # a disabled one may lack its secret
                    raise
            else:
                self._schedules[each.id] = Scheduled(
                    each.name, each.table, each.trigger, parameters
                )

    def prepare(self) -> None:
        """Check at the worker's start what would otherwise fail a run."""
        for job in self.jobs.values():
            job.check()
        if self._units.enabled:
            self._unit_parameters = resolved(self._units.parameters, ("units", "parameters"))
        for name, unit in self._units.named.items():
            if name in self.jobs or not NAME.fullmatch(name):
                raise settings.current().refuse(
                    ("units", name), "needs a plain name that no job has"
                )
            for id, step in steps_of(unit).items():
                if not (self._units.enabled and unit.enabled and step.enabled):
                    continue
                if step.job not in self.jobs:
                    if self._only_helps:
                        continue
                    problem = (
                        f"names {step.job}, which is not a job; {suggest(step.job, self.jobs)}"
                    )
                    raise settings.current().refuse(("units", name, "steps"), problem)
                parameters = unit.parameters | step.parameters
                self._step_parameters[name, id] = resolved(parameters, ("units", name))

    def plan(self, request: Request, input: str | None) -> Plan:
        plan = self._plan(request, input)
        inputs = {
            step.id: filled
            for step in plan.steps
            if step.id not in request.lineage.inputs
            and (filled := with_generated_defaults(self.jobs[step.job], input))
        }
        messages.check_size(
            "".join(inputs.values()), "the input with each step's defaults", MAX_FILLED
        )
        return replace(plan, inputs=inputs) if inputs else plan

    def is_superseded(self, request: Request) -> bool:
        """Whether a later firing of the schedule is due, and will do this one's work."""
        lineage, schedule = request.lineage, self.schedule_of(request)
        if not (schedule and lineage.scheduled_at) or lineage.retries or request.is_continued:
            return False
        return lineage.attempt == 1 and schedule.is_superseded(lineage.scheduled_at, lineage.began)

    def _plan(self, request: Request, input: str | None) -> Plan:
        lineage, name = request.lineage, request.name
        if not self._knows_schedule(request):
            raise UndeclaredSchedule(
                f"no worker declares the schedule {lineage.schedule} any more, so nothing ran; "
                "`resilience schedules sync --prune` deletes it"
            )
        if name == messages.SCHEDULED_WORKFLOW:
            return Plan(workflow=self._schedules[lineage.schedule or ""].table.run)
        if name in self.jobs:
            return Plan([self._step(name, name, input)])
        steps = [
            self._step(id, step.job, input, stops_unit=not step.continue_on_error)
            for id, step in steps_of(self._units.named[name]).items()
            if (name, id) in self._step_parameters and id not in lineage.done
        ]
        return Plan(steps, is_unit=True)

    def _step(self, id: str, name: str, input: str | None, *, stops_unit: bool = True) -> Step:
        job = self.jobs[name]
        policy, options = job.config.policy(), job.target.options
        if job.fairness:
            with suppress(Exception):  # the attempt will say what is wrong with the input
                options = job.target.options_for(input)
        return Step(
            id,
            name,
            job.timeout,
            min(policy.max_attempts, MAX_CRASHES),
            stops_unit,
            None if job.queue == self._task_queue else job.queue,
            options.priority,
            options.fairness,
            has_hook=policy.on_give_up is not None,
        )

    def can_run(self, request: Request) -> bool:
        assert request.step
        is_unit = request.name != request.step.job
        known_step = not is_unit or (request.name, request.step.id) in self._step_parameters
        return request.step.job in self.jobs and known_step and self._knows_schedule(request)

    def schedule_of(self, request: Request) -> Scheduled | None:
        id, timetable = request.lineage.schedule, request.lineage.timetable
        if id is None or timetable is not None:
            return _made_at_run_time(timetable) if timetable else None
        if request.step and request.step.task_queue:  # the id has the queue that it came from
            name = id.rpartition("/")[2]
            return next((each for each in self._schedules.values() if each.name == name), None)
        return self._schedules.get(id)

    def _knows_schedule(self, request: Request) -> bool:
        needs_none = not request.lineage.schedule or request.lineage.timetable is not None
        return needs_none or self.schedule_of(request) is not None

    def parameters(self, request: Request) -> Mapping[str, Any]:
        """`[units]`, the schedule, the unit, the step: each overrules the one before."""
        assert request.step
        schedule = self.schedule_of(request)
        own = self._step_parameters.get((request.name, request.step.id))
        shared = {} if own is None else self._unit_parameters
        merged = {**shared, **(schedule.parameters if schedule else {}), **(own or {})}
        return deepcopy(merged) if merged else merged


def steps_of(unit: UnitTable) -> dict[str, StepTable]:
    """In order, by id: the job's name, numbered if it comes again. Receipts are kept by this id."""
    steps, seen = {}, Counter[str]()
    for step in sorted(unit.steps, key=lambda step: step.order):
        seen[step.job] += 1
        steps[step.job if seen[step.job] == 1 else f"{step.job}~{seen[step.job]}"] = step
    return steps


def resolved(parameters: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """With each `{ env = "NAME" }` read from this process's environment, or from `.env`."""

    def resolve(value: Any) -> Any:
        if (variable := secret_source(value)) is not None:
            if (secret := os.environ.get(variable, dotenv_variable(variable))) is None:
                raise settings.current().refuse(
                    path, f"needs the variable {variable}, which is not set"
                )
            return Secret(secret)
        if isinstance(value, dict):
            return {key: resolve(item) for key, item in value.items()}
        return [resolve(item) for item in value] if isinstance(value, list) else value

    return {name: resolve(value) for name, value in parameters.items()}
