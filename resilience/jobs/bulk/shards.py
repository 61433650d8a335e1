"""Storing, waking and dismissing a map's shards."""

import asyncio
from collections.abc import Iterable

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from resilience.jobs import wire
from resilience.jobs.backend import is_not_found
from resilience.jobs.bulk import messages
from resilience.jobs.bulk.messages import Go, Shards

ASLEEP_FOR = 90 * 86400.0
"""A workflow whose start is put off costs no worker any memory. This also limits a map's length."""


def shard_id(prefix: str, number: int) -> str:
    return f"{prefix}/{number}"


@activity.defn(name=messages.WAKE)
async def wake(packed: RawValue) -> list[int]:
    """Returns those that have ended. Only signal-with-start cuts a start's delay short."""
    shards = wire.unpack(Shards, packed)
    manifest = shards.manifest

    async def one(number: int) -> bool:
        try:
            await activity.client().start_workflow(
                messages.SHARD,
                wire.raw("[]"),
                id=shard_id(manifest.prefix, number),
                task_queue=activity.info().task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                start_signal=messages.GO,
                start_signal_args=[
                    wire.pack(Go(shards.map_id, number, manifest.job, manifest.lineage))
                ],
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    alive = await asyncio.gather(*map(one, shards.numbers))
    return [number for number, is_alive in zip(shards.numbers, alive, strict=True) if not is_alive]


@activity.defn(name=messages.DISMISS)
async def dismiss(packed: RawValue) -> list[int]:
    """Returns those that have ended."""
    shards = wire.unpack(Shards, packed)
    return await stop(
        activity.client(), shards.manifest.prefix, shards.numbers, gently=shards.woken
    )


async def stop(client: Client, prefix: str, numbers: Iterable[int], *, gently: bool) -> list[int]:
    """One that is asleep has nothing to clean up, and is terminated without troubling a worker."""
    ended = []
    for number in numbers:
        handle = client.get_workflow_handle(shard_id(prefix, number))
        try:
            if not gently:
                await handle.terminate(reason="its map will not run it")
            elif (await handle.describe()).close_time is None:
                await handle.cancel()
                continue
        except RPCError as error:
            if not is_not_found(error):
                raise
        ended.append(number)
    return ended
