"""The retry settings of one decorated function."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, ClassVar

from pydantic import ValidationError

from resilience import settings
from resilience._internal.contexts import context_manager
from resilience.attempts.templates import KeyTemplate
from resilience.errors import SettingsError
from resilience.policy.policy import Policy
from resilience.policy.values import explain

_IMPORTED_KEYS = {"strategy", "filter", "retry_on", "never_retry_on", "on_give_up"}


class RetryConfig:
    """A decorator's name and arguments, which the settings turn into a policy."""

    instant: ClassVar[bool] = False
    """Whether backoffs are skipped, for tests."""

    def __init__(self, name: str | None, keys: Mapping[str, Any], function_name: str) -> None:
        self._name = name
        self._function_name = function_name
        self._keys = keys
        self._arguments: Policy | None = None
        self._cached: tuple[object, str, Policy] | None = None
        self._templates: tuple[object, list[tuple[str, KeyTemplate | None]]] = None, []
        self.activity_name: Callable[[], str | None] = lambda: None
        # "module:function" may name something further down the module that is being imported.
        self._check({key: value for key, value in keys.items() if key not in _IMPORTED_KEYS})

    @property
    def name(self) -> str:
        return self._name or self.activity_name() or self._function_name

    def policy(self) -> Policy:
        """The policy as the settings now stand. Raises `SettingsError` if they are wrong."""
        current, name, cached = settings.current(), self.name, self._cached
        if cached is None or cached[:2] != (current, name):
            self._arguments = self._arguments or self._check(self._keys)
            cached = self._cached = current, name, current.retry.for_job(name, self._arguments)
            self._templates = None, []
        return cached[2]

    def templates(self, parameter: str | None) -> list[tuple[str, KeyTemplate | None]]:
        """Each resource that it uses, with the template of its key. `parameter` names the input."""
        uses = self.policy().uses
        if self._templates[0] is not uses:
            try:
                pairs = [use.partition(":")[::2] for use in uses]
                made = [
                    (name, KeyTemplate(key, parameter, "uses") if key else None)
                    for name, key in pairs
                ]
            except ValueError as error:
                raise self.refusal(error) from None
            for name, _ in made:
                settings.current().resource(name)
            self._templates = uses, made
        return self._templates[1]

    def refusal(self, problem: object) -> SettingsError:
        return SettingsError(f"the settings of {self.name}: {problem}")

    def _check(self, keys: Mapping[str, Any]) -> Policy:
        try:
            return Policy.model_validate(dict(keys))
        except ValidationError as error:
            path, words = explain(error.errors()[0])
            where = f"the decorator on {self._function_name}:"
            raise SettingsError(" ".join([where, *path, words])) from None


@context_manager
def instant_retries() -> Generator[None]:
    """Skip every backoff in this process. Attempts, limits and log events stay as they are."""
    before, RetryConfig.instant = RetryConfig.instant, True
    try:
        yield
    finally:
        RetryConfig.instant = before
