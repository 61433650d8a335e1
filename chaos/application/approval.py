"""A user's own workflow: an activity, a bookmark, another activity."""

from datetime import timedelta

from temporalio import workflow

from resilience import bookmark


@workflow.defn
class Approval:
    @workflow.run
    async def run(self, id: str) -> None:
        await self._pay(id, "first")
        await self._pay(id, await bookmark("go", str))

    async def _pay(self, id: str, part: str) -> None:
        await workflow.execute_activity(
            "pay",
            args=[id, part],
            start_to_close_timeout=timedelta(minutes=1),
            heartbeat_timeout=timedelta(seconds=10),
        )
