"""`[worker] lifespan`, whose value jobs get as `context.shared`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)

from resilience import settings
from resilience.policy.values import load


class Lifespan:
    """Entered once for the workers that share it, and left when the last of them stops."""

    def __init__(self) -> None:
        self._cleanup, self._entering = AsyncExitStack(), asyncio.Lock()
        self._users = 0
        self._value: object = None

    @asynccontextmanager
    async def entered(self) -> AsyncIterator[object]:
        async with self._entering:
            if not self._users:
                self._value = await _enter(self._cleanup)
            self._users += 1
        try:
            yield self._value
        finally:
            self._users -= 1
            if not self._users:
                await self._cleanup.aclose()


async def _enter(cleanup: AsyncExitStack) -> object:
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
