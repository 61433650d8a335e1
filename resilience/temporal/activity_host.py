"""Runs an attempt as a Temporal activity, and turns its outcome into what Temporal carries out."""

import os
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache, partial
from math import inf
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, CancelledError

from resilience import settings
from resilience._internal.sync_bridge import maybe_await
from resilience.attempts import identity, pipeline
from resilience.attempts.admission import Admission
from resilience.attempts.attempt import (
    Attempt,
    CallerPolicy,
    Deferred,
    Failed,
    Outcome,
    Proceed,
    Retry,
    Slot,
    Stage,
    Succeeded,
)
from resilience.attempts.breaker import CircuitBreaker, OutageWait
from resilience.attempts.config import RetryConfig
from resilience.attempts.giving_up import on_give_up
from resilience.attempts.resources import Use
from resilience.attempts.using import DurableUse
from resilience.errors import SettingsError
from resilience.postgres.adapters import Transaction, uses_django
from resilience.postgres.resources import current_resources
from resilience.settings import Settings
from resilience.telemetry import sentry
from resilience.telemetry.redaction import attempt_arguments
from resilience.temporal.body import Body
from resilience.temporal.context import activity_key
from resilience.temporal.failures import describe_with_converter, to_temporal_failure
from resilience.temporal.recalls import Recalls
lazy from resilience.postgres.adapters.django import Budget
lazy from resilience.postgres.health import HealthMonitor  # a worker may not need psycopg
lazy from resilience.postgres.pool import PoolTimeout
lazy from resilience.postgres.store import Once, Store


class WorkerState:
    """What the attempts on one worker share: its slots, its connections and the database's breaker."""

    def __init__(self, slots: dict[str, int] | None = None) -> None:
        self.admission, self.recalls = Admission(slots), Recalls()
        self.outages: OutageWait | None = None
        self._on_close: list[Callable[[], None]] = []
        self._mutex = threading.Lock()
        self._store: Store | None = None
        self._django: Budget | None = None
        table = settings.current().postgres
        if table.url and table.outage_wait:
            breaker = CircuitBreaker(table.outage_wait)
            monitor = HealthMonitor(breaker)
            self.outages = OutageWait(breaker, monitor.probe, self.admission)
            self._on_close.append(monitor.close)

    @property
    def store(self) -> Store:
        with self._mutex:
            if self._store is None:
                self._store = Store()
                self._on_close.append(self._store.close)
            return self._store

    def close_spare(self) -> None:
        if self._store:
            self._store.pool.close_spare()

    def close(self) -> None:
        self._store = self._django = None
        while self._on_close:
            self._on_close.pop()()

    def needs_database(self, name: str, transaction: Transaction | None, *, is_async: bool) -> None:
        """Have this work wait out outages. Raises `ValueError` if it can't have its transaction."""
        store = self.store
        if transaction:
            store.check(transaction, is_async=is_async)
        if self.outages:
            self.outages.users.add(name)

    def using(self, attempt: Attempt, uses: Callable[[], list[Use]], *, has_db: bool) -> DurableUse:
        """The stage for the attempt's resources. It comes before any lock or connection."""

        async def is_our_databases(error: Exception) -> bool:
            outages = self.outages
            return has_db or bool(
                outages and await outages.explains(error, is_async=attempt.is_async)
            )

        return DurableUse(current_resources(), uses, self.admission, is_our_databases)

    def django_stages(self, *, is_async: bool) -> list[Stage]:
        """The stage for Django's connections, if any. It belongs in the body's thread or task."""
        if not uses_django():
            return []
        with self._mutex:
            if self._django is None:
                self._django = Budget(settings.current().postgres.pool_size)
                self._on_close.append(self._django.close)
        return [partial(_with_django, self._django, is_async)]

    async def run(self, attempt: Attempt, stages: list[Stage], body: Proceed) -> Outcome:
        """Run the pipeline of durable work, with a host's own `stages` as its last."""
        first = durable_stages(attempt)
        first += [self.recalls.note, self.admission.occupy] if attempt.slot else []
        first += [self.outages] if self.outages else []
        return await pipeline.run(attempt, first + stages, body)


def durable_stages(attempt: Attempt) -> list[Stage]:
    """The outermost stages, which need no worker."""
    hook: list[Stage] = [on_give_up] if attempt.policy.on_give_up else []
    return [_with_context, *hook, pipeline.report, pipeline.classify]


async def _with_django(budget: Budget, is_async: bool, _: Attempt, proceed: Proceed) -> Outcome:
    async with budget.attempt(is_async=is_async):
        return await proceed()


async def _with_context(attempt: Attempt, proceed: Proceed) -> Outcome:
    """Give the work its identity, redact its arguments from its logs, and report it to Sentry."""
    token, outer = attempt_arguments.set(attempt.arguments), identity.running.set(attempt.identity)
    try:
        outcome = await proceed()
    finally:
        attempt_arguments.reset(token)
        identity.running.reset(outer)
    if isinstance(outcome, Failed) and outcome.description:
        redacted = outcome.description.redacted
        sentry.capture(outcome.error, redacted, job=attempt.name, workflow_id=attempt.workflow_id)
    return outcome


worker_state: ContextVar[WorkerState | None] = ContextVar("worker_state", default=None)
"""Set by the plugin for each activity."""
is_our_heartbeat = ContextVar("is_our_heartbeat", default=False)
_inside: ContextVar[bytes | None] = ContextVar("inside", default=None)


def current_state() -> WorkerState:
    return worker_state.get() or _state_without_plugin(settings.current(), os.getpid())


@lru_cache(maxsize=1)
def _state_without_plugin(_: Settings, __: int) -> WorkerState:
    """Workers that have no plugin give us nowhere to keep it, so those of one process share one."""
    return WorkerState()


def attempt_of(
    info: activity.Info, config: RetryConfig, *, is_async: bool = True, max_wait: float = inf
) -> Attempt:
    """The running activity's attempt. The server's clock is compared only with itself."""
    limit = info.start_to_close_timeout or info.schedule_to_close_timeout
    timeout = limit.total_seconds() if limit else inf
    slot = Slot(
        "local" if info.is_local else "task" if is_async else "thread",
        max_wait=min(0.8 * timeout, max_wait),
        queued_for=(info.started_time - info.current_attempt_scheduled_time).total_seconds(),
        waits=info.attempt - 1,
        # The body may need its whole timeout, unless that has room for `max_wait` on top.
        can_run_after=0.1 * timeout if max_wait == inf else max_wait,
    )
    return Attempt(
        config.name,
        config.policy(),
        info.attempt,
        max((info.started_time - info.scheduled_time).total_seconds(), 0),
        is_async=is_async,
        workflow_id=info.workflow_id,
        slot=slot,
        since=place_in_line(info.priority.priority_key, info.scheduled_time.timestamp()),
        is_stopping=activity.is_worker_shutdown,
        describe=describe_with_converter,
    )


def place_in_line(priority: int | None, due: float) -> float:
    """Wherever attempts wait oldest first, each step of priority counts as months of age."""
    return due + ((priority or 3) - 3) * 1e7


def is_the_running_activity(name: str | None) -> bool:
    """False for a function that the activity only calls, even if that is the activity itself."""
    info = activity.info()
    return name in (None, info.activity_type) and _inside.get() != info.task_token


async def run_activity(
    config: RetryConfig, body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Outcome:
    """One attempt of a `@resilient` activity. Pass the outcome to `result_of`."""
    info = activity.info()
    state, attempt = current_state(), attempt_of(info, config, is_async=body.is_async)
    attempt.arguments, attempt.caller = (args, kwargs), _caller_policy(info)
    attempt.identity, attempt.counts_waits = identity.Identity(activity_key), True
    attempt.named_arguments = partial(body.named, args, kwargs, has_db=False)
    attempt.is_stopping = lambda: activity.is_worker_shutdown() or activity.is_cancelled()
    assert attempt.slot
    attempt.slot = _heartbeating(
        attempt.slot, info, is_last=info.attempt >= attempt.caller.max_attempts
    )
    token = _inside.set(info.task_token)
    try:
        uses = partial(body.uses, config, args, kwargs, has_db=False)
        using = state.using(attempt, uses, has_db=body.transaction is not None)
        stages: list[Stage] = [
            using,
            _leave_to_temporal,
            *state.django_stages(is_async=body.is_async),
        ]
        if body.transaction is None:
            call = partial(pipeline.call, attempt, partial(body.function, *args, **kwargs))
        else:
            call = partial(_commit_once, state, attempt, body, using, args, kwargs)
        return await state.run(attempt, stages, call)
    finally:
        _inside.reset(token)


def check_activity(state: WorkerState, config: RetryConfig, body: Body) -> None:
    """Raise what would otherwise fail each of its attempts."""
    body.check_uses(config)
    try:
        if body.transaction:
            state.needs_database(config.name, body.transaction, is_async=body.is_async)
    except SettingsError:
        raise
    except ValueError as error:
        raise body.refusal(error) from None


async def _commit_once(
    state: WorkerState, attempt: Attempt, body: Body, using: DurableUse, args: Any, kwargs: Any
) -> Outcome:
    """The receipt holds the result as the worker's own converter writes it."""
    assert body.transaction
    began, results = [], {}

    async def work(db: object, _: object) -> Any:
        await using.renew_turns(is_async=body.is_async)
        began.append(True)
        return await maybe_await(body.call(body.function, args, kwargs, db))

    def encode(result: object) -> str:
        [payload] = activity.payload_converter().to_payloads([result])
        results[text := f'"{b64encode(payload.SerializeToString()).decode()}"'] = result
        return text

    once = Once([activity_key()], body.transaction, work, encode, body.is_async)
    try:
        stored = await state.store.commit_once(once)
    except PoolTimeout:
        if began or attempt.number >= attempt.caller.max_attempts:
            raise
        return state.admission.defer(attempt, "a database connection")
    if stored in results:
        return Succeeded(results[stored])
    return Succeeded(RawValue(Payload.FromString(b64decode(stored.strip('"')))))


def delay_of(outcome: Retry | Deferred) -> float:
    is_backoff = isinstance(outcome, Retry) or outcome.kind == "RetryLater"
    return 0 if RetryConfig.instant and is_backoff else outcome.delay


def result_of(outcome: Outcome, *details: Any) -> Any:
    """Return an outcome's value, or raise the failure that has Temporal carry it out."""
    if isinstance(outcome, Succeeded):
        return outcome.value
    if isinstance(outcome, Retry | Deferred):
        delay = delay_of(outcome)
        # Temporal takes a delay of zero for "not set", and falls back on the workflow's policy.
        raise to_temporal_failure(
            outcome, *details, next_retry_delay=timedelta(seconds=max(delay, 0.001))
        )
    if outcome.description is None:
        raise outcome.error
    # Where the workflow's own policy ends it, let Temporal say so in the failure.
    raise to_temporal_failure(outcome, *details, non_retryable=outcome.reason != "retry_policy")


async def _leave_to_temporal(attempt: Attempt, proceed: Proceed) -> Outcome:
    """The user's own `ApplicationError` follows the workflow's policy, and a cancellation stands."""
    try:
        return await proceed()
    except ApplicationError as error:
        is_forbidden = error.non_retryable or error.type in attempt.caller.non_retryable_types
        is_last = attempt.number >= attempt.caller.max_attempts
        return Failed(error, reason="permanent" if is_forbidden else "retry_policy" * is_last)
    except Exception:
        if activity.is_cancelled():  # an error from the cleanup must not end the work for good
            raise CancelledError from None
        raise


def _caller_policy(info: activity.Info) -> CallerPolicy:
    if (theirs := info.retry_policy) is None:
        return CallerPolicy()
    first, coefficient = theirs.initial_interval.total_seconds(), theirs.backoff_coefficient
    if (first, coefficient) == (1, 2):  # what Temporal fills in if the workflow asks for nothing
        first = 0
    longest = theirs.maximum_interval.total_seconds() if theirs.maximum_interval else 100 * first
    forbidden = theirs.non_retryable_error_types or ()
    return CallerPolicy(theirs.maximum_attempts or inf, forbidden, first, coefficient, longest)


def _heartbeating(slot: Slot, info: activity.Info, *, is_last: bool) -> Slot:
    """A slot that heartbeats while it waits, through the SDK, since there may be no plugin.

    A heartbeat lets a cancellation in. An activity that has no heartbeat timeout expects none in
    the middle of its body, so it runs either after no heartbeat or as a new attempt.
    """

    def keep_alive() -> None:
        if info.heartbeat_timeout or not is_last:
            token = is_our_heartbeat.set(True)
            activity.heartbeat(*info.heartbeat_details)
            is_our_heartbeat.reset(token)

    return replace(
        slot,
        keep_alive=keep_alive,
        needs_heartbeats=bool(info.heartbeat_timeout),
        needs_new_attempt=not info.heartbeat_timeout,
    )
