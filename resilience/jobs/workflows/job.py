"""The one workflow: a list of steps, with an activity for each attempt.

It reads no definition and no setting. A local activity makes the plan, and the history records it,
so a deploy that changes a job can't break the replay of one that is running.
"""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, cast

from temporalio import workflow
from temporalio.common import Priority, RawValue, SearchAttributeKey, VersioningBehavior
from temporalio.exceptions import ActivityError, ApplicationError

from resilience.jobs import messages
from resilience.jobs.messages import Lineage, Lost, Plan, Request, Step
from resilience.jobs.status import Failure
from resilience.jobs.workflows.activities import (
    Activities,
    despite_cancellation,
    raise_cause,
    report_lost,
    stop_if_cancelled,
)
from resilience.telemetry import sentry
from resilience.telemetry.events import FailedAttempt, job_ended
from resilience.telemetry.redaction import Redacted

UNDECLARED = "UndeclaredSchedule"
OTHERS_ASKED = 12
MAX_SUMMARY = 160
MAX_ARGUMENTS = 3 * 2**19
SCHEDULE_ID = SearchAttributeKey.for_keyword("TemporalScheduledById")
SCHEDULED_AT = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")


def workflows_for(names: Iterable[str], versioning: VersioningBehavior) -> list[type]:
    return [_workflow_class(name, versioning) for name in (*names, messages.SCHEDULED_WORKFLOW)]


def _workflow_class(name: str, versioning: VersioningBehavior) -> type:
    """Our workflow under a job's own name, which is what the web UI shows."""

    async def run(self: object, input: RawValue = messages.NOTHING) -> RawValue:
        return await _run_and_count(input)

    # The SDK refuses a method that looks local, and takes an annotated `self` for an argument.
    run.__qualname__ = "JobWorkflow.run"
    del run.__annotations__["self"]
    return workflow.defn(name=name, sandboxed=False, versioning_behavior=versioning)(
        type("JobWorkflow", (), {"run": workflow.run(run)})
    )


async def _run_and_count(input: RawValue) -> RawValue:
    outcome = "failed"
    try:
        result = await JobRun(input).to_the_end()
        outcome = "succeeded"
        return result
    except asyncio.CancelledError:
        outcome = "cancelled"
        raise
    except workflow.ContinueAsNewError, GeneratorExit:  # the job goes on, here or elsewhere
        outcome = ""
        raise
    finally:
        if outcome and not workflow.unsafe.is_replaying():
            took = workflow.now() - workflow.info().workflow_start_time
            job_ended(workflow.info().workflow_type, outcome, took.total_seconds())


class JobRun:
    """The state of one run of the workflow."""

    def __init__(self, input: RawValue) -> None:
        info = workflow.info()
        self.name = info.workflow_type
        self.lineage = inherited_lineage()
        self.results: dict[str, str] | None = None
        """A unit's, as JSON by step."""
        previous = workflow.get_last_completion_result(RawValue) if self.lineage.schedule else None
        self.values = [input, previous or messages.NOTHING]
        self.activities = Activities()

    async def to_the_end(self) -> RawValue:
        # After a crash a local activity runs again as if new, so only the first task may try one.
        is_first_task = workflow.info().get_current_history_length() <= 3
        may_run = is_first_task and self.lineage.attempt == 1
        is_continued = workflow.info().continued_run_id is not None
        request = Request(self.name, self.lineage, may_run=may_run, is_continued=is_continued)
        if self.lineage.schedule:
            self._remember(self.lineage)
        answer = await self._begin(request)
        if not messages.is_packed(answer):
            return answer
        plan = messages.unpack(Plan, answer)
        self.lineage = replace(self.lineage, inputs=self.lineage.inputs | plan.inputs)
        self._keep_checkpoint(self.name, plan.checkpoint)
        stop_if_cancelled()
        if plan.superseded:
            return messages.raw(messages.text(self.values[1]))
        if plan.workflow:
            return await self._run_workflow(plan.workflow)
        if plan.is_unit:
            return await self._run_unit(plan.steps)
        if not plan.steps:  # the first attempt saw a cancellation, which is on its way here
            await workflow.wait_condition(lambda: False)
        if plan.wait:
            await workflow.sleep(plan.wait)
        if plan.retry_in is not None:
            await self._back_off(
                plan.steps[0], plan.retry_in, plan.error or Failure("an error", "")
            )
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
                self._keep_checkpoint(self.name, messages.checkpoint_in(cause))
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
        saved = workflow.memo_value(messages.RESULTS_MEMO, None, type_hint=RawValue)
        results = self.results = _from_object(messages.text(saved)) if saved else {}
        steps = [step for step in steps if step.id not in results]
        max_result = messages.MAX_JSON // ((len(results) + len(steps)) or 1)
        self._remember(self.lineage)
        for step in steps:
            self._continue_if_long()
            try:
                results[step.id] = messages.text(await self._run_step(step, max_result))
            except ApplicationError as error:
                if step.stops_unit:
                    raise
                failure = {"type": error.type, "message": error.message}
                results[step.id] = json.dumps({"error": failure})
            else:
                kept = {id: at for id, at in self.lineage.checkpoints.items() if id != step.id}
                done = (*self.lineage.done, step.id)
                self._remember(replace(self._for_next_step(), done=done, checkpoints=kept))
            self.lineage = self._for_next_step()
        return messages.raw(_as_object(results))

    async def _run_step(self, step: Step, max_result: int) -> RawValue:
        began = workflow.time() - self.lineage.elapsed
        omits_previous = sum(len(value.payload.data) for value in self.values) > MAX_ARGUMENTS
        values = [self.values[0], messages.NOTHING] if omits_previous else self.values
        ours = workflow.info().priority

        def arguments() -> list[RawValue]:
            attempt, elapsed = self.lineage.attempt, workflow.time() - began
            request = Request(self.name, self.lineage, step, attempt, elapsed, False, max_result)
            return [messages.pack(replace(request, omits_previous=omits_previous)), *values]

        while True:
            stop_if_cancelled()
            try:
                result = await self.activities.execute(
                    messages.STEP,
                    arguments,
                    is_last=self.lineage.crashes + 1 >= step.most_crashes,
                    is_suspect=self.lineage.crashes >= messages.SUSPECT_AFTER,
                    on_checkpoint=partial(self._keep_checkpoint, step.id),
                    activity_id=f"{step.id}#{self.lineage.attempt}",
                    summary=step.job,
                    task_queue=step.task_queue,
                    priority=Priority(
                        ours.priority_key or step.priority, ours.fairness_key or step.fairness
                    ),
                    # The worker enforces the job's own timeout. This leaves room for admission.
                    start_to_close_timeout=timedelta(seconds=1.2 * step.timeout + 90),
                )
            except ApplicationError as error:
                if (delay := messages.retry_in(error)) is None:
                    raise
                failure = Failure(error.type or "", error.message)
            else:
                if result is not None:
                    return result
                crashes, elapsed = self.lineage.crashes + 1, workflow.time() - began
                self.lineage = replace(self.lineage, crashes=crashes, elapsed=elapsed)
                delay, failure = await _after_crash(step, self.lineage, self.values[0])
            self.lineage = replace(self.lineage, elapsed=workflow.time() - began + delay)
            await self._back_off(step, delay, failure)

    def _for_next_step(self) -> Lineage:
        return replace(self.lineage, attempt=1, elapsed=0, crashes=0)

    def _keep_checkpoint(self, step: str, checkpoint: str | None) -> None:
        if checkpoint not in (None, (kept := self.lineage.checkpoints).get(step)):
            self._remember(replace(self.lineage, checkpoints=kept | {step: checkpoint or ""}))

    async def _back_off(self, step: Step, delay: float, failure: Failure) -> None:
        """`status` and the web UI both show the timer's summary."""
        attempt = self.lineage.attempt
        summary = messages.backoff_summary(attempt, step.id, failure.type, failure.message)
        self.lineage = replace(self.lineage, attempt=attempt + 1)
        await workflow.sleep(max(delay, 0.001), summary=_shortened(summary))
        self._continue_if_long()

    def _continue_if_long(self) -> None:
        if not workflow.info().is_continue_as_new_suggested():
            return
        memo = {messages.LINEAGE_MEMO: messages.pack(self.lineage)}
        if self.results is None or workflow.patched("units-continue-as-new"):
            memo |= (
                {messages.RESULTS_MEMO: messages.raw(_as_object(self.results))}
                if self.results
                else {}
            )
            workflow.continue_as_new(self.values[0], memo=memo)

    def _remember(self, lineage: Lineage) -> None:
        """Where `retry` can read it, however this job ends."""
        self.lineage = lineage
        workflow.upsert_memo({messages.LINEAGE_MEMO: messages.pack(lineage)})


def inherited_lineage() -> Lineage:
    info = workflow.info()
    if memo := workflow.memo_value(messages.LINEAGE_MEMO, None, type_hint=RawValue):
        return messages.unpack(Lineage, memo)
    schedule, timetable = info.typed_search_attributes.get(SCHEDULE_ID), None
    if schedule and (
        made := workflow.memo_value(messages.TIMETABLE_MEMO, None, type_hint=RawValue)
    ):
        timetable = messages.text(made)
    elif schedule and messages.FINGERPRINT_MEMO not in info.raw_memo:
        timetable = ""
    return Lineage(
        info.workflow_id,
        info.workflow_start_time.timestamp(),
        schedule=schedule,
        timetable=timetable,
        scheduled_at=info.typed_search_attributes.get(SCHEDULED_AT),
    )


def _as_object(results: dict[str, str]) -> str:
    """A JSON object with a step on each line, so that no result has to be parsed."""
    lines = (f"{json.dumps(step)}:{text}".replace("\n", " ") for step, text in results.items())
    return "{" + ",\n".join(lines) + "}"


def _from_object(text: str) -> dict[str, str]:
    lines = (line.partition(":") for line in text[1:-1].split(",\n"))
    return {json.loads(step): result for step, _, result in lines}


def _shortened(summary: str) -> str:
    """Temporal refuses a summary of over 400 bytes, after a converter and a codec have added theirs."""
    summary = summary[:MAX_SUMMARY]
    while len(json.dumps(summary)) > MAX_SUMMARY:
        summary = summary[:-1]
    return summary


async def _after_crash(step: Step, lineage: Lineage, input: RawValue) -> tuple[float, Failure]:
    """The delay before the next attempt. Raises once the step has lost too many workers."""
    attempt, crashes = lineage.attempt, lineage.crashes
    message = f"its worker died or stopped answering during {crashes} attempt{'s' * (crashes > 1)}"
    lost = ApplicationError(message, type="WorkerLost", non_retryable=True)
    redacted, id = Redacted("WorkerLost", message, None, None), workflow.info().workflow_id
    failed = FailedAttempt(step.job, attempt, step.most_crashes, lost, redacted, id)
    if crashes >= step.most_crashes:
        if not workflow.unsafe.is_replaying():
            failed.gave_up("worker_lost", lineage.elapsed)
            sentry.capture(lost, redacted, job=step.job, workflow_id=id)
        if step.has_hook:
            await report_lost(Lost(step.job, id, attempt, message), input)
        raise lost
    delay = workflow.random().uniform(0, 10 * (crashes - 1))  # jobs that died together return apart
    if not workflow.unsafe.is_replaying():
        failed.retry_scheduled(delay)
    return delay, Failure("WorkerLost", message)
