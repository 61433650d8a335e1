"""The workflow of a batch: one activity, which takes batched jobs from the outbox."""

from datetime import timedelta
from itertools import count

from temporalio import workflow

from resilience.jobs import messages
from resilience.jobs.workflows.activities import Activities


class RowsWorkflow:
    """Its jobs' rows name it. Once it has ended, those that are unfinished have lost their worker."""

    @workflow.run
    async def run(self) -> None:
        repeats = count()
        await Activities().execute(
            messages.RUN_ROWS,
            lambda: [messages.raw(str(next(repeats)))],
            start_to_close_timeout=timedelta(days=3650),  # the worker enforces each job's own
        )
