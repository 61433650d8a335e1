"""Runs the work and the faults side by side, then asks the database."""

import argparse
import asyncio
import itertools
import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

import structlog
from temporalio.runtime import Runtime, TelemetryConfig

from chaos import verdict
from chaos.cluster import HERE, Cluster
from chaos.faults import FAULTS, PROVIDER_FAULTS, Fault
from chaos.load import KINDS, RELEASED, Load
from resilience import AsyncDatabase, Jobs
from resilience.drill import Timeline

LANES = 120
PATIENCE = 180
"""How long after the last fault the run may go without a job ending."""


class Run:
    def __init__(self, cluster: Cluster, load: Load, options: argparse.Namespace) -> None:
        self.cluster, self.load, self.options = cluster, load, options
        self.struck, self.begun = Counter[str](), Counter[str]()
        self.ended = 0
        self._numbers = itertools.count()

    def order_of_faults(self, dice: Random) -> Iterator[Fault]:
        """Every kind once in each round, shuffled. The provider's come last in the first."""
        kinds = [fault for fault in FAULTS if fault.__name__ in self.options.only]
        yield from sorted(dice.sample(kinds, len(kinds)), key=PROVIDER_FAULTS.__contains__)
        while True:
            yield from dice.sample(kinds, len(kinds))

    async def strike(self) -> None:
        """The first faults come between the steps of the deploy."""
        dice = Random(self.options.seed)
        for fault in itertools.islice(self.order_of_faults(dice), self.options.faults):
            await self.deploy(whole=fault in PROVIDER_FAULTS)
            await asyncio.sleep(dice.uniform(0.5, 1.5))
            # A fault should meet work, so wait while the jobs are behind.
            while (
                self.begun.total() < self.options.jobs * self.struck.total() / self.options.faults
            ):
                await asyncio.sleep(0.1)
            self.cluster.timeline.add(
                "fault", f"{self.struck.total() + 1}: {fault.__name__}, {self.ended} jobs ended"
            )
            await fault(self.cluster, dice)
            self.struck[fault.__name__] += 1

    async def deploy(self, *, whole: bool) -> None:
        while not self.cluster.is_deployed:
            self.cluster.timeline.add("step", "a worker of 0.1.0 is replaced")
            await self.cluster.deploy_next_worker()
            if not whole:
                return

    def next_kind(self, dice: Random) -> str:
        """Each kind once as soon as it can run, and then by its weight."""
        kinds = KINDS if self.cluster.is_deployed else RELEASED
        [chosen] = dice.choices([*kinds], [kind.weight for kind in kinds.values()])
        return next((name for name in kinds if name not in self.begun), chosen)

    async def work(self) -> None:
        """Until there have been enough jobs, and the faults are over."""
        while self.begun.total() < self.options.jobs or self.struck.total() < self.options.faults:
            number = next(self._numbers)
            dice = Random(f"{self.options.seed}:{number}")
            kind = self.next_kind(dice)
            self.begun[kind] += 1
            await self.load.one(kind, f"{kind}-{number}", dice)
            self.ended += 1
            if (
                self.begun.total()
                > self.options.jobs * (self.struck.total() + 2) / self.options.faults
            ):
                await asyncio.sleep(dice.uniform(0, 10))

    async def to_the_end(self) -> None:
        lanes = asyncio.gather(*(self.work() for _ in range(min(LANES, self.options.jobs // 5))))
        striking = asyncio.ensure_future(self.strike())
        both: list[asyncio.Future[Any]] = [striking, lanes]
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        if not lanes.done():
            await striking
        before = -1
        while not lanes.done() and self.ended > before:
            before = self.ended
            await asyncio.wait([lanes], timeout=PATIENCE)
        if not lanes.cancel():
            lanes.result()


async def main(options: argparse.Namespace) -> int:
    cluster = Cluster(Timeline(sys.stdout), is_protected=not options.unprotected)
    async with cluster, Jobs.connect() as jobs, AsyncDatabase() as database:
        run = Run(cluster, Load(jobs, database), options)
        await run.to_the_end()
        with suppress(TimeoutError):
            async with asyncio.timeout(45):  # the archive may lag by half a minute
                while cluster.sql(
                    "SELECT 1 FROM resilience.jobs WHERE finished_at IS NULL LIMIT 1"
                ):
                    await asyncio.sleep(0.5)
        vitals = verdict.vitals(cluster.workers[0].events)
        problems = verdict.violations(cluster) + verdict.growth(vitals)
        [(effects,)] = cluster.sql("SELECT count(*) FROM effects")
    print(f"\n{run.begun.total()} jobs {dict(run.begun)} left {effects} rows")
    print(f"the provider had {len(cluster.provider.calls)} calls")
    print(f"{run.struck.total()} faults {dict(run.struck)}")
    print(f"{run.load.retried} jobs lost three workers, and were retried")
    print(f"the first worker's vitals, early and late: {vitals}")
    if options.log:
        events = (event for worker in cluster.workers for event in worker.events)
        options.log.write_text("".join(json.dumps(event) + "\n" for event in events))
    print(*problems or ["Every invariant holds"], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=10_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=200)
    names = [fault.__name__ for fault in FAULTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FAULT")
    parser.add_argument("--unprotected", action="store_true", help="to see the run fail")
    parser.add_argument("--log", type=Path, help="a file for the workers' logs")
    os.environ["RESILIENCE_SETTINGS"] = str(HERE / "settings.toml")
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))  # it warns of each retry
    sys.exit(asyncio.run(main(parser.parse_args())))
