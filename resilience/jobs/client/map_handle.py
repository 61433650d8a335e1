"""What `map` returns."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from resilience._internal.codec import PLAIN
from resilience._internal.durations import DurationLike
from resilience.errors import JobFailed, JobNotFound, JobStalled
from resilience.jobs import messages
from resilience.jobs.status import Failure, MapProgress
from resilience.jobs.target import Target

if TYPE_CHECKING:
    from resilience.jobs.client.jobs import Jobs


@dataclass(frozen=True)
class Outcome[T]:
    """How one item of a map ended: with a `result`, or with an `error`."""

    index: int
    """The item's place in what was given to `map`."""
    result: T | None = None
    """What the job returned, if it succeeded."""
    error: Failure | None = None
    """What it failed with, if it did not."""


class MapHandle[T]:
    """A map that has been started."""

    def __init__(self, jobs: "Jobs", id: str, target: Target | None) -> None:  # noqa: UP037
        self.id = id
        """The map's id."""
        self._jobs = jobs
        self._target = target

    async def progress(self) -> MapProgress:
        """Return how many items have ended. It lags by a second or so while the map runs."""
        return await self._jobs._backend.map_progress(self.id)

    async def wait(self, timeout: DurationLike | None = None) -> MapProgress:
        """Wait until every item has ended, or the map is cancelled. Failed items raise nothing."""
        try:
            await self._jobs.handle(self.id).result(timeout)
        except JobFailed as failure:
            if isinstance(failure, JobStalled):
                raise
        return await self.progress()

    async def outcomes(self) -> AsyncIterator[Outcome[T]]:
        """Iterate over the items' outcomes as they come, in no fixed order. They can be read again
        after the map has ended.
        """
        codec = self._target.result if self._target else PLAIN
        async for report in self._jobs._backend.map_reports(self.id):
            for index, result in report.results.items():
                yield Outcome(index, messages.read_result(codec, result, f"{self.id}[{index}]"))
            for index, failure in report.failures.items():
                yield Outcome(index, error=failure)

    def results(self) -> AsyncIterator[Outcome[T]]:
        """Iterate over the outcomes of the items that succeeded."""
        return (outcome async for outcome in self.outcomes() if outcome.error is None)

    async def failures(self) -> AsyncIterator[Outcome[T]]:
        """Iterate over those of the items that failed, even if Temporal has forgotten the rest."""
        count = 0
        try:
            async for outcome in self.outcomes():
                if outcome.error is not None:
                    count += 1
                    yield outcome
        except JobNotFound:
            if count < (await self.progress()).failed:
                raise

    async def cancel(self) -> None:
        """Stop the running items, and begin no more."""
        await self._jobs.cancel(self.id)

    async def retry(self) -> MapHandle[T]:
        """Start a linked map of the items that failed or never ran. They keep their indexes."""
        return MapHandle(self._jobs, (await self._jobs.retry(self.id)).id, self._target)
