"""The one workflow: a list of steps, with an activity for each attempt.

It reads no definition and no setting. A local activity makes the plan, and the history records it,
so a deploy that changes a job can't break the replay of one that is running.
"""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RawValue, SearchAttributeKey, VersioningBehavior
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError

from resilience.jobs import messages
from resilience.jobs.messages import Lineage, Plan, Request, Step
from resilience.jobs.workflows.activities import (
    HAND_BACKS_ONLY,
    HEARTBEAT_TIMEOUT,
    despite_cancellation,
    raise_cause,
    retry_in,
    stop_if_cancelled,
)
from resilience.telemetry import jobs as telemetry

UNDECLARED = "UndeclaredSchedule"
OTHERS_ASKED = 12
SCHEDULE_ID = SearchAttributeKey.for_keyword("TemporalScheduledById")
SCHEDULED_AT = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")


def workflows_for(names: Iterable[str], versioning: VersioningBehavior) -> list[type]:
    return [_workflow_class(name, versioning) for name in (*names, messages.SCHEDULED_WORKFLOW)]


def _workflow_class(name: str, versioning: VersioningBehavior) -> type:
    """Our workflow under a job's own name, which is what the web UI shows."""

    async def run(self: object, input: RawValue = _NO_INPUT) -> RawValue:
        return await run_job(input)

    # The SDK refuses a method that looks local, and takes an annotated `self` for an argument.
    run.__qualname__ = "JobWorkflow.run"
    del run.__annotations__["self"]
    return workflow.defn(name=name, sandboxed=False, versioning_behavior=versioning)(
        type("JobWorkflow", (), {"run": workflow.run(run)})
    )


_NO_INPUT = messages.raw("")


async def run_job(input: RawValue) -> RawValue:
    outcome = "failed"
    try:
        result = await JobRun(input).to_the_end()
        outcome = "succeeded"
        return result
    except asyncio.CancelledError:
        outcome = "cancelled"
        raise
    except workflow.ContinueAsNewError:
        outcome = ""
        raise
    finally:
        if outcome and not workflow.unsafe.is_replaying():
            took = workflow.now() - workflow.info().workflow_start_time
            telemetry.ended(workflow.info().workflow_type, outcome, took.total_seconds())


class JobRun:
    def __init__(self, input: RawValue) -> None:
        info = workflow.info()
        self.name = info.workflow_type
        self.lineage = inherited_lineage()
        self.is_unit = False
        previous = workflow.get_last_completion_result(RawValue) if self.lineage.schedule else None
        self.values = [input, previous or _NO_INPUT]

    async def to_the_end(self) -> RawValue:
        # After a crash a local activity runs again as if new, so only the first task may try one.
        is_first_task = workflow.info().get_current_history_length() <= 3
        request = Request(
            self.name, self.lineage, may_run=is_first_task and self.lineage.attempt == 1
        )
        if self.lineage.schedule:
            self._remember(self.lineage)
        answer = await self._begin(request)
        if not messages.is_packed(answer):
            return answer
        plan = messages.unpack(Plan, answer)
        self.lineage = replace(self.lineage, inputs=self.lineage.inputs | plan.inputs)
        stop_if_cancelled()
        if plan.superseded:
            return messages.raw(
                messages.text(self.values[1])
            )  # the next run still sees the last real result
        if plan.workflow:
            return await self._run_workflow(plan.workflow)
        if plan.is_unit:
            return await self._run_unit(plan.steps)
        if not plan.steps:  # the first attempt saw a cancellation, which is on its way here
            await workflow.wait_condition(lambda: False)
        if plan.retry_in is not None:
            await self._back_off(plan.retry_in)
        return await self._run_step(plan.steps[0], messages.MAX_JSON)

    async def _begin(self, request: Request) -> RawValue:
        options: dict[str, Any] = {
            "result_type": RawValue,
            "start_to_close_timeout": timedelta(minutes=2),
        }
        answer: RawValue
        try:
            # It looks out for a cancellation itself, and work that it has committed must be reported.
            args = [messages.pack(request), *self.values]
            answer = await despite_cancellation(
                workflow.start_local_activity(messages.BEGIN, args=args, **options)
            )
        except (ActivityError, ApplicationError) as error:
            cause = error.cause if isinstance(error, ActivityError) else error
            if not (isinstance(cause, ApplicationError) and cause.type == UNDECLARED):
                raise_cause(error)
            answer = await self._ask_other_workers(replace(request, may_run=False), options, cause)
        return answer

    async def _ask_other_workers(
        self, request: Request, options: dict[str, Any], refusal: ApplicationError
    ) -> RawValue:
        """In the middle of a deploy, only some of them declare a new schedule."""
        args, asked = [messages.pack(request), *self.values], 1
        # On a queue that is split between workers, there may be none that has our activities.
        options = options | {"schedule_to_close_timeout": timedelta(minutes=2)}
        while True:
            try:
                return cast(
                    RawValue, await workflow.execute_activity(messages.BEGIN, args=args, **options)
                )
            except ActivityError as error:
                stop_if_cancelled()
                if getattr(error.cause, "type", None) != UNDECLARED:
                    raise refusal from None
                if (asked := asked + 1) > OTHERS_ASKED:
                    raise_cause(error)

    async def _run_workflow(self, name: str) -> RawValue:
        result: RawValue = await workflow.execute_child_workflow(
            name,
            args=[self.values[0]] if self.values[0].payload.data else [],
            id=f"{workflow.info().workflow_id}-run",
            result_type=RawValue,
        )
        return result

    async def _run_unit(self, steps: list[Step]) -> RawValue:
        results, self.is_unit = {}, True
        self._remember(self.lineage)
        for step in steps:
            try:
                results[step.id] = messages.text(
                    await self._run_step(step, messages.MAX_JSON // len(steps))
                )
            except ApplicationError as error:
                if step.stops_unit:
                    raise
                results[step.id] = json.dumps(
                    {"error": {"type": error.type, "message": error.message}}
                )
                self.lineage = replace(self.lineage, attempt=1)
            else:
                self._remember(replace(self.lineage, done=(*self.lineage.done, step.id), attempt=1))
        return messages.raw(
            "{" + ",".join(f"{json.dumps(k)}:{v}" for k, v in results.items()) + "}"
        )

    async def _run_step(self, step: Step, largest_result: int) -> RawValue:
        began, crashes = workflow.time(), 0
        while True:
            stop_if_cancelled()
            attempt, elapsed = self.lineage.attempt, workflow.time() - began
            request = Request(
                self.name, self.lineage, step, attempt, elapsed, False, largest_result
            )
            try:
                return await attempt_as_activity(request, self.values, f"{step.id}#{attempt}")
            except ActivityError as error:
                stop_if_cancelled()
                if isinstance(error.cause, TimeoutError):
                    crashes += 1
                    delay = delay_after_crash(step, attempt, crashes)
                elif (asked := retry_in(error.cause)) is not None:
                    delay = asked
                else:
                    raise_cause(error)
            await self._back_off(delay)

    async def _back_off(self, delay: float) -> None:
        self.lineage = replace(self.lineage, attempt=self.lineage.attempt + 1)
        await workflow.sleep(max(delay, 0.001))
        # Not in a unit, whose earlier steps' results would be lost.
        if workflow.info().is_continue_as_new_suggested() and not self.is_unit:
            workflow.continue_as_new(
                self.values[0], memo={messages.LINEAGE_MEMO: messages.pack(self.lineage)}
            )

    def _remember(self, lineage: Lineage) -> None:
        """Where `retry` can read it, however this job ends."""
        self.lineage = lineage
        workflow.upsert_memo({messages.LINEAGE_MEMO: messages.pack(lineage)})


def inherited_lineage() -> Lineage:
    info = workflow.info()
    if memo := workflow.memo_value(messages.LINEAGE_MEMO, None, type_hint=RawValue):
        return messages.unpack(Lineage, memo)
    return Lineage(
        info.workflow_id,
        info.workflow_start_time.timestamp(),
        schedule=info.typed_search_attributes.get(SCHEDULE_ID),
        scheduled_at=info.typed_search_attributes.get(SCHEDULED_AT),
    )


async def attempt_as_activity(request: Request, values: list[RawValue], id: str) -> RawValue:
    assert request.step
    result: RawValue = await workflow.execute_activity(
        messages.STEP,
        args=[messages.pack(request), *values],
        result_type=RawValue,
        activity_id=id,
        summary=request.step.job,
        # The worker enforces the job's own timeout. This leaves room for waiting one's turn.
        start_to_close_timeout=timedelta(seconds=1.2 * request.step.timeout + 90),
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=HAND_BACKS_ONLY,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    return result


def delay_after_crash(step: Step, attempt: int, crashes: int) -> float:
    """Raises once the step has lost too many workers."""
    lost = ApplicationError(
        f"its worker died or stopped answering during {crashes} attempt{'s' * (crashes > 1)}",
        type="WorkerLost",
        non_retryable=True,
    )
    # Jobs that died together come back apart, so that the guilty one does not take the rest.
    delay = (
        workflow.random().uniform(0, 10 * (crashes - 1)) if crashes < step.most_crashes else None
    )
    if not workflow.unsafe.is_replaying():
        telemetry.worker_lost(
            step.job, attempt, step.most_crashes, lost, delay, workflow.info().workflow_id
        )
    if delay is None:
        raise lost
    return delay
