"""Our instruments. A label is a name or a fixed word: never an id, a key or a message."""

from collections.abc import Iterable

from opentelemetry import metrics

_meter = metrics.get_meter("resilience")
_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 1800, 7200)


def _durations(name: str, description: str) -> metrics.Histogram:
    return _meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
    )


class Level:
    """A gauge that keeps its value from one collection to the next."""

    def __init__(self, name: str, unit: str, description: str) -> None:
        self.value: float = 0
        _meter.create_observable_gauge(name, [self._observe], unit, description)

    def _observe(self, _: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
        return [metrics.Observation(self.value)]


retries = _meter.create_counter("resilience.retries", description="Retries scheduled")
give_ups = _meter.create_counter("resilience.give_ups", description="Calls that failed for good")
recoveries = _meter.create_counter("resilience.recoveries", description="Successes after a retry")
outage = Level("resilience.outage.active", "", "1 while PostgreSQL is known to be down")
outage_duration = _durations("resilience.outage.duration", "Of outages that have ended")
lock_wait = _durations("resilience.lock.wait", "Time spent getting a lock")
lock_losses = _meter.create_counter("resilience.lock.losses", description="Locks lost while held")
failed_releases = _meter.create_counter(
    "resilience.lock.failed_releases", description="Releases on a broken connection"
)
job_duration = _durations("resilience.job.duration", "From a job's creation to its end")
outbox_lag = Level(
    "resilience.outbox.lag", "s", "Age of the oldest job that is not yet in Temporal"
)
open_breakers = _meter.create_up_down_counter(
    "resilience.breaker.open", description="Circuit breakers that are open"
)
refusals = _meter.create_counter(
    "resilience.resource.refusals", description="Calls that were throttled"
)
resource_wait = _durations("resilience.resource.wait", "Time spent in a worker, waiting for a turn")
