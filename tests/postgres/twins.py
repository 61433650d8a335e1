"""Lets one async test drive the sync and the async interface."""

import inspect
from contextlib import asynccontextmanager

from resilience.twins import settle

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
    return (await settle((await settle(connection.execute(query))).fetchone()))[0]
