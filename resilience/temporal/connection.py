"""Which Temporal to connect to, and how."""

from typing import Any

from temporalio.envconfig import ClientConfig

from resilience import settings
from resilience.errors import SettingsError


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
