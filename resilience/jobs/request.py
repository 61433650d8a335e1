"""A job that is about to be started, checked as far as the caller's process can check it."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from resilience.attempts import identity
from resilience.errors import JobConflict
from resilience.jobs.options import (
    RunOptions,
    StartOptions,
    checked_delay,
    new_id,
    refuse_unknown,
    startable_id,
)
from resilience.jobs.target import Target
from resilience.temporal.starting import Headers


@dataclass(frozen=True)
class Submission:
    """Everything that a job is started with."""

    target: Target
    id: str
    input: str | None
    options: StartOptions = field(default_factory=StartOptions)
    lineage: str | None = None
    headers: Headers = field(default_factory=dict)
    """Those of the caller that enqueued it, or of the job that it retries."""

    @classmethod
    def of(cls, job: Any, value: object, given: RunOptions) -> Self:
        refuse_unknown(given, RunOptions)
        target = Target.of(job)
        json = target.encode(value)
        if given.get("id") is None and (parent := identity.running.get()):
            given = {**given, "id": parent.child_id(target.name, target.identity(json) or "")}
        return cls.of_json(target, json, given)

    @classmethod
    def of_json(cls, target: Target, json: str | None, given: RunOptions) -> Self:
        options = target.options_for(json, given.get("priority"))
        if delay := checked_delay(given.get("delay"), given.get("at")):
            options = replace(options, delay=delay)
        id = new_id(target.name) if given.get("id") is None else startable_id(given["id"])
        return cls(target, id, json, options)

    def check_same_as(self, name: str, input: str | None) -> None:
        """Raise unless the job that already has our id is this one."""
        if name != self.target.name:
            raise JobConflict(f"the id {self.id} belongs to another job")
        if input != self.input and self.target.identity(input) != self.target.identity(self.input):
            raise JobConflict(f"the id {self.id} belongs to a job with another input")


def parents_retries(id: str | None) -> int:
    """How often the running work has been retried, if a child of it is to get its id from it."""
    parent = identity.running.get()
    return parent.retries if parent and id is None else 0


def on_another_queue(id: str, task_queue: str) -> JobConflict:
    return JobConflict(f"the id {id} belongs to a job on the task queue {task_queue}")
