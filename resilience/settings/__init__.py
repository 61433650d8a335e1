"""Settings: the tables, their sources, and the one copy that a process uses."""

from collections.abc import Mapping
from typing import Any

from resilience.settings.layered import Settings
from resilience.settings.sources import Layer, local_layer, read_layers

__all__ = ["Settings", "configure", "current", "read_again", "use_local_stack"]

_configured: dict[str, Any] = {}
_local: list[Layer] = []
loaded: Settings | None = None
"""What `current` returns, or None if it has to read them first."""


def current() -> Settings:
    """The settings, read on first use."""
    global loaded
    if loaded is None:
        loaded = _read(_configured)
    return loaded


def read_again() -> Settings:
    """The settings as their sources stand now. Those that the process uses don't change."""
    return _read(_configured)


def configure(**tables: Mapping[str, Any]) -> None:
    """Set tables from code, over every other source: `configure(retry={"max_retries": 3})`.

    A table replaces what an earlier call gave for it, so `retry={}` takes that back. The other
    sources are read afresh. A wrong key raises `SettingsError` here, and changes nothing.
    """
    global _configured, loaded
    configured = _configured | tables
    settings = _read(configured)
    settings.check(tables)
    _configured, loaded = configured, settings


def use_local_stack(addresses: dict[str, Any]) -> None:
    """Point this process at its own servers, whatever any source says, now or later."""
    global loaded
    _local[:] = [local_layer(addresses)]
    loaded = None


def _read(configured: dict[str, Any]) -> Settings:
    return Settings([*read_layers(), Layer("configure()", configured), *_local])
