"""The faults. Each returns once what it broke is on the way back."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random

from chaos.cluster import Cluster


async def crash_postgres(cluster: Cluster, dice: Random) -> None:
    await asyncio.to_thread(cluster.primary.crash)
    await asyncio.sleep(dice.uniform(0, 2))
    await asyncio.to_thread(cluster.primary.start)


async def restart_postgres(cluster: Cluster, dice: Random) -> None:
    await asyncio.to_thread(cluster.primary.restart)


async def fail_over(cluster: Cluster, dice: Random) -> None:
    await asyncio.to_thread(cluster.fail_over)


async def cut_connections(cluster: Cluster, dice: Random) -> None:
    for proxy in cluster.proxies:
        proxy.reset()


async def silence_connections(cluster: Cluster, dice: Random) -> None:
    for proxy in cluster.proxies:
        proxy.go_silent()
    await asyncio.sleep(_often_brief(dice))
    for proxy in cluster.proxies:
        proxy.heal()


async def drop_commit_replies(cluster: Cluster, dice: Random) -> None:
    def dropped() -> int:
        return sum(proxy.dropped_commit_replies for proxy in cluster.proxies)

    before = dropped()
    for proxy in cluster.proxies * 3:
        proxy.drop_next_commit_reply(containing=b"INSERT INTO")
    while dropped() == before:
        await asyncio.sleep(0.05)


async def restart_temporal(cluster: Cluster, dice: Random) -> None:
    await asyncio.to_thread(cluster.stack.temporal.crash)
    await asyncio.sleep(dice.uniform(0, 2))
    await asyncio.to_thread(cluster.stack.temporal.start)


async def add_column(cluster: Cluster, dice: Random) -> None:
    statement = f"ALTER TABLE accounts ADD COLUMN added_{dice.getrandbits(48)} int"
    await asyncio.to_thread(cluster.sql, statement)


async def take_provider_down(cluster: Cluster, dice: Random) -> None:
    cluster.provider.state = "down"
    await asyncio.sleep(20 if dice.random() < 0.25 else 2)  # the longer outlasts five retries
    cluster.provider.state = "up"


async def throttle_provider(cluster: Cluster, dice: Random) -> None:
    cluster.provider.state = "throttling"
    await asyncio.sleep(dice.uniform(1, 3))
    cluster.provider.state = "up"


async def lose_provider_replies(cluster: Cluster, dice: Random) -> None:
    provider, before = cluster.provider, len(cluster.provider.calls)
    provider.state = "losing replies"
    while len(provider.calls) < before + 3:
        await asyncio.sleep(0.05)
    provider.state = "up"


# Once it is deployed, the first worker is only ever frozen, so that its vitals span the run.


async def kill_worker(cluster: Cluster, dice: Random) -> None:
    worker = dice.choice(cluster.workers[1:])
    worker.kill()
    await worker.start()


async def shut_down_worker(cluster: Cluster, dice: Random) -> None:
    worker = dice.choice(cluster.workers[1:])
    await worker.stop()
    await worker.start()


async def freeze_worker(cluster: Cluster, dice: Random) -> None:
    worker = dice.choice(cluster.workers)
    worker.freeze()
    await asyncio.sleep(_often_brief(dice))
    worker.thaw()


def _often_brief(dice: Random) -> float:
    """One in four outlasts a lease and a heartbeat timeout."""
    return 12 if dice.random() < 0.25 else dice.uniform(0.5, 2)


Fault = Callable[[Cluster, Random], Awaitable[None]]
PROVIDER_FAULTS: list[Fault] = [take_provider_down, throttle_provider, lose_provider_replies]
"""These meet no work until the deploy has ended."""
FAULTS: list[Fault] = [
    crash_postgres,
    restart_postgres,
    fail_over,
    cut_connections,
    silence_connections,
    drop_commit_replies,
    restart_temporal,
    kill_worker,
    shut_down_worker,
    freeze_worker,
    add_column,
    *PROVIDER_FAULTS,
]
