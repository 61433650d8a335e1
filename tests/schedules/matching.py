"""A timetable's firings, by our reckoning and by the server's."""

import datetime as dt
from uuid import uuid4

from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest
from temporalio.client import Schedule, ScheduleActionStartWorkflow, ScheduleState

from resilience.schedules.spec import to_spec


def ours(timetable, start, end):
    firings = []
    while (start := timetable.next_after(start)) and start.astimezone(dt.UTC) <= end:
        firings.append(start.astimezone(dt.UTC))
    return firings


async def on_server(client, timetable, this_year):
    """Makes a paused schedule, and gives a function that lists its firings in (start, end]."""
    name = uuid4().hex
    action = ScheduleActionStartWorkflow("nothing", id=name, task_queue="nobody")
    spec = to_spec(timetable, this_year)
    await client.create_schedule(name, Schedule(action, spec, state=ScheduleState(paused=True)))

    async def theirs(start, end):
        request = ListScheduleMatchingTimesRequest(
            namespace=client.namespace, schedule_id=name, start_time=start, end_time=end
        )
        response = await client.workflow_service.list_schedule_matching_times(request, retry=True)
        return [time.ToDatetime(dt.UTC) for time in response.start_time]

    return theirs
