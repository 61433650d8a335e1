"""The kinds of value that settings and decorators share, and how a wrong one is explained."""

import json
import pkgutil
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError


class Table(BaseModel):
    """A frozen set of keys, which meets an unknown one with the nearest right name."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: object) -> object:
        if isinstance(given, dict | frozendict) and cls.model_config["extra"] == "forbid":
            for key in given:
                if key not in cls.model_fields:
                    context = {"key": key, "hint": suggest(str(key), cls.model_fields)}
                    raise PydanticCustomError(
                        "unknown_key", "{key} is not a setting; {hint}", context
                    )
        return given


def suggest(name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    if close := get_close_matches(name.lower(), known, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(known)}" if known else "there are none"


def explain(problem: ErrorDetails) -> tuple[tuple[str, ...], str]:
    """The path of the key that pydantic refused, and the words that should follow its name."""
    path = tuple(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "unknown_key":
        return (*path, str(problem["ctx"]["key"])), f"is not a setting; {problem['ctx']['hint']}"
    if problem["type"] in ("model_type", "dict_type"):
        return path, "should be a table"
    if problem["type"] == "missing":
        return path, "is missing"
    return path, re.sub(r"^(Value error,|Input|String) ", "", problem["msg"])


def load(reference: object) -> Any:
    """The object that `"module:name"`, `"module.name"` or a builtin's name stands for."""
    if not isinstance(reference, str):
        return reference
    path = reference.strip()
    try:
        return pkgutil.resolve_name(path if {".", ":"} & set(path) else f"builtins:{path}")
    except Exception as error:
        raise ValueError(
            f'names {path!r}, which can\'t be imported ({error}); write "module:name"'
        ) from None


def _function(reference: object) -> object:
    if not callable(function := load(reference)):
        raise ValueError('should name a function, as "module:function"')
    return function


def _items(value: object) -> object:
    """A list, one item alone, or the environment's `a,b` and `["a", "b"]`."""
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            try:
                return json.loads(value)
            except ValueError, RecursionError:
                raise ValueError('should be a list, such as ["a", "b"] or a,b') from None
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple | set | frozenset) else [value]


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Function = Annotated[Callable[..., Any], BeforeValidator(_function)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Listed = BeforeValidator(_items)
Number = BeforeValidator(_number)
