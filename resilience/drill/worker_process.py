"""A worker in a process of its own, to kill, freeze and listen to."""

import asyncio
import json
import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

from resilience._internal.credentials import hide_secrets
from resilience.devserver.process import TetheredProcess
from resilience.errors import SetupError

type Event = dict[str, Any]

START_TIMEOUT = 90.0


class WorkerProcess:
    """A worker's command, run in the current folder. It dies with its owner."""

    def __init__(
        self, command: list[str], environment: dict[str, str], on_event: Callable[[Event], None]
    ) -> None:
        self.environment = environment
        """For its next start."""
        self.events: list[Event] = []
        """What it has logged in all its lives. A line that isn't JSON is `{"event": line}`."""
        self._command, self._on_event = command, on_event
        self._process: TetheredProcess | None = None

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.alive

    async def start(self) -> None:
        """Return once it works, or raise SetupError with its last words."""
        if self.alive:
            return
        earlier = len(self.events)
        read_end, write_end = os.pipe()
        with os.fdopen(write_end, "wb") as log:
            self._process = TetheredProcess(
                self._command,
                signal.SIGKILL,
                cwd=Path.cwd(),
                env=self.environment,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
        self._reader = Thread(target=self._read, args=[read_end], daemon=True)
        self._reader.start()
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await self.logs("worker.started", since=earlier)
        except TimeoutError:
            raise SetupError(f"the worker did not start in {START_TIMEOUT:.0f} s") from None

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        if self._process:
            self._process.wait()
            self._reader.join(1)

    async def stop(self) -> None:
        """Shut it down as a deploy would."""
        self._signal(signal.SIGTERM)
        while self.alive:
            await asyncio.sleep(0.02)

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    async def logs(self, event: str, *, since: int = 0, **fields: object) -> Event:
        """Wait until `events[since:]` has this event."""
        wanted = {"event": event, **fields}.items()
        while True:
            if exited := not self.alive:
                self._reader.join(1)
            for entry in self.events[since:]:
                if wanted <= entry.items():
                    return entry
            if exited:
                last_words = (str(entry["event"]) for entry in self.events[since:][-3:])
                raise SetupError("\n".join(["the worker has exited:", *last_words]))
            await asyncio.sleep(0.02)

    def _signal(self, number: signal.Signals) -> None:
        if self._process and self._process.alive:
            os.killpg(self._process.pid, number)  # it leads a group, with any children of its jobs

    def _read(self, pipe: int) -> None:
        with os.fdopen(pipe, encoding="utf-8", errors="replace") as log:
            for line in filter(str.strip, log):
                self.events.append(event := _parse(line))
                self._on_event(event)


def _parse(line: str) -> Event:
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict) and "event" in event:
            return event
    return {"event": hide_secrets(line.rstrip())}
