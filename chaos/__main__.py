"""Runs the work and the faults side by side, then asks the database."""

import argparse
import asyncio
import itertools
import logging
import os
import sys
from collections import Counter
from contextlib import suppress
from random import Random
from typing import Any

import structlog

from chaos import verdict
from chaos.cluster import HERE, Cluster
from chaos.faults import FAULTS
from chaos.load import KINDS, Load
from resilience import AsyncDatabase, Jobs
from resilience.drill import Timeline

LANES = 120
PATIENCE = 180
"""How long after the last fault the run may go without a job ending."""
NO_RECEIPTS = """
    CREATE OR REPLACE FUNCTION resilience.claim(wanted text, keep_seconds float8) RETURNS text
    LANGUAGE sql AS 'SELECT NULL::text'
"""


class Run:
    def __init__(self, cluster: Cluster, load: Load, options: argparse.Namespace) -> None:
        self.cluster, self.load, self.options = cluster, load, options
        self.struck, self.begun = Counter[str](), Counter[str]()
        self.ended = 0
        self._numbers = itertools.count()

    async def strike(self) -> None:
        """Every kind once in each round, in a shuffled order."""
        dice = Random(self.options.seed)
        kinds = [fault for fault in FAULTS if self.options.only in (None, fault.__name__)]
        rounds = (fault for _ in itertools.count() for fault in dice.sample(kinds, len(kinds)))
        for fault in itertools.islice(rounds, self.options.faults):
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

    async def work(self) -> None:
        """Until there have been enough jobs, and the faults are over."""
        while self.begun.total() < self.options.jobs or self.struck.total() < self.options.faults:
            number = next(self._numbers)
            dice = Random(f"{self.options.seed}:{number}")
            kind = (
                [*KINDS][number]
                if number < len(KINDS)
                else dice.choices([*KINDS], [*KINDS.values()])[0]
            )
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
    timeline = Timeline(sys.stdout)
    async with Cluster(timeline) as cluster, Jobs.connect() as jobs, AsyncDatabase() as database:
        if options.without_receipts:
            cluster.sql(NO_RECEIPTS)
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
    print(f"{run.struck.total()} faults {dict(run.struck)}")
    print(f"{run.load.retried} jobs lost three workers, and were retried")
    print(f"the first worker's vitals, early and late: {vitals}")
    print(*problems or ["Every invariant holds"], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=10_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--only", choices=[fault.__name__ for fault in FAULTS])
    parser.add_argument("--without-receipts", action="store_true", help="to see the run fail")
    os.environ["RESILIENCE_SETTINGS"] = str(HERE / "settings.toml")
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    sys.exit(asyncio.run(main(parser.parse_args())))
