"""Every database client that can commit once, behind one interface."""

import itertools
from contextlib import asynccontextmanager, contextmanager

import asyncpg
import django
import psycopg
import pytest
import sqlalchemy
import sqlmodel
from django.conf import settings as django_settings
from django.db import connections
from django.utils.functional import empty
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm, text
from sqlalchemy.ext import asyncio as aio
from sqlmodel.ext.asyncio.session import AsyncSession as SQLModelAsyncSession

from resilience import configure
from resilience._internal.sync_bridge import maybe_await
from tests.promises.hosts import ALL

# By name: the annotation for sync work, and that for async work. "A on B" has an engine of its own.
ANNOTATIONS = {
    "psycopg": (psycopg.Connection, psycopg.AsyncConnection),
    "session": (orm.Session, aio.AsyncSession),
    "connection": (sqlalchemy.Connection, aio.AsyncConnection),
    "sqlmodel": (sqlmodel.Session, SQLModelAsyncSession),
    "session on psycopg": (orm.Session, aio.AsyncSession),
    "session on psycopg2": (orm.Session, None),
    "session on asyncpg": (None, aio.AsyncSession),
    "asyncpg": (None, asyncpg.Connection),
    "django": ("atomic", None),
}
SQLALCHEMY = [name for name in ANNOTATIONS if name not in ("psycopg", "asyncpg", "django")]
SESSIONS = [name for name in SQLALCHEMY if name != "connection"]
factory = None
"""What `[postgres] sessionmaker` names."""


def through(names=ANNOTATIONS, *, on=ALL, hosts=2):
    """Run a test through each client, sync and async, each on the next few of these hosts."""
    kinds, cases = itertools.cycle(on), []
    for name in names:
        for flavor, annotation in zip(("sync", "async"), ANNOTATIONS[name], strict=True):
            chosen = itertools.islice(kinds, min(hosts, len(on)) if annotation else 0)
            cases += [
                (f"{flavor} {k}", name) for k in chosen if (k, name) != ("plain call", "django")
            ]
    return pytest.mark.parametrize(("host", "orm"), cases, indirect=True)


class Client:
    def __init__(self, name, host):
        self.name, self.host, self.engine = name, host, None
        self.annotation = ANNOTATIONS[name][host.is_async]
        self.options = {"atomic": True} if name == "django" else {"db": self.annotation}

    async def use(self, url, postgres=(), **options):
        """Point the settings, and the client's own engine or database, at `url`."""
        global factory
        postgres, driver = {"url": url, **dict(postgres)}, self.name.partition(" on ")[2]
        if driver:
            await self._dispose()
            # asyncpg takes none of libpq's parameters, and the proxy refuses TLS by itself.
            url = url.replace("postgresql:", f"postgresql+{driver}:").partition("?")[0]
            create = aio.create_async_engine if self.host.is_async else sqlalchemy.create_engine
            self.engine = create(url, **options)
            factory = (aio.async_sessionmaker if self.host.is_async else orm.sessionmaker)(
                self.engine
            )
            postgres["sessionmaker"] = f"{__name__}:factory"
        elif self.name == "django":
            use_in_django(url, **options)
        configure(postgres=postgres)

    async def run(self, body, argument=0, **options):
        return await self.host.run(body, argument, **self.options, **options)

    async def serve(self, body, **options):
        await self.host.serve(body, **self.options, **options)

    async def value(self, db, sql):
        """Run one statement, and return its first value if it has any."""
        if self.name == "asyncpg":
            return await db.fetchval(sql)
        if self.name == "django":
            with connections["default"].cursor() as cursor:
                cursor.execute(sql)
                return cursor.fetchone()[0] if cursor.description else None
        if self.name == "psycopg":
            cursor = await maybe_await(db.execute(sql))
            return (await maybe_await(cursor.fetchone()))[0] if cursor.description else None
        connection = await maybe_await(db.connection()) if self.name in SESSIONS else db
        result = await maybe_await(connection.execute(text(sql)))
        return result.scalar() if result.returns_rows else None

    async def insert(self, db, n=1):
        await self.value(db, f"INSERT INTO t VALUES ({n})")

    def savepoint(self, db):
        if self.name == "django":
            return django.db.transaction.atomic()
        return db.begin_nested() if self.name in SQLALCHEMY else db.transaction()

    def connection(self, db):
        """What `enqueue` takes."""
        return django.db.connection if self.name == "django" else db

    async def _dispose(self):
        if self.engine:
            await maybe_await(self.engine.dispose())


@asynccontextmanager
async def client_named(name, host, url):
    client = Client(name, host)
    try:
        with django_configured(name == "django"):
            await client.use(url)
            yield client
            await host.aclose()
    finally:
        await client._dispose()


@contextmanager
def django_configured(is_wanted=True):
    """Other tests of this process must find Django unconfigured, as most applications do."""
    if is_wanted:
        django_settings.configure(USE_TZ=True, TIME_ZONE="UTC")
        django.setup(set_prefix=False)
    try:
        yield
    finally:
        django_settings._wrapped = empty


def use_in_django(url, **options):
    parts = conninfo_to_dict(url)
    database = {key.upper(): parts[key] for key in ("user", "password", "host", "port")}
    database |= {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"], **options}
    connections.__init__({"default": database})  # which forgets each thread's wrapper
    vars(connections).pop("settings", None)
