"""A service's own answer, wherever an SDK puts it: an HTTP status, an error code or an RPC status.

No SDK is known by name, so that the next one works too.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal, cast

from resilience.errors import RetryLater
from resilience.policy.faults.reading import attribute, causes, is_a, is_from, kinds, message

Answer = Literal["throttled", "unavailable", "transient", "permanent"]

# 520 and up are gateways' own: Cloudflare's, an overloaded site's, and a proxy's timeouts.
_UNAVAILABLE = {408, 502, 503, 504, 520, 521, 522, 523, 524, 525, 527, 529, 530, 598, 599}
_TRANSIENT = {425, 500}
_RESPONSES = ("response", "resp", "http_response", "raw_response", "meta")
_STATUSES = ("status_code", "http_status", "status", "http_status_code", "response_code")
_HEADERS = ("headers", "http_headers", "response_headers")
_RPC: dict[object, Answer] = {
    "RESOURCE_EXHAUSTED": "throttled",
    "UNAVAILABLE": "unavailable",
    "DEADLINE_EXCEEDED": "unavailable",
    "ABORTED": "transient",
}
# An error's code, in lowercase and with no underscore. The first that matches decides.
_CODES: dict[Answer, re.Pattern[str]] = {
    "permanent": re.compile(
        "insufficientquota|billing|dailylimit|creditbalance|spendlimit|paymentrequired"
        "|^(service)?quotaexceeded"
    ),
    "throttled": re.compile(
        "throttl|toomanyrequests|ratelimit|requestlimit|slowdown|throughputexceeded|bandwidthlimit"
        "|serverbusy"
    ),
    "unavailable": re.compile("^overloaded|^serviceunavailable|^requesttimeout"),
    "transient": re.compile(
        "priorrequestnotcomplete|transactioninprogress|transactionconflict|idempotencykeyinuse"
    ),
}


def retry_after(error: BaseException) -> float | None:
    """The seconds that a Retry-After header, or a `RetryLater`, among the error's causes asks for.

    A header that is malformed, negative, infinite or a date in the past counts as absent.
    """
    return next((s for cause in causes(error) if (s := _asked_for(cause)) is not None), None)


def answer_in(error: BaseException) -> Answer | None:
    """What a service has answered, by this error alone. None if it holds no answer."""
    status, rpc = _status(error), _rpc_status(error)
    if status is None and rpc is None:
        return None
    advice = _header(error, "x-should-retry") or _header(error, "stripe-should-retry")
    codes = [code.lower().replace("_", "") for code in _codes(error)]
    by_code = next((a for a, shape in _CODES.items() if any(map(shape.search, codes))), None)
    is_too_large = rpc == "RESOURCE_EXHAUSTED" and "larger than max" in message(error)
    if by_code == "permanent" or advice == "false" or is_too_large:
        return "permanent"
    is_refusal = status is not None and status > 401
    if status == 429 or (is_refusal and _asked_for(error) is not None):
        return "throttled"
    if status == 403 and _header(error, "x-ratelimit-remaining") == "0":
        return "throttled"
    if found := by_code or _RPC.get(rpc):
        return found
    if status in _UNAVAILABLE:
        return "unavailable"
    return "transient" if status in _TRANSIENT or advice == "true" else "permanent"


def classify(error: BaseException) -> bool | None:
    answer = answer_in(error)
    if answer == "permanent" and (_status(error) or 400) < 400:
        return None  # the reply began well, and what went wrong after that is in the cause
    return answer and answer != "permanent"


def _holders(error: BaseException) -> list[Any]:
    """The error, and whatever in it may be the response."""
    found = [each for name in _RESPONSES if (each := attribute(error, name)) is not None]
    return [error, *found, *(_item(each, "ResponseMetadata") for each in found)]


def _status(error: BaseException) -> int | None:
    names: tuple[str, ...] = _STATUSES
    if any(attribute(error, name) is not None for name in ("headers", "grpc_status_code")):
        names = (*names, "code")  # which by itself may be any library's number
    elif is_a(error, "google.GoogleAPICallError", "tornado.HTTPClientError"):
        names = ("code",)
    for holder in _holders(error):
        for name in names:
            status = _item(holder, "HTTPStatusCode") or attribute(holder, name)
            # A constant of the class is how an application says what to answer with.
            is_constant = name != "code" and status is attribute(type(holder), name)
            if isinstance(status, int) and 100 <= status < 600 and not is_constant:
                return int(status)
    return None


def _rpc_status(error: BaseException) -> str | None:
    code = attribute(error, "grpc_status_code")
    if code is None and any(re.search("(?i)rpcerror$", kind) for kind in kinds(error)):
        with suppress(Exception):
            code = attribute(error, "status") or attribute(error, "code")()
    return name if isinstance(name := attribute(code, "name"), str) else None


def _codes(error: BaseException) -> Iterator[str]:
    body, reply = attribute(error, "body"), attribute(error, "response")
    parsed = (body, vars(error).get("data"), vars(error).get("json_body"))
    body = next((each for each in parsed if isinstance(each, Mapping)), None)
    details = attribute(error, "errors") or attribute(error, "error_details")
    found = [
        *(attribute(error, name) for name in ("type", "error_code", "reason")),
        None if is_from(error, {"aiohttp"}) else attribute(error, "code"),  # where it is deprecated
        *(_item(body, "error", name) for name in ("code", "type")),
        _item(reply, "Error", "Code"),
        *(_item(each, "reason") for each in (details if isinstance(details, list) else ())),
    ]
    if (text := vars(reply).get("_content") if hasattr(reply, "__dict__") else None) is not None:
        # A plain HTTP client has parsed nothing, and a 429 may be about a quota.
        found += re.findall(r'"(?:code|type)"\s*:\s*"(\w+)"', repr(text[:2000]))
    return (code for code in found if isinstance(code, str))


def _header(error: BaseException, name: str) -> str | None:
    for holder in _holders(error):
        for headers in (
            *(attribute(holder, n) for n in _HEADERS),
            _item(holder, "HTTPHeaders"),
            holder,
        ):
            with suppress(Exception):
                for key, value in headers.items():
                    if str(key).lower() == name:
                        return str(value).strip()
    return None


def _asked_for(error: BaseException) -> float | None:
    if issubclass(type(error), RetryLater):
        return cast(RetryLater, error).after
    for name, unit in (
        ("retry-after-ms", 0.001),
        ("x-ms-retry-after-ms", 0.001),
        ("retry-after", 1),
    ):
        with suppress(Exception):
            if 0 <= (seconds := unit * _seconds(_header(error, name) or "")) < math.inf:
                return seconds
    return None


def _seconds(header: str) -> float:
    with suppress(ValueError):
        return float(header)
    moment = parsedate_to_datetime(header)
    # The asctime form names no zone, and HTTP dates are always GMT.
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()


def _item(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if issubclass(type(value), Mapping) else None
    return value
