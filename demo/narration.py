"""Tells what the demo does, and what its worker logs, as it happens."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Self

from rich.console import Console

from resilience.testing import LocalStack

_console = Console(highlight=False, markup=False, soft_wrap=True)
_started = time.monotonic()
_SHOWN = ("job", "workflow_id", "attempt", "delay", "lock", "duration", "error")


def say(text: str, *, fault: bool = False, style: str = "bold") -> None:
    _console.print(f"{time.monotonic() - _started:5.1f}s  {text}", style="red" if fault else style)


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


class WatchedWorker:
    """`resilience worker`, as a process of its own."""

    def __init__(self, stack: LocalStack) -> None:
        self._stack = stack
        self._events: list[dict[str, Any]] = []

    async def __aenter__(self) -> Self:
        servers = {
            "RESILIENCE_POSTGRES__URL": self._stack.postgres.url,
            "RESILIENCE_TEMPORAL__ADDRESS": self._stack.temporal.address,
        }
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "resilience", "worker"),
            env=os.environ | servers,
            stderr=asyncio.subprocess.PIPE,
        )
        self._reading = asyncio.create_task(self._read())
        await self.logs("worker.started")
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._process.returncode is None:
            self._process.terminate()
        await self._reading
        await self._process.wait()

    async def logs(self, event: str, **fields: object) -> None:
        """Wait for the worker to log this."""
        wanted = {"event": event, **fields}.items()
        await until(lambda: self._reading.done() or any(wanted <= e.items() for e in self._events))
        if self._reading.done():
            raise SystemExit("The worker has exited")

    async def _read(self) -> None:
        assert self._process.stderr
        async for line in self._process.stderr:
            entry = json.loads(line) if line.startswith(b"{") else {"event": line.decode().rstrip()}
            self._events.append(entry)
            fields = " ".join(f"{key}={str(entry[key])[:50]}" for key in _SHOWN if key in entry)
            style = "green" if entry.get("level") == "info" else "yellow"
            say(f"  {entry['event']} {fields}", style=style)
