"""Work that calls the payment provider, and the jobs and activities that follow a payment."""

import os
from uuid import uuid4

import httpx
from psycopg import AsyncConnection
from sqlalchemy.ext.asyncio import AsyncSession
from temporalio import activity

from chaos.application.orms import Effect
from chaos.application.released import leave_effect
from resilience import Jobs, idempotency_key, job, resilient

provider, jobs = httpx.AsyncClient(), Jobs.connect()


async def call_provider(charge: str, tenant: str = "") -> None:
    key = str(uuid4()) if "CHAOS_UNPROTECTED" in os.environ else idempotency_key("charge")
    response = await provider.post(
        os.environ["CHAOS_PROVIDER"],
        params={"charge": charge, "tenant": tenant},
        headers={"Idempotency-Key": key},
    )
    response.raise_for_status()


@job(uses=["payments", "tenant:{key}"], timeout="1m")
async def charge(id: str, key: str, db: AsyncConnection) -> None:
    await call_provider(id, key)
    await leave_effect(db, id, "first")


@job(uses=["payments", "tenant:{key}"], timeout="1m")
async def renewal(id: str, number: int, key: str, db: AsyncConnection) -> None:
    await call_provider(f"{id}/{number}", key)
    await leave_effect(db, id, number)


@job(timeout="10s")
async def ship(id: str, db: AsyncConnection) -> None:
    await leave_effect(db, id, "second")


@job(batch=True, timeout="1m")
async def batched(id: str, db: AsyncConnection) -> None:
    await leave_effect(db, id, "second")


@job(timeout="1m")
async def parent(id: str, db: AsyncConnection) -> None:
    """It gives its child no id, and may run again after it has started one."""
    await leave_effect(db, id, "first")
    await jobs.enqueue(batched, id, connection=db)


@activity.defn
@resilient(uses="payments")
async def charge_and_book(id: str, db: AsyncSession) -> None:
    await call_provider(id)
    db.add(Effect(id=id, part="first"))


@activity.defn
@resilient
async def book(id: str, db: AsyncConnection) -> None:
    await leave_effect(db, id, "second")
