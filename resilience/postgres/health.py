"""Finds out whether `[postgres] url` is in an outage, and tells its circuit breaker."""

import threading
import time
from contextlib import closing, suppress
from math import inf

from psycopg import Error

from resilience._internal.sync_bridge import pause, run_blocking
from resilience.attempts.breaker import CircuitBreaker
from resilience.policy.faults import is_transient, sqlstate
from resilience.postgres.connecting import Server, ServerFull, is_read_only
from resilience.telemetry import log, metrics
from resilience.telemetry.redaction import Redacted

PROBE_EVERY = 0.2
_CONTENTION = ("40001", "40P01", "55P03")


class HealthMonitor:
    """Probes from a thread when an attempt has failed, and then for as long as the server is down."""

    def __init__(self, breaker: CircuitBreaker) -> None:
        self._server = Server()
        self._breaker = breaker
        self._closed = False
        self._asked = self._answered = -inf
        self._probing = False
        self._mutex = threading.Lock()

    def close(self) -> None:
        self._closed = True

    async def probe(self, error: Exception, is_async: bool) -> None:
        """Return when the breaker knows whether `error` came from an outage."""
        if sqlstate(error) in _CONTENTION:
            return
        with self._mutex:
            self._asked = asked = time.monotonic()
            if not self._probing:
                self._probing = True
                threading.Thread(target=self._keep_probing, name="health", daemon=True).start()
        while self._breaker.down_since is None and self._answered < asked and self._probing:
            await pause(0.01, is_async=is_async)

    def _keep_probing(self) -> None:
        while True:
            began = time.monotonic()
            with suppress(Exception):  # such as a broken log stream; callers are waiting for us
                self._record(run_blocking(self._find_problem()))
            with self._mutex:
                self._answered = began
                needed = self._breaker.down_since is not None or self._asked > began
                self._probing = needed and not self._closed
                if not self._probing:
                    return
            time.sleep(PROBE_EVERY)

    def _record(self, problem: str | None) -> None:
        metrics.outage.value = int(problem is not None)
        if problem and self._breaker.record_failure():
            log.warning("outage.started", error=problem)
        elif not problem and (duration := self._breaker.record_success()) is not None:
            metrics.outage_duration.record(duration)
            log.info("outage.ended", duration=round(duration, 3))

    async def _find_problem(self) -> str | None:
        """None if a writable server answers, even if it refuses the login or is full."""
        try:
            with closing(await self._server.connect(is_async=False)) as session:
                return "the server is read-only" if await is_read_only(session) else None
        except ServerFull:
            return None
        except Error as error:
            return Redacted.of(error).message if is_transient(error) else None
