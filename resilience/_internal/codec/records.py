"""Looks inside pydantic models and dataclasses, which are called records here."""

import dataclasses
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoExtraItems, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined
from typing_extensions import is_typeddict  # which also knows that package's own TypedDict

NO_DEFAULT: Any = PydanticUndefined
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})


@dataclasses.dataclass(frozen=True)
class Field:
    """One field of a record class."""

    name: str
    annotation: Any
    default: Any = NO_DEFAULT
    factory: Callable[..., Any] | None = None


def is_record(kind: object) -> bool:
    return isinstance(kind, type) and (
        issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind)
    )


@lru_cache(maxsize=1024)
def fields_of(kind: Any) -> tuple[Field, ...]:
    """The fields of a record, a TypedDict or a named tuple. Other classes have none."""
    if issubclass(kind, BaseModel):
        return tuple(_from_pydantic(name, info) for name, info in kind.model_fields.items())
    if not (is_record(kind) or is_typeddict(kind) or hasattr(kind, "_fields")):
        return ()
    hints = dict.fromkeys(get_annotations(kind, format=Format.FORWARDREF), Any)
    with suppress(NameError):
        hints = get_type_hints(kind)
    if not dataclasses.is_dataclass(kind):
        return tuple(Field(name, hint) for name, hint in hints.items())
    return tuple(_from_dataclass(f, hints.get(f.name, Any)) for f in dataclasses.fields(kind))


def _from_pydantic(name: str, info: FieldInfo) -> Field:
    return Field(name, info.annotation, info.default, info.default_factory)


def _from_dataclass(field: dataclasses.Field[Any], hint: Any) -> Field:
    if isinstance(field.default, FieldInfo):
        return Field(field.name, hint, field.default.default, field.default.default_factory)
    default = NO_DEFAULT if field.default is dataclasses.MISSING else field.default
    factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
    return Field(field.name, hint, default, factory)


def extra_items_of(kind: type) -> list[Any]:
    """The type of what a TypedDict or a model holds besides its fields, if it names one."""
    with suppress(NameError):
        if issubclass(kind, BaseModel) and kind.model_config.get("extra") == "allow":
            return [get_type_hints(kind).get("__pydantic_extra__")]
        if (own := getattr(kind, "__extra_items__", NoExtraItems)) is not NoExtraItems:
            return [own]
    bases = (get_origin(base) or base for base in getattr(kind, "__orig_bases__", ()))
    return [each for base in filter(is_typeddict, bases) for each in extra_items_of(base)]


def types_in(annotation: Any, *, through_fields: bool = True) -> Iterator[Any]:
    """The annotation and every one inside it, each once."""
    seen: dict[int, object] = {}
    pending = [annotation]
    while pending:
        if id(kind := pending.pop()) in seen:
            continue
        seen[id(kind)] = kind
        yield kind
        pending += get_args(kind)
        if (origin := get_origin(kind)) is not None:
            pending.append(origin)
        elif isinstance(kind, type):
            if through_fields:
                pending += [field.annotation for field in fields_of(kind)] + extra_items_of(kind)
        elif hasattr(kind, "__value__"):  # a `type` statement
            pending.append(kind.__value__)


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The fields of a record or the items of a container, each with its name, key or index."""
    if is_record(kind := value.__class__):
        return ((field.name, getattr(value, field.name, None)) for field in fields_of(kind))
    if isinstance(value, dict | frozendict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple | set | frozenset) else ()


def unset_nones(value: object) -> dict[Any, Any]:
    """The fields that models were not given and that are None, in the form of pydantic's `exclude`."""
    given = value.model_fields_set if isinstance(value, BaseModel) else None
    found: dict[Any, Any] = {}
    for name, part in () if isinstance(value, set | frozenset) else parts_of(value):
        if part is None and given is not None and name not in given:
            found[name] = True
        elif type(part) not in _JSON_SCALARS and (inside := unset_nones(part)):
            found[name] = inside
    return found


def special_types(value: object) -> list[str]:
    """The names of the types in `value` that JSON does not have, its own first."""
    if type(value) in _JSON_SCALARS:
        return []
    is_container = isinstance(value, dict | frozendict | list | tuple | set | frozenset)
    names = {} if is_container else {type(value).__name__: None}
    if not is_record(type(value)):  # a record's own class decides the types of its fields
        for key, part in parts_of(value):
            if isinstance(value, dict | frozendict) and type(key) is not str:
                names[f"{type(key).__name__} key"] = None
            names |= dict.fromkeys(special_types(part))
    return list(names)
