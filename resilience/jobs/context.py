"""What a job's body knows about its run."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from structlog.typing import FilteringBoundLogger

from resilience._internal.credentials import hide_secrets
from resilience.jobs.status import Progress
from resilience.telemetry import log


@dataclass(eq=False)
class JobContext:
    """What a job knows about its run. Every field has a default, so a test can pass `JobContext()`."""

    id: str = "test"
    job: str = "test"
    attempt: int = 1
    parameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    shared: Any = field(default=None, repr=False)
    """What `[worker] lifespan` yielded."""
    schedule: str | None = None
    scheduled_at: datetime | None = None
    previous_result: Any = field(default=None, repr=False)
    """Of the schedule's last run that succeeded."""
    cancellation: threading.Event = field(default_factory=threading.Event, repr=False)
    """Set when the attempt should stop. Sync code can sleep on it: `cancellation.wait(5)`."""
    last_progress: Progress | None = None

    @property
    def cancelled(self) -> bool:
        return self.cancellation.is_set()

    @property
    def log(self) -> FilteringBoundLogger:
        return log.bind(job=self.job, workflow_id=self.id, attempt=self.attempt)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Say how far the job is. It is cheap, and `status` shows it within a few seconds."""
        self.last_progress = Progress(
            float(done), total and float(total), hide_secrets(str(message))[:200]
        )
