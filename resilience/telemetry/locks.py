"""What happens to locks, as events and metrics."""

from time import monotonic

from resilience.telemetry import log, metrics
from resilience.telemetry.redaction import Redacted, redact


def waited(since: float, *, acquired: bool) -> None:
    metrics.lock_wait.record(
        monotonic() - since, {"outcome": "acquired" if acquired else "timeout"}
    )


def lost(lock: object, why: BaseException | str) -> None:
    metrics.lock_losses.add(1)
    log.warning(
        "lock.lost",
        lock=_shown(lock),
        error=why if isinstance(why, str) else Redacted.of(why).message,
    )


def release_failed(lock: object, error: BaseException) -> None:
    metrics.failed_releases.add(1)
    log.warning("lock.release_failed", lock=_shown(lock), error=Redacted.of(error).message)


def _shown(lock: object) -> object:
    """A key may have been made from the running job's arguments."""
    return lock if (shown := redact(str(lock))) == str(lock) else shown
