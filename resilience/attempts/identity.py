"""Which durable work is running, in terms that stay the same over its attempts and retries."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from uuid import UUID, uuid5

from resilience._internal.nesting import same_in_each_attempt

_NAMESPACE = UUID("4fd3c3a1-6f0b-4b6e-9a55-0c1d7e2b8f90")


def derive(*texts: str) -> UUID:
    """Providers and Temporal store what this returns, so it can't change."""
    return uuid5(_NAMESPACE, ascii(texts))


class Identity:
    """One attempt's view of the job, step, map item or activity that it belongs to."""

    def __init__(self, text: Callable[[], str], retries: int = 0, within: str = "") -> None:
        self._text, self._known, self._within = text, "", within
        self.retries = retries
        """How often `retry` has been called for the work."""
        self._children: dict[UUID, int] = {}

    def within(self, key: str) -> Identity:
        """For the work of a `once`. A later attempt may skip it, so it numbers its own children."""
        return Identity(lambda: self.text, self.retries, key)

    @property
    def text(self) -> str:
        self._known = self._known or self._text()
        return self._known

    def child_id(self, name: str, input: str) -> str:
        """For a job that the attempt starts. Equal calls are told apart by their order."""
        call = derive("job", self.text, name, input, *filter(None, [self._within]))

        def next_number() -> int:
            self._children[call] = self._children.get(call, 0) + 1
            return self._children[call]

        with _mutex:
            number = same_in_each_attempt(call, next_number)
        return f"{name[:100]}-{derive(call.hex, str(number)).hex}"


_mutex = threading.Lock()
on_waiting_for_a_job: ContextVar[Callable[[], None] | None] = ContextVar("on_waiting", default=None)
"""Gives up what the running attempt holds, and the job that it waits for may need."""

running: ContextVar[Identity | None] = ContextVar("running", default=None)
