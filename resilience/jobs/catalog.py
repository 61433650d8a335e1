"""The jobs that a worker can run, and how a name becomes a list of steps."""

from collections.abc import Iterable, Mapping
from typing import Any

from resilience.errors import SetupError
from resilience.jobs.definition import Job
from resilience.jobs.wire import Plan, Request, Step
from resilience.postgres.connecting import configured_url

MOST_CRASHES = 3


class Catalog:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self.jobs: dict[str, Job] = {}
        for job in jobs:
            if (first := self.jobs.setdefault(job.name, job)) is not job:
                raise SetupError(
                    f"{first.path} and {job.path} are both named {job.name}; rename one"
                )

    @property
    def names(self) -> list[str]:
        return list(self.jobs)

    def check(self) -> None:
        for job in self.jobs.values():
            job.check()
            if job.uses_postgres:
                configured_url()

    def plan(self, request: Request) -> Plan:
        return Plan([self.step(request.name, request.name)])

    def step(self, id: str, name: str, *, stops_unit: bool = True) -> Step:
        job = self.jobs[name]
        crashes = min(job.guard.policy().max_attempts, MOST_CRASHES)
        return Step(id, name, job.timeout, crashes, stops_unit)

    def parameters(self, request: Request) -> Mapping[str, Any]:
        return {}
