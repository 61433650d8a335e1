"""Reads the annotations of users' functions, which may name what isn't defined yet, or ever."""

import functools
import inspect
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NewType, TypeAliasType, get_args, get_origin, get_type_hints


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
    try:
        return get_type_hints(holder, names, include_extras=True)["type"]
    except ImportError as error:  # of a lazy import
        raise NameError(str(error)) from error


def underlying(annotation: Any) -> Any:
    """The type behind aliases, `Annotated` and `NewType`. An alias may raise `NameError`."""
    origin = get_origin(annotation) or annotation
    if origin is Annotated:
        return underlying(get_args(annotation)[0])
    if isinstance(origin, NewType):
        return underlying(origin.__supertype__)
    if not isinstance(origin, TypeAliasType):
        return annotation
    given = dict(zip(origin.__type_params__, get_args(annotation), strict=False))
    value = origin.__value__
    if given and (parameters := getattr(value, "__parameters__", ())):
        return underlying(value[*(given.get(each, Any) for each in parameters)])
    return underlying(next((kind for each, kind in given.items() if each is value), value))


def wrapping[F: Callable[..., Any]](wrapper: F, function: Callable[..., Any]) -> F:
    """`update_wrapper`, which alone would lose annotations that a decorator has set or changed."""
    functools.update_wrapper(wrapper, function)
    wrapper.__annotate__ = lambda format: get_annotations(function, format=format)
    return wrapper
