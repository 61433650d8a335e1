"""A map's two workflows."""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue, VersioningBehavior
from temporalio.exceptions import ApplicationError, FailureError

from resilience._internal.codec import codec_for
from resilience.jobs import messages
from resilience.jobs.map import protocol
from resilience.jobs.map.protocol import (
    Batch,
    Manifest,
    MapState,
    Report,
    ShardProgress,
    Shards,
    StartShard,
)
from resilience.jobs.messages import MAX_CRASHES, SUSPECT_AFTER, Lost
from resilience.jobs.status import Failure, MapProgress
from resilience.jobs.workflows.activities import (
    Activities,
    despite_cancellation,
    report_lost,
    stop_if_cancelled,
)
from resilience.jobs.workflows.rows import RowsWorkflow

LOOK_EVERY = timedelta(minutes=5)
CANCELLED_AT_ONCE = 200
_SLOTS = ("__dict__", "__weakref__")
ONE_BY_ONE = "a shard has lost two workers, so it runs its items one by one"


def bulk_workflows(versioning: VersioningBehavior) -> list[type]:
    """Those of maps and batches, defined anew for each worker, whose versioning they follow."""
    return [
        workflow.defn(name=name, sandboxed=False, versioning_behavior=versioning)(
            type(cls.__name__, (), {k: v for k, v in vars(cls).items() if k not in _SLOTS})
        )
        for name, cls in (
            (protocol.MAP, MapWorkflow),
            (protocol.SHARD, ShardWorkflow),
            (messages.ROWS, RowsWorkflow),
        )
    ]


class MapWorkflow:
    """Starts a map's shards a few at a time, and adds up their progress."""

    @workflow.init
    def __init__(self, packed: RawValue) -> None:
        self.manifest = messages.unpack(Manifest, packed)
        saved = workflow.memo_value(protocol.STATE_MEMO, None, type_hint=RawValue)
        self.state = messages.unpack(MapState, saved) if saved else MapState()
        self.changed = False
        self.early: dict[int, ShardProgress] = {}

    @workflow.run
    async def run(self, packed: RawValue) -> RawValue:
        state, shards = self.state, self.manifest.shards
        while True:
            self.changed = False
            if workflow.cancellation_reason() is not None and not state.cancelled:
                state.cancelled = True
                await self._call(protocol.CANCEL_SHARDS, list(state.active), woken=True)
            room = CANCELLED_AT_ONCE if state.cancelled else self._free_places()
            if numbers := list(range(state.woken, min(state.woken + room, shards))):
                state.woken += len(numbers)
                state.active |= {} if state.cancelled else {n: ShardProgress(n) for n in numbers}
                for number in sorted(self.early.keys() & numbers):
                    self._count(self.early.pop(number))
                await self._call(
                    protocol.CANCEL_SHARDS if state.cancelled else protocol.START_SHARDS,
                    numbers,
                    woken=not state.cancelled,
                )
            progress = MapProgress(self.manifest.total, state.succeeded, state.failed)
            problem = max((shard.problem for shard in state.active.values()), default="")
            workflow.upsert_memo(
                {
                    messages.PROGRESS_MEMO: messages.pack(progress),
                    messages.PROBLEM_MEMO: messages.raw(json.dumps(problem)),
                }
            )
            if state.woken == shards and not state.active:
                return self._end(progress)
            if workflow.cancellation_reason() is not None and not state.cancelled:
                continue  # a new run would not know of it
            if workflow.info().is_continue_as_new_suggested():
                memo = {
                    protocol.STATE_MEMO: messages.pack(state),
                    messages.PROGRESS_MEMO: messages.pack(progress),
                }
                workflow.continue_as_new(packed, memo=memo)
            if state.active and not (state.cancelled and state.woken < shards):
                await self._wait_for_change()

    @workflow.signal(name=protocol.SHARD_PROGRESS)
    def on_shard_progress(self, packed: RawValue) -> None:
        self._count(messages.unpack(ShardProgress, packed))

    def _count(self, shard: ShardProgress) -> None:
        state = self.state
        if before := state.active.pop(shard.number, None):
            state.succeeded += shard.succeeded - before.succeeded
            state.failed += shard.failed - before.failed
            state.active |= {} if shard.ended else {shard.number: shard}
            self.changed = True
        elif shard.number >= state.woken:  # it was started by a workflow task that was then lost
            self.early[shard.number] = shard

    def _free_places(self) -> int:
        active, parallelism = self.state.active.values(), self.manifest.parallelism
        busy = sum(not shard.all_begun for shard in active)
        return min(parallelism - busy, protocol.MAX_SHARDS_PER_PLACE * parallelism - len(active))

    async def _wait_for_change(self) -> None:
        try:
            await workflow.wait_condition(lambda: self.changed, timeout=LOOK_EVERY)
        except TimeoutError:  # somebody may have terminated a shard, which then tells us nothing
            await self._call(
                protocol.CANCEL_SHARDS if self.state.cancelled else protocol.START_SHARDS,
                list(self.state.active),
                woken=True,
            )
        except asyncio.CancelledError:
            if workflow.cancellation_reason() is None or workflow.unsafe.is_read_only():
                raise

    async def _call(self, what: str, numbers: list[int], *, woken: bool) -> None:
        ended: RawValue = await despite_cancellation(
            workflow.start_local_activity(
                what,
                args=[
                    messages.pack(
                        Shards(workflow.info().workflow_id, self.manifest, numbers, woken)
                    )
                ],
                result_type=RawValue,
                start_to_close_timeout=timedelta(minutes=2),
            )
        )
        for shard in codec_for(list[ShardProgress]).decode(messages.text(ended)):
            self._count(shard)

    def _end(self, progress: MapProgress) -> RawValue:
        if progress.succeeded == progress.total:
            return messages.raw(codec_for(MapProgress).encode(progress))
        if self.state.cancelled and workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        # A run that continued as new was not itself asked to cancel, so it has to fail instead.
        kind = "Cancelled" if self.state.cancelled else "ItemsFailed"
        left = progress.total - progress.succeeded
        raise ApplicationError(
            f"{left} of {progress.total} items did not succeed", type=kind, non_retryable=True
        )


class ShardWorkflow:
    """Holds some of a map's items and their outcomes, and runs them in one activity."""

    def __init__(self) -> None:
        self.go: StartShard | None = None
        self.succeeded: dict[int, bool] = {}
        self.all_begun, self.problem, self.one_by_one = False, "", False
        self.alone: int | None = None
        self.activities = Activities()

    @workflow.run
    async def run(self, items: RawValue) -> RawValue:
        """Returns the failures that no activity lived to report."""
        await asyncio.sleep(0)
        if self.go is None:  # its delay ran out, and no map ever came for it
            return messages.pack(Report())
        try:
            lost = await self._run_items(self.go, items)
        except Exception, asyncio.CancelledError:  # the garbage collector's exit is not ours
            await self._send_end()
            raise
        await self._send_end()
        return messages.pack(lost)

    async def _send_end(self) -> None:
        if not workflow.unsafe.is_read_only():
            await despite_cancellation(asyncio.ensure_future(self._send_progress(ended=True)))

    @workflow.signal(name=protocol.START_SHARD)
    def begin(self, packed: RawValue) -> None:
        self.go = messages.unpack(StartShard, packed)

    @workflow.signal(
        name=protocol.REPORT, unfinished_policy=workflow.HandlerUnfinishedPolicy.ABANDON
    )
    async def report(self, packed: RawValue) -> None:
        self._note(messages.unpack(Report, packed))
        await self._send_progress(ended=False)

    async def _run_items(self, go: StartShard, items: RawValue) -> Report:
        """After two crashes the items run one by one, so that the one to blame can be told."""
        lost, blamed, crashes = Report(), Counter[int | None](), 0
        total = sum(1 for _ in protocol.split(messages.text(items)))
        while len(self.succeeded) < total:
            stop_if_cancelled()
            self.one_by_one = crashes >= SUSPECT_AFTER
            result = await self.activities.execute(
                protocol.BATCH,
                partial(self._batch_arguments, go, items),
                summary=go.job,
                start_to_close_timeout=timedelta(days=90),  # the worker enforces each item's own
            )
            if result is not None:
                self._note(messages.unpack(Report, result))
                break
            crashes += 1
            suspect, self.alone = self.alone, None
            blamed[suspect] += suspect not in self.succeeded
            if suspect is not None and blamed[suspect] == MAX_CRASHES:
                lost.failures[suspect] = Failure(
                    "WorkerLost", f"its worker died {MAX_CRASHES} times while it ran alone"
                )
                self._note(lost)
                if workflow.patched("on-give-up"):
                    item = messages.raw(dict(protocol.split(messages.text(items)))[suspect])
                    id, message = f"{go.map_id}[{suspect}]", lost.failures[suspect].message
                    await report_lost(Lost(go.job, id, MAX_CRASHES, message), item)
                crashes = 0
            await workflow.sleep(workflow.random().uniform(0.001, 5 if crashes > 1 else 0.002))
        return lost

    def _batch_arguments(self, go: StartShard, items: RawValue) -> list[RawValue]:
        return [messages.pack(Batch(go, list(self.succeeded), self.one_by_one)), items]

    def _note(self, report: Report) -> None:
        """An item's first outcome stands: a worker that was given up for dead may yet report."""
        self.succeeded = (
            dict.fromkeys(report.failures, False)
            | dict.fromkeys(report.results, True)
            | self.succeeded
        )
        self.all_begun |= report.all_begun
        self.problem = report.problem
        self.alone = self.alone if report.alone is None else report.alone

    async def _send_progress(self, *, ended: bool) -> None:
        assert self.go
        good = sum(self.succeeded.values())
        problem = self.problem or (ONE_BY_ONE if self.one_by_one else "")
        shard = ShardProgress(
            self.go.number, good, len(self.succeeded) - good, self.all_begun, ended, problem
        )
        with suppress(FailureError):  # it was terminated
            await workflow.get_external_workflow_handle(self.go.map_id).signal(
                protocol.SHARD_PROGRESS, messages.pack(shard)
            )
