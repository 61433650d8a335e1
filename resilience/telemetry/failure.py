"""An error's description that is safe to log, store and show."""

import traceback
from dataclasses import dataclass
from types import TracebackType

from resilience.credentials import hide_secrets
from resilience.telemetry.redaction import LONGEST_MESSAGE, redact, searchable

LONGEST_CHAIN = 6


@dataclass(frozen=True)
class Redacted:
    type: str
    message: str
    traceback: TracebackType | None
    cause: "Redacted | None"

    @classmethod
    def of(cls, error: BaseException, arguments: object = (), depth: int = 1) -> "Redacted":
        arguments = searchable(arguments)
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if isinstance(error, BaseExceptionGroup):
            cause = error.exceptions[0]
        inner = cls.of(cause, arguments, depth + 1) if cause and depth < LONGEST_CHAIN else None
        message = _message(error, arguments)
        if inner and isinstance(error, BaseExceptionGroup):  # whose own message says nothing
            message = f"{message}: {inner.type}: {inner.message}"[:LONGEST_MESSAGE]
        return cls(type(error).__name__, message, error.__traceback__, inner)

    def stack(self) -> str:
        return "".join(traceback.format_tb(self.traceback))

    def render(self) -> str:
        """A traceback as text. Loggers get this and never the error, whose frames hold arguments."""
        before = f"{self.cause.render()}\n\nwhich led to:\n\n" if self.cause else ""
        stack = hide_secrets(self.stack())
        return f"{before}Traceback (most recent call last):\n{stack}{self.type}: {self.message}"


def _message(error: BaseException, arguments: object) -> str:
    try:
        return redact(str(error), arguments, error)
    except Exception:  # a broken __str__ or argument must not hide the job's own error
        return "(the message could not be shown)"
