"""Which errors to retry, and how long to wait."""

import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, Unpack

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from resilience._internal.durations import Duration, DurationLike
from resilience.errors import Permanent
from resilience.policy.faults import causes, is_cancellation, is_transient, retry_after
from resilience.policy.values import Function, Listed, Number, Table, load, suggest

STRATEGIES = ("exponential", "linear", "constant")
DEFAULT_MAX_DELAY = 30.0


class RetryKeys(TypedDict, total=False):
    """The keys of `[retry]`, as arguments."""

    enabled: bool
    max_retries: int
    initial_delay: DurationLike
    max_delay: DurationLike
    strategy: str | Callable[[int, Any], float | timedelta]
    multiplier: float
    jitter: float
    retry_on: Sequence[str | type[Exception]] | type[Exception]
    never_retry_on: Sequence[str | type[Exception]] | type[Exception]
    filter: str | Callable[[Exception], bool | None] | None
    max_elapsed: DurationLike | None
    uses: str | Sequence[str]
    on_give_up: str | Callable[[Exception, Any], object] | None


def _strategy(value: object) -> object:
    if isinstance(value, str) and not {".", ":"} & set(value):
        if (name := value.strip().lower()) in STRATEGIES:
            return name
    elif callable(function := load(value)):
        return function
    hint = suggest(str(value), [*STRATEGIES, "module:function"])
    raise ValueError(f"should be a known strategy or a function; {hint}")


def _error_class(value: object) -> object:
    if not (isinstance(found := load(value), type) and issubclass(found, BaseException)):
        raise ValueError(f"names {value!r}, which is not an exception class")
    return found


def _use(text: str) -> str:
    name, colon, key = (part.strip() for part in text.partition(":"))
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or (colon and not key):
        raise ValueError('should look like "payments" or "tenant:{tenant_id}"')
    return name + colon + key


ErrorClasses = Annotated[
    tuple[Annotated[type[BaseException], BeforeValidator(_error_class)], ...], Listed
]


class Policy(Table):
    """A retry policy, made from the keys of `[retry]`: `Policy(max_retries=3, jitter=0)`."""

    enabled: bool = True
    """Whether to retry at all. False under `[retry]` turns retries off, whatever a job says."""
    max_retries: Annotated[int, Field(ge=0), Number] = 5
    """How many attempts may follow the first."""
    initial_delay: Duration = 0.5
    """The wait before the first retry."""
    max_delay: Duration = DEFAULT_MAX_DELAY
    """The longest wait. By default it is raised to `initial_delay`, if that is longer."""
    strategy: Annotated[str | Callable[..., Any], BeforeValidator(_strategy)] = "exponential"
    """How the wait grows: "exponential", "linear", "constant", or "module:function" for a function
    from `(retry, error)` to seconds.
    """
    multiplier: Annotated[float, Field(ge=1, allow_inf_nan=False), Number] = 2.0
    """What each wait is multiplied by, under the exponential strategy."""
    jitter: Annotated[float, Field(ge=0, le=1), Number] = 0.5
    """The largest share of a wait that is taken off at random."""
    retry_on: ErrorClasses = ()
    """More exception classes to retry, by their import paths."""
    never_retry_on: ErrorClasses = ()
    """Exception classes that are never retried, whatever else applies."""
    filter: Function | None = None
    """"module:function" for a function from an error to True (retry it), False, or None (decide as
    usual).
    """
    max_elapsed: Duration | None = None
    """No retry begins later than this after the first attempt began."""
    uses: Annotated[tuple[Annotated[str, AfterValidator(_use)], ...], Listed] = ()
    """The resources that the work depends on, such as "payments" or "tenant:{tenant_id}"."""
    on_give_up: Function | None = None
    """"module:function" for a function that gets `(error, work)` once work has failed for good."""

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[RetryKeys]) -> None: ...

    @model_validator(mode="after")
    def _delays_agree(self) -> Self:
        both_given = {"initial_delay", "max_delay"} <= self.model_fields_set
        if both_given and self.initial_delay > self.max_delay:
            raise ValueError("has an initial_delay above its max_delay; raise max_delay")
        if "max_delay" not in self.model_fields_set:
            vars(self)["max_delay"] = max(DEFAULT_MAX_DELAY, self.initial_delay)
        return self

    @property
    def max_attempts(self) -> int:
        return self.max_retries + 1 if self.enabled else 1

    def overruled_by(self, other: Policy) -> Self:
        """This policy, with the keys that were given to `other`.

        An `initial_delay` is never cut short by a `max_delay` that is weaker than it.
        """
        given = {key: getattr(other, key) for key in other.model_fields_set}
        merged = self.model_copy(update=given)
        if "initial_delay" in given and "max_delay" not in given:
            weaker = self.max_delay if "max_delay" in self.model_fields_set else DEFAULT_MAX_DELAY
            vars(merged)["max_delay"] = max(weaker, merged.initial_delay)
        return merged

    def retries(self, error: BaseException) -> bool:
        """Whether this kind of error is worth another attempt."""
        if is_cancellation(error) or any(isinstance(e, self.never_retry_on) for e in causes(error)):
            return False
        if (
            self.filter
            and (verdict := _consult("filter", _verdict, self.filter, error)) is not None
        ):
            return bool(verdict)
        return self._accepts(error)

    def _accepts(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup) and not isinstance(error, self.retry_on):
            return all(self._accepts(member) for member in error.exceptions)
        for cause in causes(error):
            if isinstance(cause, Permanent):
                break
            if isinstance(cause, self.retry_on):
                return True
        return is_transient(error)

    def delay(
        self,
        retry: int,
        error: BaseException | None = None,
        *,
        random: Callable[[], float] = random.random,
    ) -> float:
        """Seconds to wait before retry 1, 2, …: jittered, and never above `max_delay`."""
        nominal = self.nominal_delay(retry, error)
        spread = nominal * self.jitter * random()
        asked = retry_after(error) if error is not None else None
        if asked is None or asked <= nominal - spread:
            return nominal - spread
        # Every client was told the same time, so the jitter goes on top of it.
        return min(asked + spread, self.max_delay)

    def nominal_delay(self, retry: int, error: BaseException | None = None) -> float:
        """The delay before jitter."""
        if retry < 1:
            raise ValueError(f"retries are numbered from 1, not {retry}")
        if callable(self.strategy):
            custom = _consult("strategy", _wait, self.strategy, retry, error)
            if custom is not None:
                return min(custom, self.max_delay)
        if self.strategy == "constant" or not self.initial_delay:
            return min(self.initial_delay, self.max_delay)
        try:
            growth = retry if self.strategy == "linear" else self.multiplier ** (retry - 1)
            return min(self.initial_delay * growth, self.max_delay)
        except OverflowError:
            return self.max_delay

    def nominal_delays(self, error: BaseException | None = None) -> Iterator[float]:
        return (self.nominal_delay(retry, error) for retry in range(1, self.max_attempts))


def _verdict(answer: object) -> bool | None:
    if answer is None or isinstance(answer, bool):
        return answer
    raise TypeError


def _wait(answer: object) -> float:
    if isinstance(answer, timedelta):
        answer = answer.total_seconds()
    if isinstance(answer, bool) or not isinstance(answer, int | float):
        raise TypeError
    if not 0 <= answer < math.inf:
        raise ValueError
    return answer


def _consult(
    key: str, check: Callable[[object], float | None], function: Callable[..., Any], *args: object
) -> float | None:
    """Ask a user's function. If it is broken, say so and carry on as if it were not set."""
    problem = "raised an error"
    try:
        answer = function(*args)
        problem = f"returned an unusable {type(answer).__name__}"
        return check(answer)
    except Exception as error:
        if is_cancellation(error):
            raise
        import structlog  # slow to import, and `resilience config` has no other use for it

        structlog.get_logger("resilience").error(
            f"retry.{key}_failed",
            function=getattr(function, "__qualname__", type(function).__name__),
            problem=problem,
            error_type=type(error).__name__,
        )
        return None


@dataclass(frozen=True, slots=True)
class Retry:
    """The decision to try again after `delay` seconds."""

    delay: float


@dataclass(frozen=True, slots=True)
class GiveUp:
    """The decision to stop, and why."""

    reason: Literal[
        "permanent",
        "disabled",
        "max_retries",
        "max_elapsed",
        "aborted_transaction",
        "open_transaction",
        "retry_policy",
    ]


def decide(
    policy: Policy,
    error: BaseException,
    attempt: int,
    elapsed: float,
    random: Callable[[], float] = random.random,
    *,
    min_delay: float = 0,
) -> Retry | GiveUp:
    """What follows when `attempt` (from 1) fails, `elapsed` seconds after the first began."""
    if not policy.retries(error):
        return GiveUp("permanent")
    if not policy.enabled:
        return GiveUp("disabled")
    if attempt > policy.max_retries:
        return GiveUp("max_retries")
    delay = max(policy.delay(attempt, error, random=random), min_delay)
    if policy.max_elapsed is not None and elapsed + delay > policy.max_elapsed:
        return GiveUp("max_elapsed")
    return Retry(delay)
