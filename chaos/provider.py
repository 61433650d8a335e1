"""A payment provider on loopback that records each call. It can go down, throttle and lose replies."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, NamedTuple
from urllib.parse import parse_qs, urlsplit

LATENCY = 0.05


class Call(NamedTuple):
    charge: str
    tenant: str | None
    key: str
    began: float
    ended: float
    is_charged: bool


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.state: Literal["up", "down", "throttling", "losing replies"] = "up"
        self.calls: list[Call] = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_POST(self) -> None:
        began, state = time.monotonic(), self.server.state
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        status = {"down": 503, "throttling": 429}.get(state, 200)
        time.sleep(LATENCY)
        key, ended = self.headers["Idempotency-Key"], time.monotonic()
        self.server.calls.append(
            Call(query["charge"], query.get("tenant"), key, began, ended, status == 200)
        )
        if state != "losing replies":
            with suppress(ConnectionError):  # the worker has been killed
                self.send_response(status)
                if state == "throttling":
                    self.send_header("Retry-After", "1")
                self.end_headers()

    def log_message(self, *_: object) -> None:
        pass
