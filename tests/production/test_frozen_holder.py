"""A transaction that holds an exclusive key keeps it while its worker lives, and no longer."""

import asyncio
import signal
import time
from pathlib import Path

from resilience import AsyncDatabase
from tests.waiting import eventually

JOBS = """
    import asyncio, os, asyncpg
    from resilience import job

    @job(exclusive="key:{n}")
    async def hold(n: int, db: asyncpg.Connection, context) -> int:
        await db.execute("INSERT INTO t VALUES ($1)", 10 * n + context.attempt)
        open(f"holding-{n}", "w").close()
        while context.attempt == 1 and not os.path.exists("finish"):
            await asyncio.sleep(0.05)
        return context.attempt
"""


async def test_a_frozen_holder_loses_its_key_within_30_s_and_a_slow_one_keeps_it(
    served, jobs, url, queue, rows
):
    served.write("activities.py", JOBS)
    frozen, handle = served.worker(), await jobs.run("hold", 1)
    await eventually(Path("holding-1").exists)
    served.environment["RESILIENCE_TEMPORAL__TASK_QUEUE"] = other = f"{queue}-other"
    served.worker()
    async with type(jobs).connect(task_queue=other) as others, AsyncDatabase(url) as db:
        slow = await others.run("hold", 2)
        await eventually(Path("holding-2").exists)
        await asyncio.sleep(5)  # so that both have had their leases renewed
        frozen.send_signal(signal.SIGSTOP)
        since = time.monotonic()
        async with db.lock("key:1", timeout="30s"):
            assert time.monotonic() - since > 15
        frozen.send_signal(signal.SIGCONT)
        Path("finish").touch()
        assert (await slow.result(30), await handle.result(60) > 1) == (1, True)
    assert rows() == [10 + await handle.result(), 21]
