"""Errors as `application/problem+json` (RFC 9457)."""

from collections.abc import Mapping
from http import HTTPStatus

import structlog
from fastapi.responses import JSONResponse
from psycopg import OperationalError

from resilience.credentials import hide_secrets
from resilience.errors import (
    InvalidInput,
    JobConflict,
    JobNotFound,
    SettingsError,
    SetupError,
    UnreadablePayload,
)
from resilience.policy.faults import is_transient
from resilience.telemetry.failure import Redacted

MEDIA_TYPE = "application/problem+json"

log = structlog.get_logger("resilience")


class Problem(Exception):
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
