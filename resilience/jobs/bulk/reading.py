"""Reads items and their outcomes from the histories of a map's shards."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.service import RPCError

from resilience.codec import codec_for
from resilience.errors import JobNotFound
from resilience.jobs import history
from resilience.jobs.backend import is_not_found
from resilience.jobs.bulk import messages
from resilience.jobs.bulk.messages import Item, Manifest, Report
from resilience.jobs.bulk.shards import shard_id
from resilience.jobs.bulk.workflows import STRAGGLERS
from resilience.policy.faults import is_transient


async def reports(client: Client, manifest: Manifest) -> AsyncIterator[Report]:
    """As they come, from every shard that can be running, until the last has ended."""
    numbers = iter(range(manifest.shards))
    queue = asyncio.Queue[Report | Exception | None](8)

    async def follow() -> None:
        try:
            for number in numbers:
                async for report in _reports_of(client, shard_id(manifest.prefix, number)):
                    await queue.put(report)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    at_once = min(STRAGGLERS * manifest.parallelism, manifest.shards)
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


async def unfinished(client: Client, manifest: Manifest) -> AsyncIterator[Item]:
    """The items of an ended map that did not succeed."""
    for number in range(manifest.shards):
        id = shard_id(manifest.prefix, number)
        succeeded = {index async for report in _reports_of(client, id) for index in report.results}
        _, items = await history.started_with(client, id)
        for item in messages.split(items or "[]"):
            if item[0] not in succeeded:
                yield item


async def _reports_of(client: Client, id: str) -> AsyncIterator[Report]:
    """Each item's first outcome. After a fault the history is read again from its start."""
    seen: set[int] = set()
    while True:
        try:
            async for event in client.get_workflow_handle(id).fetch_history_events(
                wait_new_event=True
            ):
                signal = event.workflow_execution_signaled_event_attributes
                payloads: Sequence[Payload] = (
                    (signal.input.payloads if signal.signal_name == messages.REPORT else ())
                    or event.activity_task_completed_event_attributes.result.payloads
                    or event.workflow_execution_completed_event_attributes.result.payloads
                )
                for text in await history.texts(client, payloads):
                    report: Report = codec_for(Report).decode(text)
                    results = {i: result for i, result in report.results.items() if i not in seen}
                    failures = {
                        i: failure for i, failure in report.failures.items() if i not in seen
                    }
                    seen.update(results, failures)
                    yield Report(results, failures)
            return
        except RPCError as error:
            if is_not_found(error):
                raise JobNotFound(f"Temporal no longer retains the shard {id}") from None
            if not is_transient(error):
                raise
            await asyncio.sleep(0.5)
