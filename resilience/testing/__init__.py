"""Tools for your own tests: instant retries, real servers, and real faults."""

from typing import TYPE_CHECKING

from resilience.lazy import lazy_names

if TYPE_CHECKING:
    from resilience.testing.instant import instant_retries
    from resilience.testing.proxy import FaultProxy
    from resilience.testing.stack import LocalStack
else:
    __getattr__ = lazy_names(
        __name__, {"instant": "instant_retries", "proxy": "FaultProxy", "stack": "LocalStack"}
    )

__all__ = ["FaultProxy", "LocalStack", "instant_retries"]
