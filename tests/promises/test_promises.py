"""Each promise of docs/guarantees.md, on each host that makes it."""

import asyncio
import json
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID, uuid4

import psycopg
import pytest
from pydantic import BaseModel, Field
from temporalio import activity

from resilience import InvalidInput, SettingsError, Transient, advisory_lock, configure, resilient
from resilience._internal.sync_bridge import maybe_await, run_blocking
from tests.calling import Caller, Request
from tests.postgres.twins import entered, value
from tests.promises.hosts import ALL, CANCELLED, DURABLE, JOBS, Failed, on
from tests.waiting import eventually


async def insert(db, n=1):
    await maybe_await(db.execute("INSERT INTO t VALUES (%s)", [n]))


@dataclass(frozen=True)
class Busy(Transient):
    code: int


@on(ALL)
async def test_a_transient_fault_is_retried_and_any_other_fails_as_itself(host, logs):
    errors = [ConnectionError(), Busy(503), KeyError("bug")]

    async def body(*_):
        raise errors.pop(0)

    assert await host.run(body, db=True, jitter=0) == Failed("KeyError", "'bug'")
    assert [(e["event"], e["log_level"], e["error_type"], e.get("delay")) for e in logs] == [
        ("retry.scheduled", "warning", "ConnectionError", 0.01),
        ("retry.scheduled", "warning", "Busy", 0.02),
        ("retry.gave_up", "error", "KeyError", None),
    ]


@on(ALL)
async def test_an_error_shows_its_own_words_and_no_argument(host, logs, caplog):
    async def body(words, _):
        # A helper's own arguments need not hold what it quotes.
        @resilient(max_retries=0)
        def helper():
            raise ConnectionError(f"HTTP 503: {json.dumps(words[0])} does not exist")

        helper()

    outcome = await host.run(body, ["Jürgen Zq7", "does", "not", "exist", 503], max_retries=1)
    logged = [entry for entry in logs if host.kind != "plain call" or entry["job"] == "work"]
    assert {entry["error"] for entry in logged} == {'HTTP 503: "***" does not exist'}
    if host.kind != "plain call":  # whose caller gets the error itself
        assert outcome == Failed("ConnectionError", 'HTTP 503: "***" does not exist')
        assert "Zq7" not in str(logs) + caplog.text


@on(ALL)
async def test_a_failed_release_neither_fails_the_work_nor_hides_its_error(host, url, sql, logs):
    async def body(fails, _):
        kind = psycopg.AsyncConnection if host.is_async else psycopg.Connection
        connection = await maybe_await(kind.connect(url))
        async with entered(advisory_lock(connection, "k"), host.is_async):
            sql("SELECT pg_terminate_backend(%s, 5000)", [connection.info.backend_pid])
            if fails:
                raise KeyError("own")
        return "done"

    assert await host.run(body, False) == "done"
    assert await (await host.start(True)) == Failed("KeyError", "'own'")
    assert len(logs.named("lock.release_failed")) == 2


@on(DURABLE)
async def test_an_outage_fails_nothing(host, proxy, rows, logs):
    configure(postgres={"url": proxy.url})
    began = []

    async def body(_, db):
        if is_in_the_table and not began:
            began.append((proxy.refuse(), proxy.reset()))
        await insert(db)

    if not (is_in_the_table := host.kind == "batched job"):
        proxy.refuse()
    await host.serve(body, db=True, max_retries=1)
    outcome = await host.start()
    await eventually(lambda: logs.named("outage.started") and logs.named("retry.scheduled"))
    await asyncio.wait([outcome], timeout=1.5)  # the policy alone would give up after 10 ms
    proxy.heal()
    assert (await outcome, rows()) == (None, [1])


@on(ALL)
async def test_work_commits_once_when_the_reply_is_lost(host, proxy, rows):
    configure(postgres={"url": proxy.url})
    proxy.drop_next_commit_reply(containing=b"INSERT INTO t")
    assert await host.run(lambda _, db: insert(db), db=True) is None
    assert (rows(), proxy.dropped_commit_replies) == ([1], 1)


# A thread can't be cancelled by a plain caller, and Temporal does not interrupt a local activity.
@pytest.mark.parametrize(
    "host",
    ["async plain call"]
    + [f"{f} {k}" for k in DURABLE if k != "local activity" for f in ("sync", "async")],
    indirect=True,
)
async def test_a_cancellation_is_not_retried(host, rows):
    began = []

    async def body(_, db):
        began.append(await insert(db))
        await host.sleep(600)

    await host.serve(body, db=True, retry_on=[BaseException])
    outcome = await host.start()
    await eventually(lambda: began)
    await host.cancel()
    assert (await outcome, len(began), rows()) == (CANCELLED, 1, [])


@on(JOBS)
@pytest.mark.parametrize("cause", ["timeout", "cancellation"])
async def test_a_job_that_swallows_its_interruption_commits_nothing(host, rows, cause):
    began = []

    async def body(_, db):
        began.append(await insert(db))
        with suppress(BaseException):
            await host.sleep(600)
        return "half done"

    options = {"timeout": "300ms", "max_retries": 1} if cause == "timeout" else {}
    await host.serve(body, db=True, **options)
    outcome = await host.start()
    if cause == "cancellation":
        await eventually(lambda: began)
        await host.cancel()
    assert ((await outcome).type, rows()) == ("TimeoutError" if options else "Cancelled", [])


@on(ALL)
async def test_a_wrong_setting_stops_the_work_before_it_runs(host):
    ran = []

    async def body(*_):
        ran.append(True)

    with pytest.raises(SettingsError, match="nowhere"):
        await host.serve(body, filter="nowhere:check")
        await maybe_await(host.work(0))
    assert not ran


@on(ALL)
async def test_what_an_attempt_leaves_running_can_never_write(host, rows):
    second_began, errors, strays = threading.Event(), [], []

    async def stray(db):
        while not second_began.is_set():
            await host.sleep(0.01)
        try:
            await insert(db, -1)
        except Exception as error:
            errors.append(type(error).__name__)

    async def body(_, db):
        if not strays:
            if host.is_async:
                strays.append(asyncio.create_task(stray(db)))
            else:
                strays.append(threading.Thread(target=run_blocking, args=[stray(db)]))
                strays[0].start()
            raise ConnectionError
        second_began.set()
        while not errors:
            await host.sleep(0.01)
        await insert(db)

    assert await host.run(body, db=True) is None
    assert (rows(), errors) == ([1], ["ConnectionReturned"])


LEFT_BEHIND = """
    SELECT current_setting('search_path') = 'tenant' OR to_regclass('staging') IS NOT NULL
        OR EXISTS (SELECT FROM pg_listening_channels()) OR EXISTS (SELECT FROM pg_prepared_statements)
        OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
"""


@on(ALL)
async def test_session_state_does_not_reach_the_next_attempt(host):
    async def body(n, db):
        found = await value(db, LEFT_BEHIND)
        await maybe_await(
            db.execute(
                "SET search_path = tenant; CREATE TEMP TABLE staging (); LISTEN news;"
                "PREPARE mine AS SELECT 1; SELECT pg_advisory_lock(1)"
            )
        )
        return [found, db.info.backend_pid]

    first = await host.run(body, 1, db=True)
    assert await (await host.start(2)) == first == [False, first[1]]


class Price(BaseModel):
    amount: Decimal
    note: str | None = "none given"
    dry_run: bool = False


@on(ALL)
async def test_a_value_arrives_as_it_was_sent(host):
    seen, price = [], Price(amount=Decimal("1.10"), note=None, dry_run=True)

    async def body(price, _):
        seen.append(price)

    assert await host.run(body, price, takes=Price) is None
    assert [repr(each) for each in seen] == [repr(price)]


class Discount(Price):
    reason: str


@on(["plain call", *JOBS])
async def test_a_result_that_would_change_commits_nothing(host, rows):
    async def body(_, db):
        await insert(db)
        return [Discount(amount=1, reason="late")]

    outcome = await host.run(body, db=True, returns=list[Price])
    assert "0 would change its type: Discount would arrive as Price" in outcome.message
    assert rows() == []


@on(["job", "quick job", "map item", "batched job"])
async def test_an_input_that_would_change_is_refused(host):
    await host.serve(lambda *_: pytest.fail("it ran"), takes=Price)
    try:
        message = (await (await host.start(Discount(amount=1, reason="late")))).message
    except InvalidInput as error:
        message = str(error)
    assert "Discount would arrive as Price" in message


class Payment(BaseModel):
    cents: int
    key: UUID = Field(default_factory=uuid4)


@on(JOBS)
async def test_a_generated_default_is_the_same_on_every_attempt(host):
    keys = []

    async def body(payment, _):
        keys.append(payment.key)
        if len(keys) < 3:
            raise Transient

    assert await host.run(body, {"cents": 5}, takes=Payment, db=True) is None
    assert (len(keys), len(set(keys))) == (3, 1)


@on(DURABLE)
async def test_the_workers_other_activities_behave_as_before(host, logs):
    @activity.defn
    async def theirs():
        if activity.info().attempt == 1:
            raise KeyError("Temporal retries this")
        return activity.info().attempt

    async def body(*_):
        return "ours"

    assert await host.run(body, worker={"activities": [theirs]}) == "ours"
    options = {"id": uuid4().hex, "task_queue": host.worker.task_queue}
    result = await host.worker.client.execute_workflow(Caller.run, Request("theirs"), **options)
    assert (result, logs) == (2, [])


@on(ALL)
@pytest.mark.parametrize("savepoint", [False, True])
async def test_a_retried_helper_does_not_write_twice(host, rows, savepoint):
    bodies, errors = [], [ConnectionError()]

    async def record(db):
        async with entered(db.transaction(), host.is_async) if savepoint else nullcontext():
            await insert(db)
            if errors:
                raise errors.pop()

    async def body(_, db):
        bodies.append(await insert(db, 0))
        helper = record if host.is_async else lambda db: run_blocking(record(db))
        await maybe_await(resilient(helper)(db))

    assert await host.run(body, db=True) is None
    assert (rows(), len(bodies)) == ([0, 1], 1 if savepoint else 2)
