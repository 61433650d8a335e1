"""How our workflows call their activities, and read what comes back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from resilience.jobs import messages
from resilience.jobs.messages import Detached, Lost

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
RECONNECT_TIME = 5.0
"""How long a worker has to say that it is alive, once its activity has timed out."""
LAST_RECONNECT_TIME = 30.0
"""The same, if its loss would fail the job. It may only have been too busy to begin the activity."""
MAX_EXCUSED = 10
"""How many workers a suspect may lose before its body begins. Reading its input may be the cause."""
# Temporal repeats only the attempts that were deferred. The rest come here to be counted.
DEFERRALS_ONLY = RetryPolicy(
    backoff_coefficient=1,
    maximum_interval=timedelta(days=3650),
    non_retryable_error_types=["TemporalTimeout:Heartbeat", "TemporalTimeout:StartToClose"],
)


class Activities:
    """One workflow's calls of the activities that run users' code."""

    def __init__(self) -> None:
        self._news: dict[str, tuple[Detached, RawValue | None]] = {}

    async def execute(
        self,
        name: str,
        args: Callable[[], list[RawValue]],
        *,
        is_last: bool = False,
        is_suspect: bool = False,
        on_checkpoint: Callable[[str | None], None] = lambda _: None,
        **options: Any,
    ) -> RawValue | None:
        """None if the worker was lost. Raises the activity's own error."""
        excuses = MAX_EXCUSED if is_suspect else 0
        while True:
            try:
                result: RawValue | None = await workflow.execute_activity(
                    name,
                    args=args(),
                    result_type=RawValue,
                    heartbeat_timeout=HEARTBEAT_TIMEOUT,
                    retry_policy=DEFERRALS_ONLY,
                    cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                    **options,
                )
                return result
            except ActivityError as error:
                on_checkpoint(messages.checkpoint_in(error.cause))
                stop_if_cancelled()
                if not isinstance(error.cause, ActivityTimeout):
                    raise_cause(error)
                id, only_waited = error.activity_id, not messages.had_begun(error.cause)
            is_excused = bool(excuses and only_waited and workflow.patched("suspects-run-alone"))
            if not (
                workflow.patched("detached-activities")
                and await self._has_ended(id, is_last and not is_excused)
            ):
                if not is_excused:
                    return None
                excuses -= 1
                continue
            news, result = self._news.pop(id)
            on_checkpoint(news.checkpoint)
            if news.error:
                details = [] if news.retry_in is None else [{"retry_in": news.retry_in}]
                message, kind = news.error.message, news.error.type
                raise ApplicationError(message, *details, type=kind, non_retryable=True)
            if result is not None:
                return result

    async def _has_ended(self, id: str, is_last: bool) -> bool:
        """Wait for as long as the activity's worker says that it still runs."""
        workflow.set_signal_handler(messages.DETACHED, self._receive)
        waits = [LAST_RECONNECT_TIME if is_last else RECONNECT_TIME]
        while waits:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: id in self._news, timeout=waits.pop(0))
                if (next_in := self._news[id][0].next_in) is None:
                    return True
                del self._news[id]
                waits = [next_in + 2, RECONNECT_TIME]  # the first timer may end in another outage
        return False

    def _receive(self, packed: RawValue, result: RawValue) -> None:
        news = messages.unpack(Detached, packed)
        if news.next_in is None or news.activity_id not in self._news:
            self._news[news.activity_id] = news, result if result.payload.data else None


async def report_lost(lost: Lost, input: RawValue) -> None:
    """Have the worker call the job's `on_give_up`. That function may be what kills it."""
    with suppress(FailureError):
        await workflow.execute_activity(
            messages.GIVE_UP,
            args=[messages.pack(lost), input],
            start_to_close_timeout=timedelta(minutes=1),
            retry_policy=RetryPolicy(maximum_attempts=2),
        )


def raise_cause(error: FailureError) -> NoReturn:
    """Fail with the job's own error, rather than "activity failed"."""
    raise (
        error.cause
        if isinstance(error, ActivityError) and isinstance(error.cause, FailureError)
        else error
    )


def stop_if_cancelled() -> None:
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


async def despite_cancellation(task: asyncio.Future[Any]) -> Any:
    while not task.done():
        try:
            await workflow.wait([task])
        except asyncio.CancelledError:
            if workflow.cancellation_reason() is None or workflow.unsafe.is_read_only():
                raise
    return task.result()
