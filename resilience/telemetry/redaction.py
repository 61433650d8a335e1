"""Takes secrets and a job's arguments out of text that is about to leave the process."""

import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import get_args

from pydantic import ValidationError
from pydantic_core.core_schema import ErrorType

from resilience.credentials import Span, hide_secrets
from resilience.telemetry.arguments import WORD, Arguments
from resilience.telemetry.wording import own_words

LONGEST_MESSAGE = 1000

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
    text = _QUOTED_DATA.sub("", text[: 4 * LONGEST_MESSAGE])
    text = " ".join(hide_secrets(text, _data(text, searchable(arguments), error)).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= LONGEST_MESSAGE else text[:LONGEST_MESSAGE] + "…"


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


def describe_refusal(error: ValueError, value: object) -> str:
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
