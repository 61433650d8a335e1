"""Faults under 200 jobs. Arguments choose cases and contenders: `crash:20 lost_reply dbos_queue`."""

import asyncio
import sys
import time
from contextlib import suppress

from benchmarks.contenders import BAD_INPUT
from benchmarks.running import Arena

JOBS = 200
OURS = "our_activity"
CONTENDERS = [OURS, "dbos_queue", "temporal", "temporal_stamina", "procrastinate_queue"]


async def verdict(arena, count, since=None, patience=90):
    await arena.rows_reach(count, patience)
    await asyncio.sleep(3)  # a duplicate may come after the last new row
    missing, duplicated, last = arena.tally(count)
    text = f"{await arena.client.failed()} failed, {missing} missing, {duplicated} duplicated"
    text += f", last row {last - since:.1f} s after" if since else ""
    return text + (f", {arena.restarts} worker restarts" if arena.restarts else "")


async def crash(contender, seconds):
    async with Arena(contender, faults=True) as arena:
        # Starts go on while the first jobs run, so that the crash finds most of them still to do.
        starting = asyncio.create_task(arena.client.start(range(JOBS)))
        await arena.rows_reach(20)
        left = arena.tally(JOBS)[0]
        before = arena.runs
        arena.stack.postgres.crash()
        await asyncio.gather(starting, asyncio.sleep(float(seconds)))
        during = arena.runs - before
        await asyncio.to_thread(arena.stack.postgres.start)
        outcome = await verdict(arena, JOBS, time.time())
        return f"{outcome}; {during} runs in the outage for {left} jobs left"


async def lost_reply(contender):
    """The reply to the COMMIT that follows the job's INSERT."""
    async with Arena(contender, faults=True, proxied=True) as arena:
        arena.proxy.drop_next_commit_reply(containing=b"lose the reply")
        await arena.client.start([0], "lose the reply")
        await asyncio.sleep(10)  # longer than any contender's first backoff
        outcome = await verdict(arena, 1)
        assert arena.proxy.dropped_commit_replies == 1
        return outcome


async def permanent(contender):
    async with Arena(contender, faults=True) as arena:
        started = time.monotonic()
        with suppress(Exception):
            await asyncio.wait_for(arena.client.run(BAD_INPUT), 15)
        took = time.monotonic() - started
        return f"{arena.runs} attempts, " + (
            f"known in {took:.2f} s" if took < 15 else "still going"
        )


async def crowd(contender, count=5000):
    async with Arena(contender, faults=True) as arena:
        arena.stack.postgres.crash()
        await arena.client.start(range(count))
        await arena.client.run(-2, name="no_database")  # behind the last job's first attempt
        memory, waits = [arena.memory], []
        for n in range(6):
            await asyncio.sleep(5)
            started = time.monotonic()
            await arena.client.run(n, name="no_database")
            waits.append(time.monotonic() - started)
            memory.append(arena.memory)
        during = arena.runs
        await asyncio.to_thread(arena.stack.postgres.start)
        return (
            f"{await verdict(arena, count, time.time())}; {during} runs in the outage; "
            f"a job with no database took at most {max(waits):.2f} s; "
            f"worker memory {memory[0]:.0f} MB at first, {max(memory):.0f} MB at most"
        )


CASES = {
    "crash:20": CONTENDERS,
    "crash:7": CONTENDERS[:2],
    "crash:60": CONTENDERS[:2],
    "lost_reply": CONTENDERS,
    "permanent": CONTENDERS,
    "crowd": [OURS],
}

if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if word in CONTENDERS]
    for case in [word for word in sys.argv[1:] if word not in chosen] or CASES:
        name, *arguments = case.split(":")
        for contender in chosen or CASES.get(case, CONTENDERS):
            outcome = asyncio.run(globals()[name](contender, *arguments))
            print(f"{case:15} {contender:20} {outcome}", flush=True)
