"""Submits each kind of work as an application would, and writes down what was accepted."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any, TypeVar

from resilience import AsyncDatabase, JobFailed, Jobs, is_transient

T = TypeVar("T")

KINDS = {
    "quick": 35,
    "ordinary": 15,
    "blocking": 10,
    "exclusive": 15,
    "outbox": 12,
    "bookmark": 6,
    "unit": 6,
    "map": 1,
}
MAP_ITEMS = 40
_EFFECTS = {"bookmark": 2, "unit": 2, "map": MAP_ITEMS}


class Load:
    def __init__(self, jobs: Jobs, database: AsyncDatabase) -> None:
        self._jobs, self._database = jobs, database
        self.retried = 0
        """Jobs that lost three workers, failed as they should, and were retried by hand."""

    async def one(self, kind: str, id: str, dice: Random) -> None:
        key = str(dice.randrange(5))
        await insist(lambda: self._submit(kind, id, key))
        await self._write("accepted", id, kind, _EFFECTS.get(kind, 1))
        if kind == "bookmark":
            await insist(lambda: self._resume(id))
        await self._write("ended", id, await self._outcome(id))

    async def _submit(self, kind: str, id: str, key: str) -> object:
        if kind == "outbox":
            async with self._database.connection() as connection:
                await self._jobs.enqueue("ordinary", f"rolled-back-{id}", connection=connection)
                await connection.rollback()
                return await self._jobs.enqueue("ordinary", id, id=id, connection=connection)
        if kind == "map":
            return await self._jobs.map("item", ((id, n) for n in range(MAP_ITEMS)), id=id)
        name = {"bookmark": "Approval", "unit": "two_steps"}.get(kind, kind)
        return await self._jobs.run(
            name, {"id": id, "key": key} if kind == "exclusive" else id, id=id
        )

    async def _resume(self, id: str) -> None:
        if not (await self._jobs.status(id)).state.is_final:
            await self._jobs.resume(id, "go", "second")

    async def _outcome(self, id: str) -> str:
        handle = self._jobs.handle(id)
        while True:
            try:
                await handle.result()
            except JobFailed as failure:
                if failure.error_type != "WorkerLost":
                    return f"{failure.error_type}: {failure.message}"
                self.retried += 1
                handle = await insist(handle.retry)
            else:
                return "succeeded"

    async def _write(self, table: str, *row: Any) -> None:
        async def write() -> None:
            async with self._database.connection() as connection:
                await connection.execute(
                    f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row
                )

        await insist(write)


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await call()
        except Exception as error:
            if not is_transient(error):
                raise
        await asyncio.sleep(0.3)
