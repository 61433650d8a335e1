import pytest

from resilience import JobFailed, SettingsError, Transient, configure, job


@pytest.fixture
def calls():
    return []


@pytest.fixture
def steps(calls):
    def make(name):
        def step(context):
            calls.append(name)
            if calls.count(name) <= context.parameters.get("fails", 0):
                raise (Transient if context.parameters.get("transient") else ValueError)("no")
            return context.parameters.get("gives")

        return job(name=name)(step)

    return [make(name) for name in "abc"]


def step(name, **keys):
    parameters = {key: keys.pop(key) for key in ("fails", "transient", "gives") if key in keys}
    return {"job": name, "parameters": parameters, **keys}


async def test_order_enabled_retries_and_parameters(jobs, working, steps, calls):
    unit = [
        step("a", order=3, gives="step"),
        step("gone", enabled=False),
        step("b", order=1, fails=2, transient=True),
        step("a", order=4),
    ]
    units = {"u": {"steps": unit, "parameters": {"gives": "unit"}}, "v": {"steps": [step("c")]}}
    configure(units={"parameters": {"gives": "all"}, **units})
    async with working(*steps):
        assert await (await jobs.run("u")).result() == {"b": "unit", "a": "step", "a~2": "unit"}
        assert await (await jobs.run("v")).result() == {"c": "all"}
    assert "".join(calls) == "bbbaac"


@pytest.mark.parametrize("units", [{"enabled": False, "u": {}}, {"u": {"enabled": False}}])
async def test_a_disabled_unit_runs_nothing(jobs, working, steps, calls, units):
    configure(units=units | {"u": units["u"] | {"steps": [step("a")]}})
    async with working(*steps):
        assert (await (await jobs.run("u")).result(), calls) == ({}, [])


async def test_retry_continues_at_the_failed_step(jobs, working, steps, calls):
    configure(units={"u": {"steps": [step("a"), step("b", fails=2), step("c")]}})
    async with working(*steps):
        handle = await jobs.run("u")
        for _ in range(2):
            with pytest.raises(JobFailed, match="ValueError"):
                await handle.result()
            handle = await handle.retry()
        await handle.result()
    assert "".join(calls) == "abbbc"


async def test_a_step_can_let_the_unit_go_on(jobs, working, steps):
    configure(units={"u": {"steps": [step("a", fails=1, continue_on_error=True), step("b")]}})
    async with working(*steps):
        result = await (await jobs.run("u")).result()
    assert result == {"a": {"error": {"type": "ValueError", "message": "no"}}, "b": None}


@pytest.mark.parametrize("broken", [None, "init", "invoke"])
async def test_finish_always_runs(jobs, working, calls, broken):
    def call(name):
        calls.append(name)
        if name == broken or (broken and name == "finish"):
            raise ValueError(name)

    @job
    class Export:
        def init(self, context):
            call("init")

        async def invoke(self, n: int) -> int:
            call("invoke")
            return n + 1

        def finish(self):
            call("finish")

    async with working(Export):
        handle = await jobs.run(Export, 1)
        if broken:
            with pytest.raises(JobFailed, match=f"ValueError: {broken}"):
                await handle.result()
        else:
            assert await handle.result() == 2
    assert calls == ["init", *["invoke"] * (broken != "init"), "finish"]


async def test_a_secret_stays_on_the_worker(jobs, working, client, logs, monkeypatch, calls):
    @job(max_retries=1)
    def pay(context):
        calls.append(password := context.parameters["password"])
        assert password not in repr(context.parameters)
        raise Transient(f"the bank refused {password}")

    monkeypatch.setenv("BANK", "s3same-open")
    configure(units={"u": {"steps": [{"job": "pay"}], "parameters": {"password": {"env": "BANK"}}}})
    async with working(pay):
        handle = await jobs.run("u")
        with pytest.raises(JobFailed, match=r"refused \*\*\*"):
            await handle.result()
    events = (await client.get_workflow_handle(handle.id).fetch_history()).events
    assert calls == ["s3same-open"] * 2
    assert not any(b"s3same" in event.SerializeToString() for event in events)
    assert "s3same" not in f"{logs} {await handle.status()}"


@pytest.mark.parametrize(
    ("unit", "words"),
    [
        ({"steps": [step("aa")]}, "names aa, which is not a job; did you mean a"),
        ({"steps": [step("a")], "parameters": {"p": {"env": "UNSET"}}}, "needs the variable UNSET"),
        ({"steps": [step("a", ordre=1)]}, "did you mean order"),
    ],
)
async def test_a_wrong_unit_stops_the_worker(working, steps, unit, words):
    with pytest.raises(SettingsError, match=words):
        configure(units={"u": unit})
        working(*steps)
