"""Starts and cancels workflows, for the client, the outbox relay and maps alike."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Literal, get_args

from temporalio.client import Client, StartWorkflowInput
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from resilience import settings
from resilience.errors import JobError, SetupError, UnreadablePayload
from resilience.jobs import history, messages
from resilience.jobs.outcomes import BY_FORCE, NEVER_BEGAN
from resilience.jobs.request import Submission, on_another_queue
from resilience.postgres.adapters import in_django_test
from resilience.retry.decorator import ours
from resilience.telemetry import tracing
from resilience.temporal.connection import (
    client_plugins,
    connect_options,
    runtime,
    suppress_not_found,
)
from resilience.temporal.starting import may_start_eagerly, rehearse, with_headers

Operation = Literal["run", "resume", "enqueue", "cancel", "retry", "status"]


def refuse_in_django_test() -> None:
    """Nobody has asked for a `--local` server: a program finds it by running in its folder."""
    if in_django_test() and settings.current().temporal_is_local:
        raise SetupError(
            "this test would reach the real worker that is running in this folder, which "
            "does not use the test's database; run the test in `with fake_jobs():`"
        )


class Starter:
    """Starts jobs on one task queue. Each call is tried once."""

    def __init__(
        self,
        client: Client | None = None,
        task_queue: str | None = None,
    ) -> None:
        self._client = client
        self._options: dict[str, Any] = (
            {} if client else connect_options() | {"plugins": client_plugins()}
        )
        self.may_intercept = bool(client or self._options["plugins"])
        """Whether the user's interceptors may want to see each start."""
        self.namespace: str = client.namespace if client else self._options["namespace"]
        self.task_queue = task_queue or settings.current().temporal.task_queue

    async def temporal(self) -> Client:
        """Connects at the first call, so that `enqueue` works with Temporal down."""
        if self._client is None:
            self._client = await Client.connect(
                **self._options,
                interceptors=tracing.with_temporal_tracing(),
                runtime=runtime(),
                lazy=True,
            )
        return self._client

    async def start(self, job: Submission, *, eagerly: bool = True) -> None:
        refuse_in_django_test()
        client, options = await self.temporal(), self._start_options(job)
        eager = (
            eagerly and not job.options.delay and may_start_eagerly(client, options["task_queue"])
        )
        try:
            await with_headers(client, job.headers).start_workflow(
                job.target.name, **options, request_eager_start=eager
            )
        except WorkflowAlreadyStartedError:
            first = await history.started_with(client, job.id)
        else:
            return
        job.check_same_as(first.name, first.input)
        await self.check_same_queue(job, first.options.task_queue)

    async def check_same_queue(self, job: Submission, task_queue: str | None) -> None:
        """Raise unless `job` would start on `task_queue`, where an interceptor may send it."""
        if task_queue and task_queue not in (job.options.task_queue, self.task_queue):
            routed = await self.rehearse(job)
            if routed is None or routed.task_queue != task_queue:
                raise on_another_queue(job.id, task_queue)

    def _start_options(self, job: Submission) -> dict[str, Any]:
        return {
            "args": [] if job.input is None else [messages.raw(job.input)],
            "id": job.id,
            "task_queue": job.options.task_queue or self.task_queue,
            "priority": job.options.temporal_priority,
            "id_reuse_policy": WorkflowIDReusePolicy.REJECT_DUPLICATE,
            "start_delay": timedelta(seconds=job.options.delay) or None,
            "memo": {messages.LINEAGE_MEMO: messages.raw(job.lineage)} if job.lineage else None,
        }

    async def rehearse(self, job: Submission) -> StartWorkflowInput | None:
        if not self.may_intercept:
            return None
        return await rehearse(await self.temporal(), job.target.name, **self._start_options(job))

    async def cancel_started(self, id: str, *, force: bool = False) -> bool:
        """False if Temporal has no such job."""
        client = await self.temporal()
        handle = client.get_workflow_handle(id)
        with suppress_not_found():
            if force:
                await handle.terminate(reason=BY_FORCE)
                return True
            await handle.cancel()
            described = await handle.describe()
            # No worker will come to act on the request, and nothing has run that needs undoing.
            stall = await history.stall_of(client, handle, described)
            unknown = (
                stall is not None and stall.type == "UnknownJob" and described.history_length < 9
            )
            if unknown:
                await handle.terminate(reason=NEVER_BEGAN)
            return True
        return False


async def with_retries[T](operation: Operation, call: Callable[[], Awaitable[T]]) -> T:
    """Retry `call` as the job named `operation`."""
    answer: T | JobError | UnreadablePayload = await _RETRIED[operation](call)
    if isinstance(answer, JobError | UnreadablePayload):
        raise answer
    return answer


async def _attempt(call: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await call()
    except (JobError, UnreadablePayload) as refusal:  # an answer, and not a failure to log
        return refusal


_RETRIED = {name: ours(_attempt, name) for name in get_args(Operation)}
_RETRIED["status"] = ours(_attempt, "status", max_retries=2)
