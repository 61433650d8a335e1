"""The one watch, for each process, on whether `[postgres] url` is in an outage."""

import os
import threading
import time
from contextlib import closing, suppress
from math import inf

from psycopg import Error

from resilience._internal.sync_bridge import pause, run_blocking
from resilience.policy.faults import is_transient
from resilience.postgres.connecting import Server, ServerFull, is_read_only
from resilience.telemetry import log, metrics
from resilience.telemetry.redaction import Redacted

PROBE_EVERY = 0.2


class Watch:
    """Probes when asked, and then for as long as the database is down. Times are monotonic."""

    def __init__(self, url: str) -> None:
        self._server = Server()
        self.url = url
        self.down_since: float | None = None
        self.up_since = -inf
        self.made = time.monotonic()
        self.retired = False
        self._asked = self._answered = -inf
        self._probing = False
        self._mutex = threading.Lock()

    async def look(self, *, is_async: bool) -> None:
        """Return when `down_since` is up to date."""
        with self._mutex:
            self._asked = asked = time.monotonic()
            if not self._probing:
                self._probing = True
                threading.Thread(target=self._probe_on, name="outage-watch", daemon=True).start()
        while self.down_since is None and self._answered < asked and self._probing:
            await pause(0.01, is_async=is_async)

    def _probe_on(self) -> None:
        while True:
            began = time.monotonic()
            with suppress(Exception):  # such as a broken log stream; callers are waiting for us
                self._record(run_blocking(_why_down(self._server)))
            with self._mutex:
                self._answered = began
                needed = self.down_since is not None or self._asked > began
                self._probing = needed and not self.retired
                if not self._probing:
                    return
            time.sleep(PROBE_EVERY)

    def _record(self, problem: str | None) -> None:
        now = time.monotonic()
        metrics.outage.value = int(problem is not None)
        if problem and self.down_since is None:
            self.down_since = now
            log.warning("outage.started", error=problem)
        elif not problem and self.down_since is not None:
            duration, self.up_since, self.down_since = now - self.down_since, now, None
            metrics.outage_duration.record(duration)
            log.info("outage.ended", duration=round(duration, 3))


async def _why_down(server: Server) -> str | None:
    """None if a writable server answers, even if only to turn us away."""
    try:
        with closing(await server.connect(is_async=False)) as session:
            return "the server is read-only" if await is_read_only(session) else None
    except ServerFull:  # the connections that pools already have still work
        return None
    except Error as error:
        return Redacted.of(error).message if is_transient(error) else None


_watches: dict[int, Watch] = {}  # by process id, since a thread does not survive a fork
_making = threading.Lock()


def watch_on(url: str) -> Watch:
    with _making:
        watch = _watches.get(os.getpid())
        if watch is None or watch.url != url:
            if watch:
                watch.retired = True
            watch = _watches[os.getpid()] = Watch(url)
        return watch
