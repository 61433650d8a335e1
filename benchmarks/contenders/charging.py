"""The same job on each system: one call to a mock provider. `python -m` runs a contender's worker."""

import asyncio
import os
import sys
from functools import cache

import aiohttp
import stamina
from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Interceptor, Worker

from benchmarks.contenders import SLOTS, address, on_temporal, url
from resilience import ResiliencePlugin, job

RATE = float(os.environ.get("BENCH_RATE", "0")) or None


@cache
def session():
    return aiohttp.ClientSession(raise_for_status=True)


async def call(n: int, tenant: str) -> None:
    async with session().post(os.environ["BENCH_PROVIDER"], params={"n": n, "tenant": tenant}):
        pass


@job(uses="payments", timeout="10s")
async def charge(n: int) -> None:
    await call(n, "")


@job(uses="tenant:{tenant}", fairness="{tenant}", timeout="10s")
async def sync_tenant(order: dict[str, str]) -> None:
    await call(int(order["n"]), order["tenant"])


@job(timeout="10s")
async def count_attempts() -> int:
    return CountsAttempts.seen


class CountsAttempts(Interceptor):
    """Temporal's own count goes back to 1 when an activity is called back early."""

    seen = 0

    def intercept_activity(self, next):
        CountsAttempts.seen += 1
        return next


async def ours():
    client, plugins = await Client.connect(address()), [ResiliencePlugin()]
    await Worker(client, task_queue="bench", plugins=plugins, interceptors=[CountsAttempts()]).run()


async def temporal(wrap=lambda body: body):
    body = activity.defn(name="job")(wrap(call))
    await on_temporal.serve([body], max_task_queue_activities_per_second=RATE)


async def temporal_stamina():
    await temporal(stamina.retry(on=aiohttp.ClientError))


async def dbos(backoff_rate=2.0, interval_seconds=1.0):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": url(), "log_level": "ERROR"})
    backoff = {"backoff_rate": backoff_rate, "interval_seconds": interval_seconds}
    step = DBOS.step(retries_allowed=True, max_attempts=1000, **backoff)(call)

    @DBOS.workflow(name="job")
    async def charge(n, tenant):
        await step(n, tenant)

    DBOS.launch()
    limiter = RATE and {"limit": int(RATE), "period": 1}
    await DBOS.register_queue_async(
        "bench", worker_concurrency=5 * SLOTS, polling_interval_sec=0.1, limiter=limiter
    )
    await asyncio.Event().wait()


async def dbos_steady():
    await dbos(backoff_rate=1.0, interval_seconds=5.0)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]]())
