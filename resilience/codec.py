"""Typed values to JSON and back."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

_LOSSLESS = ConfigDict(
    ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
)
MASKED_SECRET = '"**********"'


class Codec:
    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=_LOSSLESS)
        except PydanticUserError:  # a model or a dataclass brings its own configuration
            self.adapter = TypeAdapter(annotation)

    def encode(self, value: object) -> tuple[str, Any]:
        """The JSON, and the value as it will be read back. ValueError if it can't be."""
        data = self.dump(value)
        text, copy = data.decode(), self.decode(data)
        if MASKED_SECRET in text and copy != value:
            raise ValueError("it holds a secret, which JSON would turn into asterisks")
        return text, copy

    def dump(self, value: object) -> bytes:
        """With no check that it can be read back."""
        return self.adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False)

    def decode(self, text: str | bytes) -> Any:
        return self.adapter.validate_json(text, by_alias=True, by_name=True)


def why_not(error: ValueError) -> str:
    """Why a value was refused, without the value."""
    if not isinstance(error, ValidationError):
        return str(error)
    problems = [
        ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"])))
        for problem in error.errors(include_input=False, include_url=False)[:5]
    ]
    return "; ".join(problems)


@functools.lru_cache(maxsize=1024)
def _cached(annotation: Any) -> Codec:
    return Codec(annotation)


def codec_for(annotation: Any) -> Codec:
    try:
        hash(annotation)
    except TypeError:
        return Codec(annotation)
    return _cached(annotation)


def resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    """One of a function's annotations, as a type. The others may name types that aren't imported."""
    if annotation is inspect.Signature.empty:
        return Any
    if isinstance(annotation, type):
        return annotation
    while isinstance(function, functools.partial):
        function = function.func
    names = getattr(inspect.unwrap(function), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"type": annotation})
    return get_type_hints(holder, names, include_extras=True)["type"]


def result_codec(function: Callable[..., Any]) -> Codec:
    return codec_for(resolve(inspect.signature(function).return_annotation, function))
