"""The workers' lifespan, which logs each second what a leak would show in."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

POOLS = ("job_", "asyncio_", "ThreadPoolExecutor-", "temporal_workflow_", "Dummy-")
"""A pool keeps as many threads as its busiest moment needed. Python lists each of the SDK's Rust
threads, as a dummy, from the first time that it logs.
"""


def measure() -> dict[str, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    is_pooled = [thread.name.startswith(POOLS) for thread in threading.enumerate()]
    return {
        "megabytes": pages * os.sysconf("SC_PAGESIZE") // 10**6,
        "pooled_threads": is_pooled.count(True),
        "other_threads": is_pooled.count(False),
        "tasks": len(asyncio.all_tasks()),
        "sockets_and_files": len(list(Path("/proc/self/fd").iterdir())),
    }


@asynccontextmanager
async def reporting() -> AsyncIterator[None]:
    async def report() -> None:
        while True:
            structlog.get_logger().info("vitals", **measure())
            await asyncio.sleep(1)

    task = asyncio.create_task(report())
    yield
    task.cancel()
