"""What the contenders with a workflow and an activity share."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.contenders import INSERT, SLOTS, address, hold
from benchmarks.running import at_most


@workflow.defn
class OneActivity:
    @workflow.run
    async def run(self, name: str, n: int, note: str, attempts: int) -> None:
        await workflow.execute_activity(
            name,
            args=[n, note],
            start_to_close_timeout=timedelta(seconds=60),
            retry_policy=RetryPolicy(maximum_attempts=attempts),
        )


async def insert(connection, n, note):
    await connection.execute(INSERT, [n, note])
    if hold():
        await asyncio.sleep(hold())


async def serve(activities, plugins=(), client=None, **options):
    client = client or await Client.connect(address(), plugins=plugins)
    await Worker(
        client,
        task_queue="bench",
        workflows=[OneActivity],
        activities=activities,
        max_concurrent_activities=SLOTS,
        # As many polls as our plugin sets up for jobs.
        max_concurrent_workflow_task_polls=40,
        max_concurrent_activity_task_polls=SLOTS,
        nonsticky_to_sticky_poll_ratio=0.75,
        workflow_runner=UnsandboxedWorkflowRunner(),
        **options,
    ).run()


class Starter:
    def __init__(self, client, attempts):
        self.client, self.attempts, self.handles = client, attempts, []

    async def begin(self, n, note="", name="job"):
        arguments = [name, n, note, self.attempts]
        return await self.client.start_workflow(
            OneActivity.run,
            args=arguments,
            id=f"{name}-{n}",
            task_queue="bench",
            request_eager_start=True,
        )

    async def start(self, numbers, note=""):
        self.handles += await at_most(50, (self.begin(n, note) for n in numbers))

    async def run(self, n, note="", name="job"):
        await (await self.begin(n, note, name)).result()

    async def failed(self):
        states = await at_most(50, (handle.describe() for handle in self.handles))
        return sum(state.status.name not in ("RUNNING", "COMPLETED") for state in states)


@asynccontextmanager
async def connect(attempts=0):
    yield Starter(await Client.connect(address()), attempts)
