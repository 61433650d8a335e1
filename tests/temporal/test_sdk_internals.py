"""Each undocumented part of the SDK that we rely on. A failure names what has changed."""

from temporalio import activity, workflow

from resilience import job
from resilience.temporal.sdk_internals import ACTIVITY, WORKFLOW


@workflow.defn(name="named")
class Named:
    @workflow.run
    async def run(self, n: int) -> str:
        return str(n)


def test_the_definition_of_an_activity():
    @activity.defn(name="named")
    async def function(): ...

    assert getattr(function, ACTIVITY).name == "named"


def test_the_definition_of_a_workflow():
    found = getattr(Named, WORKFLOW)
    assert (found.name, found.cls, found.run_fn) == ("named", Named, Named.run)
    assert (found.arg_types, found.ret_type) == ([int], str)


async def test_the_bridge_worker_takes_a_heartbeat(working):
    from temporalio.bridge.proto import ActivityHeartbeat

    async with working(job(name="any")(lambda: None)) as worker:
        assert callable(worker._bridge_worker.record_activity_heartbeat)
    assert {"task_token", "details"} <= set(ActivityHeartbeat.DESCRIPTOR.fields_by_name)
