"""All that we use of the Temporal SDK beyond its documented interface.

`tests/temporal/test_sdk_internals.py` names each piece. This module imports nothing of the SDK, since
`@resilient` must load without it.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

ACTIVITY = "__temporal_activity_definition"
"""The attribute in which `@activity.defn` leaves an activity's `name`."""
WORKFLOW = "__temporal_workflow_definition"
"""The same for `@workflow.defn`: `name`, `cls`, `run_fn`, `arg_types` and `ret_type`."""

type RecordHeartbeat = Callable[[bytes, Sequence[Any]], None]


def heartbeat_recorder(worker: Any) -> RecordHeartbeat:
    """A way to heartbeat from any thread. `activity.heartbeat` needs the worker's event loop."""
    from temporalio.bridge.proto import ActivityHeartbeat

    def record(task_token: bytes, details: Sequence[Any]) -> None:
        heartbeat = ActivityHeartbeat(task_token=task_token, details=details)
        worker._bridge_worker.record_activity_heartbeat(heartbeat)

    return record


def hide_parameter(
    wrapper: Any, signature: inspect.Signature, name: str, is_hidden: Callable[[], object]
) -> None:
    """Have the SDK see an activity without one of its parameters, whichever decorator came first.

    It drops every type hint if their number is not that of the arguments. A function does not know
    yet whether it will be an activity, and anybody else, such as FastAPI, must see all of it.
    """

    class Signature(inspect.Signature):
        """A signature that has one parameter fewer for the SDK."""

        @property
        def parameters(self) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith("temporalio.") and is_hidden():
                return {k: v for k, v in super().parameters.items() if k != name}
            return super().parameters

    parameters = list(signature.parameters.values())
    wrapper.__signature__ = Signature(parameters, return_annotation=signature.return_annotation)
    if (definition := getattr(wrapper, ACTIVITY, None)) and is_hidden():
        setattr(wrapper, ACTIVITY, replace(definition, fn=wrapper, arg_types=None, ret_type=None))
