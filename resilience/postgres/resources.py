"""The resources of this process, which its workers and its plain calls share."""

import os
from functools import lru_cache

from resilience import settings
from resilience.attempts.resources import Resources
lazy from resilience.postgres.limits import SharedLimits  # only a limit needs psycopg


def current_resources() -> Resources:
    return _resources_under(settings.current())


@lru_cache(maxsize=1)
def _resources_under(current: settings.Settings) -> Resources:
    if not any(table.has_limits for table in current.resources.named.values()):
        return Resources(current, None)
    return Resources(current, SharedLimits())


if hasattr(os, "register_at_fork"):  # a child has none of our threads, and must not use our socket
    os.register_at_fork(after_in_child=_resources_under.cache_clear)
