"""Reports work that has failed for good to Sentry, if the application has set Sentry up.

No exception leaves a worker, so none of Sentry's own integrations would see it.
"""

import sys
from contextlib import suppress
from typing import Any

from resilience.credentials import hide_secrets
from resilience.telemetry.failure import Redacted


def capture(error: BaseException, redacted: Redacted, **tags: object) -> None:
    """Send the error's real type and stack, with its redacted message and no local variable."""
    if (sentry := sys.modules.get("sentry_sdk")) is None:
        return
    with suppress(Exception):  # a broken reporter must not hide the job's own error
        if not sentry.get_client().is_active():
            return
        event, hint = sentry.utils.event_from_exception(
            error, sentry.get_client().options, {"type": "resilience", "handled": False}
        )
        _redact(event["exception"]["values"], redacted)
        sentry.capture_event(event | {"tags": {k: v for k, v in tags.items() if v}}, hint)


def _redact(exceptions: list[dict[str, Any]], redacted: Redacted | None) -> None:
    for exception in reversed(exceptions):  # Sentry lists the outermost last
        is_same = redacted is not None and exception["type"].rpartition(".")[2] == redacted.type
        exception["value"] = redacted.message if redacted and is_same else ""
        redacted = redacted.cause if redacted else None
        for frame in exception.get("stacktrace", {}).get("frames", ()):
            frame.pop("vars", None)
            for key in frame.keys() & {"pre_context", "post_context"}:
                frame[key] = [hide_secrets(str(line)) for line in frame[key]]
            frame["context_line"] = hide_secrets(str(frame.get("context_line") or ""))
