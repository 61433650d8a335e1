"""What a job's body knows about its run."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from structlog.typing import FilteringBoundLogger

from resilience._internal.codec import codec_for
from resilience._internal.credentials import hide_secrets
from resilience.errors import SetupError
from resilience.jobs import messages
from resilience.jobs.status import Progress
from resilience.telemetry import log


@dataclass(eq=False)
class JobContext:
    """What a job knows about its run. Every field has a default, so a test can pass `JobContext()`."""

    id: str = "test"
    """The job's id. It changes on `retry`, so don't use it as an idempotency key."""
    job: str = "test"
    """The job's name."""
    attempt: int = 1
    """The number of this attempt, from 1."""
    parameters: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Those of the schedule or the unit that started it."""
    shared: Any = field(default=None, repr=False)
    """What `[worker] lifespan` yielded."""
    schedule: str | None = None
    """The name of the schedule that started it, if one did."""
    scheduled_at: datetime | None = None
    """When that schedule was due to fire."""
    previous_result: Any = field(default=None, repr=False)
    """The result of that schedule's last run that succeeded."""
    cancellation: threading.Event = field(default_factory=threading.Event, repr=False)
    """Set when the attempt should stop. Sync code can sleep on it: `cancellation.wait(5)`."""
    last_progress: Progress | None = None
    last_checkpoint: Any = field(default=None, repr=False)
    """What `checkpoint` was last given, in this attempt, an earlier one or the job that it retries."""
    checkpoint_json: str | None = field(default=None, init=False, repr=False)
    _has_transaction: bool = field(default=False, init=False, repr=False)

    @property
    def cancelled(self) -> bool:
        """Whether the attempt should stop."""
        return self.cancellation.is_set()

    @property
    def log(self) -> FilteringBoundLogger:
        """A structlog logger that is bound to the job's name, id and attempt."""
        return log.bind(job=self.job, workflow_id=self.id, attempt=self.attempt)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Say how far the job is. It is cheap, and `status` shows it within a few seconds."""
        self.last_progress = Progress(
            float(done), total and float(total), hide_secrets(str(message))[:200]
        )

    def checkpoint(self, value: Any) -> None:
        """Say where the next attempt is to go on from. `value` is plain JSON values, up to 64 KiB.

        If the worker is killed, the last few seconds' checkpoints are lost, and that work runs again.
        """
        if self._has_transaction:
            raise SetupError(
                f"the job {self.job} can't have a checkpoint, which would outlive the rollback of "
                "its transaction; drop its `db` or `atomic`, and commit each part with `once`"
            )
        write, limit = codec_for(Any).encode, messages.MAX_CHECKPOINT
        self.resume_from(messages.encode(write, value, "the checkpoint", limit), False)

    def resume_from(self, checkpoint_json: str | None, has_transaction: bool) -> None:
        # The worker calls this before an attempt.
        self.checkpoint_json, self._has_transaction = checkpoint_json, has_transaction
        self.last_checkpoint = messages.plain(checkpoint_json or "null")
