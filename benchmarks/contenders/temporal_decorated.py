"""The plain Temporal activity, with `@resilient` and the plugin added and nothing else changed."""

from benchmarks.contenders import temporal
from benchmarks.contenders.on_temporal import connect
from resilience import ResiliencePlugin, resilient

__all__ = ["connect", "work"]


async def work():
    await temporal.work(resilient, [ResiliencePlugin()])
