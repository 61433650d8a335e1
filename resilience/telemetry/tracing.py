"""Carries a trace across the gaps that Temporal's own interceptor can't see."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_W3C = TraceContextTextMapPropagator()


def is_on() -> bool:
    provider = trace.get_tracer_provider()
    return not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)


def is_tracing_interceptor(interceptor: object) -> bool:
    return any("opentelemetry" in cls.__module__ for cls in type(interceptor).__mro__)


def with_temporal_tracing(interceptors: Iterable[Any] = ()) -> list[Any]:
    """Adds Temporal's interceptor, if there is anywhere for spans to go and the user has not."""
    interceptors = list(interceptors)
    if any(map(is_tracing_interceptor, interceptors)) or not is_on():
        return interceptors
    from temporalio.contrib.opentelemetry import TracingInterceptor

    return [*interceptors, TracingInterceptor()]


def current() -> dict[str, str]:
    """The current trace, to store with a job."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    return carrier


@contextmanager
def continuing(stored: Mapping[str, Any]) -> Iterator[None]:
    if "traceparent" not in stored:
        yield
        return
    token = context.attach(_W3C.extract(stored))
    try:
        yield
    finally:
        context.detach(token)


@contextmanager
def serving(name: str, headers: Mapping[str, str]) -> Iterator[None]:
    """A span for a request, unless the application's own instrumentation has begun one."""
    if not is_on() or trace.get_current_span().get_span_context().is_valid:
        yield
        return
    with trace.get_tracer("resilience").start_as_current_span(
        name,
        propagate.extract(headers),
        trace.SpanKind.SERVER,
        record_exception=False,  # an error's message may quote the request
        set_status_on_exception=False,
    ):
        yield
