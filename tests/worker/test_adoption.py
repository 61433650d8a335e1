"""A team that already runs Temporal adds the plugin, and keeps what it had."""

import asyncio
import contextvars
import dataclasses
import ipaddress
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import pytest
import sentry_sdk
from pydantic import BaseModel, Field
from temporalio import activity, client, converter, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import RetryPolicy, WorkerDeploymentVersion
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker, WorkerDeploymentConfig

from resilience import (
    JobFailed,
    Jobs,
    ResiliencePlugin,
    SetupError,
    Transient,
    configure,
    job,
    resilient,
)
from resilience.temporal.converter import PayloadConverter
from resilience.temporal.starting import may_start_eagerly
from tests.calling import Caller, Calling
from tests.promises.hosts import DURABLE, on
from tests.waiting import eventually


@dataclasses.dataclass
class Upload:
    digest: bytes
    at: datetime


@dataclasses.dataclass
class Fee:
    amount: Decimal
    digest: bytes


class Invoice(BaseModel):
    due: date


class Pair(NamedTuple):
    left: int


NOW = datetime(2027, 1, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("hint", "value"),
    [(Upload, Upload(b"\x9f", NOW)), (dict[str, set[int]], {"b": {1}, "a": set()})],
)
def test_the_converter_writes_and_reads_as_the_default_one(hint, value):
    theirs = converter.default().payload_converter.to_payloads([value])
    assert PayloadConverter().to_payloads([value]) == theirs
    assert PayloadConverter().from_payloads(theirs, [hint]) == [value]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (list[Invoice], [Invoice(due=date(2027, 1, 2))]),
        (Upload, Upload(b"text", NOW)),
        (Fee, Fee(Decimal("0.10"), b"text")),
        (int | float, 1.5),
        (Pair, Pair(1)),
        (Annotated[str, Field(min_length=1)], "text"),
        (ipaddress.IPv4Network, ipaddress.IPv4Network("192.0.2.0/24")),
    ],
)
def test_the_converter_carries_what_pydantics_does(hint, value):
    for writer in (pydantic_data_converter.payload_converter, PayloadConverter()):
        [read] = PayloadConverter().from_payloads(writer.to_payloads([value]), [hint])
        assert (read, type(read)) == (value, type(value))


@dataclasses.dataclass
class Scramble(converter.PayloadCodec, converter.WithSerializationContext):
    """Its key is the context, so a payload can be read only in the one that it was written in."""

    key: bytes = b""

    def with_context(self, context):
        return Scramble(f"{context.workflow_id} {getattr(context, 'activity_type', None)}".encode())

    async def encode(self, payloads):
        marks = {"encoding": b"binary/scrambled", "key": self.key}
        return [Payload(metadata=marks, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        assert {p.metadata["key"] for p in payloads} <= {self.key}
        return [Payload.FromString(p.data[::-1]) for p in payloads]


@pytest.fixture
async def scrambling(stack):
    scrambled = dataclasses.replace(
        converter.default(),
        payload_codec=Scramble(),
        failure_converter_class=converter.DefaultFailureConverterWithEncodedAttributes,
    )
    return await client.Client.connect(stack.temporal.address, data_converter=scrambled)


@job
async def invert(n: int) -> float:
    return 1 / n


async def test_a_worker_starts_only_its_own_queues_rows(jobs, working, sql):
    async with working(invert), Jobs.connect(task_queue="other") as other:
        theirs = await other.enqueue(invert, 1)
        await (await jobs.enqueue(invert, 1)).result()
    assert sql("SELECT claimed FROM resilience.jobs WHERE id = %s", [theirs.id]) == [(False,)]


async def test_a_client_without_the_codec_says_so(jobs, working, scrambling):
    async with working(invert, client=scrambling), Jobs.connect(scrambling) as keyed:
        for n in (1, 0):
            handle = await keyed.run(invert, n)
            with suppress(JobFailed):
                await handle.result()
            for read in (jobs.status, jobs.retry, lambda id: jobs.handle(id).result()):
                with pytest.raises(SetupError, match="can't decode"):
                    await read(handle.id)
        await (mapped := await keyed.map(invert, [1])).wait()
        with pytest.raises(SetupError, match="can't decode"):
            await jobs.map_handle(mapped.id).progress()
        assert await (await jobs.enqueue(invert, 2)).result() == 0.5  # the archive has it


async def test_every_call_works_with_a_codec(working, scrambling, queue):
    async with working(invert, client=scrambling), Jobs.connect(scrambling) as jobs:
        for _ in range(2):
            handle = await jobs.run(invert, 0, id=queue)
        for _ in range(2):
            with pytest.raises(JobFailed, match="ZeroDivisionError"):
                await handle.result()
            handle = await handle.retry()
        assert [item.result async for item in (await jobs.map(invert, [2])).outcomes()] == [0.5]


@workflow.defn
class Reverse:
    @workflow.run
    async def run(self, data: bytes) -> bytes:
        return data[::-1] + b"\xff"


async def test_a_users_workflow_takes_and_returns_bytes(jobs, working):
    async with working(workflows=[Reverse]):
        assert await (await jobs.run(Reverse, b"ab")).result() == b"ba\xff"


tenant = contextvars.ContextVar("tenant", default=None)


class Tenancy(client.Interceptor):
    def intercept_client(self, next):
        class Stamp(client.OutboundInterceptor):
            async def start_workflow(self, input):
                input.headers = {"tenant": Payload(data=(tenant.get() or "nobody").encode())}
                return await super().start_workflow(input)

        return Stamp(next)


async def test_the_callers_headers_reach_an_enqueued_job_and_its_retry(working, stack):
    temporal = await client.Client.connect(stack.temporal.address, interceptors=[Tenancy()])
    async with working(invert, client=temporal), Jobs.connect(temporal) as jobs:
        tenant.set("acme")
        handles = [await jobs.enqueue(invert, 0)]
        tenant.set("operator")
        for _ in range(2):
            with pytest.raises(JobFailed):
                await handles[-1].result()
            handles.append(await handles[0].retry())
    for handle in handles:
        [first, *_] = (await temporal.get_workflow_handle(handle.id).fetch_history()).events
        assert (
            first.workflow_execution_started_event_attributes.header.fields["tenant"].data
            == b"acme"
        )


async def test_a_versioned_worker_starts_and_gets_no_eager_start(working, client, queue):
    version = WorkerDeploymentConfig(
        WorkerDeploymentVersion(queue, "1"), use_worker_versioning=True
    )
    async with working(invert, deployment_config=version) as started:
        await eventually(lambda: started.is_running)
        assert not may_start_eagerly(started.client, queue)


@activity.defn
async def nothing() -> None: ...


@pytest.mark.parametrize("half", [{"workflows": [Caller]}, {"activities": [nothing]}])
async def test_imported_jobs_are_refused_on_half_of_a_queue(configured, client, queue, half):
    job(name="imported")(lambda: None)
    with pytest.raises(SetupError, match=r"jobs=\[\]"):
        Worker(client, task_queue=queue, plugins=[ResiliencePlugin()], **half)


async def test_a_schedule_makes_neither_half_poll_for_the_others_tasks(stack, configured, queue):
    configure(schedules={"nightly": {"run": "Reverse", "input": "ab", "at": "3:00"}})

    async def start(identity, **half):
        temporal = await client.Client.connect(stack.temporal.address, identity=identity)
        options = {
            "plugins": [ResiliencePlugin([])],
            "workflow_runner": UnsandboxedWorkflowRunner(),
        }
        return Worker(temporal, task_queue=queue, **options, **half)

    async def pollers(kind):
        request = DescribeTaskQueueRequest(
            namespace="default", task_queue=TaskQueue(name=queue), task_queue_type=kind
        )
        described = await one.client.workflow_service.describe_task_queue(request)
        return {poller.identity for poller in described.pollers}

    async with await start("w", workflows=[Reverse]) as one, await start("a", activities=[nothing]):
        kinds = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
        for kind in kinds:
            await eventually(lambda: pollers(kind))  # noqa: B023
        assert [await pollers(kind) for kind in kinds] == [{"w"}, {"a"}]


def checkpoint():
    activity.heartbeat("row 10")


@pytest.mark.parametrize("when", ["after its heartbeat", "before its heartbeat"])
async def test_an_activity_that_heartbeats_and_hangs_is_timed_out(client, when):
    async def after():
        if activity.info().attempt == 1:
            checkpoint()
            await asyncio.Event().wait()
        return activity.info().attempt

    async def before():
        if activity.info().attempt == 1:
            await asyncio.Event().wait()
        activity.heartbeat()
        return activity.info().attempt

    hangs = activity.defn(name="hangs")(resilient(after if "after" in when else before))
    async with Calling(client, hangs, plugins=[ResiliencePlugin()]) as calling:
        assert await asyncio.wait_for(calling.call("hangs", heartbeat=1), 30) == 2


@pytest.mark.parametrize("heartbeat_timeout", [0, 60])
async def test_an_activity_gets_no_heartbeat_that_it_does_not_need(client, heartbeat_timeout):
    @activity.defn
    @resilient
    async def transfer():
        await asyncio.sleep(1.5)
        handle = activity.client().get_workflow_handle(activity.info().workflow_id)
        [pending] = (await handle.describe()).raw_description.pending_activities
        return pending.HasField("last_heartbeat_time")

    async with Calling(client, transfer, plugins=[ResiliencePlugin()]) as calling:
        assert await calling.call("transfer", heartbeat=heartbeat_timeout) is False


@workflow.defn
class Patient:
    @workflow.run
    async def run(self, local: bool) -> Any:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        policy = RetryPolicy(initial_interval=timedelta(seconds=0.3), backoff_coefficient=3)
        return await execute(
            "flaky", start_to_close_timeout=timedelta(minutes=1), retry_policy=policy
        )


@pytest.mark.parametrize("local", [False, True])
async def test_a_workflows_longer_interval_holds(working, queue, logs, local):
    calls = []

    @activity.defn
    @resilient
    async def flaky():
        calls.append(time.monotonic())
        if len(calls) < 3:
            raise Transient

    async with working(workflows=[Patient], activities=[flaky]) as started:
        await started.client.execute_workflow(Patient.run, local, id=queue, task_queue=queue)
    assert [entry["delay"] for entry in logs.named("retry.scheduled")] == [0.3, 0.9]
    assert calls[2] - calls[0] > 1


class Declined(Exception):
    pass


class WithReason(converter.DefaultFailureConverter):
    def to_failure(self, exception, payload_converter, failure):
        if isinstance(exception, Declined):
            exception = ApplicationError(str(exception), {"code": 51}, type="CardDeclined")
        super().to_failure(exception, payload_converter, failure)


@pytest.mark.parametrize("name", ["awaited", "blocking", "job"])
async def test_a_failure_converter_and_an_interceptor_get_the_real_error(
    stack, working, queue, name
):
    def decline(card):
        raise Declined(f"{card} was declined")

    async def awaited(card):
        decline(card)

    class Watching(worker.Interceptor):
        def intercept_activity(self, next):
            class Inbound(worker.ActivityInboundInterceptor):
                async def execute_activity(self, input):
                    try:
                        return await super().execute_activity(input)
                    except ApplicationError as error:
                        seen.append(type(error.original))
                        raise

            return Inbound(next)

    seen, card = [], str(4111_1111)
    with_reason = dataclasses.replace(converter.default(), failure_converter_class=WithReason)
    temporal = await client.Client.connect(stack.temporal.address, data_converter=with_reason)
    activities = [
        activity.defn(resilient(awaited)),
        activity.defn(name="blocking")(resilient(lambda card: decline(card))),
    ]
    plugins = [ResiliencePlugin([job(name="job")(lambda card: decline(card))])]
    async with Calling(
        temporal, *activities, plugins=plugins, interceptors=[Watching()]
    ) as calling:
        with pytest.raises(client.WorkflowFailureError) as raised:
            if name == "job":
                await temporal.execute_workflow(
                    "job", card, id=queue, task_queue=calling.task_queue
                )
            await calling.call(name, card)
    failure = raised.value.cause if name == "job" else raised.value.cause.cause
    assert (failure.type, failure.details) == ("CardDeclined", ({"code": 51},))
    assert (seen, card in str(failure.failure)) == ([Declined], False)


@pytest.fixture
def sentry_events():
    events = []

    class Collecting(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    sentry_sdk.init("http://key@127.0.0.1/1", transport=Collecting, default_integrations=False)
    yield events
    sentry_sdk.get_global_scope().set_client(None)


@on(DURABLE)
async def test_sentry_gets_the_last_error_and_no_argument(host, sentry_events):
    async def body(card, _):
        raise ConnectionError(f"the bank dropped {card}")

    await host.run(body, card := str(4111_1111), max_retries=1)
    [event] = sentry_events
    [error] = event["exception"]["values"]
    assert (error["type"], error["value"]) == ("ConnectionError", "the bank dropped ***")
    assert (error["stacktrace"]["frames"][-1]["function"], card in str(event)) == ("body", False)
