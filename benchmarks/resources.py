"""Jobs against a provider that is down or has limits. Arguments: `outage:60 rate:50:2000 dbos`."""

import asyncio
import os
import subprocess
import sys
from bisect import bisect_left
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic
from types import SimpleNamespace

import psycopg

from benchmarks.contenders import dbos_queue, on_temporal, our_job
from benchmarks.contenders.charging import charge, count_attempts, sync_tenant
from benchmarks.provider import Provider
from benchmarks.report import spread
from benchmarks.running import WARM_UP, at_most
from resilience import configure
from resilience.testing import LocalStack

CONTENDERS = ["ours", "temporal", "temporal_stamina", "dbos", "dbos_steady"]


@asynccontextmanager
async def arena(contender, workers=1, **environment):
    async with AsyncExitStack() as cleanup:
        stack, provider = await cleanup.enter_async_context(LocalStack()), Provider()
        os.environ["RESILIENCE_POSTGRES__URL"] = stack.postgres.url
        os.environ["RESILIENCE_TEMPORAL__ADDRESS"] = stack.temporal.address
        os.environ["BENCH_PROVIDER"] = await cleanup.enter_async_context(provider.serving())
        configure()
        log = cleanup.enter_context((stack.folder / "worker.log").open("a"))
        for _ in range(workers):
            command = [sys.executable, "-m", "benchmarks.contenders.charging", contender]
            worker = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
            cleanup.callback(lambda worker=worker: (worker.kill(), worker.wait()))
            while "dbos" in contender and not has_a_queue(stack.postgres.url):
                await asyncio.sleep(0.5)
        module = {"ours": our_job, "dbos": dbos_queue}.get(contender[:4], on_temporal)
        client = await cleanup.enter_async_context(module.connect())
        await asyncio.sleep(3 * workers)
        await start(client, range(WARM_UP, WARM_UP + 10))
        await provider.has_served(10)
        provider.reset()
        yield SimpleNamespace(provider=provider, client=client)


def has_a_queue(url):
    with psycopg.connect(url) as db, suppress(psycopg.errors.UndefinedTable):
        return db.execute("SELECT FROM dbos.queues").rowcount


async def start(client, numbers, *, in_bulk=False):
    if not hasattr(client, "jobs"):
        await client.start(numbers)
    elif in_bulk:
        await client.jobs.map(charge, numbers)
    else:
        await at_most(50, (client.jobs.run(charge, n) for n in numbers))


async def outage(contender, seconds, count=1000):
    async with arena(contender) as run:
        provider = run.provider
        provider.is_down, began = True, monotonic()
        await asyncio.gather(start(run.client, range(count)), asyncio.sleep(seconds))
        provider.is_down, back, calls = False, monotonic(), len(provider.calls)
        late = sum(at > (began + back) / 2 for at, _ in provider.calls) / ((back - began) / 2)
        await provider.has_served(count)
        ends = sorted(end - back for *_, end in provider.served.values())
        return (
            f"{count - len(ends)} not done; {calls} calls in the outage, {late:.1f}/s in its second "
            f"half; first success after {ends[0]:.1f} s, last after {ends[-1]:.1f} s"
        )


async def rate(contender, limit, count=5000, *, is_stated=True):
    stated = {"BENCH_RATE": str(limit), "RESILIENCE_RESOURCES__PAYMENTS__RATE": f"{limit}/s"}
    async with arena(contender, 3, **(stated if is_stated else {})) as run:
        provider = run.provider
        if not is_stated:
            provider.limit = limit
        await start(run.client, range(count), in_bulk=True)
        await provider.has_served(count)
        starts = sorted(began for _, began, _ in provider.served.values())
        busiest = max(bisect_left(starts, at + 1) - index for index, at in enumerate(starts))
        return (
            f"{count - len(starts)} not done; {len(starts) / (starts[-1] - starts[0]) / limit:.0%} "
            f"of the limit used; {busiest} calls in the busiest second; "
            f"{1 - len(starts) / len(provider.calls):.1%} refused"
        )


async def refusals(contender, limit, count=5000):
    return await rate(contender, limit, count, is_stated=False)


async def tenants(contender, milliseconds, count=2000):
    async with arena(contender, RESILIENCE_RESOURCES__TENANT__CONCURRENCY="2") as run:
        provider, jobs, waits = run.provider, run.client.jobs, []
        provider.latency = milliseconds / 1000
        orders = ({"n": str(n), "tenant": "large"} for n in range(count))
        await at_most(50, (jobs.run(sync_tenant, order) for order in orders))
        since = monotonic()
        for n in range(count, count + 10):
            asked = monotonic()
            await (await jobs.run(sync_tenant, {"n": str(n), "tenant": "small"})).result()
            waits.append(provider.served[n][1] - asked)
            await asyncio.sleep(2)
        await provider.has_served(count + 10)
        spans = [(a, b) for name, a, b in provider.served.values() if name == "large" and a > since]
        busy = sum(b - a for a, b in spans) / 2 / (max(b for _, b in spans) - since)
        tries = await (await jobs.run(count_attempts)).result()
        return (
            f"{count + 10 - len(provider.served)} not done; at most "
            f"{provider.most_in_flight['large']} at once; places {busy:.0%} busy; another tenant "
            f"waited {spread(waits)} s; {tries / (count + 21) - 1:.1f} more attempts a job"
        )


CASES = {
    "outage:300": ["ours"],
    "outage:25": CONTENDERS,
    "rate:100": ["ours"],
    "rate:20:400": ["ours", "temporal", "dbos"],
    "refusals:100": ["ours"],
    "refusals:20:400": ["ours", "temporal", "dbos"],
    "tenants:100": ["ours"],
}

if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if word in CONTENDERS]
    for case in [word for word in sys.argv[1:] if word not in chosen] or CASES:
        name, *arguments = case.split(":")
        for contender in chosen or CASES.get(case, CONTENDERS):
            outcome = asyncio.run(globals()[name](contender, *map(int, arguments)))
            print(f"{case:16} {contender:17} {outcome}", flush=True)
