"""Routes that exist for the OpenAPI document, and come after those that take the requests.

FastAPI documents the types that a route declares, but would then read a body of any size, validate
it by other rules than the worker's, and echo it in its errors.
"""

from collections.abc import Callable
from dataclasses import field, make_dataclass
from inspect import Parameter, Signature
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Path, Query, Security
from fastapi.security import HTTPBearer

from resilience import settings
from resilience.api.exposed import Exposed, JobPage, PageQuery
from resilience.api.problems import MEDIA_TYPE
from resilience.jobs.options import MAX_ID
from resilience.jobs.status import JobStatus
from resilience.jobs.target import Target

_TEXT = {"type": "string"}
_FIELDS = {"type": _TEXT, "title": _TEXT, "status": {"type": "integer"}, "detail": _TEXT}
_PROBLEM = {"title": "Problem", "type": "object", "properties": _FIELDS, "required": list(_FIELDS)}
_MEANINGS = {
    401: "The bearer token is missing or wrong.",
    403: "The request came from a page of another origin.",
    404: "There is no such job.",
    409: "The job's state does not allow this, or the key was used with another input.",
    413: "The body is too large.",
    415: "The body is not application/json.",
    422: "The body or a parameter is not valid.",
    500: "The server failed, and logged why.",
    503: "PostgreSQL or Temporal can't be reached.",
}


def _parameter(name: str, kind: Any, source: Any, default: Any = Parameter.empty) -> Parameter:
    annotation = Annotated[kind, source]
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


_ID = _parameter("id", str, Path(description="Percent-encoded, slashes too."))
_DELAY = _parameter("delay", str, Query(description="How long to wait, such as `1m30s`."), None)
_KEY = _parameter(
    "key",
    str,
    Header(
        alias="Idempotency-Key",
        description="A repeat with the same key and input gives the same job.",
        min_length=1,
        max_length=MAX_ID,
    ),
    None,
)


def describe(router: APIRouter, exposed: Exposed) -> None:
    has_token = settings.current().api.token is not None

    def add(
        request: str,
        name: str,
        description: str,
        parameters: list[Parameter],
        errors: list[int],
        model: Any = JobStatus,
    ) -> None:
        method, path = request.split(" ", 1)
        codes = sorted([*errors, 401, 403, 422, 500, 503])
        responses: dict[int | str, dict[str, Any]] = {code: _error(code) for code in codes}
        if method == "POST":
            responses[202] = {"description": "Accepted.", "headers": _header("Location")}
        router.add_api_route(
            path,
            _declaring(parameters),
            methods=[method],
            name=name,
            description=description,
            tags=["jobs"],
            status_code=202 if method == "POST" else 200,
            response_model=model,
            responses=responses,
            dependencies=[Security(HTTPBearer())] if has_token else [],
        )

    for target in exposed.targets.values():
        parameters = [_KEY, _DELAY, *_input(target)]
        request, name = f"POST /v1/jobs/{target.name}", f"start_{target.name}"
        add(request, name, target.description, parameters, [409, 413, 415], _status(target))
    query = _parameter("query", PageQuery, Query())
    add("GET /v1/jobs", "list_jobs", "Newest first, with no results.", [query], [], JobPage)
    add("GET /v1/jobs/{id}", "get_job", "A job's state, and its result or error.", [_ID], [404])
    add("POST /v1/jobs/{id}/cancel", "cancel_job", "Ask a job to stop.", [_ID], [404])
    add(
        "POST /v1/jobs/{id}/retry",
        "retry_job",
        "Start a linked job where a failed or cancelled one stopped.",
        [_ID],
        [404, 409],
    )
    if exposed.workflows:
        add(
            "POST /v1/jobs/{id}/resume/{bookmark}",
            "resume_job",
            "Give a workflow's bookmark its payload.",
            [
                _ID,
                _parameter("bookmark", str, Path()),
                _DELAY,
                _parameter("payload", Any, Body(), None),
            ],
            [404, 409, 413, 415],
        )


def _declaring(parameters: list[Parameter]) -> Callable[..., None]:
    def shadowed(**_: object) -> None:
        raise AssertionError("an earlier route takes this request")

    vars(shadowed)["__signature__"] = Signature(parameters)
    return shadowed


def _input(target: Target) -> list[Parameter]:
    if target.input.annotation in (None, type(None)):
        return []
    default = None if target.input_is_optional else Parameter.empty
    return [_parameter("input", target.input.annotation, Body(), default)]


def _status(target: Target) -> type:
    kind = target.result.annotation
    result = ("result", kind and kind | None, field(default=None))
    name = "".join(filter(str.isalnum, target.name.title())) + "JobStatus"
    return make_dataclass(name, [result], bases=(JobStatus,), frozen=True)


def _error(code: int) -> dict[str, Any]:
    response = {"description": _MEANINGS[code], "content": {MEDIA_TYPE: {"schema": _PROBLEM}}}
    return {**response, "headers": _header("Retry-After")} if code == 503 else response


def _header(name: str) -> dict[str, Any]:
    return {name: {"required": True, "schema": _TEXT}}
