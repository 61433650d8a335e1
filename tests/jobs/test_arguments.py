"""Jobs with several parameters, and what type checkers make of inputs and results."""

import functools
import re
import sys
from datetime import date
from decimal import Decimal

import httpx
import pytest
from pydantic import BaseModel

from resilience import InvalidInput, JobConflict, JobContext, Transient, idempotency_key, job
from resilience.api import create_app
from resilience.jobs.target import Target
from tests.jobs.making import every_kind, job_of
from tests.project import ROOT
from tests.waiting import eventually


class Email(BaseModel):
    email: str
    subject: str = ""


@every_kind
async def test_a_mapping_gives_the_arguments(jobs, working, kind):
    @job_of(kind, fairness="{day}", uses="tenant:{subject}")
    async def send(
        to: Email, context: JobContext, day: date = date(2027, 1, 1), *, n: int = 2
    ) -> str:
        return f"{to.email} {day.year} {n}"

    async with working(send):
        typed = await jobs.run(send, {"to": Email(email="a"), "day": date(2030, 1, 1)})
        named = await jobs.enqueue("send", {"to": {"email": "b"}, "n": 3})
        items = await jobs.map(send, [{"to": {"email": "c"}}, {"to": 5}])
        assert [await typed.result(), await named.result()] == ["a 2030 2", "b 2027 3"]
        outcomes = {each.index: each.result or each.error.type async for each in items.outcomes()}
    assert outcomes == {0: "c 2027 2", 1: "InvalidInput"}


@job(exclusive="order:{order_id}:{cents}", http=True)
def charge(order_id: int, cents: Decimal = Decimal(0)) -> str:
    return f"{order_id} {cents}"


@pytest.mark.parametrize(
    ("input", "message"),
    [
        ({"order_id": 7, "cent": 1}, "cent"),
        ({"cents": 1}, "order_id"),
        ({"order_id": "x"}, "order_id"),
        ([7, 1], "order_id"),
    ],
)
async def test_wrong_arguments_are_refused_by_name(jobs, input, message):
    with pytest.raises(InvalidInput, match=message):
        await jobs.run(charge, input)


async def test_equal_arguments_are_one_job(jobs, working, queue):
    async with working(charge):
        for input in ({"order_id": 7}, {"cents": Decimal("0.00"), "order_id": 7}, 7):
            assert await (await jobs.run(charge, input, id=queue)).result() == "7 0"
        with pytest.raises(JobConflict):
            await jobs.run(charge, {"order_id": 7, "cents": 1}, id=queue)


async def test_http_takes_and_describes_them(jobs, working):
    transport = httpx.ASGITransport(app := create_app([charge]))
    async with working(charge), httpx.AsyncClient(transport=transport) as http:
        url, json = "http://localhost/v1/jobs/charge", {"content-type": "application/json"}
        body = '{"order_id": 7, "cents": 0.12345678901234567891}'
        id = (await http.post(url, content=body, headers=json)).json()["id"]
        assert await jobs.handle(id).result() == "7 0.12345678901234567891"
        assert (await http.post(url, json={"order": 7})).status_code == 422
    assert app.openapi()["components"]["schemas"]["ChargeArguments"]["required"] == ["order_id"]


def none(): ...
def optional(n: int = 1): ...
def one(n: int): ...
def two(n: int, m: int = 0): ...
def three(n: int, m: int = 0, k: list[int] = []): ...  # noqa: B006
def hook(data: dict): ...
def hook_and_flag(data: dict, flag: bool = False): ...
def model(email: Email): ...
def model_and_flag(email: Email, flag: bool = False): ...


@pytest.mark.parametrize(
    ("before", "input", "after"),
    [
        (none, [], optional),
        (one, [7], two),
        (hook, [{"data": {"id": 7}}], hook_and_flag),
        (hook, [{"type": "paid", "data": {"id": 7}}], hook_and_flag),
        (two, [{"n": 7, "m": 1}], three),
        (model, [Email(email="a", subject="b")], model_and_flag),
    ],
)
async def test_a_new_parameter_with_a_default_breaks_no_job_in_flight(
    jobs, working, before, input, after
):
    seen = []

    def version(shape):
        @job(name="work", initial_delay="1s", strategy="constant", max_retries=30)
        @functools.wraps(shape)
        def work(**arguments):
            seen.append(
                (
                    {k: v for k, v in arguments.items() if shape is not optional},
                    idempotency_key("x"),
                )
            )
            if shape is before:
                raise Transient

        return work

    async with working(old := version(before)):
        handle = await jobs.run(old, *input)
        await eventually(lambda: seen)
    async with working(version(after)):
        await handle.result()
    assert seen[0] == seen[-1]


def test_a_misspelt_name_is_never_taken_for_the_first_argument():
    @job
    def store(data: dict, overwrite: bool = False): ...

    with pytest.raises(InvalidInput, match="overwite"):
        Target.of(store).encode({"data": {}, "overwite": True})


PROGRAM = """
from typing import Any, assert_type
from pydantic import BaseModel
from resilience import JobContext, JobHandle, Jobs, MapHandle, SyncJobs, job, run_job

class Order(BaseModel):
    id: int

@job
async def charge(order: Order, db: Any) -> int: ...
@job(timeout="1m")
def double(n: int) -> str: ...
@job
def tidy(context: JobContext) -> bool: ...
@job
async def both(db: Any, context: JobContext) -> float: ...
@job
def several(a: int, b: int = 0) -> bytes: ...
@job
def late(context: JobContext, n: int) -> int: ...

async def use(jobs: Jobs, sync: SyncJobs, order: Order) -> None:
    assert_type(await jobs.run(charge, order, priority=1), JobHandle[int])
    assert_type(await (await jobs.enqueue(double, 1, connection=None)).result(), str)
    assert_type(await jobs.map(charge, [order], parallelism=2), MapHandle[int])
    assert_type(await jobs.run(tidy), JobHandle[bool])
    assert_type(jobs.handle("id", charge), JobHandle[int])
    assert_type(jobs.map_handle("id", double), MapHandle[str])
    assert_type(await jobs.run(both), JobHandle[float])
    assert_type(await jobs.run(several, {"a": 1}), JobHandle[bytes])
    assert_type(await jobs.run(late, 1), JobHandle[int])
    sync.run(late, 1)
    assert_type(sync.run(late, 1).result(), int)
    assert_type(await jobs.run("by-name", 1), JobHandle[Any])
    assert_type(await run_job(charge, order), int)
    assert_type(await run_job(double, 1), str)
    assert_type(sync.run(charge, order).result(), int)
    assert_type(sync.enqueue(double, 1).result(), str)
    assert_type(next(sync.map(double, range(3)).results()).result, str | None)
    await jobs.run(charge, 7)  # wrong
    await jobs.run(double, "7")  # wrong
    await jobs.run(double, {"n": 7})  # wrong
    await jobs.run(double)  # wrong
    await jobs.run(double, 7, priority="high")  # wrong
    await jobs.enqueue(charge, "7")  # wrong
    await jobs.map(double, ["7"])  # wrong
    await run_job(charge, None)  # wrong
    sync.run(double, order)  # wrong
    sync.enqueue(double, 1.5)  # wrong
    sync.map(charge, [1])  # wrong
"""


@pytest.mark.parametrize(
    "checker",
    [
        ["mypy", "--strict", "--disable-error-code=empty-body", "--follow-imports=silent"],
        ["pyright", "--pythonpath", sys.executable],
    ],
    ids=lambda words: words[0],
)
def test_type_checkers_reject_wrong_inputs_and_know_results(project, checker):
    project.write("program.py", PROGRAM)
    project.write("pyrightconfig.json", f'{{"extraPaths": ["{ROOT}"]}}')
    project.environment |= {"MYPYPATH": str(ROOT), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    output = project.run("-m", *checker, "program.py", command=[sys.executable], timeout=170).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+)[:\d -]+error", output)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, output
