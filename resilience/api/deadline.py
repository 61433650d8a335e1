"""An answer in time, whatever the servers do."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

DEADLINE = 4.0
"""Longer than a read waits for Temporal, so that the table can still answer in its place."""

_abandoned: set[asyncio.Task[Any]] = set()


async def promptly(operation: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.timeout`, this does not wait while psycopg cancels on a silent server."""
    task = asyncio.create_task(operation)
    try:
        await asyncio.wait([task], timeout=DEADLINE)
    finally:
        if task.cancel():
            _abandoned.add(task)
            task.add_done_callback(_forget)
    if not task.done():
        raise TimeoutError
    return task.result()


def _forget(task: asyncio.Task[Any]) -> None:
    _abandoned.remove(task)
    if not task.cancelled():
        task.exception()  # or asyncio would log it, unredacted
