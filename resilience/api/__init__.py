"""The HTTP API."""

from importlib.util import find_spec

from resilience.errors import SetupError

if not find_spec("fastapi"):
    raise SetupError("HTTP needs the `api` extra: pip install 'workflow-resilience[api]'")

from resilience.api.app import create_app
from resilience.api.router import jobs_router

__all__ = ["create_app", "jobs_router"]
