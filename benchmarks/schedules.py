"""Syncs 500 schedules, then again with nothing to change."""

import asyncio
from collections import Counter
from time import perf_counter

from temporalio.client import Client

from resilience import configure
from resilience.jobs.scheduling.declaration import declared
from resilience.jobs.scheduling.sync import sync
from resilience.testing import LocalStack

COUNT = 500
CRONS = ["0 {m} 2 ? * MON-FRI", "0 {m} 8 L * ?", "{m} */4 * * *", "0 {m} 17 ? * 6#3"]


async def main():
    tables = {
        f"s{n}": {"run": "job", "cron": CRONS[n % 4].format(m=n % 60), "timezone": "Europe/Berlin"}
        for n in range(COUNT)
    }
    async with LocalStack() as stack:
        configure(schedules=tables)
        client = await Client.connect(stack.temporal.address)
        print(f"\nSyncing {COUNT} schedules")
        for _ in range(2):
            started = perf_counter()
            changes = await sync(client, declared("bench", {"job": "job"}))
            print(
                f"  {dict(Counter(changes.values()))} in {perf_counter() - started:.1f} s",
                flush=True,
            )


asyncio.run(main())
