"""`on_give_up` hears once of work that has failed for good, on each host."""

import asyncio

import pytest

from resilience import Transient, configure, resilient
from resilience._internal.sync_bridge import maybe_await, run_blocking
from tests.jobs.replaying import keep_history
from tests.promises.hosts import ALL, on
from tests.waiting import eventually


@pytest.fixture(params=["def", "async def"])
def heard(request, configured):
    calls = []

    async def later(error, work):
        await asyncio.sleep(0)
        calls.append((error, work))

    hook = later if request.param == "async def" else lambda *given: calls.append(given)
    configure(retry={"initial_delay": "10ms", "on_give_up": hook})
    return calls


@on(ALL)
async def test_it_gets_the_real_error_once(host, heard):
    errors = []

    async def body(argument, _):
        if argument:
            errors.append(ConnectionResetError())
            raise errors[-1]

    await host.serve(body, max_retries=2)
    await asyncio.gather(await host.start(0), await host.start(7))
    [(error, work)] = heard
    assert error is errors[2]
    assert (work.name, work.attempt, work.reason) == ("work", 3, "max_retries")
    assert work.arguments["argument"] == 7 and "argument" not in repr(work)
    assert (work.id is None) == (host.kind in ("plain call", "standalone activity"))


@on(["plain call", "activity", "job"])
async def test_a_helper_that_gives_up_is_not_the_end_of_its_caller(host, heard):
    async def fail():
        raise Transient

    helper, tries = (
        resilient(max_retries=1)(fail if host.is_async else lambda: run_blocking(fail())),
        [],
    )

    async def body(*_):
        tries.append(1)
        return await maybe_await(helper()) if len(tries) == 1 else "done"

    assert await host.run(body) == "done"
    assert heard == []


@on(["plain call", "job"])
async def test_a_broken_hook_is_logged_and_hides_nothing(host, logs):
    @resilient
    def hook(error, work):
        raise KeyError(work.arguments["argument"])

    async def body(*_):
        raise ValueError("the work's own")

    configure(retry={"on_give_up": hook})
    assert (await host.run(body, "private-value")).type == "ValueError"
    [entry] = logs.named("retry.on_give_up_failed")
    assert entry["error_type"] == "KeyError" and "private-value" not in str(entry)


@on(["job"])
async def test_a_cancellation_is_no_failure(host, heard):
    began = []

    async def body(*_):
        began.append(1)
        while True:
            await host.sleep(0.05)

    await host.serve(body)
    outcome = await host.start()
    await eventually(lambda: began)
    await host.cancel()
    await outcome
    assert heard == []


@pytest.mark.slow
async def test_it_hears_of_a_job_that_killed_its_worker(served, client):
    served.write(
        "activities.py",
        """
        import os
        from resilience import job

        def tell(error, work):
            print("gave up", type(error).__name__, work.reason, dict(work.arguments), flush=True)

        @job(max_retries=0, on_give_up=tell)
        def die(n: int) -> None:
            os._exit(1)
        """,
    )
    first, id = served.worker(), served.run("run", "die", "7").stdout.strip()
    first.wait()
    second = served.worker()
    assert "WorkerLost" in served.run("run", "die", "7", "--id", id, "--wait").stderr
    assert second.output.count("gave up WorkerLost worker_lost {'n': 7}") == 1
    await keep_history("worker-lost-with-hook", client, id)
