"""Which Temporal to connect to, and how."""

import os
from collections.abc import Awaitable, Generator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from temporalio.client import Plugin
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from resilience import settings
from resilience._internal.credentials import hide_secrets
from resilience.errors import SettingsError
from resilience.policy.values import load

PLUGIN_NAME = "resilience"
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


def plugins() -> list[Any]:
    """Those that `[temporal] plugins` names."""
    return _load_plugins(settings.current())


def client_plugins() -> list[Any]:
    """A worker gets these from its client."""
    return [plugin for plugin in plugins() if isinstance(plugin, Plugin)]


@lru_cache(maxsize=1)
def _load_plugins(current: settings.Settings) -> list[Any]:
    found = []
    for reference in current.temporal.plugins:
        try:
            plugin = load(reference)
            plugin = plugin() if callable(plugin) else plugin
        except (ValueError, TypeError) as error:
            raise current.refuse(("temporal", "plugins"), hide_secrets(str(error))) from None
        if not (isinstance(plugin, Plugin) or hasattr(plugin, "configure_worker")):
            problem = f"names {reference!r}, which is not a plugin of Temporal's, nor makes one"
            raise current.refuse(("temporal", "plugins"), problem)
        if plugin.name() != PLUGIN_NAME:  # which we add ourselves, where it is needed
            found.append(plugin)
    return found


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


@contextmanager
def suppress_not_found() -> Generator[None]:
    """End the block quietly if Temporal does not have what a call in it names."""
    try:
        yield
    except RPCError as error:
        if not is_not_found(error):
            raise


async def if_found[T](call: Awaitable[T]) -> T | None:
    """The answer to a call, or None if Temporal does not have what it names."""
    with suppress_not_found():
        return await call
    return None
