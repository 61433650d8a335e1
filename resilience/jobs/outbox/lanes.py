"""Claims one job's waiting rows: by priority, and then the fairness keys in turn."""

from resilience.jobs.options import PRIORITIES
from resilience.jobs.outbox.table import JobTable
from resilience.postgres.adapters.callers import Row

LAST_PRIORITY = PRIORITIES[-1]


class Lanes:
    """A lane is a priority and a fairness key. This remembers whose turn is next."""

    def __init__(self, table: JobTable, task_queue: str, name: str) -> None:
        self._table, self._task_queue, self._name = table, task_queue, name
        self._after = ""

    async def claim(
        self,
        limit: int,
        *,
        each: int | None = None,
        last_priority: int = LAST_PRIORITY,
        batch: str | None = None,
    ) -> list[Row]:
        """Up to `limit` rows and `each` of a lane: for the workflow `batch`, or else to be started."""
        rows = await self._table.query(
            "claim_for_batch" if batch else "claim_to_start",
            task_queue=self._task_queue,
            name=self._name,
            limit=limit,
            each=each or limit,
            last_priority=last_priority,
            after=self._after,
            batch=batch,
        )
        if last_priority == LAST_PRIORITY:
            lanes = {row["lane"] for row in rows}
            self._after = max(lanes) if len(lanes) == limit else ""
        return sorted(rows, key=lambda row: (row["lane"][0], row["created_at"]))
