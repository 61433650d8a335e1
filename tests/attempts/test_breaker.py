from time import monotonic

import pytest

from resilience import Policy, Transient
from resilience.attempts.admission import Admission
from resilience.attempts.attempt import Attempt, CallerPolicy, Failed, Retry
from resilience.attempts.breaker import CircuitBreaker, OutageWait, attempt_by_the_clock
from resilience.attempts.identity import Identity


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def breaker(clock):
    return CircuitBreaker(60, clock)


def test_an_outage_begins_and_ends_once(breaker, clock):
    assert (breaker.is_open, breaker.record_success()) == (False, None)
    assert [breaker.record_failure(), breaker.record_failure(), breaker.is_open] == [
        True,
        False,
        True,
    ]
    clock.now += 7
    assert [breaker.record_success(), breaker.record_success(), breaker.is_open] == [7, None, False]


def test_it_stops_waiting_at_its_limit_and_waits_again_in_the_next_outage(breaker, clock):
    breaker.record_failure()
    clock.now += 60
    breaker.record_failure()
    assert not breaker.is_open
    breaker.record_success()
    breaker.record_failure()
    assert breaker.is_open


def test_deferred_attempts_return_at_fifty_a_second(breaker, clock):
    delays = [breaker.pacer.reserve() for _ in range(101)]
    assert (delays[0], delays[-1]) == (1, pytest.approx(3))
    clock.now += 10
    assert breaker.pacer.reserve() == 1


def test_recovery_counts_from_the_last_deferred_attempt(breaker, clock):
    breaker.record_failure()
    breaker.pacer.reserve()
    breaker.record_success()
    assert breaker.seconds_since_recovery(105, after_outage=False) == 4


def test_an_outage_that_we_never_saw_ended_when_we_were_created(breaker):
    assert breaker.seconds_since_recovery(103, after_outage=True) == 3


@pytest.mark.parametrize(("seconds", "number"), [(0, 1), (2, 2), (5.9, 2), (6, 3), (1000, 5)])
def test_the_budget_after_an_outage_follows_the_clock(seconds, number):
    policy = Policy(initial_delay=2, max_retries=10)
    assert attempt_by_the_clock(policy, ConnectionError(), seconds, at_most=5) == number


async def test_work_that_is_back_long_after_an_outage_still_has_its_retries(breaker, clock):
    clock.now = monotonic() - 100
    breaker.record_failure()
    breaker.record_success()
    stage = OutageWait(breaker, None, Admission())
    stage.users.add("charge")

    async def fail():
        raise Transient

    outcomes = []
    for number, seconds in enumerate([0, 1.5, 2.5], 9):
        attempt = Attempt("charge", Policy(max_retries=2), number, elapsed_before=200)
        attempt.started += seconds
        attempt.identity = Identity(lambda: "charge-7")
        outcomes.append(type(await stage(attempt, fail)))
    assert outcomes == [Retry, Retry, Failed]


@pytest.mark.parametrize(("attempts", "lasts"), [(3, 12), (5, 59), (50, 59)])
def test_few_attempts_are_spread_over_a_long_outage(breaker, clock, attempts, lasts):
    breaker.record_failure()
    began, policy = clock.now, Policy(initial_delay=0, jitter=0)
    for number in range(1, attempts):
        age, attempt = clock.now - began, Attempt("charge", policy, number)
        attempt.caller = CallerPolicy(attempts)
        clock.now += (delay := breaker.spread(1, attempt))
        assert delay <= 3 * max(age, 1)
    assert clock.now - began >= lasts


def test_a_breaker_with_a_threshold_opens_only_on_failures_in_a_row(clock):
    breaker = CircuitBreaker(60, clock, threshold=3)
    for _ in range(2):
        assert [breaker.record_failure(), breaker.record_failure()] == [False, False]
        assert (breaker.is_open, breaker.record_success()) == (False, None)
    assert [breaker.record_failure() for _ in range(4)] == [False, False, True, False]


def test_trials_are_spaced_out_and_more_so_beside_those_that_hang(breaker):
    breaker.record_failure()
    gaps = [breaker.seconds_to_next_trial()]
    for _ in range(3):
        breaker.begin_trial()
        gaps.append(breaker.seconds_to_next_trial())
    assert gaps == pytest.approx([0.55, 1.5, 3, 6])
