"""The client of the payment provider. `python -m demo.provider` runs a mock of it."""

import json
import os
from urllib.request import Request, urlopen

from resilience import idempotency_key


def capture(order_id: int, cents: int) -> None:
    """Have the provider pay for an order. The key makes it ignore a repeat."""
    request = Request(
        os.environ.get("PAYMENTS_URL", "http://127.0.0.1:8099"),
        json.dumps({"order_id": order_id, "cents": cents}).encode(),
        {"Content-Type": "application/json", "Idempotency-Key": idempotency_key("capture")},
    )
    urlopen(request, timeout=10).close()
