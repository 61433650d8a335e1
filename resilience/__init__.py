"""Temporal and PostgreSQL jobs that ride out infrastructure faults."""

from typing import TYPE_CHECKING

from resilience.lazy import lazy_names

if TYPE_CHECKING:
    from resilience.errors import (
        LockLost,
        LockTimeout,
        Permanent,
        SettingsError,
        SetupError,
        Transient,
    )
    from resilience.policy.faults import is_transient
    from resilience.policy.policy import Policy
    from resilience.postgres.advisory import advisory_lock
    from resilience.postgres.database import AsyncDatabase, Database
    from resilience.retry.decorator import resilient
    from resilience.settings import configure
    from resilience.worker.plugin import ResiliencePlugin
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "errors": "LockLost LockTimeout Permanent SettingsError SetupError Transient",
            "policy.faults": "is_transient",
            "policy.policy": "Policy",
            "postgres.advisory": "advisory_lock",
            "postgres.database": "AsyncDatabase Database",
            "worker.plugin": "ResiliencePlugin",
            "retry.decorator": "resilient",
            "settings": "configure",
        },
    )

__all__ = [
    "AsyncDatabase",
    "Database",
    "LockLost",
    "LockTimeout",
    "Permanent",
    "Policy",
    "ResiliencePlugin",
    "SettingsError",
    "SetupError",
    "Transient",
    "advisory_lock",
    "configure",
    "is_transient",
    "resilient",
]
