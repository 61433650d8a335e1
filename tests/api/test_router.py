import asyncio
import time
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException
from pydantic import BaseModel, field_validator
from temporalio import workflow

from resilience import Jobs, SetupError, bookmark, configure, job
from resilience.api import create_app, jobs_router, router
from resilience.jobs import messages
from tests.waiting import eventually

JSON = {"Content-Type": "application/json"}


class Order(BaseModel):
    cents: int
    card: str = ""

    @field_validator("card")
    @classmethod
    def is_digits(cls, card):
        if not card.isdigit():
            raise ValueError(f"{card} is no card")
        return card


class Receipt(BaseModel):
    paid: int


@job(http=True)
async def pay(order: Order) -> Receipt:
    """Take the money."""
    return Receipt(paid=order.cents)


@job(http=True)
async def sweep() -> None: ...


@job
async def private() -> None: ...


@workflow.defn
class Waiting:
    @workflow.run
    async def run(self) -> str:
        return await bookmark("cancel", str)


@asynccontextmanager
async def calling(app):
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as http,
    ):
        yield http


@pytest.fixture
async def http(configured):
    async with calling(create_app([pay, sweep, Waiting])) as http:
        yield http


def refusal(response):
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code


async def result_of(http, accepted):
    assert accepted.status_code == 202, accepted.text

    async def succeeded():
        status = (await http.get(accepted.headers["location"])).json()
        return status["state"] == "SUCCEEDED" and status

    return (await eventually(succeeded))["result"]


async def test_a_job_is_started_cancelled_and_retried(http, working):
    started = await http.post("/v1/jobs/pay", json={"cents": 9})
    place = started.headers["location"]
    assert refusal(await http.post(f"{place}/retry")) == 409
    assert refusal(await http.post(f"{place}/resume/any")) == 409
    assert (await http.post(f"{place}/cancel")).json()["state"] == "CANCELLED"
    async with working(pay):
        assert await result_of(http, await http.post(f"{place}/retry")) == {"paid": 9}


async def test_a_workflow_is_resumed_until_it_ends(http, working):
    async with working(pay, workflows=[Waiting]):
        resume = (await http.post("/v1/jobs/Waiting")).headers["location"] + "/resume/cancel"
        assert refusal(await http.post(resume, json="x" * messages.MAX_PAYLOAD)) == 413
        assert await result_of(http, await http.post(resume, json="yes")) == "yes"
        assert refusal(await http.post(resume, json="no")) == 409


async def test_a_key_starts_one_job_of_each_name(http, sql):
    key = {"Idempotency-Key": "k"}
    posts = [http.post("/v1/jobs/pay", json={"cents": 1}, headers=key) for _ in range(5)]
    assert len({response.json()["id"] for response in await asyncio.gather(*posts)}) == 1
    assert refusal(await http.post("/v1/jobs/pay", json={"cents": 2}, headers=key)) == 409
    await http.post("/v1/jobs/sweep?delay=1h", headers=key)
    later = "SELECT name, due_at > now() + '59 min' FROM resilience.jobs ORDER BY name"
    assert sql(later) == [("pay", False), ("sweep", True)]


async def test_a_bad_body_is_refused_and_not_echoed(http):
    async def endless():
        while True:
            yield b" " * 65536

    for body in (b'{"cents": "hunter2", "card": "hunter2"}', b"hunter2", b"", b'"\xff"'):
        response = await http.post("/v1/jobs/pay", content=body, headers=JSON)
        assert refusal(response) == 422
        assert "hunter2" not in response.text
    for body in (endless(), b" " * (messages.MAX_JSON + 1)):
        assert refusal(await http.post("/v1/jobs/pay", content=body, headers=JSON)) == 413
    assert refusal(await http.post("/v1/jobs/pay", content=b'{"cents": 1}')) == 415
    assert refusal(await http.post("/v1/jobs/sweep?delay=soon")) == 422
    assert refusal(await http.get("/elsewhere")) == 404
    assert refusal(await http.delete("/v1/jobs")) == 405


@pytest.mark.parametrize("id", ["a/resume/b", "50% ü?#", "x/cancel"])
async def test_an_id_may_hold_any_printable_character(http, jobs, id):
    await jobs.enqueue(sweep, id=id)
    cancelled = await http.post(f"/v1/jobs/{quote(id, safe='')}/cancel")
    status = (await http.get(cancelled.headers["location"])).json()
    assert (status["id"], status["state"]) == (id, "CANCELLED")


async def test_other_jobs_look_like_unknown_ones(http, jobs):
    await jobs.enqueue(private, id="private")
    async with Jobs.connect(task_queue="another") as others:
        await others.enqueue(sweep, id="foreign")
    answers = set()
    for id in ("private", "foreign", "unknown", "%00"):
        answers.add((await http.get(f"/v1/jobs/{id}")).text)
        for action in ("", "/cancel", "/retry", "/resume/x"):
            response = await http.post(f"/v1/jobs/{id}{action}")
            assert refusal(response) == 404
            answers.add(response.text)
    assert len(answers) == 1
    assert (await http.get("/v1/jobs?name=private")).json()["jobs"] == []
    assert (await http.get("/v1/jobs")).json()["jobs"] == []
    with pytest.raises(SetupError, match="http=True"):
        jobs_router([private])


async def test_the_list_is_paged_newest_first(http):
    ids = [(await http.post("/v1/jobs/sweep")).json()["id"] for _ in range(4)]
    first = (await http.get("/v1/jobs?limit=2&state=CREATED")).json()
    second = (await http.get(f"/v1/jobs?limit=2&cursor={first['next_cursor']}")).json()
    assert [status["id"] for status in first["jobs"] + second["jobs"]] == ids[::-1]
    assert second["next_cursor"] is None
    for query in ("cursor=x", "limit=0", "state=x"):
        assert refusal(await http.get(f"/v1/jobs?{query}")) == 422


@pytest.mark.parametrize("fault", ["go_silent", "refuse"])
async def test_a_store_that_is_down_gives_a_prompt_503(proxy, monkeypatch, fault):
    configure(postgres={"url": proxy.url, "pool_size": 1})
    async with calling(create_app([sweep])) as http:
        assert (await http.post("/v1/jobs/sweep")).status_code == 202
        monkeypatch.setattr(router, "DEADLINE", 0.3)
        getattr(proxy, fault)()
        if fault == "refuse":
            proxy.reset()
        began = time.monotonic()
        for response in await asyncio.gather(*(http.post("/v1/jobs/sweep") for _ in range(3))):
            assert (refusal(response), response.headers["retry-after"]) == (503, "2")
        assert time.monotonic() - began < 2
        monkeypatch.setattr(router, "DEADLINE", 10)
        proxy.heal()
        assert (await http.post("/v1/jobs/sweep")).status_code == 202


async def test_pages_of_other_origins_are_refused(http):
    for headers in (
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Sec-Fetch-Site": "same-origin"},
    ):
        assert refusal(await http.post("/v1/jobs/sweep", headers=headers)) == 403
    own = await http.post("/v1/jobs/sweep", headers={"Origin": "http://localhost"})
    assert own.status_code == 202


async def test_the_router_lives_in_another_application(url, sql):
    def closed():
        raise HTTPException(418)

    configure(postgres={"url": url}, api={"token": "t" * 16})
    app = FastAPI()
    app.include_router(jobs_router([sweep]), prefix="/shop")
    app.include_router(jobs_router([sweep]), prefix="/closed", dependencies=[Depends(closed)])
    async with calling(app) as http:
        for wrong in ("", "Bearer " + "u" * 16, "Basic " + "t" * 16):
            assert refusal(await http.get("/shop/v1/jobs", headers={"Authorization": wrong})) == 401
        http.headers["Authorization"] = "Bearer " + "t" * 16
        started = await http.post("/shop/v1/jobs/sweep")
        assert started.headers["location"] == f"/shop/v1/jobs/{started.json()['id']}"
        assert refusal(await http.get("/shop/v1/jobs", headers={"Origin": "null"})) == 403
        assert (await http.post("/closed/v1/jobs/sweep")).status_code == 418
        assert (await http.get("/elsewhere")).json() == {"detail": "Not Found"}
    here = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    await eventually(lambda: sql(here) == [(1,)])


def test_openapi_has_each_jobs_types():
    document = create_app([pay, sweep, Waiting]).openapi()
    operation = document["paths"]["/v1/jobs/pay"]["post"]
    assert operation["description"] == "Take the money."
    assert "schemas/Order" in str(operation["requestBody"])
    assert "schemas/PayJobStatus" in str(operation["responses"]["202"])
    assert "schemas/Receipt" in str(document["components"]["schemas"]["PayJobStatus"])
    assert list(operation["responses"]["422"]["content"]) == ["application/problem+json"]


def test_openapi_offers_resume_only_with_a_workflow():
    path = "/v1/jobs/{id}/resume/{bookmark}"
    assert path in create_app([pay, Waiting]).openapi()["paths"]
    assert path not in create_app([pay]).openapi()["paths"]


def test_the_router_finds_a_class_job(configured):
    @job(http=True)
    class Statement:
        def invoke(self) -> int:
            return 1

    app = FastAPI()
    app.include_router(jobs_router())
    assert "/v1/jobs/Statement" in app.openapi()["paths"]
