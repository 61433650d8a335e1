"""Temporal's standalone activity, with no workflow, on a psycopg pool."""

from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.client import Client

from benchmarks.contenders import address
from benchmarks.contenders.temporal import work

__all__ = ["connect", "work"]


class Starter:
    def __init__(self, client):
        self.client = client

    async def run(self, n, note=""):
        await self.client.execute_activity(
            "job",
            args=[n, note],
            id=f"job-{n}",
            task_queue="bench",
            start_to_close_timeout=timedelta(seconds=60),
        )


@asynccontextmanager
async def connect():
    yield Starter(await Client.connect(address()))
