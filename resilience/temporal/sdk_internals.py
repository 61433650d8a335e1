"""All that we use of the Temporal SDK beyond its documented interface.

`tests/temporal/test_sdk_internals.py` names each piece. This module imports nothing of the SDK, since
`@resilient` must load without it.
"""

from collections.abc import Callable, Sequence
from typing import Any

ACTIVITY = "__temporal_activity_definition"
"""The attribute in which `@activity.defn` leaves an activity's `name`."""
WORKFLOW = "__temporal_workflow_definition"
"""The same for `@workflow.defn`: `name`, `cls`, `run_fn`, `arg_types` and `ret_type`."""

RecordHeartbeat = Callable[[bytes, Sequence[Any]], None]


def heartbeat_recorder(worker: Any) -> RecordHeartbeat:
    """A way to heartbeat from any thread. `activity.heartbeat` needs the worker's event loop."""
    from temporalio.bridge.proto import ActivityHeartbeat

    def record(task_token: bytes, details: Sequence[Any]) -> None:
        heartbeat = ActivityHeartbeat(task_token=task_token, details=details)
        worker._bridge_worker.record_activity_heartbeat(heartbeat)

    return record
