import asyncio
import socket
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollActivityTaskQueueRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from resilience.policy.faults import is_transient
from tests.waiting import eventually


async def test_a_refused_connection_is_transient():
    with socket.socket() as reserved, pytest.raises(RuntimeError) as caught:
        reserved.bind(("127.0.0.1", 0))
        await Client.connect(f"127.0.0.1:{reserved.getsockname()[1]}")
    assert is_transient(caught.value)


async def test_tls_to_a_plain_port_is_permanent(stack):
    stack.temporal.start()
    with pytest.raises(RuntimeError) as caught:
        await Client.connect(stack.temporal.address, tls=True)
    assert not is_transient(caught.value)


async def test_an_unknown_workflow_is_permanent(client):
    with pytest.raises(RPCError) as caught:
        await client.get_workflow_handle("never-started").describe()
    assert not is_transient(caught.value)


async def test_a_call_that_runs_out_of_time_is_transient(client):
    handle = await client.start_workflow("idle", id="outlasts-a-call", task_queue="unserved")
    with pytest.raises(RPCError) as caught:
        await handle.query("anything", rpc_timeout=timedelta(milliseconds=100))
    await handle.terminate()
    assert is_transient(caught.value)


@workflow.defn(sandboxed=False)
class FailsItsTask:
    @workflow.run
    async def run(self) -> None:
        raise RuntimeError


async def test_a_query_of_a_workflow_whose_task_is_being_retried_is_transient(client, queue):
    async def is_failing():
        return (await handle.describe()).raw_description.pending_workflow_task.attempt >= 3

    async with Worker(client, task_queue=queue, workflows=[FailsItsTask]):
        handle = await client.start_workflow(FailsItsTask.run, id=queue, task_queue=queue)
        await eventually(is_failing, 60)
        with pytest.raises(RPCError, match="in failed state") as caught:
            await handle.query("anything")
        await handle.terminate()
    assert is_transient(caught.value)


def test_only_a_busy_or_absent_server_is_transient():
    transient = {s.name for s in RPCStatusCode if is_transient(RPCError("simulated", s, b""))}
    assert transient == {"ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}


def test_a_non_retryable_application_error_is_permanent_whatever_its_cause():
    error = ApplicationError("stop", non_retryable=True)
    error.__cause__ = ConnectionError()
    assert not is_transient(error)


async def test_a_crash_during_a_call_is_transient(client, stack, queue):
    handle = await client.start_workflow("Nobody", id=queue, task_queue=queue)
    request = PollActivityTaskQueueRequest(namespace="default", task_queue=TaskQueue(name=queue))
    polling = asyncio.ensure_future(client.workflow_service.poll_activity_task_queue(request))
    await handle.describe()
    stack.temporal.crash()
    try:
        with pytest.raises(RPCError) as raised:
            await polling
    finally:
        stack.temporal.start()
    assert is_transient(raised.value), (raised.value.status, raised.value.message)
