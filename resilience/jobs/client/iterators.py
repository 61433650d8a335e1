"""Carries items between a caller's thread and an event loop, many at a time."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import Any

AT_A_TIME = 100


class CallerIterable[T]:
    """An async iterable, whose items are pulled by the thread that calls `serve`."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)
        self._requests: SimpleQueue[Future[list[T]] | None] = SimpleQueue()

    def serve(self, until: Future[Any]) -> None:
        until.add_done_callback(lambda _: self._requests.put(None))
        while request := self._requests.get():
            try:
                request.set_result(list(islice(self._items, AT_A_TIME)))
            except Exception as error:
                request.set_exception(error)

    async def __aiter__(self) -> AsyncIterator[T]:
        while True:
            request = Future[list[T]]()
            self._requests.put(request)
            if not (batch := await asyncio.wrap_future(request)):
                return
            for item in batch:
                yield item


class ReadAhead[T]:
    """Gives whatever an async iterator has ready, but waits only for one item."""

    def __init__(self, items: AsyncIterator[T]) -> None:
        self._items = items
        self._ready = asyncio.Queue[tuple[T] | Exception | None](AT_A_TIME)
        self._reading: asyncio.Task[None] | None = None
        self._end: list[Exception | None] = []

    async def take(self) -> list[T]:
        """Empty at the end."""
        self._reading = self._reading or asyncio.create_task(self._read())
        batch: list[T] = []
        while not self._end and not (batch and self._ready.empty()):
            if isinstance(news := await self._ready.get(), tuple):
                batch += news
            else:
                self._end.append(news)
        if not batch and (error := self._end[0]):
            raise error
        return batch

    def stop(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _read(self) -> None:
        try:
            async for item in self._items:
                await self._ready.put((item,))
            await self._ready.put(None)
        except Exception as error:
            await self._ready.put(error)
