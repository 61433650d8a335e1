"""One worker for the other ways to run the same job."""

import asyncpg
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner

from benchmarks.contenders import our_job
from benchmarks.contenders.on_temporal import insert
from benchmarks.contenders.our_default_job import ordinary
from benchmarks.contenders.our_enqueued import batched
from benchmarks.contenders.our_job import connect, short
from resilience import job, run_job

__all__ = ["connect", "work"]

Row = tuple[int, str]
STATEMENT = text("INSERT INTO rows (n, note) VALUES (:n, :note)")


@job(timeout="10s")
async def on_async_session(row: Row, db: AsyncSession) -> None:
    await db.execute(STATEMENT, {"n": row[0], "note": row[1]})


@job(timeout="10s")
def on_session(row: Row, db: Session) -> None:
    db.execute(STATEMENT, {"n": row[0], "note": row[1]})


@job(timeout="10s")
async def on_asyncpg(row: Row, db: asyncpg.Connection) -> None:
    await db.execute("INSERT INTO rows (n, note) VALUES ($1, $2)", *row)


@job(timeout="10s", uses="limited")
async def with_a_limit(row: Row, db) -> None:
    await insert(db, *row)


@job(timeout="10s", http=True)
async def served(row: Row, db) -> None:
    await insert(db, *row)


@job(batch=True, http=True)
async def served_batched(row: Row, db) -> None:
    await insert(db, *row)


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, row: Row) -> None:
        await run_job(short, row)


async def work():
    jobs = [short, our_job.short_sync, ordinary, batched, served, served_batched]
    jobs += [on_async_session, on_session, on_asyncpg, with_a_limit]
    await our_job.work(jobs=jobs, workflows=[Parent], workflow_runner=UnsandboxedWorkflowRunner())
