"""Errors as `application/problem+json` (RFC 9457)."""

import hmac
from collections.abc import Mapping
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

import structlog
from fastapi.responses import JSONResponse
from psycopg import OperationalError
from starlette.datastructures import Headers

from resilience import settings
from resilience._internal.credentials import hide_secrets
from resilience.errors import (
    InvalidInput,
    JobConflict,
    JobNotFound,
    SettingsError,
    SetupError,
    UnreadablePayload,
)
from resilience.policy.faults import is_transient
from resilience.telemetry.redaction import Redacted

MEDIA_TYPE = "application/problem+json"

log = structlog.get_logger("resilience")


class Problem(Exception):
    """An error that is answered as RFC 9457 problem details."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status, self.detail, self.headers = status, detail, headers

    def response(self) -> JSONResponse:
        body = {
            "type": "about:blank",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "detail": self.detail,
        }
        return JSONResponse(body, self.status, self.headers, MEDIA_TYPE)


def problem_of(error: Exception) -> Problem:
    """What the caller is told. A fault on our side is logged instead of shown."""
    match error:
        case Problem():
            return error
        case JobNotFound():
            return Problem(404, "there is no such job")
        case JobConflict():
            return Problem(409, str(error))
        case InvalidInput():
            return Problem(422, str(error))
        case UnreadablePayload():
            return Problem(500, str(error))
    failure = Redacted.of(error)
    fields = {"error_type": failure.type}
    # The message of any other error may quote the job's input.
    if isinstance(error, OperationalError | SettingsError | SetupError):
        fields["error"] = failure.message
    if is_transient(error):
        log.warning("api.unavailable", **fields)
        return Problem(503, "jobs can't be reached just now; try again", {"Retry-After": "2"})
    log.error("api.failed", **fields, traceback=hide_secrets(failure.stack()))
    return Problem(500, "the request failed; the server's log has the cause")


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
