"""Replays workflows' histories, and keeps one of each shape in `histories/`.

With RECORD_HISTORIES=1, a shape that has no file yet is saved. Never change or delete a saved one.
"""

import json
import os
from pathlib import Path

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from resilience import ResiliencePlugin, job, settings
from tests.jobs.orders import Steps
from tests.jobs.test_bookmarks import Approving

HISTORIES = Path(__file__).parent / "histories"
WORKFLOWS = [Approving, Steps]


async def replay(text):
    """Our workflow reads no definition, so any job of the history's name will do."""
    started = json.loads(text)["events"][0]["workflowExecutionStartedEventAttributes"]
    name, known = started["workflowType"]["name"], [each.__name__ for each in WORKFLOWS]
    is_job = not (
        name.startswith("resilience.") or name in [*known, *settings.current().units.named]
    )
    replayer = Replayer(
        workflows=WORKFLOWS,
        plugins=[ResiliencePlugin([job(name=name)(lambda: None)] if is_job else [])],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    await replayer.replay_workflow(WorkflowHistory.from_json(started["workflowId"], text))


async def keep_history(shape, client, id, run_id=None):
    """Replay a workflow that has just run, and check that a history of its shape is saved."""
    history = (await client.get_workflow_handle(id, run_id=run_id).fetch_history()).to_json()
    text = json.dumps(json.loads(history, object_hook=without_local_details))
    await replay(text)
    saved = HISTORIES / f"{shape}.json"
    if os.environ.get("RECORD_HISTORIES") and not saved.exists():
        saved.write_text(text + "\n")
    assert saved.exists()


def without_local_details(node):
    kept = {key: value for key, value in node.items() if key not in ("identity", "stackTrace")}
    return kept | ({"taskQueue": {"name": "replayed"}} if "taskQueue" in node else {})
