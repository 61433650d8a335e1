"""Starts no more CPU-bound work than the process can run.

The event loop carries every task to and from Temporal. When it runs late, fewer bodies are started of
the jobs that are using the CPU. Jobs that only wait are not held back.
"""

import asyncio
import os
import sys
import threading
import time
import types
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from math import inf
from typing import Any

from resilience.attempts.admission import FairQueue

CPU = "the worker's CPU"
INTERVAL = 0.025
MAX_LAG = 0.05
RAISE_AFTER = 0.5
"""How long the loop must keep up before a job that uses the CPU gets one more place."""
FIRST_LIMIT = 4
MAX_STANDSTILL, MAX_LONG = 2.0, 8
"""Behind long bodies, another may start after this many seconds, while fewer than this many run."""
SHORT_SWITCH_INTERVAL = 0.0005


class Meter:
    """The time that one body has kept its thread busy, or the event loop from other work."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counted = 0.0
        self._seconds = 0.0
        self._running: tuple[int, float] | None = None

    def read(self) -> float:
        running = self._running
        return time.clock_gettime(running[0]) - running[1] if running else self._seconds

    def call(self, function: Callable[[], Any]) -> Any:
        began = time.thread_time()
        if clock_of := getattr(time, "pthread_getcpuclockid", None):  # macOS has none
            self._running = clock_of(threading.get_ident()), began
        try:
            return function()
        finally:
            self._seconds, self._running = time.thread_time() - began, None

    @types.coroutine
    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await `coroutine`, timing each of its steps."""
        step, value = coroutine.send, None
        while True:
            began = time.perf_counter()
            try:
                awaited = step(value)
            except StopIteration as finished:
                return finished.value
            finally:
                self._seconds += time.perf_counter() - began
            try:
                step, value = coroutine.send, (yield awaited)
            except BaseException as error:
                step, value = coroutine.throw, error


@dataclass(frozen=True)
class Reading:
    """How the process did over one interval."""

    at: float
    lag: float
    """How late the event loop ran, or 0 if it kept up."""
    may_raise: bool
    """Whether it has kept up for a while, with a core to spare."""


class JobLimit(FairQueue):
    """One job's limit. It doubles while the job only waits, and halves when it makes the loop late."""

    def __init__(self) -> None:
        super().__init__(FIRST_LIMIT, CPU)
        self._blamed = Reading(-inf, 0, False)

    def adjust(self, reading: Reading, *, uses_cpu: bool) -> None:
        since_blamed = reading.at - self._blamed.at
        if uses_cpu and reading.lag:
            self._blamed = reading
            self.limit = min(self.limit, self.running) // 2
        elif since_blamed < self._blamed.lag / 5:
            return  # even one body blocks the loop, so the loop gets some time to itself
        elif not uses_cpu and since_blamed > self._blamed.lag:
            self.limit = max(FIRST_LIMIT, 2 * min(self.limit, self.running))
        elif not self.limit or (self.running >= self.limit and reading.may_raise):
            self.limit += 1
        is_stuck = self.seconds_at_a_standstill() > MAX_STANDSTILL and self.running < MAX_LONG
        if is_stuck and reading.lag < 1:
            self.limit = max(self.limit, self.running + 1)
        self.admit()


class LoadLimiter:
    """Measures the event loop's lag and each job's use of the CPU, and adjusts the jobs' limits."""

    def __init__(self) -> None:
        self.stalled = 0.0
        """The seconds that the event loop has been blocked so far."""
        self.limits = defaultdict[str, JobLimit](JobLimit)
        self._meters: set[Meter] = set()
        self._used = defaultdict[str, float](float)
        self._changed_at = 0.0
        self._switch_interval: float | None = None
        self._last: tuple[float, float] | None = None

    def start(self, meter: Meter) -> None:
        self._meters.add(meter)
        if self._last is None:
            self._schedule()

    def stop(self, meter: Meter) -> None:
        self._count(meter)
        self._meters.discard(meter)

    def _count(self, meter: Meter) -> None:
        total = meter.read()
        self._used[meter.name] += total - meter.counted
        meter.counted = total

    def _share_the_gil(self, is_late: bool) -> None:
        """Jobs that waited and then all turn to the CPU can't be taken back, so switch threads sooner.

        After each system call, the event loop waits one switch interval for every busy thread.
        """
        if is_late and len(self._meters) > FIRST_LIMIT and self._switch_interval is None:
            self._switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(min(self._switch_interval, SHORT_SWITCH_INTERVAL))
        elif len(self._meters) <= 1 and self._switch_interval is not None:
            sys.setswitchinterval(self._switch_interval)
            self._switch_interval = None

    def _schedule(self) -> None:
        self._last = time.monotonic(), time.process_time()
        asyncio.get_running_loop().call_later(INTERVAL, self._adjust)

    def _adjust(self) -> None:
        assert self._last
        now = time.monotonic()
        interval, cpu = now - self._last[0], time.process_time() - self._last[1]
        lag = interval - INTERVAL if interval - INTERVAL > MAX_LAG else 0
        self.stalled += lag
        for meter in self._meters:
            self._count(meter)
        used, self._used = self._used, defaultdict(float)
        large_share = max(cpu, interval / 5) / (2 * len(used) or 1)
        may_raise = now - self._changed_at > RAISE_AFTER
        if lag or may_raise:
            self._changed_at = now
        may_raise &= cpu < 0.9 * max(os.cpu_count() or 0, 2) * interval
        for name, limit in self.limits.items():
            limit.adjust(Reading(now, lag, may_raise), uses_cpu=used[name] >= large_share)
        self._share_the_gil(lag > 0)
        self._last = None
        if self._meters or any(q.running or not q.limit for q in self.limits.values()):
            self._schedule()
