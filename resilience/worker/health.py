"""`/healthz`, `/readyz` and `/metrics`, from a thread, so that they answer when the loop does not."""

import asyncio
import json
import socket
import sys
import threading
from collections.abc import Awaitable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from typing import Any

from temporalio.worker import Worker
lazy from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from resilience import settings
from resilience.errors import SetupError
from resilience.postgres.connecting import Server, ServerFull, is_read_only
from resilience.telemetry import exporters
from resilience.telemetry.redaction import Redacted

CHECK_TIMEOUT = 2.0
LOOP_TIMEOUT = 10.0
_JSON = "application/json"


class Health:
    """Answers a worker's liveness and readiness probes."""

    def __init__(self, stop: asyncio.Event) -> None:
        self.workers: list[Worker] = []
        self._stop = stop
        self._postgres = Server() if settings.current().postgres.url else None
        self._loop = asyncio.get_running_loop()
        self._checked: tuple[float, asyncio.Future[dict[str, str]]] | None = None

    def answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            if not exporters.can_be_scraped():
                return 404, "text/plain", f"metrics need the extra: {exporters.INSTALL}\n".encode()
            return 200, CONTENT_TYPE_LATEST, generate_latest()
        if path not in ("/healthz", "/readyz"):
            return 404, "text/plain", b"not found\n"
        asking = self._readiness() if path == "/readyz" else asyncio.sleep(0, {"loop": "ok"})
        try:
            checks = asyncio.run_coroutine_threadsafe(asking, self._loop).result(LOOP_TIMEOUT)
        except TimeoutError:
            checks = {"loop": "the event loop is blocked"}
        return 200 if set(checks.values()) == {"ok"} else 503, _JSON, json.dumps(checks).encode()

    async def _readiness(self) -> dict[str, str]:
        """However often it is asked, the servers are asked once a second."""
        if self._checked is None or (
            self._checked[1].done() and monotonic() - self._checked[0] > 1
        ):
            self._checked = (monotonic(), asyncio.ensure_future(self._check_servers()))
        polling = (
            self.workers
            and all(each.is_running for each in self.workers)
            and not self._stop.is_set()
        )
        return await self._checked[1] | {"polling": "ok" if polling else "starting or stopping"}

    async def _check_servers(self) -> dict[str, str]:
        checks = {"temporal": self._temporal()}
        if self._postgres:
            checks["postgres"] = _postgres(self._postgres)
        return dict(zip(checks, await asyncio.gather(*map(_verdict, checks.values())), strict=True))

    async def _temporal(self) -> str:
        if not self.workers:
            return "not connected"
        service = self.workers[0].client.service_client
        return (
            "ok"
            if await service.check_health(timeout=timedelta(seconds=CHECK_TIMEOUT))
            else "not serving"
        )


async def _postgres(server: Server) -> str:
    try:
        with closing(await server.connect(is_async=True)) as session:
            return "read-only" if await is_read_only(session) else "ok"
    except ServerFull:  # it is up, and the worker's own connections may be what fills it
        return "ok"


async def _verdict(check: Awaitable[str]) -> str:
    try:
        return await asyncio.wait_for(check, CHECK_TIMEOUT)
    except Exception as error:
        return f"unreachable ({Redacted.of(error).type})"


@contextmanager
def serving(health: Health, host: str, port: int) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        """Passes each request to `Health`."""

        timeout = 5

        def do_GET(self) -> None:
            status, content_type, body = health.answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            """Probes come too often to log."""

    class Server(ThreadingHTTPServer):
        """An HTTP server for the probes."""

        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        block_on_close = False

        def handle_error(self, request: Any, client_address: Any) -> None:
            if not isinstance(sys.exception(), ConnectionError):  # a probe that has not waited
                super().handle_error(request, client_address)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise SetupError(
            f"[worker] health_port: can't listen on {host}:{port}: {error.strerror}"
        ) from None
    threading.Thread(target=server.serve_forever, args=[0.1], name="health", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
