"""Finds the jobs, workflows and activities in `[worker] modules`."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from resilience import settings
from resilience._internal.annotations import signature_of
from resilience.errors import SetupError
from resilience.jobs.definition import Job
from resilience.policy.values import suggest
from resilience.settings.django_setup import VARIABLE, set_up_django
from resilience.telemetry.redaction import redact
from resilience.temporal.sdk_internals import ACTIVITY, WORKFLOW


@dataclass
class Found:
    """The jobs, workflows and activities in a worker's modules."""

    workflows: dict[str | None, type] = field(default_factory=dict)
    activities: dict[str | None, Callable[..., Any]] = field(default_factory=dict)
    jobs: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def startable(self) -> dict[str, Any]:
        workflows = {name: workflow for name, workflow in self.workflows.items() if name}
        return workflows | {unit: unit for unit in settings.current().units.named} | self.jobs

    def queues(self, only: Sequence[str] = ()) -> list[str]:
        """The task queues that it needs a worker on, or those of them that were asked for."""
        named = [job.queue for thing in self.jobs.values() if (job := Job.of(thing)) and job.queue]
        known = list(dict.fromkeys([settings.current().temporal.task_queue, *named]))
        for queue in only:
            if queue not in known:
                raise SetupError(f"nothing here runs on the queue {queue}; {suggest(queue, known)}")
        return list(dict.fromkeys(only)) or known

    @property
    def passthrough_modules(self) -> set[str]:
        """Modules that Temporal's sandbox need not load again, since no workflow is in them."""
        homes = {workflow.__module__ for workflow in self.workflows.values()}
        modules = {activity.__module__ for activity in (self.activities | self.jobs).values()}
        return {m for m in modules if not any(f"{home}.".startswith(f"{m}.") for home in homes)}


def discover() -> Found:
    if error := set_up_django():
        reason = f"{type(error).__name__}: {redact(str(error))}"
        raise SetupError(f"{VARIABLE} is set, but Django could not be set up: {reason}") from error
    found = Found()
    members = [member for module in _modules() for member in _members(module)]
    for member in members:
        if isinstance(member, type) and WORKFLOW in vars(member):
            _add(found.workflows, vars(member)[WORKFLOW].name, member)
        if job := Job.of(member):
            _add(found.jobs, job.name, member)
        for activity in _activities(member, members):
            _add(found.activities, getattr(activity, ACTIVITY).name, activity)
    for name in found.jobs.keys() & found.workflows.keys():
        _add(found.workflows, name, found.jobs[name])
    return found


def _modules() -> Iterator[ModuleType]:
    current = settings.current()
    for name in current.worker.modules:
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            if "modules" in current.worker.model_fields_set:
                problem = f"names {name!r}, but no such module is here or installed"
                raise current.refuse(("worker", "modules"), problem) from None
        else:
            yield from _with_submodules(module)


def _with_submodules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if child.name not in ("__main__", "conftest", "tests") and child.name[:5] != "test_":
            yield from _with_submodules(importlib.import_module(f"{module.__name__}.{child.name}"))


def _members(module: ModuleType) -> Iterator[object]:
    """What it imports lazily may be a job too, or a package that only some machines have."""
    for name in list(vars(module)):
        with suppress(ImportError):
            yield getattr(module, name)


def _activities(member: object, members: list[object]) -> list[Callable[..., Any]]:
    """A function that is an activity, or the activities of an instance or a class."""
    if inspect.isroutine(member):
        return [member] if hasattr(member, ACTIVITY) else []
    owner = member if isinstance(member, type) else type(member)
    methods = inspect.getmembers_static(owner, inspect.isfunction)
    names = [name for name, method in methods if ACTIVITY in vars(method)]
    if names and member is owner:
        if any(
            issubclass(m if isinstance(m, type) else type(m), owner)
            for m in members
            if m is not owner
        ):
            return []
        try:
            signature_of(owner).bind()
        except TypeError:
            raise SetupError(
                f"{_path(owner)} has activities and needs arguments; "
                "make an instance of it at the top level of a module in [worker] modules"
            ) from None
        member = owner()
    return [getattr(member, name) for name in names]


def _add(known: dict[Any, Any], name: str | None, thing: object) -> None:
    first = known.setdefault(name, thing)
    if getattr(first, "__func__", first) is not getattr(thing, "__func__", thing):
        raise SetupError(f"{_path(first)} and {_path(thing)} are both named {name}; rename one")


def _path(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"
