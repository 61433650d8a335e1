"""Keys made from the work's input, such as `"customer:{customer_id}"`, for `exclusive` and `uses`."""

import re
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import datetime
from decimal import Decimal
from enum import Enum
from inspect import isroutine
from typing import Any, get_args, get_origin

from resilience._internal.annotations import underlying
from resilience._internal.codec.identity import canonical, in_utc, number
from resilience._internal.codec.records import extra_items_of, fields_of, is_record
from resilience.errors import InvalidInput
from resilience.policy.values import suggest

_FIELD = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_MISSING = sentinel("_MISSING")


class KeyTemplate:
    """A field is a dotted path into the input. The input parameter's name stands for all of it."""

    def __init__(self, text: str, parameter: str | None, option: str = "exclusive") -> None:
        self.text, self._parameter, self.option = text, parameter, option
        if not text.strip() or {"{", "}"} & set(_FIELD.sub("", text)):
            raise ValueError(f'{option}={text!r} should look like "customer:{{customer_id}}"')
        if parameter is None and _FIELD.search(text):
            raise ValueError(f"{option}={text!r} names a field, but the work takes no input")

    @property
    def roots(self) -> list[str]:
        """The first name of each field."""
        return [path.partition(".")[0] for path in _FIELD.findall(self.text)]

    def check(self, annotation: Any) -> None:
        """Refuse a field that the input's type can't have."""
        for path in _FIELD.findall(self.text):
            kind = annotation
            for index, name in enumerate(path.split(".")):
                if (parts := _parts_of(kind)) is None:
                    break
                is_whole = index == 0 and name == self._parameter
                if not (is_whole or name in parts):
                    known = [*parts, *([self._parameter or ""] * (index == 0))]
                    raise ValueError(
                        f"{self.option} names no field of the input; {suggest(name, known)}"
                    )
                kind = (
                    parts.get(name, kind) if not is_whole or is_record(underlying(kind)) else kind
                )

    def render(self, value: object, spell: Callable[[object], str] | None = None) -> str:
        """The key for an input. Equal values give one key, unless they are to be spelled otherwise."""
        return _FIELD.sub(
            lambda found: (spell or _format)(self._look_up(found[1], value)), self.text
        )

    def _look_up(self, path: str, value: Any) -> Any:
        for index, name in enumerate(path.split(".")):
            is_whole = index == 0 and name == self._parameter
            if isinstance(value, Mapping):
                part = value.get(name, _MISSING)
            elif is_whole and not fields_of(
                value.__class__
            ):  # `{day}` is the date, and not its day
                part = _MISSING
            else:
                part = getattr(value, name, _MISSING)
            if part is not _MISSING and not isroutine(part):
                value = part
            elif not is_whole:
                raise InvalidInput(f"the input has no {path}, which {self.option} needs")
        return value


def _parts_of(annotation: Any) -> dict[str, Any] | None:
    """The names that a key can use in a value of this type, with their types. None if unknown."""
    try:
        annotation = underlying(annotation)
    except NameError:
        return None
    members = [kind for kind in get_args(annotation) if kind is not type(None)]
    if type(None) in get_args(annotation) and len(members) == 1:
        return _parts_of(members[0])
    kind = get_origin(annotation) or annotation
    if (
        not isinstance(kind, type)
        or kind in (Any, object)
        or kind.__module__ in ("types", "typing")
    ):
        return None
    fields = {field.name: field.annotation for field in fields_of(kind)}
    if issubclass(kind, Mapping):
        return None if extra_items_of(kind) else fields or None
    if getattr(kind, "model_config", {}).get("extra") == "allow":
        return None
    return dict.fromkeys(_attributes(kind), Any) | fields


def _attributes(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            is_method = callable(member) or isinstance(member, classmethod)
            if not (is_method or name.startswith(("_", "model_"))):
                yield name
    if hasattr(kind, "__members__"):
        yield from ("name", "value")


def _format(value: object) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Decimal | float):
        return number(value)
    if isinstance(value, datetime):
        return str(in_utc(value))
    is_composite = isinstance(value, Mapping | Set | list | tuple) or is_record(type(value))
    has_no_text = type(value).__str__ is object.__str__ and type(value).__repr__ is object.__repr__
    return canonical(value) if is_composite or has_no_text else str(value)


class NamedArguments(dict[str, Any]):
    """A call's arguments as one input. A name that is no parameter's is a field of an argument."""

    def get(self, name: str, default: Any = None) -> Any:
        if name in self:
            return self[name]
        for value in self.values():
            part = (
                value.get(name, default)
                if isinstance(value, Mapping)
                else getattr(value, name, default)
            )
            if part is not default and not isroutine(part):
                return part
        return default


def check_for_parameters(template: KeyTemplate, annotations: Mapping[str, Any]) -> None:
    """Refuse a field that no parameter, and no field of one, can fill."""
    parts = [_parts_of(annotation) for annotation in annotations.values()]
    known = [*annotations, *(name for each in parts for name in each or ())]
    for root in template.roots:
        if root not in known and None not in parts:
            hint = suggest(root, known)
            raise ValueError(f"{template.option} names no parameter or field of one; {hint}")
