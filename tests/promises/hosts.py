"""Every way to run work, behind one interface, so that each promise is tested on each.

A test gives an `async def body(argument, db)`. A sync host runs it in a thread, with no event loop.
With `db=True`, a plain call or an activity gives it the connection of `once`. With `db` set to an
annotation, only a plain call does.
"""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import uuid4

import pytest
from temporalio import activity
from temporalio.client import ActivityFailureError, WorkflowFailureError
from temporalio.exceptions import ActivityError, CancelledError

from resilience import AsyncDatabase, Database, JobCancelled, JobFailed, configure, job, resilient
from resilience._internal.sync_bridge import pause, run_blocking
from tests.calling import Caller, Request

ACTIVITIES = ["activity", "local activity", "standalone activity"]
JOBS = ["job", "quick job", "step", "map item", "batched job"]
DURABLE = ACTIVITIES + JOBS
ALL = ["plain call", *DURABLE]


def on(kinds):
    """Run a test with each of these hosts, sync and async."""
    hosts = [f"{flavor} {kind}" for kind in kinds for flavor in ("sync", "async")]
    return pytest.mark.parametrize("host", hosts, indirect=True)


@dataclass(frozen=True)
class Failed:
    type: str
    message: str = ""


CANCELLED = Failed("Cancelled")


class Host(AsyncExitStack):
    def __init__(self, name, jobs, working):
        super().__init__()
        flavor, _, self.kind = name.partition(" ")
        self.is_async = flavor == "async"
        self._jobs, self._working = jobs, working

    async def sleep(self, seconds):
        await pause(seconds, is_async=self.is_async)

    async def run(self, body, argument=0, **options):
        """The result, or `Failed`."""
        await self.serve(body, **options)
        return await (await self.start(argument))

    async def serve(self, body, *, db=False, takes=Any, returns=Any, worker=None, **options):
        self.database = (AsyncDatabase if self.is_async else Database)()
        self.callback(self.database._close)
        if self.kind in JOBS:
            own = {"quick job": {"timeout": "10s"}, "batched job": {"batch": True}}
            function = self._function(body, takes, returns, db)
            self.work = job(name="work", **own.get(self.kind, {}) | options)(function)
            configure(units={"unit": {"steps": [{"job": "work"}]}} if self.kind == "step" else {})
        else:
            if db is True or (db and self.kind == "plain call"):
                body, db = self._in_once(body, returns, db), False
            function = self._function(body, takes, returns, db)
            self.work = resilient(name="work", **options)(function)
        if self.kind != "plain call":
            await self._start_worker(**worker or {})

    def _function(self, body, takes, returns, db=False):
        async def awaited(argument, db=None):
            return await body(argument, db)

        def blocking(argument, db=None):
            return run_blocking(body(argument, db))

        function = awaited if self.is_async else blocking
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter("argument", kind, annotation=takes)]
        annotation = {} if db is True else {"annotation": db}
        parameters += [inspect.Parameter("db", kind, **annotation)] if db else []
        function.__signature__ = inspect.Signature(parameters, return_annotation=returns)
        function.__annotations__ = {"argument": takes, "return": returns}
        return function

    def _in_once(self, body, returns, db):
        async def in_once(argument, _):
            async def work(connection: Any if db is True else db) -> returns:
                return await body(argument, connection)

            once = self.database.once(f"work:{argument}", work)
            return await once if self.is_async else once

        return in_once

    async def _start_worker(self, activities=(), **options):
        if self.kind in ACTIVITIES:
            activities = [*activities, activity.defn(name="work")(self.work)]
        self.worker = self._working(
            *[self.work] * (self.kind in JOBS),
            workflows=[Caller],
            activities=activities,
            activity_executor=ThreadPoolExecutor(100),
            **options,
        )
        await self.enter_async_context(self.worker)

    async def start(self, argument=0):
        """A task for the outcome. `cancel` then asks the work to stop."""
        start = {
            "plain call": self._call,
            "standalone activity": self._start_standalone,
            "map item": self._start_map,
        }.get(self.kind, self._start_job if self.kind in JOBS else self._start_workflow)
        outcome, self.cancel = await start(argument)
        return asyncio.create_task(asyncio.wait_for(_described(outcome), 60))

    async def _call(self, argument):
        call = self.work(argument) if self.is_async else asyncio.to_thread(self.work, argument)
        task = asyncio.create_task(call)

        async def cancel():
            task.cancel()

        return task, cancel

    async def _start_workflow(self, argument):
        request = Request("work", [argument], local=self.kind == "local activity", heartbeat=2)
        handle = await self.worker.client.start_workflow(
            Caller.run, request, id=uuid4().hex, task_queue=self.worker.task_queue
        )
        return handle.result(), handle.cancel

    async def _start_standalone(self, argument):
        handle = await self.worker.client.start_activity(
            "work",
            argument,
            id=uuid4().hex,
            task_queue=self.worker.task_queue,
            start_to_close_timeout=timedelta(minutes=1),
            heartbeat_timeout=timedelta(seconds=2),
        )
        return handle.result(), handle.cancel

    async def _start_job(self, argument):
        handle = await self._jobs.run("unit" if self.kind == "step" else self.work, argument)

        async def result():
            value = await handle.result()
            return value["work"] if self.kind == "step" else value

        return result(), handle.cancel

    async def _start_map(self, argument):
        handle = await self._jobs.map(self.work, [argument])

        async def result():
            await handle.wait()
            async for item in handle.outcomes():
                return Failed(item.error.type, item.error.message) if item.error else item.result
            return CANCELLED

        return result(), handle.cancel


async def _described(outcome):
    try:
        return await outcome
    except JobCancelled, asyncio.CancelledError:
        return CANCELLED
    except JobFailed as failure:
        return Failed(failure.error_type, failure.message)
    except (WorkflowFailureError, ActivityFailureError) as failure:
        cause = failure.cause.cause if isinstance(failure.cause, ActivityError) else failure.cause
        return CANCELLED if isinstance(cause, CancelledError) else Failed(cause.type, cause.message)
    except Exception as error:
        return Failed(type(error).__name__, str(error))
