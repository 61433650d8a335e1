"""Tools for your own tests: instant retries, real servers, and real faults."""

from typing import TYPE_CHECKING

from resilience._internal.lazy import lazy_names

if TYPE_CHECKING:
    from resilience.attempts.config import instant_retries
    from resilience.devserver.proxy import FaultProxy
    from resilience.devserver.stack import LocalStack
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "attempts.config": "instant_retries",
            "devserver.proxy": "FaultProxy",
            "devserver.stack": "LocalStack",
        },
    )

__all__ = ["FaultProxy", "LocalStack", "instant_retries"]
