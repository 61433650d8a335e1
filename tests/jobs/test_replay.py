"""Running jobs must survive an upgrade, so today's code replays the histories in `histories/`.

Each scenario below is also run and replayed afresh. With RECORD_HISTORIES=1, one that has no file
yet is saved. Never change or delete a saved one.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from resilience import JobFailed, ResiliencePlugin, Transient, configure, job
from resilience.jobs.map.shards import shard_id
from resilience.jobs.map.uploading import manifest_of
from tests.jobs.test_bookmarks import Approving

HISTORIES = Path(__file__).parent / "histories"


def body(failures: int, context) -> int:
    if failures < 0:
        raise ValueError("permanent")
    if context.attempt <= failures:
        raise Transient
    return context.attempt


ordinary = job(name="ordinary")(lambda failures, context: body(failures, context))
quick = job(name="quick", timeout=5)(lambda failures, context: body(failures, context))
JOBS = [ordinary, quick]


@pytest.fixture(autouse=True)
def unit():
    steps = [{"job": "quick", "continue_on_error": True}, {"job": "ordinary"}]
    configure(units={"unit": {"steps": steps}})


async def cancelled(jobs):
    handle = await jobs.run(ordinary, 0, delay="1h")
    await handle.cancel()
    return handle


async def retried(jobs):
    handle = await jobs.run(quick, -1)
    with suppress(JobFailed):
        await handle.result()
    return await handle.retry()


async def resumed(jobs):
    handle = await jobs.run(Approving)
    await handle.resume("first", delay=0.5)
    await handle.resume("approval", {"by": "ann"})
    return handle


async def mapped(jobs, shard):
    handle = await jobs.map(ordinary, [0, 1, -1] * 4)
    await handle.wait()
    manifest = await manifest_of(jobs._backend, handle.id)
    return jobs.handle(shard_id(manifest.prefix, 0) if shard else handle.id)


SCENARIOS = {
    "ordinary-retries": lambda jobs: jobs.run(ordinary, 2),
    "ordinary-fails": lambda jobs: jobs.run(ordinary, -1),
    "quick": lambda jobs: jobs.run(quick, 0),
    "quick-retries": lambda jobs: jobs.run(quick, 1),
    "unit": lambda jobs: jobs.run("unit", 1),
    "unit-fails": lambda jobs: jobs.run("unit", -1),
    "map": lambda jobs: mapped(jobs, shard=False),
    "shard": lambda jobs: mapped(jobs, shard=True),
    "cancelled": cancelled,
    "retried": retried,
    "resumed": resumed,
}


async def replay(text):
    replayer = Replayer(
        workflows=[Approving],
        plugins=[ResiliencePlugin(JOBS)],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    await replayer.replay_workflow(WorkflowHistory.from_json("replayed", text))


def without_local_details(node):
    kept = {key: value for key, value in node.items() if key not in ("identity", "stackTrace")}
    return kept | ({"taskQueue": {"name": "replayed"}} if "taskQueue" in node else {})


@pytest.mark.parametrize("name", SCENARIOS)
async def test_a_fresh_history_replays(jobs, working, client, name):
    async with working(*JOBS, workflows=[Approving]):
        handle = await SCENARIOS[name](jobs)
        with suppress(JobFailed):
            await handle.result()
    history = (await client.get_workflow_handle(handle.id).fetch_history()).to_json()
    text = json.dumps(json.loads(history, object_hook=without_local_details))
    await replay(text)
    saved = HISTORIES / f"{name}.json"
    if os.environ.get("RECORD_HISTORIES") and not saved.exists():
        saved.write_text(text + "\n")
    assert saved.exists()


@pytest.mark.parametrize("path", sorted(HISTORIES.glob("*.json")), ids=lambda path: path.stem)
async def test_a_saved_history_replays(path):
    await replay(path.read_text())
