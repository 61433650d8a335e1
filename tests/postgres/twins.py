"""Lets one async test drive the sync and the async interface."""

import inspect
from contextlib import asynccontextmanager

from resilience._internal.sync_bridge import maybe_await, pause

LOCKS = (
    "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted = %s"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


@asynccontextmanager
async def entered(context, is_async):
    if is_async:
        async with context as value:
            yield value
    else:
        with context as value:
            yield value


def is_async(connection):
    return inspect.iscoroutinefunction(connection.execute)


async def value(connection, query):
    return (await maybe_await((await maybe_await(connection.execute(query))).fetchone()))[0]


class Twin:
    """A `Database` or an `AsyncDatabase`, with the interface of the latter."""

    def __init__(self, database):
        self.database = database
        self.is_async = inspect.iscoroutinefunction(database.once)

    def connection(self):
        return entered(self.database.connection(), self.is_async)

    def lock(self, *args, **options):
        return entered(self.database.lock(*args, **options), self.is_async)

    async def once(self, *args, **kwargs):
        return await maybe_await(self.database.once(*args, **kwargs))

    async def sleep(self, seconds):
        await pause(seconds, is_async=self.is_async)
