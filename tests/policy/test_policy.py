import math
import random
from datetime import timedelta

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporalio.exceptions import CancelledError

from resilience import Permanent, Policy
from resilience._internal.durations import format_duration, seconds
from resilience.policy.policy import GiveUp, Retry, decide


def throttled(retry_after):
    response = httpx.Response(429, headers={"Retry-After": retry_after})
    return httpx.HTTPStatusError("", request=httpx.Request("GET", "/"), response=response)


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("strategy", "delays"),
    [
        ("exponential", [1, 2, 4, 5]),
        ("linear", [1, 2, 3, 4]),
        ("constant", [1, 1, 1, 1]),
        (lambda retry, error: retry * 1.5, [1.5, 3, 4.5, 5]),
        (lambda retry, error: timedelta(seconds=2), [2, 2, 2, 2]),
    ],
)
def test_strategies(strategy, delays):
    policy = Policy(strategy=strategy, initial_delay=1, max_delay=5, jitter=0)
    assert [policy.delay(retry) for retry in (1, 2, 3, 4)] == delays


@given(
    retry=st.sampled_from([1, 2, 1025, 10**6, 10**400]),
    strategy=st.sampled_from(["exponential", "linear", "constant"]),
    initial=st.floats(0, 30),
    multiplier=st.floats(1, 1e308),
    jitter=st.floats(0, 1),
)
def test_delays_are_within_bounds_at_any_retry(retry, strategy, initial, multiplier, jitter):
    policy = Policy(strategy=strategy, initial_delay=initial, multiplier=multiplier, jitter=jitter)
    assert 0 <= policy.delay(retry) <= 30


def test_jitter_does_not_collapse_at_the_cap():
    source = random.Random(1).random
    delays = [Policy().delay(10**6, random=source) for _ in range(500)]
    assert 15 <= min(delays) < 15.5
    assert 29.5 < max(delays) <= 30


def test_retry_after_is_a_floor_up_to_max_delay():
    delays = {Policy().delay(1, throttled("7")) for _ in range(20)}
    assert len(delays) > 1
    assert all(7 <= delay <= 7.25 for delay in delays)
    assert Policy().delay(1, throttled("3600")) == 30
    assert Policy(jitter=0).delay(5, throttled("1")) == 8


@pytest.mark.parametrize("answer", [None, "5", -1, math.nan, math.inf, True, ZeroDivisionError])
def test_a_broken_strategy_is_logged_and_the_default_used(answer, logs):
    def strategy(retry, error):
        return 1 / 0 if answer is ZeroDivisionError else answer

    assert Policy(strategy=strategy, jitter=0).delay(2) == 1
    assert [entry["event"] for entry in logs] == ["retry.strategy_failed"]


@pytest.mark.parametrize("broken", [lambda error: "yes", lambda error: 1 / 0])
def test_a_broken_filter_is_logged_and_ignored(broken, logs):
    assert Policy(filter=broken).retries(ConnectionError())
    assert not Policy(filter=broken).retries(ValueError())
    assert len(logs.named("retry.filter_failed")) == 2


@pytest.mark.parametrize(
    ("keys", "error", "retried"),
    [
        ({"retry_on": ["KeyError"]}, KeyError(), True),
        ({"retry_on": ["builtins.KeyError"]}, caused(RuntimeError(), KeyError()), True),
        ({"retry_on": KeyError}, caused(Permanent(), KeyError()), False),
        ({"retry_on": KeyError}, ExceptionGroup("", [KeyError(), TimeoutError()]), True),
        ({"retry_on": KeyError}, ExceptionGroup("", [KeyError(), ValueError()]), False),
        ({"never_retry_on": [OSError], "filter": lambda e: True}, ConnectionError(), False),
        ({"never_retry_on": [OSError]}, caused(RuntimeError(), ConnectionError()), False),
        ({"filter": lambda e: True}, ValueError(), True),
        ({"filter": lambda e: False, "retry_on": [OSError]}, ConnectionError(), False),
        ({"filter": lambda e: None}, ConnectionError(), True),
        ({"filter": lambda e: True, "retry_on": [Exception]}, CancelledError(), False),
    ],
)
def test_which_errors_are_retried(keys, error, retried):
    assert Policy(**keys).retries(error) is retried


def test_the_decision():
    policy, error = Policy(max_elapsed="10s"), ConnectionError()
    assert decide(policy, error, 2, 0, lambda: 1.0) == Retry(0.5)
    assert decide(policy, error, 6, 0) == GiveUp("max_retries")
    assert decide(policy, error, 1, 9.9) == GiveUp("max_elapsed")
    assert decide(policy, ValueError(), 1, 0) == GiveUp("permanent")
    assert decide(Policy(enabled=False), error, 1, 0) == GiveUp("disabled")


@pytest.mark.parametrize(
    ("text", "value"),
    {
        0.5: 0.5,
        "0.5": 0.5,
        "500ms": 0.5,
        "1m30s": 90,
        " 1 Hour, 30 mins": 5400,
        "5 minutes": 300,
        "PT0.5S": 0.5,
        "P1DT1M": 86460,
        "00:00:10": 10,
    }.items(),
)
def test_durations(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize(
    "text", ["", "soon", "-1s", "1:30", "P1M", "1m30", "0,5s", "1,500ms", True, math.nan, 10**400]
)
def test_unclear_durations_are_refused(text):
    with pytest.raises(ValueError, match="should be a duration"):
        seconds(text)


@given(st.integers(0, 10**10))
def test_a_spelled_duration_reads_back(milliseconds):
    assert seconds(format_duration(milliseconds / 1000)) == pytest.approx(milliseconds / 1000)
