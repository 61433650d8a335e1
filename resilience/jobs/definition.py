"""`@job`."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any, Unpack, overload

from pydantic import PydanticUserError
from temporalio import workflow

from resilience._internal.annotations import resolve, signature_of, wrapping
from resilience._internal.codec import Codec, codec_for
from resilience._internal.durations import DurationLike, seconds
from resilience._internal.nesting import one_call
from resilience._internal.sync_bridge import maybe_await, run_blocking
from resilience.attempts.config import RetryConfig
from resilience.attempts.templates import KeyTemplate, check_for_parameters
from resilience.errors import SetupError
from resilience.jobs.arguments import SEVERAL, Arguments
from resilience.jobs.context import JobContext
from resilience.jobs.options import StartOptions, checked_priority, startable_id
from resilience.jobs.target import JOB, Target
from resilience.policy.policy import RetryKeys
from resilience.postgres import adapters
from resilience.postgres.adapters import Isolation, Transaction
from resilience.retry.decorator import in_django_transaction, is_async
from resilience.telemetry import log

MAX_QUICK_TIMEOUT = 10
NAME = re.compile(r"(?!resilience\.)\w[\w.-]{0,99}")

defined: dict[str, Job] = {}
"""Every job that this process has imported, by where it was defined."""


@overload
def job[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def job[F: Callable[..., Any]](
    *,
    name: str | None = None,
    timeout: DurationLike = "10m",
    exclusive: bool | str = False,
    http: bool = False,
    atomic: bool | str = False,
    isolation: Isolation | None = None,
    queue: str | None = None,
    priority: int | None = None,
    fairness: str | None = None,
    batch: bool = False,
    **keys: Unpack[RetryKeys],
) -> Callable[[F], F]: ...
def job(function: Any = None, /, **options: Any) -> Any:
    """Make a function a durable job. It stays a plain function, which a unit test can call.

    It may take an input, `db` (a transaction that commits once, however often the body runs) and
    `context` (a `JobContext`). All else that it does happens at least once. With several parameters,
    its input is a mapping of them. A class with `init`, `invoke` and `finish` can be a job too.

    The annotation of `db` chooses its client: psycopg, SQLAlchemy or asyncpg. In Django, a job takes
    no `db`, and sets `atomic` to True or to a database's alias. `isolation` is the level of either.

    `timeout` limits each attempt. `exclusive` is True or a key such as `"customer:{customer_id}"`:
    one at a time, across workers. `http` lets the HTTP API start and show it. The keys of `[retry]` are
    options too. A module's `__job_prefix__` goes before the names of its jobs.

    `queue` is its task queue. In a backlog, jobs go by `priority`, from 1 (urgent) to 5, and then
    the values of the key `fairness`, such as `"tenant:{tenant_id}"`, take turns.

    With `batch`, enqueued jobs run many to an activity, which is much faster than a workflow each.
    """
    if function is None:
        return partial(job, **options)
    definition = Job(function, **options)
    setattr(function, JOB, definition)
    if not isinstance(function, type):
        function = definition.source = _for_direct_calls(definition)
    if not workflow.unsafe.in_sandbox():
        if adapters.uses_django():
            from resilience.postgres.adapters.django import watch_test_databases

            watch_test_databases()
        is_nested = "<locals>" in definition.path
        defined[definition.name if is_nested else definition.path] = definition
    return function


def _for_direct_calls(job: Job) -> Callable[..., Any]:
    """A test or a view may call a job. It then runs once, but has `atomic` and `idempotency_key`."""
    function = in_django_transaction(job.function, job.atomic, job.isolation)

    def call(*args: Any, **kwargs: Any) -> Any:
        with one_call():
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with one_call():
            return await function(*args, **kwargs)

    return wrapping(call_async if job.is_async else call, job.function)


class Job:
    """A function or class that `@job` has defined, with its options and types."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        timeout: DurationLike = "10m",
        exclusive: bool | str = False,
        http: bool = False,
        atomic: bool | str = False,
        isolation: object = None,
        queue: str | None = None,
        priority: int | None = None,
        fairness: str | None = None,
        batch: bool = False,
        **keys: Any,
    ) -> None:
        self.source = function
        self.function = function = as_function(function) if isinstance(function, type) else function
        self.is_async = is_async(function)
        self.path = f"{function.__module__}.{function.__qualname__}"
        module: Mapping[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
        self.name: str = module.get("__job_prefix__", "") + (name or function.__name__)
        self.description = inspect.getdoc(function) or ""
        self.http, self.atomic, self.batch = http, atomic, batch
        self._signature = signature_of(function)
        parameters = self._signature.parameters
        self.takes_db, self.takes_context = "db" in parameters, "context" in parameters
        try:
            self.timeout = _positive(timeout)
            self.has_transaction = self.takes_db or bool(atomic)
            self.isolation = adapters.checked_isolation(
                isolation, has_transaction=self.has_transaction
            )
            if self.takes_db and atomic:
                raise ValueError("it can take `db` or be atomic, but not both")
            self._inputs = inputs = self._find_inputs()
            self.input_parameter = SEVERAL if len(inputs) > 1 else next(iter(inputs), None)
            if not NAME.fullmatch(self.name):
                raise ValueError("its name should be up to 100 letters, digits, _, . and -")
            key = f"job:{self.name}" if exclusive is True else exclusive
            self.lock = KeyTemplate(key, self.input_parameter) if key is not False else None
            self.queue = None if queue is None else startable_id(queue, "queue")
            self.priority = checked_priority(priority)
            self.fairness = (
                None
                if fairness is None
                else KeyTemplate(fairness, self.input_parameter, "fairness")
            )
        except ValueError as error:
            raise SetupError(f"the job {self.path}: {error}") from None
        self.config = RetryConfig(self.name, keys, function.__name__)
        self.uses_postgres = self.has_transaction or self.lock is not None

    @staticmethod
    def of(thing: object) -> Job | None:
        return vars(thing).get(JOB) if isinstance(thing, FunctionType | type) else None

    @property
    def is_quick(self) -> bool:
        """Whether attempt 1 can be a local activity, which a crash runs again uncounted."""
        short = self.timeout <= MAX_QUICK_TIMEOUT and self.lock is None
        return short and self.config.policy().max_attempts > 1

    @property
    def is_batched(self) -> bool:
        """After a crash nobody knows which of a batch had begun, so each must be allowed a retry."""
        return self.batch and self.config.policy().max_attempts > 1

    @cached_property
    def target(self) -> Target:
        return Target(
            self.name,
            self.input,
            self.result,
            self.input_is_optional,
            self.description,
            self.default_input,
            self.lock,
            self.fairness,
            StartOptions(self.queue, self.priority),
            self,
        )

    @cached_property
    def input(self) -> Codec:
        with self._checking_types():
            types = {k: resolve(p.annotation, self.function) for k, p in self._inputs.items()}
            if self.input_parameter == SEVERAL:
                return Arguments(self.name, types, self._defaults).checked()
            return codec_for(next(iter(types.values()), None)).checked()

    @cached_property
    def result(self) -> Codec:
        with self._checking_types():
            return codec_for(resolve(self._signature.return_annotation, self.function)).checked()

    @cached_property
    def transaction(self) -> Transaction | None:
        """Raises `ValueError` for an annotation that we don't know."""
        if self.takes_db:
            asked = adapters.for_parameter(self._signature.parameters["db"], self.function)
        elif self.atomic:
            asked = adapters.for_django(self.atomic)
        else:
            return None
        return replace(asked, isolation=self.isolation)

    @property
    def input_is_optional(self) -> bool:
        return len(self._defaults) == len(self._inputs)

    @property
    def default_input(self) -> Any:
        if self.input_parameter == SEVERAL:
            return {}
        return self._inputs[self.input_parameter].default if self.input_parameter else None

    def arguments_for(self, value: Any) -> dict[str, Any]:
        """An input as keyword arguments."""
        if self.input_parameter == SEVERAL:
            return dict(value)
        return {self.input_parameter: value} if self.input_parameter else {}

    def call_arguments(self, value: Any, db: Any, context: JobContext) -> dict[str, Any]:
        arguments = self.arguments_for(value)
        arguments |= {"db": db} if self.takes_db else {}
        return arguments | ({"context": context} if self.takes_context else {})

    def check(self) -> None:
        """Raise at the worker's start what would otherwise fail the first run."""
        uses = (key for _, key in self.config.templates(self.input_parameter))
        codec = self.target.input
        try:
            for template in filter(None, [self.lock, self.fairness, *uses]):
                if isinstance(codec, Arguments):
                    check_for_parameters(template, codec.types)
                else:
                    template.check(codec.annotation)
        except ValueError as error:
            raise SetupError(f"the job {self.path}: {error}") from None

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {k: p.default for k, p in self._inputs.items() if p.default is not p.empty}

    def _find_inputs(self) -> dict[str, inspect.Parameter]:
        parameters = self._signature.parameters.values()
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise ValueError(
                "its arguments are given by name, so it can't have /, *args or **kwargs"
            )
        return {p.name: p for p in parameters if p.name not in ("db", "context")}

    @contextmanager
    def _checking_types(self) -> Iterator[None]:
        try:
            yield
        except (NameError, PydanticUserError) as error:
            reason = str(error).split(". ")[0].partition("\n")[0]
            raise SetupError(
                f"the job {self.path} needs types that JSON can carry: {reason}"
            ) from None


def _positive(timeout: DurationLike) -> float:
    try:
        if limit := seconds(timeout):
            return limit
    except ValueError as error:
        raise ValueError(f"timeout {error}") from None
    raise ValueError("timeout should be more than 0")


def as_function(cls: type) -> Callable[..., Any]:
    """Each attempt makes a new instance. `init` and `finish` are optional, and may take `context`."""
    invoke = getattr(cls, "invoke", None)
    if invoke is None:
        raise TypeError(f"{cls.__name__} needs a method invoke() to be a job")
    methods = [getattr(cls, name, None) for name in ("init", "invoke", "finish")]

    async def run(**arguments: Any) -> Any:
        async def call(name: str) -> Any:
            method = getattr(instance, name, lambda: None)
            wanted = signature_of(method).parameters
            return await maybe_await(method(**{k: v for k, v in arguments.items() if k in wanted}))

        instance = cls()
        try:
            await call("init")
            result = await call("invoke")
        except BaseException:
            try:
                await call("finish")
            except Exception as error:  # it must not hide the step's own
                log.error("step.finish_failed", step=cls.__name__, error_type=type(error).__name__)
            raise
        await call("finish")
        return result

    def run_sync(**arguments: Any) -> Any:
        return run_blocking(run(**arguments))

    function: Callable[..., Any] = (
        run if any(map(inspect.iscoroutinefunction, methods)) else run_sync
    )
    wrapping(function, invoke)
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(function, attribute, getattr(cls, attribute))
    signature = signature_of(invoke)
    parameters = dict(list(signature.parameters.items())[1:])
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=JobContext)
    parameters.setdefault("context", context)
    vars(function)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    return function
