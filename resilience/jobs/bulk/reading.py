"""Reads items and their outcomes from the histories of a map's shards."""

import asyncio
from collections.abc import AsyncIterator

from temporalio.client import Client

from resilience.jobs import history
from resilience.jobs.bulk import messages
from resilience.jobs.bulk.messages import Item, Manifest, Report
from resilience.jobs.bulk.shards import reports_of, shard_id
from resilience.jobs.bulk.workflows import STRAGGLERS


async def reports(client: Client, manifest: Manifest) -> AsyncIterator[Report]:
    """As they come, from every shard that can be running, until the last has ended."""
    numbers = iter(range(manifest.shards))
    queue = asyncio.Queue[Report | Exception | None](8)

    async def follow() -> None:
        try:
            for number in numbers:
                async for report in reports_of(client, shard_id(manifest.prefix, number)):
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
        succeeded = {index async for report in reports_of(client, id) for index in report.results}
        items = (await history.started_with(client, id)).input
        for item in messages.split(items or "[]"):
            if item[0] not in succeeded:
                yield item
