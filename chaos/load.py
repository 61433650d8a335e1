"""Submits each kind of work as an application would, and writes down what was accepted."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any, NamedTuple

from resilience import AsyncDatabase, JobFailed, Jobs, is_transient

MAP_ITEMS, RENEWALS = 40, 20


class Kind(NamedTuple):
    """How often a kind of work is chosen, and what each one must leave behind."""

    weight: float
    effects: int = 1
    charges: int = 0


RELEASED = {
    "quick": Kind(12),
    "ordinary": Kind(5),
    "blocking": Kind(3),
    "exclusive": Kind(7),
    "outbox": Kind(5),
    "Approval": Kind(3, effects=2),
    "two_steps": Kind(3, effects=2),
    "map": Kind(0.5, effects=MAP_ITEMS),
}
"""Those that release 0.1.0 can run. The others begin when its last worker has stopped."""
KINDS = RELEASED | {
    "async_session": Kind(5, effects=2),
    "sync_session": Kind(4),
    "through_asyncpg": Kind(3),
    "through_django": Kind(4),
    "exclusive_django": Kind(2),
    "batched": Kind(14),
    "parent": Kind(3, effects=2),
    "charge": Kind(6, charges=1),
    "renewals": Kind(0.3, effects=RENEWALS, charges=RENEWALS),
    "Checkout": Kind(4, effects=2, charges=1),
    "Order": Kind(3, effects=2, charges=1),
    "gathers": Kind(3, effects=2),
    "leaks": Kind(3),
    "burns": Kind(1),
    "blocks_the_loop": Kind(1),
    "sets": Kind(3),
    "selects_all": Kind(3),
}
_KEYED = ("exclusive", "exclusive_django", "charge", "Order")


class Load:
    def __init__(self, jobs: Jobs, database: AsyncDatabase) -> None:
        self._jobs, self._database = jobs, database
        self.retried = 0
        """Jobs that lost three workers, failed as they should, and were retried by hand."""

    async def one(self, kind: str, id: str, dice: Random) -> None:
        key = str(dice.randrange(5))
        await insist(lambda: self._submit(kind, id, key))
        await self._write("accepted", id, kind, KINDS[kind].effects, KINDS[kind].charges)
        if kind == "Approval":
            await insist(lambda: self._resume(id))
        await self._write("ended", id, await self._outcome(id))

    async def _submit(self, kind: str, id: str, key: str) -> object:
        if kind == "outbox":
            async with self._database.connection() as connection:
                await self._jobs.enqueue(
                    "ordinary", f"forbidden-rollback-{id}", connection=connection
                )
                await connection.rollback()
                return await self._jobs.enqueue("ordinary", id, id=id, connection=connection)
        if kind == "map":
            return await self._jobs.map("item", ((id, n) for n in range(MAP_ITEMS)), id=id)
        if kind == "renewals":
            renewals = ({"id": id, "number": n, "key": key} for n in range(RENEWALS))
            return await self._jobs.map("renewal", renewals, id=id)
        if kind == "batched":
            return await self._jobs.enqueue(kind, id, id=id)
        return await self._jobs.run(kind, {"id": id, "key": key} if kind in _KEYED else id, id=id)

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


async def insist[T](call: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await call()
        except Exception as error:
            if not is_transient(error):
                raise
        await asyncio.sleep(0.3)
