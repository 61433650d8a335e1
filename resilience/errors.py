"""The exceptions that users raise and catch."""

from datetime import timedelta


class Transient(Exception):
    """Raise or subclass this for a fault that another attempt may get past."""


class Permanent(Exception):
    """Raise or subclass this to fail at once, whatever the cause was."""


class RetryLater(Transient):
    """Raise this to have durable work come back later, which spends no retry: `RetryLater("5m")`.

    A plain call takes it for a Retry-After header.
    """

    def __init__(self, after: float | str | timedelta) -> None:
        from resilience._internal.durations import seconds  # which is too slow for `--help`

        super().__init__(after)
        try:
            self.after = seconds(after)
        except ValueError as error:
            raise ValueError(f"RetryLater's after {error}") from None

    def __str__(self) -> str:
        return f"asked to be tried again in {self.after:g} s"


class ResourceUnavailable(Transient):
    """A plain call was not made, since a resource that it `uses` is down, or paused for long."""

    def __init__(self, resource: str) -> None:
        super().__init__(resource)
        self.resource = resource

    def __str__(self) -> str:
        return f"{self.resource} is unavailable"


class SettingsError(Permanent, ValueError):
    """A setting is wrong. The message says where, which, and how to fix it."""


class SetupError(Permanent):
    """Something that the program needs is missing or unfit, and a person has to fix it."""


class UnreadablePayload(SetupError):
    """Temporal holds a value in an encoding that this client has no codec or converter for."""


class LockTimeout(Transient):
    """Somebody else held the lock for the whole timeout."""


class LockLost(Transient):
    """The lock's connection broke, so somebody else may hold the lock now."""


class WorkerLost(Permanent):
    """What `on_give_up` gets for work whose worker died under it too often."""


class JobError(Permanent):
    """What was asked about a job can't be done."""


class InvalidInput(JobError, ValueError):
    """An input, result or id is of the wrong type, or too large."""


class JobNotFound(JobError, LookupError):
    """There is no such job, or it is past its retention."""


class JobConflict(JobError):
    """The id belongs to another job, or the job's state does not allow this."""


class JobFailed(JobError):
    """The job has no result. `error_type` and `message` are those of the error that ended it."""

    def __init__(self, id: str, error_type: str, message: str) -> None:
        super().__init__(id, error_type, message)
        self.id, self.error_type, self.message = id, error_type, message

    def __str__(self) -> str:
        return f"job {self.id}: {self.error_type}: {self.message}"


class JobCancelled(JobFailed):
    """The job was cancelled."""


class JobStalled(JobFailed):
    """No worker can run the job as things stand. It goes on if one comes that can, or cancel it."""


class QueueFull(Transient):
    """The background queue has `max_size` items waiting."""


class QueueClosed(Permanent):
    """The background queue is not open."""


class ItemCancelled(Permanent):
    """The background item was cancelled, so it has no result."""
