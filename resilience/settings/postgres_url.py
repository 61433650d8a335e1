"""A PostgreSQL URL as applications write it, turned into the form that libpq reads."""

import re
from urllib.parse import unquote

_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<login>[^@/]*)@)?(?P<hosts>[^/?]*)(?P<path>[^?]*)"
    r"(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_HOST = re.compile(r"(\[[^\]]*\]|[^:@\[\]]*)(?::([0-9]*))?")
# Options of SQLAlchemy's asyncpg dialect, which say nothing about the server.
_DRIVER_OPTIONS = {
    "async_fallback",
    "command_timeout",
    "max_cacheable_statement_size",
    "max_cached_statement_lifetime",
    "prepared_statement_cache_size",
    "statement_cache_size",
}
_SSL_MODES = {"true": "require", "false": "disable"}


def for_libpq(url: str) -> str:
    """Accept libpq's own forms and SQLAlchemy's. The `ValueError` never quotes the URL."""
    url = url.strip()
    if re.match(r"\w+\s*=", url):
        return url
    if not (parts := _URL.fullmatch(url.replace(" ", "%20"))):
        raise ValueError("should look like postgresql://user:password@host:5432/database")
    # libpq would take a piece of such a password for the host, port or database, and quote it.
    hosts = parts["hosts"].split(",")
    if "@" in parts["path"] or not all(map(_HOST.fullmatch, hosts)):
        raise ValueError(
            "has a host, port or database that can't be read; "
            "in a user name or password, write @ as %40 and / as %2F"
        )
    login = "" if parts["login"] is None else f"{parts['login']}@"
    query = _query(parts["query"] or "")
    return f"postgresql://{login}{parts['hosts']}{parts['path']}" + (f"?{query}" if query else "")


def _query(query: str) -> str:
    pairs, hosts = [], []
    for pair in filter(None, query.split("&")):
        key, _, value = pair.partition("=")
        if key == "host":
            hosts.append(value)
        elif key == "ssl":  # asyncpg's name for it
            pairs.append(f"sslmode={_SSL_MODES.get(value.lower(), value)}")
        elif key not in _DRIVER_OPTIONS:
            # SQLAlchemy writes a space as +, and leaves = as it is. A password's + is a plus.
            value = value.replace("+", "%20") if key in ("options", "application_name") else value
            pairs.append(f"{key}={value.replace('=', '%3D')}")
    # SQLAlchemy writes several hosts as host=a:5432&host=b:5432.
    addresses = [re.fullmatch(r"([^:/]+):([0-9]+)", unquote(host)) for host in hosts]
    if hosts:
        names = (found[1] if found else host for found, host in zip(addresses, hosts, strict=True))
        pairs.append(f"host={','.join(names)}")
    if any(addresses):
        pairs.append(f"port={','.join(found[2] if found else '' for found in addresses)}")
    return "&".join(pairs)
