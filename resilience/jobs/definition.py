"""`@job`."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any, TypeVar, Unpack, overload

from pydantic import PydanticUserError
from temporalio import workflow

from resilience._internal.codec import Codec, codec_for, resolve
from resilience._internal.durations import DurationLike, seconds
from resilience._internal.nesting import one_call
from resilience._internal.sync_bridge import maybe_await, run_blocking
from resilience.attempts.config import RetryConfig
from resilience.attempts.templates import KeyTemplate
from resilience.errors import SetupError
from resilience.jobs.context import JobContext
from resilience.policy.policy import RetryKeys
from resilience.postgres import adapters
from resilience.postgres.adapters import Isolation, Transaction
from resilience.retry.decorator import in_django_transaction, is_async
from resilience.telemetry import log

F = TypeVar("F", bound=Callable[..., Any])

MAX_QUICK_TIMEOUT = 10
NAME = re.compile(r"(?!resilience\.)\w[\w.-]{0,99}")
_MARK = "__resilience_job__"

defined: dict[str, "Job"] = {}
"""Every job that this process has imported, by where it was defined."""


@overload
def job(function: F, /) -> F: ...
@overload
def job(
    *,
    name: str | None = None,
    timeout: DurationLike = "10m",
    exclusive: bool | str = False,
    http: bool = False,
    atomic: bool | str = False,
    isolation: Isolation | None = None,
    **keys: Unpack[RetryKeys],
) -> Callable[[F], F]: ...
def job(function: Any = None, /, **options: Any) -> Any:
    """Make a function a durable job. It stays a plain function, which a unit test can call.

    It may take one input, `db` (a transaction that commits once, however often the body runs) and
    `context` (a `JobContext`). All else that it does happens at least once. A class with `init`,
    `invoke` and `finish` can be a job too.

    The annotation of `db` chooses its client: psycopg, SQLAlchemy or asyncpg. In Django, a job takes
    no `db`, and sets `atomic` to True or to a database's alias. `isolation` is the level of either.

    `timeout` limits each attempt. `exclusive` is True or a key such as `"customer:{customer_id}"`:
    one at a time, across workers. `http` lets the HTTP API start and show it. `keys` are those of
    `[retry]`. A module's `__job_prefix__` goes before the names of its jobs.
    """
    if function is None:
        return partial(job, **options)
    definition = Job(function, **options)
    setattr(function, _MARK, definition)
    if not isinstance(function, type):
        function = definition.source = _for_direct_calls(definition)
    if not workflow.unsafe.in_sandbox():
        if adapters.uses_django():
            from resilience.postgres.adapters.django import watch_test_databases

            watch_test_databases()
        is_nested = "<locals>" in definition.path
        defined[definition.name if is_nested else definition.path] = definition
    return function


def _for_direct_calls(job: "Job") -> Callable[..., Any]:
    """A test or a view may call a job. It then runs once, but has `atomic` and `idempotency_key`."""
    function = in_django_transaction(job.function, job.atomic, job.isolation)

    def call(*args: Any, **kwargs: Any) -> Any:
        with one_call():
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with one_call():
            return await function(*args, **kwargs)

    return functools.update_wrapper(call_async if job.is_async else call, job.function)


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
        **keys: Any,
    ) -> None:
        self.source = function
        self.function = function = as_function(function) if isinstance(function, type) else function
        self.is_async = is_async(function)
        self.path = f"{function.__module__}.{function.__qualname__}"
        module: Mapping[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
        self.name: str = module.get("__job_prefix__", "") + (name or function.__name__)
        self.description = inspect.getdoc(function) or ""
        self.http, self.atomic = http, atomic
        self._signature = inspect.signature(function)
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
            self.input_parameter = self._find_input()
            if not NAME.fullmatch(self.name):
                raise ValueError("its name should be up to 100 letters, digits, _, . and -")
            key = f"job:{self.name}" if exclusive is True else exclusive
            self.lock = KeyTemplate(key, self.input_parameter) if key is not False else None
        except ValueError as error:
            raise SetupError(f"the job {self.path}: {error}") from None
        self.config = RetryConfig(self.name, keys, function.__name__)
        self.uses_postgres = self.has_transaction or self.lock is not None

    @staticmethod
    def of(thing: object) -> "Job | None":
        return vars(thing).get(_MARK) if isinstance(thing, FunctionType | type) else None

    @property
    def is_quick(self) -> bool:
        """Whether attempt 1 can be a local activity, which a crash runs again uncounted."""
        short = self.timeout <= MAX_QUICK_TIMEOUT and self.lock is None
        return short and self.config.policy().max_attempts > 1

    @cached_property
    def input(self) -> Codec:
        if self.input_parameter is None:
            return codec_for(None)
        return self._codec(self._signature.parameters[self.input_parameter].annotation)

    @cached_property
    def result(self) -> Codec:
        return self._codec(self._signature.return_annotation)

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
        parameter = self._signature.parameters.get(self.input_parameter or "")
        return parameter is None or parameter.default is not parameter.empty

    @property
    def default_input(self) -> Any:
        return (
            self._signature.parameters[self.input_parameter].default
            if self.input_parameter
            else None
        )

    def check(self) -> None:
        """Meet at the worker's start what would otherwise fail the first run."""
        templates = [self.lock, *(key for _, key in self.config.templates(self.input_parameter))]
        annotation, _ = self.input.annotation, self.result
        try:
            for template in filter(None, templates):
                template.check(annotation)
        except ValueError as error:
            raise SetupError(f"the job {self.path}: {error}") from None

    def _find_input(self) -> str | None:
        parameters = self._signature.parameters.values()
        inputs = [p.name for p in parameters if p.name not in ("db", "context")]
        by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        if len(inputs) > 1 or any(p.kind not in by_name for p in parameters):
            raise ValueError(
                "it can take one input, `db` and `context`, each by name; "
                "put several values in a model or a dataclass"
            )
        return inputs[0] if inputs else None

    def _codec(self, annotation: Any) -> Codec:
        try:
            return codec_for(resolve(annotation, self.function))
        except (NameError, PydanticUserError) as error:
            reason = str(error).split(". ")[0]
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
            wanted = inspect.signature(method).parameters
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
    functools.update_wrapper(function, invoke)
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(function, attribute, getattr(cls, attribute))
    signature = inspect.signature(invoke)
    parameters = dict(list(signature.parameters.items())[1:])
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=JobContext)
    parameters.setdefault("context", context)
    vars(function)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    return function
