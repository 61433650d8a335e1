"""Jobs of every kind from one async body, so that each promise is tested on each path."""

import functools

import pytest

from resilience import job
from resilience._internal.sync_bridge import run_blocking

KINDS = ["async", "sync", "quick async", "quick sync"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def job_of(kind, **options):
    def decorate(body):
        @functools.wraps(body)
        def blocking(**arguments):
            return run_blocking(body(**arguments))

        timeout = "10s" if "quick" in kind else "10m"
        return job(**{"timeout": timeout, **options})(body if "async" in kind else blocking)

    return decorate
