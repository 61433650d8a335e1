"""`[worker] lifespan`: what jobs share, such as an HTTP client."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack

from resilience import settings
from resilience.policy.values import load


async def enter_lifespan(cleanup: AsyncExitStack) -> object:
    current = settings.current()
    if current.worker.lifespan is None:
        return None
    try:
        make = load(current.worker.lifespan)
    except ValueError as error:
        raise current.refuse(("worker", "lifespan"), str(error)) from None
    context = make() if callable(make) else make
    if isinstance(context, AbstractAsyncContextManager):
        return await cleanup.enter_async_context(context)
    if isinstance(context, AbstractContextManager):
        return cleanup.enter_context(context)
    raise current.refuse(
        ("worker", "lifespan"), "should name a function that returns a context manager"
    )
