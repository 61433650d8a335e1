"""`[temporal] plugins` reach every client and worker that we make."""

import asyncio
import json

import pytest
from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload, SearchAttributes
from temporalio.api.history.v1 import MarkerRecordedEventAttributes

from resilience import Jobs, SettingsError, configure
from tests.waiting import eventually

PLUGIN = """
    import contextvars, dataclasses
    from temporalio import client, worker
    from temporalio.api.common.v1 import Payload
    from temporalio.converter import DataConverter, PayloadCodec
    from temporalio.plugin import SimplePlugin

    tenant = contextvars.ContextVar("tenant", default="")

    class Reverse(PayloadCodec):
        async def encode(self, payloads):
            metadata = {"encoding": b"binary/reversed"}
            return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

        async def decode(self, payloads):
            return [
                Payload.FromString(p.data[::-1]) if p.metadata["encoding"] == b"binary/reversed" else p
                for p in payloads
            ]

    class Outbound(client.OutboundInterceptor):
        async def start_workflow(self, input):
            if tenant.get():
                input.headers = {"tenant": Payload(data=tenant.get().encode())}
            return await super().start_workflow(input)

    class Tenants(client.Interceptor):
        def intercept_client(self, next):
            return Outbound(next)

    plugin = SimplePlugin(
        "shop", data_converter=DataConverter(payload_codec=Reverse()), interceptors=[Tenants()]
    )

    class Named(worker.Plugin):
        def configure_worker(self, config):
            return config | {"identity": "named-by-a-plugin"}
        def configure_replayer(self, config):
            return config
        async def run_worker(self, worker, next):
            await next(worker)
        def run_replayer(self, replayer, histories, next):
            return next(replayer, histories)
"""
JOBS = """
    import asyncio
    from temporalio import workflow
    with workflow.unsafe.imports_passed_through():
        from resilience import JobContext, Transient, job, run_job, schedule

    @schedule(every="1h", input="private")
    @job(http=True)
    async def echo(text: str, context: JobContext) -> str:
        if text == "slow" and not context.last_checkpoint:
            context.checkpoint("private")
            context.progress(1, 2, "private")
            await asyncio.sleep(1.5)
            raise Transient
        if text == "bad":
            raise ValueError
        return text

    @workflow.defn
    class Parent:
        @workflow.run
        async def run(self, text: str) -> str:
            return await run_job(echo, text)
"""
CALLS = """
    import os, psycopg
    from fastapi.testclient import TestClient
    from activities import echo
    from resilience import SyncJobs
    from resilience.api import create_app
    from shop import tenant

    with SyncJobs.connect() as jobs, psycopg.connect(os.environ["RESILIENCE_POSTGRES__URL"]) as db:
        tenant.set("ada")
        enqueued = jobs.enqueue(echo, "private", connection=db, id=f"{jobs._task_queue}-{os.getpid()}")
        db.commit()
        tenant.set("")
        print(enqueued.id)
        assert enqueued.result() == "private"
        assert jobs.run(echo, "slow").result() == "slow"
        assert [each.result for each in jobs.map(echo, ["private"]).results()] == ["private"]
        jobs.schedule("made", echo, "private", every="1h")
    with TestClient(create_app([echo]), base_url="http://localhost") as http:
        assert http.post("/v1/jobs/echo", json="private").status_code == 202
"""


def payloads_in(message):
    if isinstance(message, Payload):
        yield message
    elif isinstance(message, Message) and not isinstance(message, SearchAttributes):
        for field, value in message.ListFields():
            if field.name != "header":  # the SDK encodes these only if the plugin asks it to
                if isinstance(message, MarkerRecordedEventAttributes) and field.name == "details":
                    value = {"result": value["result"]}  # the rest is the SDK's own bookkeeping
                parts = value.values() if hasattr(value, "values") else value
                for part in parts if field.is_repeated else [value]:
                    yield from payloads_in(part)


async def test_a_codec_encodes_every_payload_and_every_command_reads_them(served, client, queue):
    served.write("shop.py", PLUGIN)
    served.write("activities.py", JOBS)
    served.write("settings.toml", '[temporal]\nplugins = ["shop:plugin", "shop:Named"]')
    served.worker()

    def command(*arguments, code=0):
        done = served.run(*arguments)
        assert done.returncode == code, done.stderr
        return done.stdout

    called = await asyncio.to_thread(served.python, CALLS)
    assert called.returncode == 0, called.stderr
    assert command("run", "Parent", '"private"', "--wait") == '"private"\n'
    command("run", "echo", '"bad"', "--wait", "--id", queue, code=1)
    assert json.loads(command("status", queue, "--json", code=1))["error"]["type"] == "ValueError"
    command("retry", queue, "--wait", code=1)
    command("schedules", "trigger", "made")
    command("schedules", "trigger", "echo")
    await eventually(lambda: command("schedules").count("SUCCEEDED") == 2)
    assert "ValueError" in command("list", "--json")

    stored = [
        event
        async for each in client.list_workflows(f"TaskQueue = '{queue}'")
        for event in (await client.get_workflow_handle(each.id).fetch_history()).events
    ]
    for name in ("echo", "made"):
        stored += [(await client.get_schedule_handle(f"{queue}/{name}").describe()).raw_description]
    encodings = [each.metadata["encoding"] for event in stored for each in payloads_in(event)]
    assert len(encodings) > 50 and set(encodings) == {b"binary/reversed"}
    assert "named-by-a-plugin" in str(stored)
    [first, *_] = (await client.get_workflow_handle(called.stdout.strip()).fetch_history()).events
    assert first.workflow_execution_started_event_attributes.header.fields["tenant"].data == b"ada"


@pytest.mark.parametrize(
    ("reference", "message"), [("nowhere:plugin", "can't be imported"), ("os:sep", "not a plugin")]
)
def test_what_is_no_plugin_is_refused(reference, message):
    configure(temporal={"plugins": [reference]})
    with pytest.raises(SettingsError, match=rf"plugins names '{reference}', which .*{message}"):
        Jobs.connect()
