"""`BackgroundQueue`."""

import asyncio
from typing import Self

from resilience.background.events import Events, Hooks
from resilience.background.item import current
from resilience.background.line import Line
from resilience.background.submitter import Submitter
from resilience.policy.durations import DurationLike, seconds

TIME_TO_STOP = 1.0


class BackgroundQueue(Submitter):
    """Runs calls in this process, in order, `concurrency` at a time. It is not durable.

    At most `max_size` items wait. Closing drains for `grace`, then cancels what is left.
    """

    def __init__(
        self,
        name: str = "default",
        *,
        concurrency: int = 10,
        max_size: int = 10_000,
        grace: DurationLike = "30s",
        run_cancelled: bool = False,
        parent_span: bool = False,
        hooks: Hooks | None = None,
        log_items: bool = False,
    ) -> None:
        for option, value in (("concurrency", concurrency), ("max_size", max_size)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{option} should be a whole number from 1 up, not {value!r}")
        try:
            self._grace = seconds(grace)
        except ValueError as error:
            raise ValueError(f"grace {error}") from None
        events = Events(name, hooks or {}, log_items)
        super().__init__(Line(name, concurrency, max_size, run_cancelled, events), (), parent_span)

    @property
    def size(self) -> int:
        """How many items wait."""
        return self._line.size

    @staticmethod
    def cancelled() -> bool:
        """Whether the item that calls this was cancelled. Long sync work should ask often."""
        item = current.get()
        return item is not None and not item.done and item._must_stop()

    async def __aenter__(self) -> Self:
        self._line.open(asyncio.get_running_loop())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        interrupted = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        await self.close(0 if interrupted else None)

    async def close(self, grace: DurationLike | None = None) -> None:
        """Refuse new items, drain for `grace`, then cancel and log what is left."""
        line, limit = self._line, self._grace if grace is None else seconds(grace)
        if line.phase in ("not open yet", "closed"):
            return
        line.stop_accepting()
        drained = asyncio.wrap_future(line.drained)
        try:
            if limit:
                await asyncio.wait([drained], timeout=limit)
        finally:
            line.abandon()
            try:
                if not drained.done():
                    await asyncio.wait([drained], timeout=TIME_TO_STOP)
            finally:
                line.events.stuck(list(line.active))
                line.runner.threads.shutdown(wait=False)
