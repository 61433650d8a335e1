"""Errors of Temporal's client, and of mail and file servers."""

from resilience.policy.faults.reading import attribute, is_a, kinds, message

_TRANSIENT_STATUSES = {"ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}

# The client's own words for a deadline that passed, or a connection that broke during a call.
_VAGUE_STATUSES = {"CANCELLED", "INTERNAL", "UNKNOWN"}
_IN_TRANSIT = ("Timeout expired", "transport error", "operation was canceled", "h2 protocol error")

# A schedule is a workflow of the server's own, which can be in this state for a while after a crash.
_NOT_READY = "Unable to query workflow due to Workflow Task in failed state"

# Client.connect gives only the text of the Rust core's error.
_PERMANENT_AT_CONNECT = (
    "AlertReceived",
    "InvalidCertificate",
    "InvalidMessage",  # TLS to a plain port
    "PermissionDenied",
    "Unauthenticated",
)


def classify_temporal(error: BaseException) -> bool | None:
    if is_a(error, "temporalio.RPCError"):
        status = attribute(error, "status", "name")
        in_transit = status in _VAGUE_STATUSES and message(error).startswith(_IN_TRANSIT)
        return in_transit or status in _TRANSIENT_STATUSES or message(error).startswith(_NOT_READY)
    if is_a(error, "temporalio.ApplicationError") and attribute(error, "non_retryable"):
        return False
    if type(error) is RuntimeError and (text := message(error)).startswith("Failed client connect"):
        return not any(words in text for words in _PERMANENT_AT_CONNECT)
    return None


def classify_reply(error: BaseException) -> bool | None:
    """In SMTP and FTP, a reply from 400 to 499 means "not now", and any other "never"."""
    if is_a(error, "ftplib.error_temp"):
        return True
    if not any(".SMTP" in kind for kind in kinds(error)):
        return None
    if is_a(error, "smtplib.SMTPServerDisconnected", "aiosmtplib.SMTPServerDisconnected"):
        return "connect() first" not in message(error)
    codes = reply_codes(error)
    return all(code == -1 or 400 <= code < 500 for code in codes) if codes else None


def reply_codes(error: BaseException) -> list[int]:
    """An SMTP server's, one for each recipient. -1 stands for a reply that was cut off."""
    refused = attribute(error, "recipients")
    if isinstance(refused, dict):
        codes = [reply[0] for reply in refused.values()]
    else:
        each = refused if isinstance(refused, list) else [error]
        codes = [attribute(one, "smtp_code") or attribute(one, "code") for one in each]
    return [code for code in codes if isinstance(code, int)]
