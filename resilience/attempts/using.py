"""The stage in which an attempt waits for the resources that it `uses`, and tells them how it went."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from time import monotonic

from resilience._internal.contexts import context_manager
from resilience.attempts.admission import Admission
from resilience.attempts.attempt import (
    Attempt,
    Deferred,
    Failed,
    Outcome,
    Proceed,
    Retry,
    Succeeded,
)
from resilience.attempts.pacing import MAX_PAUSE
from resilience.attempts.pipeline import outcome_of
from resilience.attempts.resource import Resource, Ticket
from resilience.attempts.resources import Resources, Trouble, Use
from resilience.errors import ResourceUnavailable, RetryLater
from resilience.policy.faults import (
    causes,
    is_cancellation,
    is_database_error,
    retry_after,
    service_fault,
)
from resilience.telemetry import events

BRIEF_WAIT = 0.5
"""Any attempt may wait this long in its slot."""
MAX_DEFERRAL = 900.0
"""A guess at a turn that is further off is cut to this, or to twice the age of the work."""
DEADLOCK_AFTER = 5.0
"""How long a call waits for a place while it holds one that is usually taken later."""

_CHARGED = "_resilience_resource"
_held: ContextVar[dict[Use, Ticket]] = ContextVar("held")
"""The turns of the attempts around this one."""
_inner_waits: ContextVar[dict[Use, float]] = ContextVar("inner_waits")
"""How long the calls inside a durable attempt have waited for each resource."""


def _order(use: Use) -> tuple[bool, Use]:
    """Turns are taken in this order. A key's comes first, so its backlog holds nothing shared."""
    return not use[1], use


class TurnExpired(Exception):
    """An attempt was held up for so long after its turn that it needs another."""


class Using(ABC):
    """One attempt's use of its resources. A plain call and durable work differ in how they wait."""

    def __init__(self, resources: Resources, uses: Callable[[], Sequence[Use]]) -> None:
        self._resources, self._uses = resources, uses
        self._tickets: dict[Use, Ticket] = {}

    async def __call__(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        uses, opened = self._uses(), []
        outer, token = _held.get({}), None
        try:
            for use in sorted({*uses, *self._also_waits_for(attempt)}, key=_order):
                opened.append(resource := self._resources.open(use))
                passed_on = resource.pass_on(theirs) if (theirs := outer.get(use)) else None
                turn = passed_on or await self._enter(attempt, resource, theirs)
                if not isinstance(turn, Ticket):
                    return turn
                self._tickets[use] = turn
            token = _held.set(outer | self._tickets) if self._tickets else None
            return await self._run(attempt, proceed, uses)
        finally:
            if token:
                with suppress(ValueError):  # the garbage collector closed us, in some other context
                    _held.reset(token)
            for ticket in self._tickets.values():
                ticket.resource.release(ticket)
            for resource in opened:
                self._resources.close(resource)

    @context_manager
    def keeping_places(self) -> Generator[None]:
        """For a thread that may be stuck in a call after its attempt has ended."""
        held = [ticket for ticket in self._tickets.values() if ticket.resource.hold(ticket)]
        try:
            yield
        finally:
            for ticket in held:
                ticket.resource.release(ticket)

    async def renew_turns(self, *, is_async: bool) -> None:
        """For a host whose body may begin long after its turn. Raises `TurnExpired`."""
        for ticket in self._tickets.values():
            if not await ticket.resource.renew_turn(ticket, is_async=is_async):
                raise TurnExpired(ticket.resource.waiting_for)

    def record(
        self, attempt: Attempt, error: Exception | None, uses: Sequence[Use], began: float
    ) -> None:
        """A success counts for every resource, and a failure for the first."""
        if error and (is_cancellation(error) or _charged_to(error)):
            return
        fault = service_fault(error) if error else None
        for use in uses[:1] if fault else () if error else uses:
            resource = self._resources.open(use)
            if error and fault == "unavailable":
                resource.record_failure(lambda: attempt.description_of(error).redacted.message)
            elif error and fault == "throttled":
                resource.record_refusal(began, retry_after(error))
            else:
                resource.record_success()
            self._resources.close(resource)
            if error and fault != "answered":
                vars(error)[_CHARGED] = use

    @abstractmethod
    async def _enter(
        self, attempt: Attempt, resource: Resource, outer: Ticket | None
    ) -> Ticket | Outcome:
        """Wait for a turn, or return what the attempt ends with instead."""

    @abstractmethod
    async def _run(self, attempt: Attempt, proceed: Proceed, uses: Sequence[Use]) -> Outcome:
        """Run the rest of the attempt, and record how it went."""

    def _also_waits_for(self, attempt: Attempt) -> Sequence[Use]:
        return ()


def _charged_to(error: BaseException) -> Use | None:
    return next((vars(cause)[_CHARGED] for cause in causes(error) if _CHARGED in vars(cause)), None)


class PlainUse(Using):
    """A plain call waits for its turn under a limit, but not for a resource that is down."""

    async def _run(self, attempt: Attempt, proceed: Proceed, uses: Sequence[Use]) -> Outcome:
        began = monotonic()
        try:
            outcome = await proceed()
        except Exception as error:
            self.record(attempt, error, uses, began)
            raise
        self.record(attempt, outcome.error if isinstance(outcome, Failed) else None, uses, began)
        return outcome

    async def _enter(
        self, attempt: Attempt, resource: Resource, outer: Ticket | None
    ) -> Ticket | Outcome:
        use, since, ticket = (resource.name, resource.key), monotonic(), None
        waits = _inner_waits.get({})
        before = waits.get(use, 0)
        may_deadlock = bool(resource.table.concurrency and not outer) and any(
            _order(held) > _order(use) and each.resource.table.concurrency
            for held, each in _held.get({}).items()
        )

        def is_near() -> bool:
            waits[use] = max(waits.get(use, 0), before + monotonic() - since)
            is_down = resource.breaker.is_open and resource.breaker.seconds_to_next_trial() > 0
            is_stuck = may_deadlock and monotonic() - since > DEADLOCK_AFTER
            return not (is_down or is_stuck) and resource.pause <= attempt.policy.max_delay

        if is_near() and not (resource.breaker.is_open and resource.line):
            ticket = await resource.enter(
                time.time(), is_near, is_async=attempt.is_async, outer=outer
            )
            is_near()
        if ticket:
            events.resource_waited(resource.name, since)
            return ticket
        vars(error := ResourceUnavailable(resource.name))[_CHARGED] = use
        return Failed(error)


class DurableUse(Using):
    """Durable work waits in its slot while that harms nobody, and else in Temporal.

    It is a stage of all durable work, since a function that the work calls may use a resource.
    """

    def __init__(
        self,
        resources: Resources,
        uses: Callable[[], Sequence[Use]],
        admission: Admission,
        is_our_databases: Callable[[Exception], Awaitable[bool]],
    ) -> None:
        super().__init__(resources, uses)
        self._admission, self._is_our_databases = admission, is_our_databases
        self._trouble: Trouble | None = None
        self._waits: dict[Use, float] = {}

    async def __call__(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        assert attempt.identity
        if self._resources.has_troubles:
            self._trouble = self._resources.trouble_of(attempt.identity.text)
        if attempt.counts_waits and (self._trouble or attempt.policy.uses):
            trouble = self._trouble or Trouble()
            attempt.counted_as = trouble.failures + 1, max(monotonic() - trouble.first_failure, 0)
        outcome = await super().__call__(attempt, proceed)
        if self._trouble and isinstance(outcome, Succeeded | Failed):
            self._resources.forget(attempt.identity.text)
        return outcome

    def _also_waits_for(self, attempt: Attempt) -> Sequence[Use]:
        return [self._trouble.waits_for] if self._trouble and self._trouble.waits_for else []

    async def _enter(
        self, attempt: Attempt, resource: Resource, outer: Ticket | None
    ) -> Ticket | Outcome:
        slot, began, admission = attempt.slot, monotonic(), self._admission
        # Work that has failed goes to the end, so that one bad job can't be every trial.
        since = time.time() if self._trouble and resource.breaker.is_open else attempt.since
        is_last = attempt.number >= attempt.caller.max_attempts  # so it can't be deferred
        with resource.mutex:
            ahead = resource.line.note_return(attempt.since)
            stays = not slot or is_last or self._has_room(attempt, resource, ahead)

        def keep_waiting() -> bool:
            attempt.waiting_for = resource.waiting_for
            if attempt.is_stopping() or slot is None:
                return not attempt.is_stopping()
            if slot.needs_heartbeats:
                slot.keep_alive()
            waited = monotonic() - began
            has_time = monotonic() - attempt.started < slot.can_run_after and admission.may_wait(
                attempt
            )
            return is_last or has_time or waited < min(BRIEF_WAIT, slot.can_run_after)

        ticket = (
            await resource.enter(since, keep_waiting, is_async=attempt.is_async) if stays else None
        )
        admission.stop_waiting(attempt)
        if ticket:
            events.resource_waited(resource.name, began)
            return ticket
        delay = self._time_to_return(attempt, resource, ahead) if slot else 0
        if attempt.counts_waits:
            self._remember(attempt)
        return _deferred(attempt, resource, delay)

    def _has_room(self, attempt: Attempt, resource: Resource, ahead: int) -> bool:
        """Whether it should wait in its slot. The second half of the room is for the oldest work."""
        assert attempt.slot
        room, waiting = self._room(attempt), len(resource.line)
        if resource.breaker.is_open:
            return waiting < room
        wait = resource.pause + waiting * resource.seconds_a_turn()
        if wait < BRIEF_WAIT:
            return waiting < 2 * room or not resource.line.has_deferred()
        has_place = waiting < room / 2 or (waiting < room and ahead < room)
        return has_place and wait < attempt.slot.can_run_after

    def _room(self, attempt: Attempt) -> int:
        assert attempt.slot
        return max(self._admission.room(attempt.slot.kind) // 2, 1)

    def _time_to_return(self, attempt: Attempt, resource: Resource, ahead: int) -> float:
        """Well before its turn, since the line may speed up. A later guess is a better one."""
        assert attempt.slot
        if resource.breaker.is_open:
            return resource.breaker.pacer.reserve()
        with resource.mutex:
            turns = max(ahead + len(resource.line) - self._room(attempt) / 2, 0)
            share = 0.7 if attempt.slot.waits < 2 else 0.9
            guess = share * turns * resource.seconds_a_turn()
            longest = max(MAX_DEFERRAL, 2 * (time.time() - attempt.since))
            return resource.pause + max(min(guess, longest), random.uniform(1, 1.5))

    async def _run(self, attempt: Attempt, proceed: Proceed, uses: Sequence[Use]) -> Outcome:
        began, token = monotonic(), _inner_waits.set(self._waits)
        try:
            outcome = await proceed()
        except TurnExpired as expired:
            return Deferred("Waiting", f"waiting for {expired}", 1)
        except Exception as error:
            if is_cancellation(error):
                raise
            return await self._after_failure(attempt, error, uses, began)
        finally:
            with suppress(ValueError):
                _inner_waits.reset(token)
        if isinstance(outcome, Succeeded):
            self.record(attempt, None, uses, began)
        return outcome

    async def _after_failure(
        self, attempt: Attempt, error: Exception, uses: Sequence[Use], began: float
    ) -> Outcome:
        """Defer the attempt if the failure was not its own. Otherwise raise the error again."""
        can_return = attempt.number < attempt.caller.max_attempts
        later = next((cause for cause in causes(error) if isinstance(cause, RetryLater)), None)
        if later and can_return and attempt.policy.retries(error):
            if attempt.elapsed + later.after <= (attempt.policy.max_elapsed or inf):
                self._remember(attempt)
                return Deferred("RetryLater", str(later), later.after)
            attempt.counted_as = None
            raise error
        if use := self._cause_of_timeout(error, monotonic() - began):
            if can_return and use not in self._tickets:  # next time its turn comes before its body
                self._remember(attempt).waits_for = use
                return Deferred("Waiting", f"waiting for its turn at {use[0]}", 1)
        elif uses and not (is_database_error(error) and await self._is_our_databases(error)):
            self.record(attempt, error, uses, began)
        use = _charged_to(error)
        if use and can_return and attempt.policy.max_attempts > 1 and attempt.policy.retries(error):
            self._remember(attempt).waits_for = None if use in uses else use
            resource = self._resources.open(use)
            try:
                if deferred := self._excuse(attempt, error, resource):
                    return deferred
            finally:
                self._resources.close(resource)
        if attempt.counted_as and attempt.policy.retries(error):
            trouble = self._remember(attempt)
            trouble.failures += 1
            trouble.first_failure = min(trouble.first_failure, began)
        raise error

    def _cause_of_timeout(self, error: Exception, duration: float) -> Use | None:
        """The resource that calls inside the attempt waited for, for a good part of its time."""
        waited, use = max(((s, use) for use, s in self._waits.copy().items()), default=(0, None))
        return use if type(error) is TimeoutError and waited > duration / 4 else None

    def _excuse(self, attempt: Attempt, error: Exception, resource: Resource) -> Deferred | None:
        """A failure is the work's own if other calls have succeeded since its last one."""
        assert self._trouble
        trouble, breaker, now = self._trouble, resource.breaker, monotonic()
        if service_fault(error) == "throttled" or (
            isinstance(error, ResourceUnavailable) and resource.pause
        ):
            trouble.refused_since = min(trouble.refused_since, now)
            since = min(trouble.refused_since, resource.throttle.refused_since or inf)
            if now - since >= resource.table.outage_wait:
                return None
            delay = min(resource.pause, MAX_PAUSE) if attempt.slot else 0
        else:
            last, trouble.failed_at = trouble.failed_at, now
            is_first = last == -inf and not breaker.is_open
            has_others_succeeded = breaker.down_since is None or last < breaker.down_since
            if isinstance(error, ResourceUnavailable):
                trouble.failed_at = last  # it made no call
            elif is_first and isinstance(outcome_of(attempt, error), Retry):
                return None  # it is too soon to tell, and a retry costs little
            elif not breaker.is_worth_waiting_for or (last > -inf and has_others_succeeded):
                return None
            delay = breaker.pacer.reserve() if attempt.slot else 1
        return _deferred(attempt, resource, delay)

    def _remember(self, attempt: Attempt) -> Trouble:
        assert attempt.identity
        self._trouble = self._resources.remember(attempt.identity.text)
        return self._trouble


def _deferred(attempt: Attempt, resource: Resource, delay: float) -> Deferred:
    if attempt.slot:
        delay = resource.breaker.spread(delay, attempt)
        with resource.mutex:
            resource.line.note_deferral(attempt.since, delay)
    return Deferred("Waiting", f"waiting for {resource.waiting_for}", delay, resource.room)
