"""Errors of Temporal's client."""

from resilience.policy.faults.reading import attribute, is_a, message

_TRANSIENT_STATUSES = {"ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}

# The client's own words for a deadline that passed, or a connection that broke during a call.
_VAGUE_STATUSES = {"CANCELLED", "INTERNAL", "UNKNOWN"}
_IN_TRANSIT = ("Timeout expired", "transport error", "operation was canceled", "h2 protocol error")

# Client.connect gives only the text of the Rust core's error.
_PERMANENT_AT_CONNECT = (
    "AlertReceived",
    "InvalidCertificate",
    "InvalidMessage",  # TLS to a plain port
    "PermissionDenied",
    "Unauthenticated",
)


def classify(error: BaseException) -> bool | None:
    if is_a(error, "temporalio.RPCError"):
        status = attribute(error, "status", "name")
        in_transit = status in _VAGUE_STATUSES and message(error).startswith(_IN_TRANSIT)
        return in_transit or status in _TRANSIENT_STATUSES
    if is_a(error, "temporalio.ApplicationError") and attribute(error, "non_retryable"):
        return False
    if type(error) is RuntimeError and (text := message(error)).startswith("Failed client connect"):
        return not any(words in text for words in _PERMANENT_AT_CONNECT)
    return None
