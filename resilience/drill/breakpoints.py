"""A proxy that stops a job at a chosen moment, so that a fault can't miss it however quick it is."""

import asyncio
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Flag, auto
from threading import Event

from resilience.devserver.proxy import FaultProxy, _take_messages

_WRITE_TAG = re.compile(rb"C....(INSERT|UPDATE|DELETE|MERGE|COPY|CALL)", re.DOTALL)


class Moment(Flag):
    """A point in a job's transaction at which a fault can be injected."""

    WRITTEN = auto()
    """The server has done a write, and the client has not heard."""
    COMMITTED = auto()
    """The server has committed a write, and the client has not heard."""


@dataclass
class Breakpoint:
    """A request to hold a connection at a `Moment`."""

    moment: Moment
    reached_event: Event = field(default_factory=Event)
    released: asyncio.Event = field(default_factory=asyncio.Event)


class BreakpointProxy(FaultProxy):
    """A proxy to PostgreSQL that can hold a connection at a breakpoint."""

    _breakpoint: Breakpoint | None = None

    @contextmanager
    def break_at(self, moment: Moment) -> Iterator[Event]:
        """Hold the first client to reach `moment`, and set the event. Leaving cuts that client off."""
        stop = self._breakpoint = Breakpoint(moment)
        try:
            yield stop.reached_event
        finally:
            self._call(self._release(stop))

    async def _release(self, stop: Breakpoint) -> None:
        self._breakpoint = None
        stop.released.set()

    async def _relay(self, client: socket.socket, sockets: ExitStack) -> None:
        _conversation.set(_Conversation(client))
        await super()._relay(client, sockets)

    async def _receive(self, source: socket.socket) -> bytes:
        data = await super()._receive(source)
        conversation, stop = _conversation.get(), self._breakpoint
        if source is conversation.client:
            conversation.on_request(data)
            return data
        reached = conversation.on_reply(data)
        if stop and stop.moment in reached and not stop.reached_event.is_set():
            stop.reached_event.set()
            await stop.released.wait()
            raise ConnectionResetError
        return data


@dataclass
class _Conversation:
    """Follows one connection's messages, to tell which `Moment` it is at."""

    client: socket.socket
    _unread: bytearray = field(default_factory=bytearray)
    _in_transaction: bool = False
    _is_outbox: bool = False
    _sealing: bool = False
    _wrote: bool = False

    def on_request(self, data: bytes) -> None:
        # The outbox writes too, in autocommit, and is no job's work.
        self._is_outbox |= b"resilience.jobs" in data and not self._in_transaction
        self._sealing |= b"resilience.seal(" in data

    def on_reply(self, data: bytes) -> Moment:
        self._unread += data
        reached = Moment(0)
        for message in _take_messages(self._unread):
            if self._sealing or _WRITE_TAG.match(message):
                self._wrote, self._sealing = True, False
                reached |= Moment.WRITTEN
            if message[:1] == b"E" or message[5:] == b"ROLLBACK\0":
                self._wrote = False
            elif message[:1] == b"Z":
                self._in_transaction = message[5:] != b"I"
                if self._wrote and not self._in_transaction:
                    self._wrote = False
                    reached |= Moment.COMMITTED
        return Moment(0) if self._is_outbox else reached


_conversation: ContextVar[_Conversation] = ContextVar("conversation")
