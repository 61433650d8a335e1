"""Where a workflow waits to be resumed."""

import asyncio
from contextlib import suppress
from typing import Any, get_args, overload

from temporalio import workflow
from temporalio.common import RawValue

from resilience._internal.codec import codec_for
from resilience._internal.codec.records import is_record, special_types
from resilience._internal.durations import DurationLike, seconds
from resilience.errors import InvalidInput
from resilience.jobs import messages
from resilience.jobs.messages import Resumption


@overload
async def bookmark[T](name: str, kind: type[T], *, timeout: DurationLike | None = None) -> T: ...
@overload
async def bookmark(name: str, kind: Any = ..., *, timeout: DurationLike | None = None) -> Any: ...
async def bookmark(name: str, kind: Any = Any, *, timeout: DurationLike | None = None) -> Any:
    """Suspend this workflow until `resume` is called for `name`, and return the payload.

    A bookmark takes its first valid payload, even one that came before the workflow got here, and
    keeps it: in a loop, give each round a name of its own. Raises `TimeoutError` after `timeout`.
    """
    handler = workflow.get_signal_handler(messages.RESUME + name)
    place: _Bookmark = getattr(handler, "__self__", None) or _Bookmark(name, kind)
    await asyncio.sleep(0)  # signals that came early are delivered now
    if not place.is_due():
        place.show(waiting=True)
        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout)):
                await place.until_due()
        finally:
            if not workflow.unsafe.is_read_only():
                place.show(waiting=False)
    place.passed = True
    return place.value


class _Bookmark:
    """One bookmark's signal handler, and the payload that it has taken."""

    def __init__(self, name: str, kind: Any) -> None:
        self.value: Any = None
        self.passed = False
        self._name = name
        self._codec = codec_for(kind)
        self._taken: Resumption | None = None
        self._refusal = ""
        self._waiting = False
        workflow.set_signal_handler(messages.RESUME + name, self._receive)

    def is_due(self) -> bool:
        taken = self._taken
        return taken is not None and (not taken.delayed or taken.at <= workflow.time())

    async def until_due(self) -> None:
        while not self.is_due():
            taken = self._taken
            left = max(taken.at - workflow.time(), 0.001) if taken else None
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._taken is not taken, timeout=left)  # noqa: B023

    def show(self, *, waiting: bool) -> None:
        """In the memo, which `status` can read with no worker running."""
        self._waiting = waiting
        shown = workflow.memo_value(messages.BOOKMARKS_MEMO, {})
        shown = {name: refusal for name, refusal in shown.items() if name != self._name}
        workflow.upsert_memo(
            {messages.BOOKMARKS_MEMO: shown | ({self._name: self._refusal} if waiting else {})}
        )

    def _receive(self, message: RawValue) -> None:
        try:
            offer = messages.unpack(Resumption, message)
            # A delayed payload counts as arriving when it is due.
            if self._taken is None or (
                self._taken.delayed and not self.passed and offer.at < self._taken.at
            ):
                self.value = self._read(offer)
                self._taken = offer
        except ValueError as error:
            self._refusal = (
                str(error) if isinstance(error, InvalidInput) else "a signal was unreadable"
            )
            if self._waiting:
                self.show(waiting=True)

    def _read(self, offer: Resumption) -> Any:
        """The sender can't know our type, so it names its own, and the check is made here."""
        what = f"a payload for {self._name}"
        value = messages.decode(self._codec, offer.payload, what)
        if self._codec.annotation is Any:  # which asks for plain JSON values
            return value
        for kind in get_args(self._codec.annotation) if is_record(type(value)) else ():
            if is_record(kind) and (kind.__name__,) == offer.classes and kind is not type(value):
                return messages.decode(codec_for(kind), offer.payload, what)
        if lost := sorted({*offer.classes} - {*special_types(value)}):
            raise InvalidInput(f"{what} would change: the bookmark's type keeps no {lost[0]}")
        return value
