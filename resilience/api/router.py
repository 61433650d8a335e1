"""The routes that serve requests. `openapi` describes them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, closing
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from pydantic_core import to_json

from resilience import settings
from resilience._internal.codec import codec_for
from resilience.api import openapi, reading
from resilience.api.exposed import Exposed, PageQuery
from resilience.api.problems import check_caller, problem_of
from resilience.errors import JobNotFound
from resilience.jobs import messages
from resilience.jobs.client.service import Service
from resilience.jobs.definition import defined
from resilience.jobs.status import JobStatus
from resilience.postgres.connecting import configured_url
from resilience.telemetry import tracing

type Handler = Callable[[Exposed, Request], Awaitable[Response]]


def jobs_router(jobs: Iterable[Any] | None = None) -> APIRouter:
    """The routes under `/v1/jobs`, for `app.include_router`.

    `jobs` are workflow classes and jobs with `http=True`; by default, every such job that has been
    imported. No other can be started or seen.
    """
    if jobs is None:
        jobs = [job.source for job in defined.values() if job.http]
    exposed = Exposed(jobs)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        settings.current().check(["api", "postgres", "temporal"])
        if not Service.stand_in:
            configured_url()
        with closing(exposed):
            yield

    def endpoint(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            try:
                check_caller(request.headers)
                with tracing.serving(f"{request.method} /v1/jobs", request.headers):
                    return await handler(exposed, request)
            except Exception as error:
                return problem_of(error).response()

        return answer

    router = APIRouter(lifespan=lifespan)
    for path, methods, handler in (
        ("/v1/jobs/{rest:path}", ["GET", "POST"], _one_job),
        ("/v1/jobs", ["GET"], _list),
    ):
        router.add_api_route(path, endpoint(handler), methods=methods, include_in_schema=False)
    openapi.describe(router, exposed)
    return router


async def _one_job(exposed: Exposed, request: Request) -> Response:
    if request.method == "GET":
        return _json(await promptly(exposed.status(request.path_params["rest"])))
    match reading.segments(request):
        case [name] if target := exposed.targets.get(name):
            what = f"the input of {name}"
            input = await reading.json_body(request, target.input, what, messages.MAX_JSON)
            key = request.headers.get("idempotency-key")
            operation = exposed.start(target, input, key, reading.delay(request))
        case [id, "cancel"]:
            operation = exposed.cancel(id)
        case [id, "retry"]:
            operation = exposed.retry(id)
        case [id, "resume", bookmark]:
            payload = await reading.json_body(
                request, codec_for(Any), "the payload", messages.MAX_PAYLOAD
            )
            operation = exposed.resume(id, bookmark, payload, reading.delay(request))
        case _:
            raise JobNotFound
    status: JobStatus = await promptly(operation)
    return _json(status, 202, {"Location": reading.location(request, status.id)})


async def _list(exposed: Exposed, request: Request) -> Response:
    try:
        query = PageQuery.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise reading.invalid("the query", error) from None
    return _json(await promptly(exposed.page(query)))


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), status, headers, "application/json")


DEADLINE = 4.0
"""Longer than a read waits for Temporal, so that the table can still answer in its place."""

_abandoned: set[asyncio.Task[Any]] = set()


async def promptly[T](operation: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.timeout`, this does not wait while psycopg cancels on a silent server."""
    task = asyncio.create_task(operation)
    try:
        await asyncio.wait([task], timeout=DEADLINE)
    finally:
        if task.cancel():
            _abandoned.add(task)
            task.add_done_callback(_forget)
    if not task.done():
        raise TimeoutError
    return task.result()


def _forget(task: asyncio.Task[Any]) -> None:
    _abandoned.remove(task)
    if not task.cancelled():
        task.exception()  # or asyncio would log it, unredacted
