"""Opens connections that notice a dead server."""

from typing import Any

from psycopg import AsyncConnection, Connection, ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from resilience import settings
from resilience.errors import SettingsError
from resilience.postgres.session import ANSWER_TIMEOUT, Session
from resilience.twins import settle

_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 11_000,
    "client_encoding": "UTF8",
    "fallback_application_name": "resilience",
}
# The server, too, must notice a client that vanished, or its transaction would block the retry.
# Not through a pooler, whose connection this is, nor over what the URL or the role has set.
_SERVER_KEEPALIVES = """
    SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
        ('tcp_keepalives_idle', '5'), ('tcp_keepalives_interval', '2'),
        ('tcp_keepalives_count', '3'), ('tcp_user_timeout', '11000')
    ) AS ours (name, wanted) USING (name) WHERE source = 'default' AND pg_backend_pid() = {0};
    SELECT pg_backend_pid() = {0}
"""


def configured_url() -> str:
    url = settings.current().postgres.url
    if url is None:
        raise SettingsError(
            "[postgres] url is not set; set it in settings.toml or as RESILIENCE_POSTGRES__URL"
        )
    return url.get_secret_value()


def parameters(url: str) -> dict[str, Any]:
    """libpq's parameters for `url`. Those that it names win over ours."""
    try:
        given = conninfo_to_dict(url)
    except (ProgrammingError, UnicodeError):  # libpq's message quotes the URL, password and all
        raise SettingsError(
            "the PostgreSQL URL can't be read; check the names of its parameters, "
            "and percent-encode any special character in its password"
        ) from None
    failover = {"target_session_attrs": "read-write"} if "," in str(given.get("host")) else {}
    return {**_DEFAULTS, **failover, **given}


async def connect(url: str, *, is_async: bool) -> Session:
    kind: Any = AsyncConnection if is_async else Connection
    session = Session(await settle(kind.connect(**parameters(url))))
    try:
        direct = await session.ask(
            _SERVER_KEEPALIVES.format(session.pgconn.backend_pid), ANSWER_TIMEOUT
        )
    except BaseException:
        session.pgconn.finish()
        raise
    if direct != "t":  # many poolers lose a prepared statement between transactions
        session.connection.prepare_threshold = None
    return session


async def is_read_only(session: Session) -> bool:
    """A standby answers a ping as well as a primary does."""
    return await session.ask("SHOW transaction_read_only", ANSWER_TIMEOUT) == "on"
