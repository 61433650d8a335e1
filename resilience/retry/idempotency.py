"""`idempotency_key`."""

from resilience._internal.codec.identity import canonical
from resilience._internal.nesting import outermost_id
from resilience.attempts import identity
from resilience.errors import SetupError
from resilience.temporal import context


def idempotency_key(part: object, /, *parts: object) -> str:
    """Return a UUID for a call to an outside service. It is the same each time the work is tried.

    It depends on the parts, such as `"charge"`, and on the outermost job, step, map item, activity
    or `@resilient` call that is running. So it holds over attempts, workers and `retry`.
    """
    if context.in_workflow():
        raise SetupError(
            "idempotency_key is for activities and jobs; a workflow has workflow.uuid4()"
        )
    if durable := identity.running.get():
        work: str | None = durable.text
    else:
        work = context.activity_key() if context.in_activity() else outermost_id()
    if work is None:
        raise SetupError(
            "idempotency_key was called outside any job, activity or @resilient function; "
            "in a thread, make the key first, or use asyncio.to_thread or contextvars.copy_context"
        )
    return str(identity.derive("key", work, canonical([part, *parts])))
