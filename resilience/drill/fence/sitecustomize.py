"""Keeps every Python process of a drill away from any PostgreSQL but the drill's own.

Python imports this at its start, since the drill puts this folder on PYTHONPATH. A setup command may
run in another environment, so it imports nothing of ours.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

OURS = {key: os.environ.get(f"PG{key}", "") for key in ("HOST", "PORT", "USER", "PASSWORD")}
OURS["NAME"] = os.environ.get("PGDATABASE", "")


class NotTheDrillsServer(Exception):
    """Code in a drill has tried to connect to another PostgreSQL."""


def check(given: Mapping[str, Any]) -> None:
    host, hostaddr, port = (
        given.get(key) or os.environ.get(f"PG{key.upper()}") for key in ("host", "hostaddr", "port")
    )
    hosts = set(str(hostaddr or host).split(","))
    if "service" in given or not hosts <= {"127.0.0.1", "localhost"} or str(port) != OURS["PORT"]:
        raise NotTheDrillsServer(
            "a drill connects only to its own PostgreSQL; "
            "take the URL from [postgres] url or from an environment variable"
        )


def fence_psycopg() -> None:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    def fenced(connect: Callable[..., Any]) -> Any:
        def checked(cls: type, /, conninfo: str = "", **options: Any) -> Any:
            check(conninfo_to_dict(conninfo) | options)
            return connect(cls, conninfo, **options)

        return classmethod(checked)

    kind: Any
    for kind in (psycopg.Connection, psycopg.AsyncConnection):
        kind.connect = fenced(kind.connect.__func__)
    psycopg.connect = psycopg.Connection.connect


def fence_psycopg2() -> None:
    import psycopg2

    def checked(dsn: str | None = None, *args: Any, **options: Any) -> Any:
        check(psycopg2.extensions.parse_dsn(dsn or "") | options)
        return connect(dsn, *args, **options)

    connect, psycopg2.connect = psycopg2.connect, checked


def fence_asyncpg() -> None:
    from asyncpg import connect_utils

    def checked(*, addr: Any, **options: Any) -> Any:
        check({"hostaddr": addr[0], "port": addr[1]})  # a unix socket's path fails this too
        return connect(addr=addr, **options)

    connect, connect_utils._connect_addr = connect_utils._connect_addr, checked


def redirect_django() -> None:
    """Its DATABASES are seldom one URL in one variable."""
    from django.db.utils import ConnectionHandler

    def redirected(handler: object, databases: Any) -> Any:
        databases = configure(handler, databases)
        for database in databases.values():
            if "postg" in database["ENGINE"]:
                database.update(OURS)
                for key in ("service", "passfile", "host", "hostaddr", "port", "sslmode"):
                    database["OPTIONS"].pop(key, None)
        return databases

    configure, ConnectionHandler.configure_settings = (
        ConnectionHandler.configure_settings,
        redirected,
    )


if __name__ == "sitecustomize":
    for fence in (fence_psycopg, fence_psycopg2, fence_asyncpg, redirect_django):
        with suppress(ImportError):
            fence()
