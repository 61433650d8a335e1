"""The input of a job that has several parameters: a mapping from their names to their values."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NotRequired, TypedDict, cast

from pydantic import ValidationError, with_config
from pydantic_core import from_json

from resilience._internal.codec import LOSSLESS, Codec, codec_for
from resilience._internal.codec.identity import canonical
from resilience._internal.codec.records import fields_of, is_record, types_in
from resilience.attempts.templates import NamedArguments
from resilience.policy.values import suggest

SEVERAL = "*"
"""Stands for the name of the input's parameter, where there are several."""
ALONE = " \t \t"
"""Whitespace before the JSON of a job's one input, where that could later be misread as several."""


def marked_if_ambiguous(json: str, parameter: str) -> str:
    """`{"data": 1}` for `def hook(data)` must still mean that once `hook` has a second parameter."""
    if f'"{parameter}"' in json and not json.startswith(ALONE):
        with suppress(ValueError):
            if isinstance(value := from_json(json), dict) and parameter in value:
                return ALONE + json
    return json


class Arguments(Codec):
    """Reads the arguments that were given. Python fills in the defaults when the job is called.

    If all but the first have defaults, it also reads the first one's value alone. Jobs hold such an
    input if they were started before the others were added.
    """

    def __init__(self, job: str, types: dict[str, Any], defaults: dict[str, Any]) -> None:
        self.types, self._defaults = types, defaults
        fields = {k: NotRequired[kind] if k in defaults else kind for k, kind in types.items()}
        name = "".join(filter(str.isalnum, job.title())) + "Arguments"
        mapping = cast(Any, TypedDict)(name, fields)
        super().__init__(with_config({**LOSSLESS, "extra": "forbid"})(mapping), config=None)
        self._first, *others = types
        self._alone = codec_for(types[self._first]) if defaults.keys() >= {*others} else None

    def with_defaults(self, given: Mapping[str, Any]) -> NamedArguments:
        return NamedArguments({**given, **{k: given.get(k, v) for k, v in self._defaults.items()}})

    def encode_as_given(self, value: object) -> str:
        if not isinstance(value, Mapping):
            value = {self._first: value} if self._alone else value
        elif unknown := [name for name in value if name not in self.types]:
            if self._alone and (self._first not in value or self._has_field_of_its_own_name()):
                with suppress(ValueError):
                    return super().encode_as_given({self._first: value})
            hint = f', or send its first argument as {{"{self._first}": …}}' if self._alone else ""
            raise ValueError(
                f"the job has no parameter {unknown[0]}; "
                + suggest(str(unknown[0]), self.types).rstrip("?")
                + hint
            )
        return super().encode_as_given(value)

    def decode(self, text: str | bytes) -> Any:
        return self._read(text)[0]

    def identity(self, text: str) -> str:
        """It leaves out each argument that has its default, so adding one changes nothing."""
        given, is_alone = self._read(text)
        if self._alone and is_alone:
            return self._alone.identity(text)
        if (whole := super().identity(text)) != canonical(given, self.annotation):
            return whole  # it leaves out a generated default
        texts = {name: canonical(value, self.types[name]) for name, value in given.items()}
        for name, default in self._defaults.items():
            if name == self._first:
                texts.setdefault(name, canonical(default, self.types[name]))
            elif texts.get(name) == canonical(default, self.types[name]):
                del texts[name]
        return texts[self._first] if len(texts) == 1 else repr(sorted(texts.items()))

    def _read(self, text: str | bytes) -> tuple[dict[str, Any], bool]:
        """The arguments, and whether the text was the first one alone."""
        if self._alone and text[: len(ALONE)] in (ALONE, ALONE.encode()):
            return {self._first: self._alone.decode(text)}, True
        try:
            return super().decode(text), False
        except ValidationError as error:
            if self._alone is None or error.errors()[0]["type"] == "json_invalid":
                raise
            refusal, given = error, from_json(text)
        names_it = isinstance(given, dict) and self._first in given
        takes_fields = any(map(is_record, types_in(self._alone.annotation, through_fields=False)))
        if names_it and not (takes_fields and self._has_field_of_its_own_name()):
            raise refusal
        try:
            return {self._first: self._alone.decode(text)}, True
        except ValidationError:
            if names_it or (isinstance(given, dict) and not takes_fields):
                raise refusal from None
            raise

    def _has_field_of_its_own_name(self) -> bool:
        """As in `email: Email`, where an `Email` has the field `email`."""
        kinds = filter(is_record, types_in(self.types[self._first], through_fields=False))
        return any(field.name == self._first for kind in kinds for field in fields_of(kind))
