"""A `@job` on `db` with the default timeout, so that it is not quick."""

from benchmarks.contenders import our_job
from benchmarks.contenders.on_temporal import insert
from resilience import job

work = our_job.work


@job
async def ordinary(row: tuple[int, str], db) -> None:
    await insert(db, *row)


def connect():
    return our_job.connect(ordinary)
