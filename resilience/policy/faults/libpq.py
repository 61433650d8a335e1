"""Read libpq's messages, which have no SQLSTATE at connect time or on a cut connection."""

import re
from collections import defaultdict

_NEXT_FAILURE = re.compile(
    r"\n(?=- host: |connection to server |could not (?:translate host name|connect to server))"
)
_ALL_FAILURES = "\nMultiple connection attempts failed. All failures were:\n"
_HOST = re.compile(r"""(?:- host: |connection to server at )(\S+) (?:\S+ )?port:? (\S+)""")
_HEADING = re.compile(
    r"(?:- host: .*?, hostaddr: \S+: )?"  # psycopg's list of attempts
    r"(?:connection (?:failed|is bad): )?"
    r'(?:connection to server .*?(?:, port \d+|") failed: )?'
)
# From the first quote to the last, since quotes inside a name are not escaped.
_NAMES = re.compile(r"""(["'])(?:.*\1|.*)""")

_LOGIN_DENIED = (
    "authentication failed",
    "authentication method requirement",
    "channel binding",
    "is not permitted to log in",
    "no password supplied",
    "no such (?:database|user)",  # PgBouncer
    "permission denied",
    r"pg_hba\.conf",
    '"" does not exist',
)
_BAD_SETTING = (
    r"could not match \d+",
    "definition of service",
    r"invalid (?:\S+ value|value for|port number|command-line argument)",
    "service file",
    'socket path "" is too long',
    "unrecognized configuration parameter",
    "unsupported startup parameter",
    "weak sslmode",
)
_BAD_TLS = (
    "alert unknown ca",
    "certificate",
    "does not support SSL",
    "private key file",
    "wrong version number",
)
_MISUSE = (
    "another command is already in progress",
    "number of parameters must be",
    "too many open files",
)
_PERMANENT = re.compile(
    "|".join((*_LOGIN_DENIED, *_BAD_SETTING, *_BAD_TLS, *_MISUSE)), re.IGNORECASE
)

_CUT_CONNECTION = (
    "could not receive data from server",
    "could not send data to server",
    "server closed the connection unexpectedly",
    "SSL connection has been closed",
    "SSL error: unexpected eof",
    "SSL SYSCALL error",
)


def may_pass(text: str) -> bool:
    """Whether any host failed for a reason that isn't known to be permanent.

    Unknown words get the benefit of the doubt, because servers translate their messages.
    """
    reasons_by_host: defaultdict[object, list[str]] = defaultdict(list)
    for failure in _NEXT_FAILURE.split(text.rpartition(_ALL_FAILURES)[2]):
        host = _HOST.match(failure)
        reasons_by_host[host.groups() if host else failure].append(_reason(failure))
    return any(map(_host_may_pass, reasons_by_host.values()))


def is_cut_connection(text: str) -> bool:
    return text.startswith(_CUT_CONNECTION)


def _host_may_pass(reasons: list[str]) -> bool:
    # "localhost" often refuses on ::1 before the server answers on 127.0.0.1.
    answers = [reason for reason in reasons if reason.startswith("FATAL:")]
    return any(not _PERMANENT.search(reason) for reason in answers or reasons)


def _reason(failure: str) -> str:
    """Why one host failed, without the names that users chose."""
    first_line = failure.partition("\n")[0]
    return _NAMES.sub('""', _HEADING.sub("", first_line, count=1))
