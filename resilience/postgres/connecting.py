"""Opens connections that notice a dead server."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from psycopg import AsyncConnection, Connection, OperationalError, ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from resilience import settings
from resilience._internal.sync_bridge import maybe_await
from resilience.errors import SettingsError
from resilience.policy.faults import is_database_error, is_transient
from resilience.postgres.lending import Baseline, PooledConnection
from resilience.postgres.raw import ANSWER_TIMEOUT, NoAnswer, RawConnection
from resilience.settings.postgres_url import for_libpq

_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 11_000,
    "client_encoding": "UTF8",
    "fallback_application_name": "resilience",
}
_VARIABLES = {
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
}
# The server, too, must notice a client that vanished, or its transaction would block the retry.
# Not through a pooler, whose connection this is, nor over what the URL or the role has set.
_SET_UP = """
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('tcp_keepalives_idle', '5'), ('tcp_keepalives_interval', '2'),
        ('tcp_keepalives_count', '3'), ('tcp_user_timeout', '11000'),
        ('client_connection_check_interval', '1000')
    ) AS ours (name, wanted) USING (name) WHERE source = 'default' AND pg_backend_pid() = {0}
        AND (name LIKE 'tcp%' OR version() !~* 'windows|visual|mingw');
    SELECT json_build_array(
        pg_backend_pid() = {0},
        current_setting('default_transaction_isolation') = 'read committed',
        json_object_agg(name, setting)
    ) FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
"""
_FULL = re.compile(
    "too many (clients|connections)|connection slots"
    "|no more connections allowed|query_wait_timeout|max ?clients? (connections )?reached",
    re.IGNORECASE,
)


class ServerFull(OperationalError):
    """The server, or the pooler before it, is up but has no room for another connection."""


class Server:
    """The PostgreSQL server that `url` names, or with no URL, that of `[postgres] url`."""

    def __init__(self, url: str | None = None) -> None:
        self._parameters = parameters(configured_url() if url is None else url)
        self._follows_settings = url is None

    async def connect(self, *, is_async: bool) -> PooledConnection:
        """Open a connection. Raises `ServerFull` if it only has to wait for another to close."""
        connection = await self.log_in(AsyncConnection.connect if is_async else Connection.connect)
        session = RawConnection(connection)
        try:
            facts = await session.fetch_value(
                _SET_UP.format(session.pgconn.backend_pid), ANSWER_TIMEOUT
            )
        except BaseException as error:
            session.pgconn.finish()
            # A full pooler accepts the login, and then holds the first statement back.
            if isinstance(error, NoAnswer) or says_full(error):
                raise ServerFull("the pooler has no free connection to the server") from error
            raise
        is_direct, is_read_committed, session_settings = json.loads(facts or "")
        baseline = Baseline.of(session, is_direct, is_read_committed, session_settings or {})
        return PooledConnection.taking_over(connection, baseline, is_async=is_async)

    async def log_in(self, connect: Callable[..., Any]) -> Any:
        """Call a driver's `connect` with libpq's parameters."""
        while True:
            tried = self._parameters
            try:
                return await maybe_await(connect(**tried))
            except Exception as error:
                if says_full(error):
                    raise ServerFull(str(error)) from None
                if not is_transient(error) and self._follows_settings:
                    self._read_credentials()
                if self._parameters == tried:
                    raise

    def _read_credentials(self) -> None:
        """Take a rotated user and password from the settings, if they still name this server."""
        with suppress(SettingsError):  # the file is being written; the refusal is the news
            if url := settings.read_again().postgres.url:
                latest = parameters(url.get_secret_value())
                blank = {"user": None, "password": None}
                if latest | blank == self._parameters | blank:
                    self._parameters = latest


def says_full(error: BaseException) -> bool:
    return is_database_error(error) and bool(_FULL.search(str(error)))


def configured_url() -> str:
    url = settings.current().postgres.url
    if url is None:
        raise SettingsError(
            "[postgres] url is not set; set it in settings.toml or as RESILIENCE_POSTGRES__URL"
        )
    return url.get_secret_value()


def parameters(url: str) -> dict[str, Any]:
    """libpq's parameters for `url`. Those that it or libpq's own variables name win over ours."""
    try:
        given = conninfo_to_dict(url and for_libpq(url))
    except (ProgrammingError, UnicodeError) as error:  # libpq quotes the URL, password and all
        if unknown := re.search(r'invalid URI query parameter: "([a-z_]+)"', str(error)):
            raise SettingsError(
                f"the PostgreSQL URL has an unknown parameter, {unknown[1]}"
            ) from None
        raise SettingsError(
            "the PostgreSQL URL can't be read; check the names of its parameters, "
            "and percent-encode any special character in its password"
        ) from None
    except ValueError as error:
        raise SettingsError(f"the PostgreSQL URL {error}") from None
    hosts = str(given.get("host") or os.environ.get("PGHOST"))
    ours = _DEFAULTS | ({"target_session_attrs": "read-write"} if "," in hosts else {})
    return {k: v for k, v in ours.items() if not os.environ.get(_VARIABLES.get(k, ""))} | given


async def is_read_only(session: RawConnection) -> bool:
    """A standby answers a ping as well as a primary does."""
    return await session.fetch_value("SHOW transaction_read_only", ANSWER_TIMEOUT) == "on"
