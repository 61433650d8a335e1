"""What `@resilient` knows about one function."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from pydantic import ValidationError

from resilience import settings
from resilience.errors import SettingsError
from resilience.policy.policy import Policy
from resilience.policy.values import explain

# Where `@activity.defn` leaves its mark. It is private to the SDK, so a test pins it.
ACTIVITY = "__temporal_activity_definition"
_CONFIG = "__resilience_guard__"
_IMPORTED_KEYS = {"strategy", "filter", "retry_on", "never_retry_on"}


class RetryConfig:
    instant: ClassVar[bool] = False
    """Whether backoffs are skipped, for tests."""

    def __init__(self, name: str | None, keys: Mapping[str, Any], function_name: str) -> None:
        self._name = name
        self._function_name = function_name
        self._keys = keys
        self.needs_database = False
        """Whether it has failed on the database, so that its attempts wait out an outage."""
        self._arguments: Policy | None = None
        self._attributes: dict[str, Any] = {}
        # "module:function" may name something further down the module that is being imported.
        self._check({key: value for key, value in keys.items() if key not in _IMPORTED_KEYS})

    def attach(self, wrapper: Callable[..., Any]) -> None:
        self._attributes = vars(wrapper)
        self._attributes[_CONFIG] = self

    @staticmethod
    def of(function: object) -> "RetryConfig | None":
        return getattr(function, _CONFIG, None)

    @property
    def name(self) -> str:
        activity_name = getattr(self._attributes.get(ACTIVITY), "name", None)
        return self._name or activity_name or self._function_name

    def policy(self) -> Policy:
        """The policy as the settings now stand. Raises `SettingsError` if they are wrong."""
        if self._arguments is None:
            self._arguments = self._check(self._keys)
        return settings.current().retry.for_job(self.name, self._arguments)

    def _check(self, keys: Mapping[str, Any]) -> Policy:
        try:
            return Policy.model_validate(dict(keys))
        except ValidationError as error:
            path, words = explain(error.errors()[0])
            where = f"the decorator on {self._function_name}:"
            raise SettingsError(" ".join([where, *path, words])) from None
