"""Runs any activity through a real workflow and worker."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from uuid import uuid4

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@dataclass
class Request:
    activity: str
    args: list[Any] = field(default_factory=list)
    local: bool = False
    maximum_attempts: int = 0
    timeout: float = 60
    heartbeat: float = 0


@workflow.defn
class Caller:
    @workflow.run
    async def run(self, request: Request) -> Any:
        options = {
            "args": request.args,
            "start_to_close_timeout": timedelta(seconds=request.timeout),
            "retry_policy": RetryPolicy(maximum_attempts=request.maximum_attempts),
        }
        if request.local:
            return await workflow.execute_local_activity(request.activity, **options)
        return await workflow.execute_activity(
            request.activity,
            heartbeat_timeout=timedelta(seconds=request.heartbeat),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            **options,
        )


class Calling(Worker):
    def __init__(self, client, *activities, **options):
        super().__init__(
            client,
            task_queue=uuid4().hex,
            workflows=[Caller],
            activities=activities,
            activity_executor=ThreadPoolExecutor(100),
            workflow_runner=UnsandboxedWorkflowRunner(),
            **options,
        )

    async def start(self, activity, *args, **options):
        request = Request(activity, list(args), **options)
        return await self.client.start_workflow(
            Caller.run, request, id=uuid4().hex, task_queue=self.task_queue
        )

    async def call(self, activity, *args, **options):
        return await (await self.start(activity, *args, **options)).result()


def refuse(monkeypatch, client, method, status=RPCStatusCode.PERMISSION_DENIED):
    """Deny one call of Temporal's API, as a namespace's permissions can. Returns the requests."""
    requests = []

    async def deny(_, request, **options):
        requests.append(request)
        raise RPCError("Request refused.", status, b"")

    monkeypatch.setattr(type(client.workflow_service), method, deny)
    return requests
