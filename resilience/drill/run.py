"""A drill: the inputs go in waves, and a fault lies in wait for each."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import monotonic

from resilience.drill.breakpoints import Moment
from resilience.drill.faults import FAULTS, Fault
from resilience.drill.harness import Harness
from resilience.drill.report import Check, Outcome, Timeline, Verdict
from resilience.errors import InvalidInput, JobFailed, SetupError
from resilience.jobs.request import Submission
from resilience.jobs.target import NO_INPUT, RawJson, Target

AT_ONCE = 50
VISIBILITY_LAG = 1.0
"""How long a workflow may take to show in Temporal's lists."""


@dataclass(frozen=True)
class Drill:
    """What a drill runs, and what it checks afterwards."""

    job: str
    inputs: Mapping[int, str]
    """JSON, by line number."""
    seed: int
    setup: Sequence[str] = ()
    """SQL files and commands, in order."""
    checks: Sequence[str] = ()
    patience: float = 60

    def waves(self) -> list[tuple[Fault, list[int]]]:
        """Each fault with its lines. One that has none strikes the retries of the wave before."""
        faults, lines = random.Random(self.seed).sample(FAULTS, len(FAULTS)), list(self.inputs)
        if len(lines) < len(faults):  # a job that has committed has no more writes to interrupt
            faults.sort(key=lambda fault: fault.moment is Moment.COMMITTED)
        ends = [max(1, len(lines) * (n + 1) // len(faults)) for n in range(len(faults))]
        waves = [lines[start:end] for start, end in pairwise([0, *ends])]
        return list(zip(faults, waves, strict=True))

    async def run(self, timeline: Timeline) -> Verdict:
        submissions = {line: self._submission(line) for line in self.inputs}
        struck = []
        async with Harness(timeline, setup=self.setup) as harness:
            running = _RunningJobs(harness, self.patience)
            try:
                for fault, lines in self.waves():
                    if lines:
                        await running.wait_for_wave()
                        running.launch({line: submissions[line] for line in lines})
                    if not running.is_stuck and await fault.inject(harness, running.needs_no_fault):
                        struck.append(fault.name)
                        running.last_progress = monotonic()
                await running.wait_for_wave()
                await running.wait_for_children()
            finally:
                await running.abandon()
            for worker in harness.workers:
                worker.kill()
            checks = [Check.run(harness.url, sql) for sql in self.checks]
        stuck = f"had not ended when no job had for {self.patience:g} s"
        outcomes = [
            running.outcomes.get(line) or Outcome(submission.id, line, "unfinished", stuck)
            for line, submission in submissions.items()
        ]
        missed = [fault.name for fault in FAULTS if fault.name not in struck]
        retries = timeline.count("retry")
        return Verdict(self.job, self.seed, struck, missed, retries, outcomes, checks)

    def _submission(self, line: int) -> Submission:
        try:
            target = Target.of(self.job)
            json = target.checked(self.inputs[line])
        except InvalidInput as error:
            raise SetupError(f"line {line}: {error}") from None
        return Submission.of_json(target, json, {"id": f"line-{line}"})


class _RunningJobs:
    """The jobs that are under way."""

    def __init__(self, harness: Harness, patience: float) -> None:
        self.outcomes: dict[int, Outcome] = {}
        self.last_progress = monotonic()
        self._harness = harness
        self._patience = patience
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def is_stuck(self) -> bool:
        return monotonic() - self.last_progress > self._patience

    @property
    def _is_over(self) -> bool:
        return self.is_stuck or all(task.done() for task in self._tasks)

    @property
    def _lost_a_worker(self) -> bool:
        return not all(worker.alive for worker in self._harness.workers)

    def needs_no_fault(self) -> bool:
        return self._is_over or self._lost_a_worker

    def launch(self, wave: Mapping[int, Submission]) -> None:
        if not self.is_stuck:
            self._harness.timeline.add("step", f"Running {len(wave)} job{'s' * (len(wave) > 1)}")
            self._tasks = [asyncio.create_task(self._follow(*job)) for job in wave.items()]

    async def wait_for_wave(self) -> None:
        while not self._is_over:
            if self._lost_a_worker:
                self._harness.timeline.add("step", "The worker died by itself; starting another")
                await self._harness.start_workers()
            await asyncio.sleep(0.02)
        for task in self._tasks:
            if task.done():
                task.result()

    async def wait_for_children(self) -> None:
        """The checks must see the work of the jobs that ours have started, unless that is for later."""
        before, quiet_since = 0, monotonic()
        while not self.is_stuck and monotonic() - quiet_since < VISIBILITY_LAG:
            if unfinished := await self._harness.count_unfinished():
                quiet_since = monotonic()
            if unfinished != before:
                before, self.last_progress = unfinished, monotonic()
            await asyncio.sleep(0.1)

    async def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, line: int, job: Submission) -> None:
        try:
            async with self._slots:
                input = NO_INPUT if job.input is None else RawJson(job.input)
                await (await self._harness.jobs.run(job.target, input, id=job.id)).result()
        except JobFailed as failure:
            if failure.error_type == "UnknownJob":
                raise SetupError(failure.message) from None
            error = f"{failure.error_type}: {failure.message}"
            self.outcomes[line] = Outcome(job.id, line, "failed", error)
            self._harness.timeline.add("failed", f"{job.id} {error}")
        else:
            self.outcomes[line] = Outcome(job.id, line, "succeeded")
            self._harness.timeline.add("succeeded", job.id)
        self.last_progress = monotonic()
