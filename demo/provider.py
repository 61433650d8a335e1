"""A mock payment provider on loopback, which can be taken down."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import cast
from unittest.mock import patch


class Provider(ThreadingHTTPServer):
    """It takes one payment for each idempotency key, and answers 503 while it is down."""

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.is_down = False
        self.refused = 0
        self.payments: dict[str, dict[str, int]] = {}


class Handler(BaseHTTPRequestHandler):
    """One request for a payment."""

    def do_POST(self) -> None:
        provider = cast(Provider, self.server)
        payment = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if is_down := provider.is_down:
            provider.refused += 1
        else:
            provider.payments.setdefault(self.headers["Idempotency-Key"], payment)
        self.send_response_only(503 if is_down else 204)
        self.end_headers()


@contextmanager
def running_provider() -> Iterator[Provider]:
    """Workers that start inside the block pay through it."""
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        try:
            with patch.dict(os.environ, PAYMENTS_URL=f"http://127.0.0.1:{provider.server_port}"):
                yield provider
        finally:
            provider.shutdown()


if __name__ == "__main__":
    Provider(8099).serve_forever()
