"""Who may call: the token's holder, and never a web page from elsewhere."""

import hmac
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from resilience import settings
from resilience.api.problems import Problem


def check_caller(headers: Headers) -> None:
    if _is_cross_origin(headers):
        raise Problem(403, "requests from a page of another origin are refused")
    if token := settings.current().api.token:
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        expected = token.get_secret_value().encode()
        matches = hmac.compare_digest(offered.strip(" ").encode("latin-1"), expected)
        if not (matches and scheme.lower() == "bearer"):
            raise Problem(401, "a valid bearer token is needed", {"WWW-Authenticate": "Bearer"})


def check_host(headers: Headers) -> None:
    """A page whose own name has been pointed at 127.0.0.1 is same-origin; only Host shows it."""
    if not (settings.current().api.token or _is_loopback(headers.get("host", ""))):
        raise Problem(403, "without [api] token, Host should be localhost or a loopback address")


def _is_cross_origin(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", "127.0.0.1") or ip_address(name).is_loopback
    except ValueError:
        return False
