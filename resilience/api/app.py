"""The application that `resilience serve` runs."""

from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from resilience import settings
from resilience.api.problems import Problem, check_caller, check_host
from resilience.api.router import jobs_router


def create_app(jobs: Iterable[Any] | None = None) -> FastAPI:
    """`jobs_router(jobs)` on its own. Without `[api] token` it answers only to loopback names."""
    app = FastAPI(
        title="Jobs",
        version="1",
        docs_url=None if settings.current().api.token else "/docs",  # a browser sends no token
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _as_problem},
    )
    app.include_router(jobs_router(jobs))
    app.add_middleware(_guarded)
    return app


async def _as_problem(_: Request, error: HTTPException) -> Response:
    return Problem(error.status_code, error.detail, error.headers).response()


def _guarded(app: ASGIApp) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                check_host(headers)
                check_caller(headers)
            except Problem as problem:
                return await problem.response()(scope, receive, send)
        return await app(scope, receive, send)

    return guard
