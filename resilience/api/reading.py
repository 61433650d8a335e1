"""What a request says. A refusal names the place of a wrong value, and never the value."""

from urllib.parse import quote, unquote

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect

from resilience._internal.codec import Codec
from resilience.api.problems import Problem
from resilience.errors import InvalidInput
from resilience.telemetry.redaction import DISCREET_ERRORS


def segments(request: Request) -> list[str]:
    """Those after `/v1/jobs/`. Routing sees a decoded path, where an id's `%2F` is a separator."""
    rest = request.path_params["rest"]
    raw = request.scope.get("raw_path") or quote(request.scope["path"]).encode()
    last = [unquote(part) for part in raw.rsplit(b"/", 3)[1:]]
    while last and "/".join(last) != rest:
        del last[0]
    return last


def location(request: Request, id: str) -> str:
    """The path of a job's status, under whatever prefix the request came through."""
    path, root = request.scope["path"], request.scope.get("root_path", "")
    path = path if path.startswith(f"{root}/") else root + path
    return quote(path.removesuffix(request.path_params["rest"])) + quote(id, safe="")


def delay(request: Request) -> str | None:
    return request.query_params.get("delay") if request.scope["query_string"] else None


async def json_body(request: Request, codec: Codec, what: str, largest: int) -> str | None:
    """The body as it was sent, if `codec` accepts it. None if it is empty."""
    if not (body := await _body(request, what, largest)):
        return None
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise Problem(415, "Content-Type should be application/json")
    try:
        codec.decode(body)
        return body.decode()
    except ValidationError as error:
        raise invalid(what, error) from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{what} is not UTF-8") from None


def invalid(what: str, error: ValidationError) -> InvalidInput:
    problems = error.errors(include_input=False, include_url=False)[:5]
    return InvalidInput(f"{what} is not valid: {'; '.join(map(_explain, problems))}")


async def _body(request: Request, what: str, largest: int) -> bytes:
    body = bytearray()
    declared = request.headers.get("content-length", "")
    if not (declared.isdecimal() and float(declared) > largest):
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > largest:
                    break
            else:
                return bytes(body)
        except ClientDisconnect:
            raise Problem(400, f"{what} was cut short") from None
    raise Problem(413, f"{what} is over the limit of {largest:,} bytes")


def _explain(problem: ErrorDetails) -> str:
    place = ".".join(map(str, problem["loc"]))[:200]
    reason = (
        problem["msg"] if problem["type"] in DISCREET_ERRORS else f"refused ({problem['type']})"
    )
    return f"{place}: {reason}" if place else reason
