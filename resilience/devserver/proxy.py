"""A TCP proxy that breaks PostgreSQL connections in the ways that networks do."""

import asyncio
import socket
import struct
import threading
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, suppress
from typing import Any, Self
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from resilience.devserver.process import LOOPBACK, Port

_CHUNK = 65_536
_COMMIT_COMPLETE = b"C" + struct.pack("!I", 11) + b"COMMIT\0"
_IDLE = b"Z" + struct.pack("!I", 5) + b"I"
_ENCRYPTION_REQUESTS = {struct.pack("!II", 8, code) for code in (80877103, 80877104)}  # TLS, GSS


class FaultProxy:
    """A proxy in front of the PostgreSQL at `url`; connect to its own `url` instead.

    It runs in a thread, so it serves sync and async code alike. Each fault is in effect when its
    method returns. Connections through it are not encrypted, since it has to read them.
    """

    port: int

    def __init__(self, url: str) -> None:
        self._target = urlsplit(url)
        self._options = dict(parse_qsl(self._target.query))
        host = self._options.pop("host", self._target.hostname)
        if not host or host.startswith(("/", "%")) or "," in self._target.netloc.split("@")[-1]:
            raise ValueError("FaultProxy needs a URL with one TCP host: postgresql://host:port/db")
        self._upstream = (host, int(self._options.pop("port", self._target.port or 5432)))
        self.dropped_commit_replies = 0
        self._doomed_commits: list[bytes] = []
        self._listener: socket.socket | None = None
        self._links: dict[asyncio.Task[None], ExitStack] = {}
        self._thread: threading.Thread | None = None

    @property
    def url(self) -> str:
        """The URL to connect to. It is for libpq; with asyncpg, use the attribute `port`."""
        credentials, at, _ = self._target.netloc.rpartition("@")
        options = self._options | {"sslmode": "disable", "gssencmode": "disable"}
        return self._target._replace(
            netloc=f"{credentials}{at}{LOOPBACK}:{self.port}",
            query=urlencode(options, quote_via=quote),  # libpq doesn't read "+" as a space
        ).geturl()

    def start(self) -> None:
        if self._thread:
            return
        self._reservation = Port()
        self.port = self._reservation.number
        self._flowing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.heal()

    def stop(self) -> None:
        if not self._thread:
            return
        self.refuse()
        self.reset()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._thread = None
        self._loop.close()
        self._reservation.close()

    def refuse(self) -> None:
        """Refuse new connections, and leave the existing ones alone."""
        self._call(self._refuse())

    def reset(self) -> None:
        """Send RST to both sides of every existing connection."""
        self._call(self._reset())

    def go_silent(self) -> None:
        """Hold back all data and every close, on old and new connections, until `heal`."""
        self._call(self._go_silent())

    def drop_next_commit_reply(self, containing: bytes = b"") -> None:
        """Let the next COMMIT take effect, then cut its client off unanswered. Calls add up.

        With `containing`, only that of a transaction in which the client sent these bytes.
        """
        self._call(self._drop_next_commit_reply(containing))

    def heal(self) -> None:
        """End every fault: accept again, deliver what was held back, and drop no more replies."""
        self._call(self._heal())

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.stop()

    def _call(self, change: Coroutine[Any, Any, None]) -> None:
        if not self._thread:
            change.close()
            raise RuntimeError("The proxy is not running; use it in a `with` block.")
        asyncio.run_coroutine_threadsafe(change, self._loop).result()

    async def _refuse(self) -> None:
        if self._listener:
            self._accept_waiting()
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    async def _reset(self) -> None:
        self._accept_waiting()
        links = list(self._links)
        for link in links:
            link.cancel()
        await asyncio.gather(*links, return_exceptions=True)

    async def _go_silent(self) -> None:
        self._flowing.clear()

    async def _drop_next_commit_reply(self, containing: bytes) -> None:
        self._doomed_commits.append(containing)

    async def _heal(self) -> None:
        self._doomed_commits.clear()
        self._flowing.set()
        if not self._listener:
            self._listener = socket.create_server((LOOPBACK, self.port), backlog=1024)
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._accept_waiting)

    def _accept_waiting(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            while self._listener:
                sockets = ExitStack()
                client = sockets.enter_context(_tuned(self._listener.accept()[0]))
                link = self._loop.create_task(self._relay(client, sockets))
                self._links[link] = sockets
                # A callback, because a task that is cancelled before it starts runs no `finally`.
                link.add_done_callback(lambda done: self._links.pop(done).close())

    async def _relay(self, client: socket.socket, sockets: ExitStack) -> None:
        try:
            await self._until_flowing()
            server = sockets.enter_context(await self._connect())
            sent: set[bytes] = set()  # the `containing`s seen in this transaction
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._forward_requests(client, server, sent))
                directions.create_task(self._forward_replies(server, client, sent))
        except* OSError:
            await self._until_flowing()
        except* EOFError:
            for side in (client, server):
                _reset_on_close(side, False)

    async def _connect(self) -> socket.socket:
        failure = OSError()
        for family, *_, address in await self._loop.getaddrinfo(
            *self._upstream, type=socket.SOCK_STREAM
        ):
            with ExitStack() as attempt:
                try:
                    server = attempt.enter_context(_tuned(socket.socket(family)))
                    await self._loop.sock_connect(server, address)
                except OSError as error:
                    failure = error
                else:
                    attempt.pop_all()
                    return server
        raise failure

    async def _forward_requests(
        self, client: socket.socket, server: socket.socket, sent: set[bytes]
    ) -> None:
        while (data := await self._receive(client)) in _ENCRYPTION_REQUESTS:
            await self._loop.sock_sendall(client, b"N")
        while data:
            sent.update(wanted for wanted in self._doomed_commits if wanted in data)
            # If the server has gone, the other direction delivers its last words, then the close.
            with suppress(ConnectionError):
                await self._loop.sock_sendall(server, data)
            data = await self._receive(client)
        raise EOFError

    async def _forward_replies(
        self, server: socket.socket, client: socket.socket, sent: set[bytes]
    ) -> None:
        unsent = bytearray()
        while data := await self._receive(server):
            unsent += data
            messages = list(_take_messages(unsent))
            doomed = [wanted for wanted in self._doomed_commits if not wanted or wanted in sent]
            if doomed and _COMMIT_COMPLETE in messages:
                self._doomed_commits.remove(doomed[0])
                self.dropped_commit_replies += 1
                raise ConnectionResetError
            if _IDLE in messages:
                sent.clear()
            await self._loop.sock_sendall(client, b"".join(messages))
        raise EOFError

    async def _receive(self, source: socket.socket) -> bytes:
        await asyncio.sleep(0)  # sock_recv doesn't yield while data keeps coming
        data = await self._loop.sock_recv(source, _CHUNK)
        await self._until_flowing()
        return data

    async def _until_flowing(self) -> None:
        while not self._flowing.is_set():
            await self._flowing.wait()


def _take_messages(buffer: bytearray) -> Iterator[bytes]:
    """Remove each whole message: a type byte, then a length that counts itself, then a body."""
    while len(buffer) >= 5 and len(buffer) >= (size := 1 + int.from_bytes(buffer[1:5])):
        yield bytes(buffer[:size])
        del buffer[:size]


def _tuned(side: socket.socket) -> socket.socket:
    side.setblocking(False)
    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _reset_on_close(side, True)
    return side


def _reset_on_close(side: socket.socket, enabled: bool) -> None:
    side.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", enabled, 0))
