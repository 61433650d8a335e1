"""Tells an error's own words from the data that its message quotes.

An argument may hold "exist" or 503 by chance. Hiding those in "does not exist" or "HTTP 503" would
protect nothing, and would make the error unreadable.
"""

import re
from collections import deque
from collections.abc import Iterator
from http import HTTPStatus
from traceback import walk_tb

from resilience._internal.credentials import Span
from resilience.policy.faults import is_database_error, sqlstate
from resilience.telemetry.arguments import WORD

MAX_FRAMES = 20
MAX_LITERALS = 500

_COMMON = frozenset(
    """
    about access address after again all allowed already and another any are argument attempt
    attribute available bad base been before but call called can cannot certificate client closed
    code column completed connect connection constraint could data database denied did directory
    division does empty end error exceeded exist exists expected expired failed field file for
    found from gateway got had has have host http https index input instance integer internal into
    invalid its key later least limit line list literal lock long lost many may method missing more
    most must name named network none not number object one only open operand operation out past
    peer permission port query ran range reached read refused relation request requests required
    reset response result retries returned row server service should socket status string such
    supported table than that the there this time timed timeout too transaction try type unable
    unavailable unexpected unknown unreachable unsupported url valid validation value was were when
    which while will with within without would write your zero
    """.split()  # noqa: SIM905
)
_STATUS = re.compile(
    r"\b(?:HTTP(?:/[\d.]+)?(?: Error)?|status(?:[ _]code)?|error code|errno)[ :=]+\d{1,3}\b|"
    + "|".join(
        rf"\b{status.value} (?:{re.escape(status.phrase)}|\w+ Error)" for status in HTTPStatus
    ),
    re.IGNORECASE,
)
_PYTHON_TYPE = re.compile(r"'[\w.]+' object")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-+#\d.]*[a-zA-Z]")
_QUOTED = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')""")
# From the first quote to the last, since PostgreSQL does not escape the quotes in a value.
_ALL_QUOTED = re.compile(r"""["'(].*["')]|["'(].*""", re.DOTALL)
_QUOTED_NAME = re.compile(r'\b(?:relation|column|constraint|table|schema|type) "([\w.]+)"')


def own_words(text: str, error: BaseException | None) -> Iterator[Span]:
    """The parts of `text` that would be the same whatever the arguments were."""
    yield from (match.span() for match in _STATUS.finditer(text))
    unquoted = _blank(_QUOTED, text)
    yield from (word.span() for word in WORD.finditer(unquoted) if word[0].lower() in _COMMON)
    if error is None:
        return
    if isinstance(error, AttributeError | TypeError | NameError):
        yield from (match.span() for match in _PYTHON_TYPE.finditer(text))
        if (name := getattr(error, "name", None)) in _names(error):
            yield from (match.span() for match in re.finditer(re.escape(f"'{name}'"), text))
    literals = _literals(error)
    pieces = {piece for literal in literals for piece in _PLACEHOLDER.split(literal)}
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        pieces.add(error.strerror)
    for piece in pieces:
        # A literal of one word may be a value that the code compares an argument with.
        if (start := text.find(piece)) >= 0 and " " in piece:
            yield start, start + len(piece)
    if _is_from_postgres(error):
        words = WORD.finditer(_blank(_ALL_QUOTED, text))
        yield from (word.span() for word in words if word[0].isalpha())
        yield from _sentences_between_names(text)
        in_code = {word for literal in literals if " " in literal for word in literal.split()}
        in_code |= set(re.findall(r"\w+", " ".join(in_code)))
        is_schemas = (sqlstate(error) or "").startswith("23")  # the server found the name itself
        names = _QUOTED_NAME.finditer(text)
        yield from (name.span(1) for name in names if is_schemas or name[1] in in_code)


def _sentences_between_names(text: str) -> Iterator[Span]:
    """If only names are quoted, as in `column "a" of relation "b"`, all the rest is wording."""
    rest = _blank(_QUOTED_NAME, text)
    if not _ALL_QUOTED.search(rest):
        yield from (word.span() for word in WORD.finditer(rest) if word[0].isalpha())


def _blank(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: " " * len(match[0]), text)


def _is_from_postgres(error: BaseException) -> bool:
    """Whether psycopg passes on the server's own message, which quotes each value that it shows."""
    if not (type(error).__module__.startswith("psycopg") and is_database_error(error)):
        return False
    source = getattr(getattr(error, "diag", None), "source_function", None)
    return source is not None and source not in ("exec_stmt_raise", "exec_stmt_assert")


def _names(error: BaseException) -> set[str]:
    """The attributes and globals that the code which raised the error spells out."""
    frames = deque(walk_tb(error.__traceback__), 1)
    return {name for frame, _ in frames for name in frame.f_code.co_names}


def _literals(error: BaseException) -> list[str]:
    """The strings in the source of the functions that the error came through."""
    frames = deque(walk_tb(error.__traceback__), MAX_FRAMES)
    constants = (value for frame, _ in reversed(frames) for value in frame.f_code.co_consts)
    return [value for value in constants if isinstance(value, str)][:MAX_LITERALS]
