"""Retries without the waiting."""

from collections.abc import Generator

from resilience._internal.contexts import context_manager
from resilience.attempts.config import RetryConfig


@context_manager
def instant_retries() -> Generator[None]:
    """Skip every backoff in this process. Attempts, limits and log events stay as they are."""
    before, RetryConfig.instant = RetryConfig.instant, True
    try:
        yield
    finally:
        RetryConfig.instant = before
