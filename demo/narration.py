"""Tells what the demo does, on the timeline that also shows its worker's log."""

import asyncio
import sys
from collections.abc import Callable

from resilience.drill import Timeline

timeline = Timeline(sys.stdout)


def say(text: str, *, fault: bool = False) -> None:
    timeline.add("fault" if fault else "step", text)


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)
