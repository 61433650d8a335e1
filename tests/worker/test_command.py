import json
import socket

import pytest
from temporalio.client import Client

from tests.waiting import until

APP = """
    import asyncio
    from datetime import timedelta
    from temporalio import activity, workflow
    from resilience import Transient, resilient

    @activity.defn
    @resilient(initial_delay=0.01)
    async def greet(name: str) -> str:
        from pathlib import Path
        Path("started").touch()
        while name == "slowly" and not Path("finish").exists():
            await asyncio.sleep(0.02)
        if name == "flaky" and activity.info().attempt == 1:
            raise Transient
        Path("finished").touch()
        return f"hello {name}"

    @resilient
    def in_workflow(calls):
        calls.append(1)
        raise Transient

    @workflow.defn
    class Greeting:
        @workflow.run
        async def run(self, name: str) -> str:
            calls = []
            try:
                in_workflow(calls)
            except Transient:
                assert calls == [1]
            return await workflow.execute_activity(
                greet, name, start_to_close_timeout=timedelta(minutes=1)
            )
"""


async def test_a_worker_finds_work_in_subpackages(served, client, queue):
    served.write("workflows/deep/__init__.py", "")
    served.write("workflows/deep/app.py", APP)
    worker = served.worker()
    result = await client.execute_workflow("Greeting", "flaky", id=queue, task_queue=queue)
    assert result == "hello flaky"
    assert [event["job"] for event in worker.events("retry.scheduled")] == ["greet"]


async def test_a_worker_waits_for_temporal(served, stack):
    served.write("workflows.py", APP)
    stack.temporal.stop()
    try:
        worker = served.start("worker")
        worker.wait_for("worker.waiting_for_temporal")
    finally:
        stack.temporal.start()
    worker.wait_for("worker.started")


@pytest.mark.parametrize("in_time", [True, False])
async def test_sigterm_lets_running_work_finish_within_the_grace(served, client, queue, in_time):
    served.write("workflows.py", APP)
    served.environment["RESILIENCE_WORKER__SHUTDOWN_GRACE"] = "1m" if in_time else "200ms"
    worker = served.worker()
    await client.start_workflow("Greeting", "slowly", id=queue, task_queue=queue)
    until((served.folder / "started").exists)
    worker.terminate()
    worker.wait_for("worker.stopping")
    if in_time:
        served.write("finish", "")
    assert worker.wait(30) == 0
    assert (served.folder / "finished").exists() == in_time


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "found nothing to run"),
        ({"settings.toml": "[worker]\nmodules = ['jbos']"}, "[worker] modules names 'jbos'"),
        ({"workflows.py": APP, "activities.py": APP}, "are both named"),
        (
            {"workflows.py": APP, "settings.toml": "[temporal]\nnamespace = 'x'"},
            "refused the connection",
        ),
    ],
)
def test_a_worker_that_cannot_work_says_why(served, files, message):
    for name, text in files.items():
        served.write(name, text)
    result = served.run("worker")
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


async def test_local_runs_servers_that_other_commands_find(project):
    def address():
        return json.loads(project.run("config", "--json").stdout)["settings"]["temporal.address"]

    project.write("workflows.py", APP)
    worker = project.worker("--local")
    local = address()
    assert local["source"] == "local stack"
    assert local["value"] in worker.output
    client = await Client.connect(local["value"])
    assert (
        await client.execute_workflow("Greeting", "a", id="1", task_queue="resilience") == "hello a"
    )
    worker.terminate()
    assert worker.wait(60) == 0
    assert address()["source"] == "default"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(local["value"].split(":"))


def test_reload_restarts_on_a_change_and_waits_out_a_broken_file(served):
    def version(body):
        served.write("activities.py", f"from resilience import job\n@job\ndef which(): {body}")

    version("return 1")
    worker = served.worker("--reload")
    version("return (")
    worker.wait_for("worker.waiting_for_a_change")
    version("return 2")
    until(lambda: len(worker.events("worker.started")) == 2)
    assert served.run("run", "which", "--wait").stdout == "2\n"
    worker.terminate()
    assert worker.wait(20) == 0
    assert len(worker.events("worker.stopped")) == 2
