"""Tools for your own tests: instant retries, jobs with no server, real servers, and real faults."""

from typing import TYPE_CHECKING

from resilience._internal.lazy import lazy_names

if TYPE_CHECKING:
    from resilience.attempts.config import instant_retries
    from resilience.devserver.proxy import FaultProxy
    from resilience.devserver.stack import LocalStack
    from resilience.testing.fake import FakeJobs, StartedJob, fake_jobs
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "attempts.config": "instant_retries",
            "devserver.proxy": "FaultProxy",
            "devserver.stack": "LocalStack",
            "testing.fake": "FakeJobs StartedJob fake_jobs",
        },
    )

__all__ = ["FakeJobs", "FaultProxy", "LocalStack", "StartedJob", "fake_jobs", "instant_retries"]
