"""Lock keys made from a job's input, such as `"customer:{customer_id}"`."""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from resilience.errors import InvalidInput
from resilience.policy.values import suggest
from resilience.postgres.keys import PrivateKey

_FIELD = re.compile(r"\{(\w+(?:\.\w+)*)\}")


class KeyTemplate:
    """A field is a dotted path into the input. The input parameter's name stands for all of it."""

    def __init__(self, text: str, parameter: str | None) -> None:
        self.text, self._parameter = text, parameter
        if not text.strip() or {"{", "}"} & set(_FIELD.sub("", text)):
            raise ValueError(f'exclusive={text!r} should look like "customer:{{customer_id}}"')
        if parameter is None and _FIELD.search(text):
            raise ValueError(f"exclusive={text!r} names a field, but the job takes no input")

    def check(self, annotation: Any) -> None:
        """Refuse a field that the input's type can't have."""
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            known = [*annotation.model_fields, *dir(annotation)]
        elif is_dataclass(annotation):
            known = [*(field.name for field in fields(annotation)), *dir(annotation)]
        else:
            return
        for path in _FIELD.findall(self.text):
            if (first := path.split(".")[0]) not in [*known, self._parameter]:
                raise ValueError(f"exclusive names no field of the input; {suggest(first, known)}")

    def render(self, value: object) -> PrivateKey:
        return PrivateKey(_FIELD.sub(lambda m: self._look_up(m[1], value), self.text), self.text)

    def _look_up(self, path: str, value: Any) -> str:
        for index, name in enumerate(path.split(".")):
            try:
                value = value[name] if isinstance(value, Mapping) else getattr(value, name)
            except (KeyError, AttributeError):
                if index or name != self._parameter:
                    raise InvalidInput(f"the input has no {path}, which exclusive needs") from None
        return str(value)
