"""Typed values to JSON and back, unchanged or not at all."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self, Union, get_args, get_origin

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from resilience._internal.annotations import resolve
from resilience._internal.codec.comparison import difference
from resilience._internal.codec.identity import canonical
from resilience._internal.codec.records import fields_of, is_record, types_in, unset_nones

LOSSLESS = ConfigDict(
    ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
)
_LONG_NUMBER = re.compile(r"\d[\d.]{15}")
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?\d++\.\d++(?:[eE][-+]?\d+)?)|\d+')


class Changed(ValueError):
    """A value would not be read back as it was given. The message names the field."""


class Codec:
    """Writes and reads the values of one annotation."""

    def __init__(self, annotation: Any, config: ConfigDict | None = LOSSLESS) -> None:
        self.annotation = annotation
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=config)
        except PydanticUserError:  # a model or a dataclass brings its own configuration
            self.adapter = TypeAdapter(annotation)

    def checked(self) -> Self:
        """Raises `NameError` now for a type in it that isn't defined, and not at its first value."""
        self.adapter.rebuild(raise_errors=True)
        return self

    def encode(self, value: object) -> str:
        """JSON that `decode` turns back into `value`. Raises `ValueError` if there is none.

        A value that is not of the annotation's type stands for what validation makes of it, as a
        dict does for a model.
        """
        if isinstance(value, Iterator):
            value = list(value)
        try:
            return self._checked(self.dump(value), value)
        except ValueError as first:
            # Aliases may differ between writing and reading, and a model writes infinity as null.
            try:
                plain = self.adapter.dump_python(value, mode="json", **_BY_NAME)
                return self._checked(to_json(plain, inf_nan_mode="constants"), value)
            except ValueError:
                raise first from None

    def encode_as_given(self, value: object) -> str:
        """Like `encode`, but a None that a model was not given stays unset, as a PATCH needs."""
        if self._has_records and (unset := unset_nones(value)):
            with suppress(ValueError):
                data = self.adapter.dump_json(
                    value, exclude=unset, by_alias=True, round_trip=True, warnings=False
                )
                return self._checked(data, value)
        return self.encode(value)

    def dump(self, value: object) -> bytes:
        """With no check that it can be read back."""
        return self.adapter.dump_json(value, by_alias=True, round_trip=True, warnings=False)

    def decode(self, text: str | bytes) -> Any:
        if self._has_decimals:  # pydantic reads a JSON number as a float first, which loses digits
            json = text if isinstance(text, str) else text.decode()
            if _LONG_NUMBER.search(json):
                with suppress(ValidationError):
                    quoted = _STRING_OR_NUMBER.sub(_quote_if_long, json)
                    return self.adapter.validate_json(quoted, by_alias=True, by_name=True)
        return self.adapter.validate_json(text, by_alias=True, by_name=True)

    @functools.cached_property
    def _has_decimals(self) -> bool:
        """Whether it has some, and no place in which a quoted number would stay a string."""
        kinds = list(types_in(self.annotation))
        is_loose = any(
            kind is Any
            or (
                get_origin(kind) is Union
                and str in get_args(kind)
                and {float, Decimal} & set(get_args(kind))
            )
            for kind in kinds
        )
        return any(kind is Decimal for kind in kinds) and not is_loose

    def validate(self, value: object) -> Any:
        """The value of the annotation's type that `value` stands for."""
        valid = self.adapter.validate_python(value, by_alias=True, by_name=True)
        if type(valid) is tuple and Sequence in types_in(self.annotation, through_fields=False):
            return list(valid)
        return valid

    def identity(self, text: str) -> str:
        """Text that is the same for all JSON that stands for equal values."""
        first = canonical(self.decode(text), self.annotation)
        if first != text and self._has_records and first != self._canonical_again(text):
            return canonical(from_json(text))  # a generated default is no part of what was sent
        return first

    def with_generated_defaults(self, text: str) -> str | None:
        """`text` filled in, if it leaves out a default that can differ at each reading."""
        if not self._has_records or (filled := self.dump(self.decode(text))) == text.encode():
            return None
        value = self.decode(text)
        differs = canonical(value, self.annotation) != self._canonical_again(text)
        may_differ = self._has_factories and len(filled) != len(text.encode())
        return self.encode(self.decode(text)) if differs or may_differ else None

    def _canonical_again(self, text: str) -> str:
        return canonical(self.decode(text), self.annotation)

    @functools.cached_property
    def _has_records(self) -> bool:
        return any(map(is_record, types_in(self.annotation)))

    @functools.cached_property
    def _has_factories(self) -> bool:
        """Whether some default comes from a function, as today's date does."""
        records = filter(is_record, types_in(self.annotation))
        factories = (field.factory for record in records for field in fields_of(record))
        return any(factory and not isinstance(factory, type) for factory in factories)

    def _checked(self, data: bytes, value: object) -> str:
        read = self.decode(data)
        found = difference(value, read, _coerce)
        if found and not self._stands_for(value, data, read):
            raise Changed(str(found))
        return data.decode()

    def _stands_for(self, value: object, data: bytes, read: object) -> bool:
        """Whether `value` is a way to write `read`, such as a dict for a model."""
        if difference(value, from_json(data), _coerce) is None:
            return not self._is_valid_as_it_is(value)
        try:
            meant = self.validate(value)
        except ValidationError:
            return False
        if found := difference(meant, self.decode(data), _coerce):
            # A generated default differs at each reading, and is no part of `value`.
            if found == difference(self.decode(data), self.decode(data), _coerce):
                return not is_record(type(value))
            raise Changed(str(found))
        return True

    def _is_valid_as_it_is(self, value: object) -> bool:
        try:
            meant = self.adapter.validate_python(value, strict=True)
        except ValidationError:
            return False
        return difference(value, meant, _coerce) is None


_BY_NAME: dict[str, Any] = {"by_alias": False, "round_trip": True, "warnings": False}


class PlainCodec(Codec):
    """For a value whose reader asks for plain JSON values, or has types that we don't know."""

    def __init__(self) -> None:
        super().__init__(Any)

    def encode(self, value: object) -> str:
        """JSON for `value`, unless it would lose something that no reader could restore."""
        if isinstance(value, Iterator):
            value = list(value)
        if is_record(type(value)):
            try:
                return codec_for(type(value)).encode(value)
            except PydanticUserError:  # a dataclass whose annotations pydantic can't read
                pass
        data = self.dump(value)
        _check_parts(value, from_json(data))
        return data.decode()


def _check_parts(value: object, written: Any) -> None:
    if hasattr(value, "get_secret_value"):
        raise Changed("it holds a secret, which JSON would turn into asterisks")
    if is_record(type(value)):
        if from_json(PLAIN.encode(value)) != written:
            raise Changed(f"a field of the {type(value).__name__} in it would arrive changed")
    elif isinstance(value, dict | frozendict):
        if len(value) != len(written):
            raise Changed("it has two keys that JSON spells alike")
        for pair in zip(value.values(), written.values(), strict=True):
            _check_parts(*pair)
    elif isinstance(value, list | tuple | set | frozenset):
        for pair in zip(value, written, strict=True):
            _check_parts(*pair)


PLAIN = PlainCodec()


def _quote_if_long(token: re.Match[str]) -> str:
    number = token[1]
    return f'"{number}"' if number and Decimal(repr(float(number))) != Decimal(number) else token[0]


def _coerce(value: object, annotation: Any) -> Any:
    try:
        return codec_for(annotation).validate(value)
    except PydanticUserError as error:
        raise ValueError("pydantic does not know the type") from error


@functools.lru_cache(maxsize=1024)
def _cached(annotation: Any) -> Codec:
    return Codec(annotation)


def codec_for(annotation: Any) -> Codec:
    try:
        hash(annotation)
    except TypeError:
        return Codec(annotation)
    return _cached(annotation)


def result_codec(function: Callable[..., Any], signature: inspect.Signature) -> Codec:
    """For what `function` returns. With no annotation, that is read as plain JSON values."""
    annotation = signature.return_annotation
    if annotation is inspect.Signature.empty:
        return PLAIN
    return codec_for(resolve(annotation, function)).checked()
