"""Retry or give up: the one decision that every host carries out."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from resilience.policy.policy import Policy


@dataclass(frozen=True, slots=True)
class Retry:
    delay: float


@dataclass(frozen=True, slots=True)
class GiveUp:
    reason: Literal[
        "permanent",
        "disabled",
        "max_retries",
        "max_elapsed",
        "aborted_transaction",
        "open_transaction",
        "retry_policy",
    ]


def decide(
    policy: Policy,
    error: BaseException,
    attempt: int,
    elapsed: float,
    random: Callable[[], float] = random.random,
    *,
    min_delay: float = 0,
) -> Retry | GiveUp:
    """What follows when `attempt` (from 1) fails, `elapsed` seconds after the first began."""
    if not policy.retries(error):
        return GiveUp("permanent")
    if not policy.enabled:
        return GiveUp("disabled")
    if attempt > policy.max_retries:
        return GiveUp("max_retries")
    delay = max(policy.delay(attempt, error, random=random), min_delay)
    if policy.max_elapsed is not None and elapsed + delay > policy.max_elapsed:
        return GiveUp("max_elapsed")
    return Retry(delay)
