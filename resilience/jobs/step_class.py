"""A class with `init`, `invoke` and `finish`, as the function that a job needs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from resilience.jobs.context import JobContext
from resilience.telemetry import log
from resilience.twins import run_blocking, settle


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
            return await settle(method(**{k: v for k, v in arguments.items() if k in wanted}))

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
