"""An attempt, and the four ways in which it can end."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from time import monotonic, time
from typing import Any

from resilience.attempts.identity import Identity
from resilience.policy.policy import Policy
from resilience.telemetry.redaction import Redacted, searchable


@dataclass(frozen=True)
class Description:
    """What may be logged and stored about an error, and what its converter asks for."""

    redacted: Redacted
    details: Sequence[Any] = ()
    non_retryable: bool = False
    min_delay: float = 0


def describe(error: BaseException, arguments: object) -> Description:
    return Description(Redacted.of(error, arguments))


@dataclass(frozen=True)
class CallerPolicy:
    """The limits that a workflow sets on its activity. They hold wherever they are stricter."""

    max_attempts: float = inf
    non_retryable_types: Sequence[str] = ()
    initial_interval: float = 0
    backoff_coefficient: float = 1
    max_interval: float = 0

    def interval(self, attempt: int) -> float:
        try:
            growth = self.backoff_coefficient ** (attempt - 1)
        except OverflowError:
            return self.max_interval
        return min(self.initial_interval * growth, self.max_interval)


@dataclass(frozen=True)
class Slot:
    """The place in a worker that an attempt occupies, and so how long it may wait there."""

    kind: str
    """Slots of one kind are counted together: "task", "thread", "local" or "row"."""
    max_wait: float
    queued_for: float = 0
    """How long the attempt was due before a worker took it."""
    waits: int = 0
    """How often the attempt has been deferred, as far as is known."""
    keep_alive: Callable[[], object] = lambda: None
    """Called often while it waits."""
    needs_heartbeats: bool = False
    can_run_after: float = inf
    """After a longer wait, the body needs a new attempt."""
    needs_new_attempt: bool = False
    """Whether it does after any `keep_alive`, too."""
    recall: Callable[[], Awaitable[bool]] | None = None
    """Calls the attempt back after it was deferred, if it is not an activity of its own."""


@dataclass(eq=False)
class Attempt:
    """One try at a plain call, an activity, a job or a map item."""

    name: str
    policy: Policy
    number: int = 1
    elapsed_before: float = 0
    arguments: object = ()
    is_async: bool = True
    workflow_id: str | None = None
    caller: CallerPolicy = field(default_factory=CallerPolicy)
    slot: Slot | None = None
    """None if it occupies none, as a plain call and a map item don't."""
    describe: Callable[[BaseException, object], Description] = describe
    started: float = field(default_factory=monotonic)
    identity: Identity | None = None
    """None for a plain call."""
    since: float = field(default_factory=time)
    """When the work was first due, which gives it its place in a line."""
    is_stopping: Callable[[], bool] = lambda: False
    """Whether it must stop waiting, since its worker shuts down or it is cancelled."""
    counts_waits: bool = False
    """Whether `number` goes up with each deferral too, as an activity's does."""
    counted_as: tuple[int, float] | None = None
    """If so, the number and the elapsed time that its policy goes by."""
    waiting_for: str | None = None
    """What holds it up at the moment, for `status` to show."""
    named_arguments: Callable[[], Mapping[str, Any]] = dict

    @property
    def elapsed(self) -> float:
        """Seconds since the first attempt began."""
        return self.elapsed_before + monotonic() - self.started

    @property
    def counted_number(self) -> int:
        return min(self.counted_as[0], self.number) if self.counted_as else self.number

    def description_of(self, error: BaseException) -> Description:
        return self.describe(error, searchable(self.arguments))


@dataclass(frozen=True)
class Succeeded:
    """The body returned."""

    value: Any


@dataclass(frozen=True)
class Retry:
    """The attempt failed, and another follows after `delay` seconds."""

    error: Exception
    description: Description
    delay: float


type Room = Callable[[], int]
"""Says how many attempts that wait for one thing could go on now."""


@dataclass(frozen=True)
class Deferred:
    """The body did not run, and is to be tried again after `delay` seconds. This spends no retry."""

    kind: str
    reason: str
    delay: float = 0
    room: Room | None = None
    """If set, the attempt may be called back sooner."""


@dataclass(frozen=True)
class Failed:
    """No attempt follows. With no `description`, the error is not ours to judge, log or convert."""

    error: Exception
    description: Description | None = None
    reason: str = ""
    """Why it has failed for good. Empty if a layer around it may yet try again."""


Outcome = Succeeded | Retry | Deferred | Failed
type Proceed = Callable[[], Awaitable[Outcome]]
type Stage = Callable[[Attempt, Proceed], Awaitable[Outcome]]
"""One concern of an attempt. It calls `proceed` for the rest, or returns an outcome of its own."""
