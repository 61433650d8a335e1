"""What a schedule's run needs to know about the schedule's other runs."""

import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from resilience.jobs import history
from resilience.jobs.messages import Lineage
from resilience.temporal.connection import if_found, suppress_not_found
from resilience.temporal.converter import converter_for

ON_TIME = 2.0
"""In seconds: how soon Temporal starts a firing that is due, and how long a burst of them takes."""


async def previous_result(lineage: Lineage, *, may_overlap: bool) -> str:
    """Of the last run that succeeded, as JSON. Temporal passes none between runs that may overlap."""
    client, info = activity.client(), activity.info()
    if not may_overlap:  # it was too large to be among the activity's arguments
        id = info.workflow_id or ""
        event = await anext(client.get_workflow_handle(id).fetch_history_events(page_size=1))
        payloads = event.workflow_execution_started_event_attributes.last_completion_result.payloads
        return next(iter(await history.texts(converter_for(client, id), payloads)), "null")
    query = f"{_runs_of(lineage)} AND ExecutionStatus = 'Completed'"
    async for run in client.list_workflows(query, limit=1):  # the last to have ended comes first
        with suppress_not_found(), suppress(WorkflowFailureError):
            return await history.result_of(client.get_workflow_handle(run.id, result_type=RawValue))
    return "null"


async def is_backfill(lineage: Lineage) -> bool:
    """Whether somebody asked for this firing, rather than Temporal catching up after a downtime."""
    assert lineage.scheduled_at
    late_by = lineage.began - lineage.scheduled_at.timestamp()
    if late_by < ON_TIME:
        return False
    client = activity.client()
    handle = client.get_schedule_handle(lineage.schedule or "")
    if (described := await if_found(handle.describe())) is None:
        return False
    window = (described.schedule.policy.catchup_window or timedelta.max).total_seconds()
    if described.info.created_at > lineage.scheduled_at or described.schedule.state.paused:
        return True
    if late_by > window + ON_TIME:
        return True
    before = datetime.fromtimestamp(lineage.began - ON_TIME, UTC)
    overtaken = (
        f"{_runs_of(lineage)} AND TemporalScheduledStartTime >= '{lineage.scheduled_at.isoformat()}' "
        f"AND StartTime < '{before.isoformat()}'"
    )
    return (await client.count_workflows(overtaken)).count > 0


def _runs_of(lineage: Lineage) -> str:
    return f"TemporalScheduledById = {json.dumps(lineage.schedule, ensure_ascii=False)}"
