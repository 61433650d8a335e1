"""asyncpg's connection, from a pool of its own on `[postgres] url`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any
from urllib.parse import quote, urlencode

import asyncpg

from resilience._internal.contexts import async_context_manager
from resilience._internal.nesting import Statements
from resilience.postgres.adapters.drivers import AsyncpgLink
from resilience.postgres.connecting import Server, ServerFull
from resilience.postgres.lending import ConnectionReturned, still_in_use
from resilience.postgres.link import Borrowed
from resilience.postgres.pool import MAX_IDLE, PoolTimeout

# libpq's parameters that asyncpg reads. It would send any other to the server as a setting.
_PARAMETERS = """
    application_name dbname gsslib host krbsrvname options passfile password port service sslcert
    sslcrl sslkey sslmode sslnegotiation sslpassword sslrootcert ssl_max_protocol_version
    ssl_min_protocol_version target_session_attrs user
""".split()  # noqa: SIM905
_QUERIES = """
    copy_from_query copy_from_table copy_records_to_table copy_to_table execute executemany fetch
    fetchmany fetchrow fetchval
""".split()  # noqa: SIM905


class _Connection(asyncpg.Connection):  # type: ignore[misc]
    """A connection that counts its borrower's statements, and takes none between two loans."""

    statements: Statements | None = None
    running = 0


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    async def watched(self: _Connection, *args: Any, **kwargs: Any) -> Any:
        if self.statements is None:
            raise ConnectionReturned
        self.statements.note(*args[:1])
        self.running += 1
        try:
            return await method(self, *args, **kwargs)
        finally:
            self.running -= 1

    return watched


for _name in vars(asyncpg.Connection).keys() & _QUERIES:
    setattr(_Connection, _name, _watched(getattr(asyncpg.Connection, _name)))


class AsyncpgPool:
    """asyncpg's own pool, whose proxies and statements refuse all use once they are given back."""

    def __init__(self, server: Server, size: int) -> None:
        self.loop = asyncio.get_running_loop()
        self._server = server
        self._pool = asyncpg.create_pool(
            min_size=0,
            max_size=size,
            max_inactive_connection_lifetime=MAX_IDLE,
            connect=lambda *_, **__: server.log_in(_connect),
            reset=lambda _: asyncio.sleep(0),  # the link has done that, along with the COMMIT
            connection_class=_Connection,
        )

    def close(self) -> None:
        with suppress(
            RuntimeError, asyncpg.InterfaceError
        ):  # its loop has closed, or it never opened
            self._pool.terminate()

    @async_context_manager
    async def borrow(self, timeout: float) -> AsyncGenerator[Borrowed]:
        proxy, link = await self._acquire(timeout)
        try:
            await link.learn_baseline(is_blank=True)
            yield Borrowed(link, partial(_lend, proxy, link.connection))
        except BaseException:
            link.cut()  # a task may be waiting to use it
            raise
        finally:
            await self._pool.release(proxy)

    async def _acquire(self, timeout: float) -> tuple[Any, AsyncpgLink]:
        pool, deadline = await self._pool, asyncio.timeout(timeout)
        try:
            async with deadline:
                while (link := AsyncpgLink((proxy := await pool.acquire())._con)).is_lost:
                    link.cut()
                    await pool.release(proxy)
        except (TimeoutError, ServerFull) as error:
            if deadline.expired() or isinstance(error, ServerFull):
                raise PoolTimeout("there was no room for another connection") from error
            raise
        return proxy, link


async def _connect(**parameters: Any) -> Any:
    given = {"application_name": "resilience", "host": parameters.get("hostaddr")} | parameters
    query = urlencode({k: v for k, v in given.items() if v and k in _PARAMETERS}, quote_via=quote)
    return await asyncpg.connect(
        f"postgresql://?{query}",
        timeout=float(parameters.get("connect_timeout", 5)) or None,
        connection_class=_Connection,
        # A cached statement fails once its table has changed, and many poolers lose it.
        statement_cache_size=0,
    )


@async_context_manager
async def _lend(proxy: Any, connection: _Connection) -> AsyncGenerator[Any]:
    ours = connection._top_xact = connection.transaction()  # so that the work's are savepoints
    connection.statements = Statements(lambda: connection._top_xact is ours)
    try:
        yield proxy
    finally:
        connection.statements = connection._top_xact = None
    if connection.running:
        raise still_in_use()
