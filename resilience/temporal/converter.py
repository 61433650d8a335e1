"""Temporal's default payload converter, which also carries what only pydantic's can.

Swapping one for the other would stop running workflows, since neither reads all that the other
writes. This one writes what the default one would, wherever that one can, and reads both.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.dataclasses import is_pydantic_dataclass
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.contrib.pydantic import PydanticJSONPlainPayloadConverter
from temporalio.converter import (
    ActivitySerializationContext,
    AdvancedJSONEncoder,
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
    WorkflowSerializationContext,
)

from resilience._internal.codec.records import types_in

_PYDANTIC = PydanticJSONPlainPayloadConverter()
_NEED_PYDANTIC = (Annotated, Counter, OrderedDict, defaultdict)


class _Encoder(AdvancedJSONEncoder):
    """Refuses what the default encoder would write in a form that nothing reads back."""

    def default(self, o: Any) -> Any:
        if _is_pydantics(type(o)):
            raise TypeError("this needs pydantic")
        return super().default(o)


class JSONConverter(JSONPlainPayloadConverter):
    """Reads and writes `json/plain` as Temporal does by default and, failing that, as pydantic does."""

    def __init__(self) -> None:
        super().__init__(encoder=_Encoder)

    def to_payload(self, value: Any) -> Payload | None:
        if not isinstance(value, BaseModel):  # of which the default converter would warn
            with suppress(TypeError):
                return super().to_payload(value)
        return _PYDANTIC.to_payload(value)

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        needs_pydantic, has_union = _traits(type_hint)
        readers = [super().from_payload, _PYDANTIC.from_payload]
        first, second = readers[::-1] if needs_pydantic else readers
        try:
            value = first(payload, type_hint)
        except Exception as error:
            try:
                return second(payload, type_hint)
            except Exception:
                raise error from None
        # The default converter takes a union's first member that fits at all: 1.5 as the int 1.
        if has_union and not needs_pydantic and not self._is_whole(value, payload):
            try:
                if self._is_whole(other := second(payload, type_hint), payload):
                    return other
            except Exception:
                return value
        return value

    def _is_whole(self, value: object, payload: Payload) -> bool:
        written = self.to_payload(value)
        return written is not None and json.loads(written.data) == json.loads(payload.data)


class PayloadConverter(CompositePayloadConverter):
    """The default converters, with `JSONConverter` for JSON."""

    def __init__(self) -> None:
        defaults = DefaultPayloadConverter.default_encoding_payload_converters
        super().__init__(
            *(JSONConverter() if isinstance(c, JSONPlainPayloadConverter) else c for c in defaults)
        )


def with_pydantic_support(converter: DataConverter | None) -> DataConverter:
    """`converter`, with our payload converter in place of the default one but of no other."""
    converter = converter or DataConverter.default
    if converter.payload_converter_class is not DefaultPayloadConverter:
        return converter
    return replace(converter, payload_converter_class=PayloadConverter)


def _is_pydantics(kind: object) -> bool:
    if not isinstance(kind, type):
        return False
    return (
        issubclass(kind, BaseModel) or is_pydantic_dataclass(kind) or kind.__module__ == "ipaddress"
    )


def _is_misread_by_default(kind: Any) -> bool:
    """The default converter would give a plain list or dict for these."""
    return _is_pydantics(kind) or hasattr(kind, "_fields") or any(kind is k for k in _NEED_PYDANTIC)


def _traits(hint: Any) -> tuple[bool, bool]:
    try:
        return _cached_traits(hint)
    except TypeError:  # it can't be hashed
        return _cached_traits.__wrapped__(hint)


@lru_cache(maxsize=1024)
def _cached_traits(hint: Any) -> tuple[bool, bool]:
    """Whether only pydantic reads this type as itself, and whether it has a choice of types."""
    kinds = list(types_in(hint))
    unions = (kind for kind in kinds if get_origin(kind) is Union)
    return (
        any(map(_is_misread_by_default, kinds)),
        any(len([a for a in get_args(union) if a is not type(None)]) > 1 for union in unions),
    )


def converter_for(
    client: Client, id: str, activity: tuple[str, str, str, str] | None = None
) -> DataConverter:
    """A codec may take its key from the workflow that a payload belongs to, or from its activity.

    `activity` is the workflow's type, and the activity's id, type and task queue.
    """
    if activity is None:
        return client.data_converter.with_context(
            WorkflowSerializationContext(client.namespace, id)
        )
    workflow_type, activity_id, activity_type, task_queue = activity
    context = ActivitySerializationContext(
        namespace=client.namespace,
        workflow_id=id,
        workflow_type=workflow_type,
        activity_id=activity_id,
        activity_type=activity_type,
        activity_task_queue=task_queue,
        is_local=False,
    )
    return client.data_converter.with_context(context)
