"""What a client does to a workflow's start: its interceptors' headers, and eager execution."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from temporalio.api.common.v1 import Payload
from temporalio.client import (
    Client,
    Interceptor,
    OutboundInterceptor,
    StartWorkflowInput,
    WorkflowHandle,
)
from temporalio.common import HeaderCodecBehavior
from temporalio.service import ServiceClient

from resilience.telemetry.tracing import is_tracing_interceptor

Headers = Mapping[str, Payload]

_TRACE_HEADERS = ("_tracer-data",)
_eager_queues: WeakKeyDictionary[ServiceClient, dict[str, bool]] = WeakKeyDictionary()


def note_worker(client: Client, task_queue: str, *, is_versioned: bool) -> None:
    queues = _eager_queues.setdefault(client.service_client, {})
    queues[task_queue] = queues.get(task_queue, True) and not is_versioned


def may_start_eagerly(client: Client, task_queue: str) -> bool:
    """An eager start ignores versioning, so it needs a worker that is known to have no version."""
    return _eager_queues.get(client.service_client, {}).get(task_queue, False)


class _Last(Interceptor):
    """Comes after the user's interceptors. It adds `headers` to a start or, with none, drops it."""

    def __init__(self, client: Client, headers: Headers | None) -> None:
        self.client, self.headers = client, headers
        self.seen: StartWorkflowInput | None = None

    def intercept_client(self, next: OutboundInterceptor) -> OutboundInterceptor:
        return _LastOutbound(next, self)


class _LastOutbound(OutboundInterceptor):
    """The calls of `_Last`."""

    def __init__(self, next: OutboundInterceptor, owner: _Last) -> None:
        super().__init__(next)
        self._owner = owner

    async def start_workflow(self, input: StartWorkflowInput) -> WorkflowHandle[Any, Any]:
        self._owner.seen = input
        if self._owner.headers is None:
            return self._owner.client.get_workflow_handle(input.id)
        input.headers = {**input.headers, **self._owner.headers}
        return await super().start_workflow(input)


def with_headers(client: Client, headers: Headers) -> Client:
    """`client`, with `headers` on every workflow that it starts."""
    if not headers:
        return client
    interceptors = client.config(active_config=True)["interceptors"]
    return _with_interceptors(client, [*interceptors, _Last(client, headers)])


async def rehearse(client: Client, *args: Any, **options: Any) -> StartWorkflowInput | None:
    """A start as the client's interceptors would send it, or None if it has none. Nothing is sent."""
    interceptors = client.config(active_config=True)["interceptors"]
    if not (theirs := [each for each in interceptors if not is_tracing_interceptor(each)]):
        return None
    last = _Last(client, None)
    await _with_interceptors(client, [*theirs, last]).start_workflow(*args, **options)
    return last.seen


def _with_interceptors(client: Client, interceptors: list[Interceptor]) -> Client:
    config = client.config(active_config=True)
    config["interceptors"], config["plugins"] = interceptors, []
    return Client(**config)


async def inherited(client: Client, stored: Headers) -> Headers:
    """The headers in a history, ready to be sent again. A new job gets a trace of its own."""
    headers = {name: payload for name, payload in stored.items() if name not in _TRACE_HEADERS}
    behavior = client.config(active_config=True)["header_codec_behavior"]
    if behavior is HeaderCodecBehavior.CODEC and (codec := client.data_converter.payload_codec):
        return {name: (await codec.decode([payload]))[0] for name, payload in headers.items()}
    return headers


def dump_headers(headers: Headers) -> dict[str, str]:
    return {name: b64encode(p.SerializeToString()).decode() for name, p in headers.items()}


def load_headers(dumped: Mapping[str, str]) -> Headers:
    return {name: Payload.FromString(b64decode(text)) for name, text in dumped.items()}
