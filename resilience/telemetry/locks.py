"""What happens to locks, as events and metrics."""

from time import monotonic

from resilience.telemetry import log, metrics
from resilience.telemetry.failure import Redacted


def waited(since: float, *, acquired: bool) -> None:
    metrics.lock_wait.record(
        monotonic() - since, {"outcome": "acquired" if acquired else "timeout"}
    )


def lost(lock: object, why: BaseException | str) -> None:
    metrics.lock_losses.add(1)
    log.warning(
        "lock.lost", lock=lock, error=why if isinstance(why, str) else Redacted.of(why).message
    )


def release_failed(lock: object, error: BaseException) -> None:
    metrics.failed_releases.add(1)
    log.warning("lock.release_failed", lock=lock, error=Redacted.of(error).message)
