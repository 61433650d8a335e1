"""Which Temporal to connect to, and how."""

import os
from typing import Any

from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from resilience import settings
from resilience.errors import SettingsError

_runtimes: dict[int, Runtime] = {}  # by process id


def connect_options() -> dict[str, Any]:
    """Arguments for `Client.connect`: `[temporal]`, over the SDK's own variables and profiles."""
    current = settings.current()
    options: dict[str, Any] = {}
    if not current.temporal_is_local:  # a cluster's key and namespace are no use to a dev server
        try:
            options.update(ClientConfig.load_client_connect_config())
        except RuntimeError as error:
            raise SettingsError(f"Temporal's own configuration is wrong: {error}") from None
    for option, key in (("target_host", "address"), ("namespace", "namespace")):
        if option not in options or key in current.temporal.model_fields_set:
            options[option] = getattr(current.temporal, key)
    return options


def runtime() -> Runtime:
    """The SDK's default runtime. Its threads don't survive a fork, so a child gets a new one."""
    if (pid := os.getpid()) not in _runtimes:
        _runtimes[pid] = Runtime(telemetry=TelemetryConfig()) if _runtimes else Runtime.default()
    return _runtimes[pid]


def is_not_found(error: BaseException) -> bool:
    if not isinstance(error, RPCError):
        return False
    if error.status == RPCStatusCode.INVALID_ARGUMENT:  # no workflow can have such an id
        return "WorkflowId length exceeds limit" in str(error)
    return error.status == RPCStatusCode.NOT_FOUND and not str(error).startswith("Namespace")
