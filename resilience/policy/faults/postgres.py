"""Errors of psycopg 3 and 2, psycopg-pool, asyncpg and SQLAlchemy, and any driver's SQLSTATE."""

import re
from traceback import walk_tb

from resilience.errors import LockLost
from resilience.policy.faults import libpq
from resilience.policy.faults.reading import (
    attribute,
    causes,
    is_a,
    is_from,
    kinds,
    look_up,
    message,
    slot,
)

_CLIENTS = {"psycopg", "psycopg2", "psycopg_pool", "asyncpg", "pg8000", "sqlalchemy"}

_SQLSTATE = re.compile(r"[0-9A-Z]{5}")
_TRANSIENT_SQLSTATES = (
    "08",  # the whole class: connection exception
    "25006",  # read_only_sql_transaction: a standby, after a failover
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout
    "40001",  # serialization_failure
    "40P01",  # deadlock_detected
    "53000",  # insufficient_resources
    "53200",  # out_of_memory
    "53300",  # too_many_connections
    "55P03",  # lock_not_available
    "57014",  # query_canceled, which is also the statement timeout
    "57P01",  # admin_shutdown
    "57P02",  # crash_shutdown
    "57P03",  # cannot_connect_now
    "57P05",  # idle_session_timeout
    "HYT",  # ODBC's timeouts
)

# Too many connections, a lock's timeout, a deadlock, and a connection refused or lost.
_MYSQL = {1040, 1205, 1213, 2002, 2003, 2006, 2013}

_VERDICTS = {
    "asyncpg.ClientConfigurationError": False,
    "asyncpg.OutdatedSchemaCacheError": True,
    "asyncpg.TargetServerAttributeNotMatched": True,
    "psycopg.ConnectionTimeout": True,
    "psycopg.PipelineAborted": False,
    "psycopg_pool.PoolClosed": False,
    "psycopg_pool.PoolTimeout": True,
    "psycopg_pool.TooManyRequests": True,
    "sqlalchemy.DisconnectionError": True,
    "sqlalchemy.PendingRollbackError": False,
    "sqlalchemy.TimeoutError": True,
}


def sqlstate(error: BaseException) -> str | None:
    """The first SQLSTATE among the error and its causes."""
    return next(filter(None, map(_own_sqlstate, causes(error))), None)


def is_database_error(error: BaseException) -> bool:
    """Whether the error or one of its causes came from a PostgreSQL client, or is a lost lock."""
    return any(
        is_from(cause, _CLIENTS) or issubclass(type(cause), LockLost) or _is_asyncpg_os_error(cause)
        for cause in causes(error)
    )


def classify(error: BaseException) -> bool | None:
    number = attribute(error, "errno") or _first_argument(error)
    if type(number) is int and number in _MYSQL and _first_argument(error) is not None:
        return True
    if state := _own_sqlstate(error):
        return state.startswith(_TRANSIENT_SQLSTATES) or (state == "0A000" and _is_stale(error))
    if (verdict := look_up(error, _VERDICTS)) is not None:
        return verdict
    if is_a(error, "sqlalchemy.DBAPIError") and attribute(error, "connection_invalidated"):
        return True
    return _classify_by_text(error)


def _is_stale(error: BaseException) -> bool:
    """Whether asyncpg had cached a statement whose table has changed. It has now forgotten it."""
    return any(is_a(cause, "asyncpg.InvalidCachedStatementError") for cause in causes(error))


def _classify_by_text(error: BaseException) -> bool | None:
    """For the faults that a driver tells apart by their words alone."""
    if is_a(error, "psycopg.OperationalError", "psycopg2.OperationalError"):
        return libpq.may_pass(message(error))
    if is_a(error, "psycopg.DatabaseError", "psycopg2.DatabaseError"):
        return libpq.is_cut_connection(message(error)) or None
    if is_a(error, "asyncpg.InterfaceError", "psycopg2.InterfaceError"):
        return message(error).endswith(("connection is closed", "already closed"))
    if is_a(error, "psycopg2.PoolError"):
        return message(error) == "connection pool exhausted"
    # asyncpg raises this when TLS is required of a server that has none.
    if type(error) is ConnectionError and message(error).endswith("rejected SSL upgrade"):
        return False
    return None


def _own_sqlstate(error: BaseException) -> str | None:
    states = [attribute(error, name) for name in ("sqlstate", "pgcode", "sql_state")]
    if (first := _first_argument(error)) is not None:  # pg8000's fields, or ODBC's state
        states.append(first.get("C") if type(first) is dict else first)
    for state in states:
        if type(state) is str and _SQLSTATE.fullmatch(state):
            return state
    return None


def _first_argument(error: BaseException) -> object:
    """Of a DB-API driver's error."""
    is_a_drivers = any(kind.endswith(".DatabaseError") for kind in kinds(error))
    return next(iter(slot(error, "args")), None) if is_a_drivers else None


def _is_asyncpg_os_error(error: BaseException) -> bool:
    """asyncpg lets the socket's errors through as they are, so only the traceback tells."""
    return issubclass(type(error), OSError) and any(
        frame.f_globals.get("__package__") == "asyncpg"
        for frame, _ in walk_tb(slot(error, "__traceback__"))
    )
