"""Breakers, throttling and limits, on each host."""

import asyncio
import threading
import time
from time import monotonic

import httpx
import pytest

from resilience import (
    JobFailed,
    ResourceUnavailable,
    RetryLater,
    SettingsError,
    SetupError,
    configure,
    job,
    resilient,
)
from resilience._internal.sync_bridge import maybe_await, run_blocking
from resilience.attempts import using
from resilience.postgres.resources import current_resources
from tests.promises.hosts import ALL, CANCELLED, DURABLE, on
from tests.waiting import eventually


def refusal(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    request = httpx.Request("POST", "http://provider.test")
    return httpx.HTTPStatusError(
        "no", request=request, response=httpx.Response(status, headers=headers)
    )


class Provider:
    def __init__(self, error=None):
        self.error, self.calls = error, []

    async def call(self, n=0, _=None):
        self.calls.append(monotonic())
        if self.error:
            raise self.error()
        return n


@on(DURABLE)
async def test_an_outage_of_a_resource_fails_nothing(host, logs):
    provider = Provider(lambda: refusal(503))
    await host.serve(provider.call, uses="payments", max_retries=1)
    outcomes = [await host.start(n) for n in range(4)]
    await eventually(lambda: logs.named("breaker.opened"))
    opened = monotonic()
    await eventually(lambda: sum(at > opened + 0.3 for at in provider.calls) >= 2)
    provider.error = None
    trials = [at for at in provider.calls if at > opened + 0.3]
    assert await asyncio.gather(*outcomes) == [0, 1, 2, 3]
    assert trials[1] - trials[0] > 0.5
    events = [(e["event"], e["resource"]) for e in logs if e["event"].startswith("breaker")]
    assert events == [("breaker.opened", "payments"), ("breaker.closed", "payments")]
    assert len(logs.named("retry.scheduled")) <= 4


@on(["activity", "job", "map item", "batched job"])
async def test_work_waits_for_a_resource_that_only_its_helper_uses(host, logs):
    provider, bodies = Provider(ConnectionRefusedError), []
    call = provider.call if host.is_async else lambda: run_blocking(provider.call())
    helper = resilient(uses="payments", max_retries=0)(call)

    async def body(*_):
        bodies.append(monotonic())
        return await maybe_await(helper())

    await host.serve(body, max_retries=1)
    outcome = await host.start()
    await eventually(lambda: len(provider.calls) == 4)
    provider.error = None
    assert (await outcome, len(bodies)) == (0, len(provider.calls))


@on(["activity", "job", "map item", "batched job"])
async def test_work_that_fails_while_other_calls_succeed_spends_its_retries(host, logs):
    failures, healthy = [], resilient(uses="payments")(lambda: None)

    async def body(*_):
        failures.append(True)
        raise refusal(503)

    await host.serve(body, uses="payments", max_retries=3, initial_delay="100ms", jitter=0)
    outcome = await host.start()
    while not outcome.done():
        healthy()
        await asyncio.sleep(0.005)
    assert ((await outcome).type, len(failures)) == ("HTTPStatusError", 4)
    assert not logs.named("breaker.opened")


@on(["activity", "quick job", "map item", "batched job"])
@pytest.mark.parametrize("status", [503, 429])
async def test_an_outage_past_outage_wait_spends_the_retries(host, status):
    configure(resources={"payments": {"outage_wait": "300ms"}})
    provider = Provider(lambda: refusal(status))
    assert (await host.run(provider.call, uses="payments", max_retries=2)).type == "HTTPStatusError"


@on(DURABLE)
async def test_throttling_spends_no_retry_and_a_retry_after_holds_everybody(host, logs):
    errors, calls = [refusal(429), refusal(429, retry_after="1")], []

    async def body(*_):
        calls.append(monotonic())
        if errors:
            raise errors.pop()

    await host.serve(body, uses="payments", max_retries=1, max_delay="10ms")
    first = await host.start()
    await eventually(lambda: logs.named("resource.throttled"))
    assert await asyncio.gather(first, await host.start(1)) == [None, None]
    assert (calls[1] - calls[0] >= 1, logs.named("retry.scheduled")) == (True, [])


@on(ALL)
@pytest.mark.parametrize("error", [RetryLater("700ms"), refusal(503, retry_after="0.7")], ids=repr)
async def test_only_durable_work_waits_past_max_delay(host, error, logs):
    calls = []

    async def body(*_):
        calls.append(monotonic())
        if len(calls) == 1:
            raise error

    spends = host.kind == "plain call" or not isinstance(error, RetryLater)
    assert await host.run(body, max_retries=int(spends), max_delay="10ms") is None
    assert len(logs.named("retry.scheduled")) == spends
    assert host.kind == "plain call" or calls[1] - calls[0] >= 0.69


@on(ALL)
async def test_concurrency_holds_for_each_key(host):
    configure(resources={"tenant": {"concurrency": 2}})
    running, most = [], {}

    async def body(order, _):
        running.append(tenant := order["tenant"])
        most[tenant] = max(most.get(tenant, 0), running.count(tenant))
        await host.sleep(0.15)
        while most[tenant] < 2:  # however long the next takes to start
            await host.sleep(0.01)
        running.remove(tenant)

    await host.serve(body, uses="tenant:{tenant}")
    outcomes = [await host.start({"tenant": n % 2}) for n in range(10)]
    assert (await asyncio.gather(*outcomes), max(most.values())) == ([None] * 10, 2)


@on(ALL)
async def test_a_rate_holds(host):
    configure(resources={"payments": {"rate": "600/m"}})
    provider = Provider()
    await host.serve(provider.call, uses="payments")
    assert await asyncio.gather(*[await host.start(n) for n in range(8)]) == list(range(8))
    assert provider.calls[-1] - provider.calls[0] >= 0.5


@on(["job", "map item", "batched job"])
async def test_waiting_shows_in_status_holds_no_connection_and_can_be_cancelled(host, jobs, sql):
    configure(resources={"tenant": {"concurrency": 1}})
    began = []

    async def body(*_):
        began.append(True)
        await host.sleep(600)

    async def problem():
        return (await jobs.status(handle.id)).problem == "waiting for its turn at tenant"

    await host.serve(body, db=True, uses="tenant:{argument}")
    first = await host.start("secret")
    await eventually(lambda: began)
    handle = await (
        jobs.run(host.work, "secret") if host.kind == "job" else jobs.map(host.work, ["secret"])
    )
    await eventually(problem)
    assert len(sql("SELECT FROM pg_stat_activity WHERE state = 'idle in transaction'")) == 1
    assert "secret" not in str(sql("TABLE resilience.limits"))
    await handle.cancel()
    with pytest.raises(Exception, match="cancelled"):
        await jobs.handle(handle.id).result(30)
    await host.cancel()
    assert (await first, began) == (CANCELLED, [True])


async def test_a_backlog_of_one_key_leaves_slots_for_others(jobs, working):
    configure(resources={"tenant": {"concurrency": 1}})
    finish, order = asyncio.Event(), []

    @job(uses="tenant:{tenant}")
    async def export(request: dict[str, int]) -> None:
        order.append(request["n"])
        if request["tenant"] == 1:
            await finish.wait()

    async with working(export, max_concurrent_activities=6):
        backlog = [await jobs.run(export, {"tenant": 1, "n": 0})]
        await eventually(lambda: order)
        backlog += [await jobs.run(export, {"tenant": 1, "n": n}) for n in range(1, 12)]
        await (await jobs.run(export, {"tenant": 2, "n": -1})).result(30)
        finish.set()
        await asyncio.gather(*(handle.result(60) for handle in backlog))
    assert (order[:2], sorted(order)) == ([0, -1], list(range(-1, 12)))


async def test_a_helper_shares_the_place_of_the_work_that_calls_it(jobs, working):
    configure(resources={"payments": {"concurrency": 1}})

    @job(uses="payments")
    async def charge() -> list[int]:
        return [await resilient(uses="payments")(Provider().call)(n) for n in range(3)]

    async with working(charge):
        assert await (await jobs.run(charge)).result(30) == [0, 1, 2]


@pytest.mark.parametrize("places", [1, 3])
async def test_calls_that_jobs_gather_keep_within_the_limit_and_use_it(jobs, working, places):
    configure(resources={"payments": {"concurrency": places}})
    running, seen = set(), []

    @resilient(uses="payments")
    async def call(id):
        running.add(id)
        seen.append(len(running))
        await asyncio.sleep(0.1)
        running.remove(id)

    @job(uses="payments")
    async def charge(n: int) -> None:
        await asyncio.gather(*(call((n, line)) for line in range(6)))

    async with working(charge):
        handles = [await jobs.run(charge, n) for n in range(2)]
        await asyncio.gather(*(handle.result(20) for handle in handles))
    assert (len(seen), max(seen)) == (12, places)


async def test_a_stuck_thread_keeps_its_place(jobs, working):
    configure(resources={"payments": {"concurrency": 1}})
    answered, began = threading.Event(), []

    @job(uses="payments", timeout="200ms", max_retries=0)
    def charge(n: int) -> None:
        began.append(answered.is_set())
        answered.wait(30)

    async with working(charge):
        with pytest.raises(JobFailed, match="timeout"):
            await (await jobs.run(charge, 1)).result(20)
        second = await jobs.run(charge, 2)
        await asyncio.sleep(0.5)
        answered.set()
        await second.result(20)
    assert began == [False, True]


@on(["job", "map item", "batched job"])
async def test_a_helpers_wait_for_its_turn_times_out_no_work(host, logs):
    configure(resources={"payments": {"rate": "1/s"}})
    provider = Provider()
    call = provider.call if host.is_async else lambda n: run_blocking(provider.call(n))
    helper = resilient(uses="payments")(call)

    async def body(n, _):
        return await maybe_await(helper(n))

    await host.serve(body, timeout="1s", max_retries=0)
    assert await asyncio.gather(*[await host.start(n) for n in range(4)]) == [0, 1, 2, 3]


async def test_jobs_that_take_two_resources_in_opposite_orders_finish(
    jobs, working, monkeypatch, logs
):
    monkeypatch.setattr(using, "DEADLOCK_AFTER", 0.2)
    configure(resources={"bank": {"concurrency": 1}, "mail": {"concurrency": 1}})
    holders = set()

    async def call(other):
        holders.add(other)
        await eventually(lambda: len(holders) == 2)
        return await resilient(uses=other)(Provider().call)(7)

    @job(uses="bank")
    async def pay() -> int:
        return await call("mail")

    @job(uses="mail")
    async def remind() -> int:
        return await call("bank")

    async with working(pay, remind):
        handles = [await jobs.run(each) for each in (pay, remind)]
        assert await asyncio.gather(*(handle.result(20) for handle in handles)) == [7, 7]
    assert not logs.named("breaker.opened")


@on(["activity", "job", "map item", "batched job"])
async def test_max_elapsed_ends_work_that_keeps_asking_for_later(host, logs):
    await host.run(Provider(lambda: RetryLater(0.3)).call, max_elapsed="1s")
    assert [event["reason"] for event in logs.named("retry.gave_up")] == ["max_elapsed"]


def test_a_table_for_one_key_is_refused():
    with pytest.raises(SettingsError, match=r"names a key.*\[resources.tenant\]"):
        configure(resources={"tenant:acme": {"outage_wait": 1}})
        resilient(uses="tenant:{n}")(lambda n: n)(1)


async def test_an_outage_of_the_database_is_not_charged_to_a_resource(jobs, working, proxy, logs):
    configure(postgres={"url": proxy.url}, resources={"payments": {"concurrency": 5}})

    @job(uses="payments", max_retries=1)
    async def charge(n: int, db) -> None: ...

    async with working(charge):
        proxy.refuse()
        proxy.reset()
        handles = [await jobs.run(charge, n) for n in range(4)]
        await eventually(lambda: logs.named("outage.started") and logs.named("retry.scheduled"))
        proxy.heal()
        await asyncio.gather(*(handle.result(30) for handle in handles))
    assert not logs.named("breaker.opened")


def test_a_plain_call_is_refused_at_once_while_the_breaker_is_open_and_a_trial_closes_it(logs):
    provider = Provider(ConnectionRefusedError)
    call = resilient(uses="payments", initial_delay=0)(lambda: run_blocking(provider.call(7)))
    for _ in range(2):
        with pytest.raises(ResourceUnavailable, match="payments is unavailable"):
            call()
    assert len(provider.calls) == 3
    provider.error = None
    time.sleep(0.6)
    assert (call(), len(logs.named("breaker.closed"))) == (7, 1)


def test_each_key_has_a_breaker_and_memory_stays_bounded(logs, monkeypatch):
    monkeypatch.setattr("resilience.attempts.resources.MAX_IDLE_KEYS", 50)

    @resilient(uses="host:{name}", max_retries=0)
    def fetch(name):
        if name.startswith("down"):
            raise ConnectionRefusedError

    for n in range(200):
        for expected in (*[ConnectionRefusedError] * 3, ResourceUnavailable):
            with pytest.raises(expected):
                fetch(f"down-{n}")
        fetch(f"up-{n}")
    assert (len(current_resources()._live), len(logs.named("breaker.opened"))) == (50, 1)
    assert "down" not in str(logs.named("breaker.opened"))


def test_giving_up_on_an_unavailable_service_hints_at_uses(logs, instant):
    for error in (refusal(503), KeyError()):
        with pytest.raises(type(error)):
            resilient(lambda: run_blocking(Provider(lambda: error).call()))()  # noqa: B023
    assert ["uses=" in entry.get("hint", "") for entry in logs.named("retry.gave_up")] == [
        True,
        False,
    ]


def test_an_operator_can_add_uses_to_a_function_that_has_been_called():
    call = resilient(name="charge")(lambda: None)
    call()
    configure(retry={"jobs": {"charge": {"uses": "paymnts"}}}, resources={"payments": {}})
    with pytest.raises(SettingsError, match=r"\[resources\] payments is nearly the name paymnts"):
        call()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"rate": "5/s"}, r"rate is shared by all workers .* needs \[postgres\] url"),
        ({"rate": 5}, 'rate should look like "5/s"'),
        ({"rate": "0/s"}, "rate should look like"),
        ({"concurency": 5}, "did you mean concurrency"),
    ],
)
def test_a_wrong_table_is_refused(table, message):
    with pytest.raises(SettingsError, match=message):
        configure(resources={"payments": table})
        resilient(uses="payments")(lambda: None)()


async def test_a_key_that_no_input_can_fill_stops_the_work(working):
    def work(order_id: int): ...

    with pytest.raises(SetupError, match="uses names no field"):
        working(job(uses="tenant:{tenant_id}")(work))
    with pytest.raises(SettingsError, match="uses names no parameter"):
        resilient(uses="tenant:{tenant_id}")(work)(1)
