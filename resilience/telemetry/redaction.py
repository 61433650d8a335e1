"""Takes secrets and a job's arguments out of text that is about to leave the process."""

import re
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import TracebackType
from typing import get_args

from pydantic import ValidationError
from pydantic_core.core_schema import ErrorType

from resilience._internal.credentials import Span, hide_secrets
from resilience.telemetry.arguments import WORD, Arguments
from resilience.telemetry.wording import own_words

MAX_MESSAGE = 1000

attempt_arguments: ContextVar[object] = ContextVar("attempt_arguments", default=())
"""The arguments of the running job or activity. Whatever it calls may have them in its errors."""

DISCREET_ERRORS = set(get_args(ErrorType)) - {
    "assertion_error",
    "bytes_invalid_encoding",
    "union_tag_invalid",
    "uuid_parsing",
    "value_error",
}
"""The types of pydantic error whose message never quotes the input."""

# Where PostgreSQL, SQLAlchemy and pydantic go on to quote rows, statements and inputs.
_QUOTED_DATA = re.compile(
    r"(?:\n|\\n)(?:DETAIL:|CONTEXT:|QUERY:|LINE \d+:|\[SQL:|\[parameters:).*"
    r"| \[type=\w+, input_value=[^\n]*",
    re.DOTALL,
)
# Where they and asyncpg quote a value in the middle of a message.
_QUOTED_VALUE = re.compile(
    r'invalid input (?:syntax|value) for [\w ."]{1,80}?: "(.*)"|value "(.*)" is out of range'
    r'|value out of range: "(.*)"|for query argument \$\d+[^:]{0,80}: (.*?)(?: \(|$)'
    r"|'input': (.*?)(?=, '(?:ctx|url)':|$)",
    re.DOTALL,
)


def searchable(arguments: object) -> Arguments:
    """`arguments` and those of the running attempt, ready for any number of calls of `redact`."""
    if isinstance(arguments, Arguments):
        return arguments
    return Arguments(arguments, attempt_arguments.get())


def redact(text: str, arguments: object = (), error: BaseException | None = None) -> str:
    """One printable line of `text`, with no credential and no value found in `arguments`.

    If `text` is the message of `error`, more of its own words can be told apart, and are kept.
    """
    text = _QUOTED_DATA.sub("", text[: 4 * MAX_MESSAGE])
    text = " ".join(hide_secrets(text, _data(text, searchable(arguments), error)).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= MAX_MESSAGE else text[:MAX_MESSAGE] + "…"


def _data(text: str, arguments: Arguments, error: BaseException | None) -> Iterator[Span]:
    yield from (match.span(match.lastindex or 0) for match in _QUOTED_VALUE.finditer(text))
    found = set(arguments.find(text))
    if isinstance(error, ValidationError):  # whose validators may quote what they were given
        found.update(Arguments([each["input"] for each in error.errors()[:20]]).find(text))
    if not found:
        return
    foreign = list(text)
    for start, end in own_words(text, error):
        foreign[start:end] = " " * (end - start)
    rest = "".join(foreign)
    for start, end in found:
        if WORD.search(rest, start, end) or not WORD.search(text, start, end):
            yield start, end


def describe_error(error: ValueError, value: object) -> str:
    """Why `value` was refused, without any of it. A user's validator may quote it."""
    arguments = searchable(value)
    if not isinstance(error, ValidationError):
        return redact(str(error), arguments, error)
    problems = []
    for problem in error.errors(include_input=False, include_url=False)[:5]:
        raised = problem.get("ctx", {}).get("error")
        cause = raised if isinstance(raised, BaseException) else None
        place = redact(".".join(map(str, problem["loc"])), arguments)
        is_pydantics_own = problem["type"] in DISCREET_ERRORS
        reason = problem["msg"] if is_pydantics_own else redact(problem["msg"], arguments, cause)
        problems.append(f"{place}: {reason}" if place else reason)
    return "; ".join(problems)


MAX_CHAIN = 6


@dataclass(frozen=True)
class Redacted:
    """An error and its causes, with no secret or argument in their messages."""

    type: str
    message: str
    traceback: TracebackType | None
    cause: Redacted | None

    @classmethod
    def of(cls, error: BaseException, arguments: object = (), depth: int = 1) -> Redacted:
        arguments = searchable(arguments)
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if isinstance(error, BaseExceptionGroup):
            cause = error.exceptions[0]
        inner = cls.of(cause, arguments, depth + 1) if cause and depth < MAX_CHAIN else None
        message = _message(error, arguments)
        if inner and isinstance(error, BaseExceptionGroup):  # whose own message says nothing
            message = f"{message}: {inner.type}: {inner.message}"[:MAX_MESSAGE]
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
