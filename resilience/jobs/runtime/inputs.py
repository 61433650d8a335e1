"""How a worker reads a job's input, and which receipts that input has."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from resilience._internal.codec import codec_for
from resilience._internal.codec.records import unset_nones
from resilience.attempts.identity import Identity
from resilience.errors import InvalidInput
from resilience.jobs import messages
from resilience.jobs.definition import Job
from resilience.jobs.map import protocol
from resilience.jobs.messages import Lineage
from resilience.telemetry.redaction import Redacted, describe_error

MAX_FILLED = 2**18
"""The most bytes of input that are stored a second time, with their generated defaults."""


def read_input(job: Job, json: str | None, *, in_unit: bool = False) -> Any:
    """Every step of a unit gets the unit's input, and one that takes none ignores it."""
    if (json is None and job.input_is_optional) or (in_unit and not job.input_parameter):
        return job.default_input
    if reason := protocol.refusal_in(json or ""):
        raise InvalidInput(reason)
    what = f"the input of {job.name}"
    try:
        return messages.decode(job.input, json or "null", what)
    except InvalidInput:
        raise
    except Exception as error:  # a user's validator, whose message may quote the input
        shown = Redacted.of(error, messages.plain(json or "null"))
        raise InvalidInput(f"{what} is not valid: {shown.type}: {shown.message}") from None


def with_generated_defaults(job: Job, json: str | None) -> str | None:
    """The input filled in, if it leaves out a default, such as a new UUID, that would not repeat."""
    if json is None or not job.input_parameter:
        return None
    try:
        filled = job.input.with_generated_defaults(json)
    except Exception as error:
        if not _is_valid(job, json):  # the attempt will say why
            return None
        reason = (
            describe_error(error, messages.plain(json)) if isinstance(error, ValueError) else ""
        )
        raise _must_be_sent(job, reason or type(error).__name__) from None
    if filled and len(filled.encode()) > MAX_FILLED:
        raise _must_be_sent(job, f"it is over {MAX_FILLED:,} bytes")
    return filled


def _is_valid(job: Job, json: str) -> bool:
    try:
        job.input.decode(json)
    except Exception:
        return False
    return True


def _must_be_sent(job: Job, reason: str) -> InvalidInput:
    return InvalidInput(
        f"the input of {job.name} leaves out a generated default, and can't be stored with it "
        f"({reason}); send every field"
    )


@dataclass(frozen=True)
class Origin:
    """What tells one job, step or map item from every other, over its attempts and retries.

    Its keys hold the input's digest, since an id can be used again once Temporal has forgotten it.
    """

    namespace: str
    lineage: Lineage
    step: str
    job: Job
    json: str | None

    def receipt_keys(self) -> list[str]:
        spellings = dict.fromkeys(self._spellings()) if self.job.has_transaction else ()
        return [self._key(text) for text in spellings]

    def identity(self) -> Identity:
        """With no input, it stays the same when the job gains a parameter with a default."""
        return Identity(
            lambda: self._key("" if self.json is None else self._spellings()[-1]),
            self.lineage.retries,
        )

    def _key(self, text: str) -> str:
        digest = blake2b(text.encode(), digest_size=8).hexdigest()
        return f"job:{self.namespace}:{self.lineage.root}:{self.step}:{digest}"

    def _spellings(self) -> list[str]:
        """The first is the JSON as it was sent, which is all that release 0.1.0 looks for.

        The next is the JSON that its client sends for this value. The last is the same for all
        equal values.
        """
        job, json = self.job, self.json
        if not job.input_parameter:
            others = [] if json in (None, "null") else [codec_for(Any).identity(json or "")]
        elif json is None:
            others = [job.target.identity(None) or ""] * job.input_is_optional
        else:
            value = job.input.decode(json)
            in_full = [job.input.dump(value).decode()] if unset_nones(value) else []
            others = [*in_full, job.input.identity(json)]
        return [json or "", *others]
