"""The pace that is learnt from refusals, against simulated services and a simulated clock."""

from math import inf

import pytest

from resilience.attempts.pacing import FORGET_AFTER, RAMP, Throttle


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def token_bucket(rate):
    tokens, last = rate, 0

    def accepts(now):
        nonlocal tokens, last
        tokens, last = min(rate, tokens + rate * (now - last)), now
        tokens -= (has_one := tokens >= 1)
        return has_one

    return accepts


def fixed_window(rate):
    counts = {}

    def accepts(now):
        counts[int(now)] = counts.get(int(now), 0) + 1
        return counts[int(now)] <= rate

    return accepts


@pytest.mark.parametrize("service", [token_bucket, fixed_window])
@pytest.mark.parametrize("rate", [3, 20, 100, 400])
@pytest.mark.parametrize("workers", [1, 3])
def test_workers_use_most_of_a_limit_that_nobody_has_told_them(service, rate, workers):
    clock, accepts, accepted, refused = Clock(), service(rate), 0, 0
    throttles = [Throttle(clock) for _ in range(workers)]
    for tick in range(60_000):
        clock.now = 100 + tick / 1000
        for throttle in throttles:
            if throttle.seconds_to_wait() <= 0 and (throttle.pace < inf or tick % 2):
                throttle.take()
                if accepts(clock.now):
                    accepted += 1
                    throttle.record_success()
                else:
                    refused += 1
                    throttle.record_refusal(clock.now, None)
    assert accepted > 0.85 * rate * 60
    # Under a very low limit, the refusals of the first seconds are a large part of a minute's calls.
    assert refused < (0.15 if rate > 3 else 0.25) * (accepted + refused)


def test_a_retry_after_pauses_everything_and_the_pace_is_forgotten_in_time():
    throttle = Throttle(clock := Clock())
    throttle.record_refusal(clock.now, 300)
    assert throttle.seconds_to_wait() == 300
    clock.now += 300
    assert throttle.pace < inf
    clock.now += FORGET_AFTER
    assert throttle.pace == inf


def test_after_an_outage_the_pace_rises():
    throttle, paces = Throttle(clock := Clock()), []
    throttle.start_ramp()
    for _ in range(int(RAMP) + 1):
        paces.append(throttle.pace)
        clock.now += 1
    assert paces == [8, 32, 128, inf]
