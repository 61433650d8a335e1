"""Starts a map. Nothing runs until every item is stored."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Self

from temporalio.service import RPCError

from resilience._internal.codec import codec_for
from resilience.attempts.identity import Identity
from resilience.errors import InvalidInput, JobConflict
from resilience.jobs import history, messages
from resilience.jobs.map import protocol
from resilience.jobs.map.protocol import Item, Manifest
from resilience.jobs.map.shards import SHARD_START_DELAY, shard_id, stop
from resilience.jobs.messages import Lineage
from resilience.jobs.options import (
    ChildOptions,
    StartOptions,
    checked_priority,
    fairness_key,
    new_id,
    refuse_unknown,
    startable_id,
)
from resilience.jobs.request import Submission
from resilience.jobs.starter import Starter, with_retries
from resilience.jobs.target import RawJson, Target
from resilience.temporal.connection import if_found

PARALLELISM = 16
MIN_ITEMS = 8
MAX_SHARD = 500_000
"""In bytes, unless one item is larger. Temporal warns of a payload above 512 KiB."""
AT_ONCE = 8
SHARD_SUFFIX = 20
"""The most bytes that a shard's id adds to its map's."""


class MapOptions(ChildOptions, total=False):
    """What `map` takes."""

    parallelism: int


@dataclass(frozen=True)
class NewMap:
    """Everything that a map is started with, but its items."""

    target: Target
    id: str
    parallelism: int
    options: StartOptions
    lineage: Lineage | None = None

    @classmethod
    def of(cls, target: Target, given: MapOptions) -> Self:
        refuse_unknown(given, MapOptions)
        if not 1 <= (parallelism := given.get("parallelism", PARALLELISM)) <= 200:
            raise InvalidInput("parallelism should be from 1 to 200")
        id = given.get("id")
        id = new_id(target.name) if id is None else startable_id(id, reserve=SHARD_SUFFIX)
        priority = checked_priority(given.get("priority")) or target.options.priority
        return cls(target, id, parallelism, replace(target.options, priority=priority))

    def options_for(self, shard: list[Item]) -> StartOptions:
        """A shard has its items' fairness key or, if they have several, one for the map."""
        keys = set()
        for _, text in shard if self.target.fairness else ():
            with suppress(Exception):  # that item will fail by itself
                keys.add(self.target.options_for(text).fairness)
        key = fairness_key(self.id) if len(keys) > 1 else next(iter(keys), self.options.fairness)
        return replace(self.options, fairness=key)


async def numbered(
    target: Target, items: Iterable[Any] | AsyncIterable[Any]
) -> AsyncIterator[Item]:
    """Each item as JSON. One that would not arrive as it is fails alone, with the reason."""

    def encode(item: object) -> str:
        try:
            return messages.encode(
                target.input.encode_as_given, item, f"the input of {target.name}"
            )
        except InvalidInput as error:
            return protocol.refused(str(error))
        except Exception as error:  # a user's validator
            return protocol.refused(f"the input of {target.name} raised {type(error).__name__}")

    refuse_scalars(items)
    index = 0
    async for item in items if isinstance(items, AsyncIterable) else _each(items):
        if isinstance(item, RawJson):
            yield index if item.index is None else item.index, target.marked(item.text)
        else:
            yield index, target.marked(encode(item))
        index += 1


def refuse_scalars(items: object) -> None:
    if isinstance(items, str | bytes | dict | frozendict):
        raise TypeError(f"items should be a list or an iterator, not a {type(items).__name__}")


async def _each(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


async def start_map(
    starter: Starter, new: NewMap, items: AsyncIterable[Item], parent: Identity | None = None
) -> tuple[str, bool]:
    """Returns its id, and whether it is new. A `parent` replaces the id by one made of the items."""
    target, id, options = new.target, new.id, new.options
    existing = await with_retries("run", lambda: manifest_of(starter, id))
    prefix, digest, count, total = f"{id}/{uuid.uuid4().hex[:8]}", blake2b(digest_size=16), 0, 0
    uploads: list[asyncio.Task[None]] = []
    values = _ValueDigest(target)
    try:
        async for shard in _shards(items, target):
            text = protocol.join(shard)
            digest.update(text.encode())
            if existing is None:
                options = new.options_for(shard)
                later = replace(options, delay=SHARD_START_DELAY)
                stored = Submission(Target.of(protocol.SHARD), shard_id(prefix, count), text, later)
                uploads.append(asyncio.create_task(_start(starter, stored)))
                if len(uploads) >= AT_ONCE:
                    await uploads.pop(0)
            if existing or parent:
                values.add(shard)
            count, total = count + 1, total + len(shard)
        await asyncio.gather(*uploads)
    except Exception:
        await asyncio.gather(*uploads, return_exceptions=True)
        await _take_back(starter, prefix, 0 if existing else count)
        raise
    id = parent.child_id(target.name, f"map {values.hash.hexdigest()}") if parent else id
    lineage = new.lineage or Lineage(id, time.time())
    ours = Manifest(target.name, lineage, prefix, count, total, digest.hexdigest(), new.parallelism)
    submission = Submission(
        Target.of(protocol.MAP), id, messages.text(messages.pack(ours)), options
    )
    if existing is None:
        try:
            await _start(starter, submission)
            return id, True
        except JobConflict:  # somebody used the id while we stored our items
            if not parent:
                await values.add_stored(starter, ours)
            await _take_back(starter, prefix, count)
    if not parent:
        await with_retries("run", lambda: _check_same(starter, submission, ours, values))
    return id, False


class _ValueDigest:
    """A digest of items that is the same for equal values, however their JSON is spelled."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.hash = blake2b(digest_size=16)

    def add(self, items: Iterable[Item]) -> None:
        for index, text in items:
            self.hash.update(f"{index} {self.target.identity(text)}\n".encode())

    async def add_stored(self, starter: Starter, manifest: Manifest) -> None:
        for number in range(manifest.shards):
            id = shard_id(manifest.prefix, number)
            shard = await history.started_with(await starter.temporal(), id)
            self.add(protocol.split(shard.input or "[]"))


async def _check_same(
    starter: Starter, submission: Submission, ours: Manifest, values: _ValueDigest
) -> None:
    """Raise unless the map that already has our id is this one."""
    id = submission.id
    start = await history.started_with(await starter.temporal(), id)
    theirs = manifest_in(start, id)
    await starter.check_same_queue(submission, start.options.task_queue)
    if (theirs.job, theirs.total) == (ours.job, ours.total):
        if theirs.digest == ours.digest:
            return
        stored = _ValueDigest(values.target)
        await stored.add_stored(starter, theirs)
        if stored.hash.digest() == values.hash.digest():
            return
    raise JobConflict(f"the id {id} belongs to a map of another job or of other items")


async def manifest_of(starter: Starter, id: str) -> Manifest | None:
    start = await if_found(history.started_with(await starter.temporal(), id))
    return manifest_in(start, id) if start else None


def manifest_in(start: history.Start, id: str) -> Manifest:
    if start.name != protocol.MAP or start.input is None:
        raise JobConflict(f"the id {id} belongs to a job that is not a map")
    manifest: Manifest = codec_for(Manifest).decode(start.input)
    return manifest


async def _shards(items: AsyncIterable[Item], target: Target) -> AsyncIterator[list[Item]]:
    """The first are small, so that a short map spreads over the workers too."""
    shard: list[Item] = []
    size = sent = 0
    is_brief = target.result.annotation in (None, type(None), bool, int, float)
    limit = protocol.MAX_BRIEF_ITEMS if is_brief else protocol.MAX_ITEMS
    async for index, text in items:
        if (length := len(text) if text.isascii() else len(text.encode())) > messages.MAX_JSON:
            text = protocol.refused(
                f"the input is {length:,} bytes, and the limit is {messages.MAX_JSON:,}"
            )
        most = min(max(sent // 2, MIN_ITEMS), limit)
        if shard and (size + length > MAX_SHARD or len(shard) == most):
            yield shard
            shard, size, sent = [], 0, sent + len(shard)
        shard.append((index, text))
        size += length
    if shard:
        yield shard


async def _start(starter: Starter, submission: Submission) -> None:
    await with_retries("run", lambda: starter.start(submission))


async def _take_back(starter: Starter, prefix: str, count: int) -> None:
    with suppress(RPCError, RuntimeError):  # otherwise they end by themselves, having run nothing
        await stop(await starter.temporal(), prefix, range(count), gently=False)
