"""HTTP error responses, as httpx, requests, aiohttp and urllib raise them."""

import math
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from resilience.policy.faults.reading import attribute, causes, is_a

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}


def retry_after(error: BaseException) -> float | None:
    """The seconds that a Retry-After header among the error's causes asks for.

    A header that is malformed, negative, infinite or a date in the past counts as absent.
    """
    for cause in causes(error):
        with suppress(Exception):
            seconds = _seconds(attribute(_response(cause), "headers")["Retry-After"])
            if 0 <= seconds < math.inf:
                return seconds
    return None


def classify(error: BaseException) -> bool | None:
    response = _response(error)
    for name in ("status_code", "status"):
        if isinstance(status := attribute(response, name), int):
            return status in _TRANSIENT_STATUSES
    return None


def _response(error: BaseException) -> object:
    """Whatever holds the status and the headers, if the error has any."""
    if is_a(error, "httpx.HTTPStatusError", "requests.HTTPError"):
        return attribute(error, "response")
    if is_a(error, "aiohttp.ClientResponseError", "urllib.HTTPError"):
        return error
    return None


def _seconds(header: str) -> float:
    with suppress(ValueError):
        return float(header)
    moment = parsedate_to_datetime(header)
    # The asctime form names no zone, and HTTP dates are always GMT.
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
