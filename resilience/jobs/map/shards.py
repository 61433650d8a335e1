"""Starting, cancelling and reading a map's shards."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from resilience._internal.codec import codec_for
from resilience.errors import JobNotFound
from resilience.jobs import history, messages
from resilience.jobs.map import protocol
from resilience.jobs.map.protocol import Item, Manifest, Report, ShardProgress, Shards, StartShard
from resilience.policy.faults import is_transient
from resilience.temporal.connection import is_not_found, suppress_not_found
from resilience.temporal.converter import converter_for

SHARD_START_DELAY = 90 * 86400.0
"""A workflow whose start is put off costs no worker any memory. This also limits a map's length."""


def shard_id(prefix: str, number: int) -> str:
    return f"{prefix}/{number}"


@activity.defn(name=protocol.START_SHARDS)
async def start_shards(packed: RawValue) -> RawValue:
    """Returns the progress of each that has ended. Only signal-with-start cuts a delay short."""
    shards = messages.unpack(Shards, packed)
    manifest = shards.manifest

    async def one(number: int) -> bool:
        try:
            await activity.client().start_workflow(
                protocol.SHARD,
                messages.raw("[]"),
                id=shard_id(manifest.prefix, number),
                task_queue=activity.info().task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                start_signal=protocol.START_SHARD,
                start_signal_args=[
                    messages.pack(StartShard(shards.map_id, number, manifest.job, manifest.lineage))
                ],
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    alive = await asyncio.gather(*map(one, shards.numbers))
    ended = [number for number, is_alive in zip(shards.numbers, alive, strict=True) if not is_alive]
    return await _progress_of(manifest.prefix, ended)


@activity.defn(name=protocol.CANCEL_SHARDS)
async def cancel_shards(packed: RawValue) -> RawValue:
    """Returns the progress of each that was started, and has ended."""
    shards = messages.unpack(Shards, packed)
    prefix = shards.manifest.prefix
    ended = await stop(activity.client(), prefix, shards.numbers, gently=shards.woken)
    return await _progress_of(prefix, ended if shards.woken else [])


async def _progress_of(prefix: str, numbers: list[int]) -> RawValue:
    """Read from their histories, since the map may have missed a shard's signal."""
    progresses = []
    for number in numbers:
        succeeded = failed = 0
        with suppress(JobNotFound):
            async for report in reports_of(activity.client(), shard_id(prefix, number)):
                succeeded, failed = succeeded + len(report.results), failed + len(report.failures)
        progresses.append(ShardProgress(number, succeeded, failed, ended=True))
    return messages.raw(codec_for(list[ShardProgress]).encode(progresses))


async def stop(client: Client, prefix: str, numbers: Iterable[int], *, gently: bool) -> list[int]:
    """One that has not started has nothing to clean up, so it is terminated, which needs no worker."""
    ended = []
    for number in numbers:
        handle = client.get_workflow_handle(shard_id(prefix, number))
        with suppress_not_found():
            if not gently:
                await handle.terminate(reason="its map will not run it")
            elif (await handle.describe()).close_time is None:
                await handle.cancel()
                continue
        ended.append(number)
    return ended


async def reports_of(client: Client, id: str) -> AsyncIterator[Report]:
    """Each item's first outcome. After a fault the history is read again from its start."""
    seen: set[int] = set()
    while True:
        try:
            async for report in _stored_reports(client, id, follow=True):
                results = {i: result for i, result in report.results.items() if i not in seen}
                failures = {i: failure for i, failure in report.failures.items() if i not in seen}
                seen.update(results, failures)
                yield Report(results, failures)
            return
        except RPCError as error:
            if is_not_found(error):
                raise JobNotFound(f"Temporal no longer retains the shard {id}") from None
            if not is_transient(error):
                raise
            await asyncio.sleep(0.5)


async def filled_inputs(client: Client, id: str) -> dict[int, str]:
    """The first `Report.inputs` that a running shard has stored for each item."""
    inputs: dict[int, str] = {}
    async for report in _stored_reports(client, id, follow=False):
        inputs = report.inputs | inputs
    return inputs


async def _stored_reports(client: Client, id: str, *, follow: bool) -> AsyncIterator[Report]:
    """A report is in a signal, in a batch's result or in the shard's own."""
    shards, batches = converter_for(client, id), {}
    async for event in client.get_workflow_handle(id).fetch_history_events(wait_new_event=follow):
        signal = event.workflow_execution_signaled_event_attributes
        completed = event.activity_task_completed_event_attributes
        converter, payloads = (
            shards,
            event.workflow_execution_completed_event_attributes.result.payloads,
        )
        if event.activity_task_scheduled_event_attributes.activity_type.name == protocol.BATCH:
            batches[event.event_id] = history.activity_of(protocol.SHARD, event)
        elif batch := batches.get(completed.scheduled_event_id):  # not an interceptor's activity
            converter, payloads = (
                converter_for(client, id, batch),
                completed.result.payloads,
            )
        elif signal.signal_name == protocol.REPORT:
            payloads = signal.input.payloads
        elif signal.signal_name == messages.DETACHED:
            payloads = signal.input.payloads
            del payloads[0]  # what is left is the batch's result, or nothing
        for text in await history.texts(converter, payloads):
            yield Report() if text == "null" else codec_for(Report).decode(text)


async def reports(client: Client, manifest: Manifest) -> AsyncIterator[Report]:
    """As they come, from every shard that can be running, until the last has ended.

    If Temporal has forgotten a shard, `JobNotFound` is raised after all the others' reports.
    """
    numbers, expired = iter(range(manifest.shards)), []
    queue = asyncio.Queue[Report | Exception | None](8)

    async def follow() -> None:
        try:
            for number in numbers:
                try:
                    async for report in reports_of(client, shard_id(manifest.prefix, number)):
                        await queue.put(report)
                except JobNotFound as error:
                    expired.append(error)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    at_once = min(protocol.MAX_SHARDS_PER_PLACE * manifest.parallelism, manifest.shards)
    followers = [asyncio.create_task(follow()) for _ in range(at_once)]
    try:
        while at_once:
            if isinstance(news := await queue.get(), Exception):
                raise news
            if news is None:
                at_once -= 1
            else:
                yield news
    finally:
        for follower in followers:
            follower.cancel()
    if expired:
        raise expired[0]


async def unfinished(client: Client, manifest: Manifest, count: int) -> AsyncIterator[Item]:
    """The `count` items of an ended map that did not succeed. Other items' shards may have expired."""
    expired = None
    for number in range(manifest.shards):
        id = shard_id(manifest.prefix, number)
        try:
            succeeded = {
                index async for report in reports_of(client, id) for index in report.results
            }
        except JobNotFound as error:
            expired = error
            continue
        items = (await history.started_with(client, id)).input
        for item in protocol.split(items or "[]"):
            if item[0] not in succeeded:
                count -= 1
                yield item
    if expired and count > 0:
        raise expired
