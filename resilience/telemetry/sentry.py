"""Reports work that has failed for good to Sentry, if the application has set Sentry up.

No exception leaves a worker, so none of Sentry's own integrations would see it.
"""

import sys
from contextlib import suppress
from typing import Any

from resilience._internal.credentials import hide_secrets
from resilience.telemetry.redaction import Redacted


def capture(error: BaseException, redacted: Redacted, **tags: object) -> None:
    """Send the error's real type and stack, with its redacted message and no local variable."""
    if (sentry := sys.modules.get("sentry_sdk")) is None:
        return

    def without_arguments(event: dict[str, Any], _: object) -> dict[str, Any]:
        _redact(event["exception"]["values"], redacted)
        return event

    # A broken reporter must not hide the job's own error.
    with suppress(Exception), sentry.new_scope() as scope:
        scope.add_event_processor(without_arguments)
        scope.set_tags({name: value for name, value in tags.items() if value})
        scope.capture_exception(error)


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
