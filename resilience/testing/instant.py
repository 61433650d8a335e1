"""Retries without the waiting."""

from collections.abc import Iterator
from contextlib import contextmanager

from resilience.retry.guard import Guard


@contextmanager
def instant_retries() -> Iterator[None]:
    """Skip every backoff in this process. Attempts, limits and log events stay as they are."""
    before, Guard.instant = Guard.instant, True
    try:
        yield
    finally:
        Guard.instant = before
