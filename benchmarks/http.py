"""`POST /v1/jobs` from 50 clients, beside a bare FastAPI route with one INSERT."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager, closing, suppress
from time import perf_counter

import psycopg
from fastapi import FastAPI
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel

from benchmarks.contenders import INSERT, POOL, TABLE, url
from benchmarks.report import compare, in_turns
from resilience import job
from resilience.api import create_app
from resilience.devserver.process import Port
from resilience.testing import LocalStack

CLIENTS = 50


class Row(BaseModel):
    n: int
    note: str


def ours():
    @job(http=True)
    async def record(row: Row) -> None: ...

    return create_app()


def bare():
    pool = AsyncConnectionPool(url(), min_size=POOL, kwargs={"autocommit": True}, open=False)

    @asynccontextmanager
    async def lifespan(_):
        async with pool:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/v1/jobs/record", status_code=202)
    async def record(row: Row):
        async with pool.connection() as connection:
            await connection.execute(INSERT, [row.n, row.note])
        return {"n": row.n}

    return app


async def load(port, requests, size):
    """On bare sockets, so that the client takes little of the CPU."""
    body = json.dumps({"n": 1, "note": os.urandom(size // 2).hex()})
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    request = f"POST /v1/jobs/record HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            for _ in range(requests // CLIENTS):
                writer.write(request)
                reply = (await reader.readuntil(b"\r\n\r\n")).lower()
                assert reply.startswith(b"http/1.1 202"), reply
                await reader.readexactly(int(reply.split(b"content-length:")[1].split()[0]))

    started = perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return requests / (perf_counter() - started)


def serve(factory, port):
    options = ["--factory", "--port", str(port), "--log-level", "warning"]
    server = subprocess.Popen(
        [sys.executable, "-m", "uvicorn", f"benchmarks.http:{factory}", *options]
    )
    while server.poll() is None:
        with suppress(ConnectionError):
            asyncio.run(load(port, CLIENTS, 0))
            break
    return server


if __name__ == "__main__":
    with LocalStack() as stack, psycopg.connect(stack.postgres.url, autocommit=True) as connection:
        os.environ["RESILIENCE_POSTGRES__URL"] = stack.postgres.url
        connection.execute(TABLE)
        ports = {"resilience": Port(), "bare route": Port()}
        servers = [
            serve(app, port.number)
            for app, port in zip(["ours", "bare"], ports.values(), strict=True)
        ]
        counts = "SELECT (SELECT count(*) FROM rows), (SELECT count(*) FROM resilience.jobs)"
        time.sleep(1)  # a warm-up that met a server as it began may have sent any number
        before = connection.execute(counts).fetchone()
        try:
            for requests, size in [(2000, 0), (2000, 1000), (400, 100_000)]:
                runs = {
                    name: lambda p=port, r=requests, s=size: asyncio.run(load(p.number, r, s))
                    for name, port in ports.items()
                }
                compare(f"POST with {size:,} bytes", "a second", in_turns(runs, 3))
        finally:
            for server in servers:
                server.terminate()
                server.wait()
        after = connection.execute(counts).fetchone()
        assert after == tuple(count + 3 * 4400 for count in before), (before, after)
