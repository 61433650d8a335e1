"""Reads the annotations of users' functions, which may name what isn't defined yet, or ever."""

import functools
import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_type_hints


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A name that isn't defined stays a forward reference, which `resolve` looks up later."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def spelling(annotation: object) -> str:
    """An annotation that can't be resolved, as it was typed."""
    if isinstance(annotation, ForwardRef):
        return annotation.evaluate(format=Format.STRING)
    return str(annotation)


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
