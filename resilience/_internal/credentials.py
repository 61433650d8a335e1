"""Finds credentials in text."""

import re
from collections.abc import Iterable, Iterator

HIDDEN = "***"
MIN_VALUE_LENGTH = 3

type Span = tuple[int, int]

_NAME = (
    r"pass(?:word|wd|phrase)|pwd|secret|token|(?:api|access|account|private|secret)[_-]?key"
    r"|session[_-]?id"
)
# Words that follow such a name in ordinary messages, as in "invalid token: expired".
_PROSE = r"(?!(?:expired|invalid|is|missing|must|not|required|token)(?:[\s.,;]|$))"
_VALUE = r"""('[^']*'|"[^"]*"|\\"[^"]*"|[^\s,;&]+(?:,[^\s,;&=:]+(?![^\s,;&]))*)"""
_SHAPES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s/:@]*:(\S{0,1000})@",  # a URL's password
        r"://([^\s/:@]+)@",  # a token in its place
        r"\?((?=[\w%.\[\]-]+=)[^\s'\"]+)",  # a URL's query
        rf"\b(?:bearer|authorization['\"]?\s*[:=]\s*['\"]?\w+)\s+{_PROSE}([\w.~+/=-]+)",
        rf"(?:{_NAME})\\?['\"]?\s*[:=]\s*{_PROSE}{_VALUE}",
        rf"--[\w-]{{0,30}}(?:{_NAME})(?:',)? {_PROSE}{_VALUE}",  # a command's option
        rf"\(b?'(?:{_NAME})', b?{_VALUE}",  # a pair
        rf"<(?:{_NAME})>([^<]+)",
        r"\bcookie['\"]?\s*:\s*['\"]?(\w+=[^'\"\n]+)",
        r"header value:? b?('[^']*')",
    )
]
_known: set[str] = set()


class Secret(str):
    """A string that shows as asterisks inside a container, and is hidden wherever we log it."""

    def __init__(self, _: str) -> None:
        if len(self) >= MIN_VALUE_LENGTH:
            _known.add(str(self))

    def __repr__(self) -> str:
        return repr(HIDDEN)


def hide_secrets(text: str, also: Iterable[Span] = ()) -> str:
    """Every span is found before any is hidden, since hiding one word could disguise the next."""
    pieces: list[str] = []
    position = 0
    for start, end in sorted([*also, *_credentials(text)]):
        if start > position or not pieces:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _credentials(text: str) -> Iterator[Span]:
    for shape in _SHAPES:
        yield from (match.span(1) for match in shape.finditer(text))
    for secret in list(_known):
        yield from (match.span() for match in re.finditer(re.escape(secret), text))
