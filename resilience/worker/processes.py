"""`worker --processes N`: a Python process uses one core."""

import os
import signal
import subprocess
import sys
import threading

from resilience import settings
from resilience.telemetry import log

REFUSED = 2


def supervise(count: int) -> int:
    """Run workers until told to stop. One that dies is replaced, unless its settings were refused."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    workers = [_start(index) for index in range(count)]
    while not stop.wait(0.5) and REFUSED not in (worker.poll() for worker in workers):
        for index, worker in enumerate(workers):
            if worker.returncode not in (None, REFUSED):
                log.error("worker.replaced", exit_code=worker.returncode)
                workers[index] = _start(index)
    for worker in workers:
        worker.terminate()
    return max(0 if (code := worker.wait()) == -signal.SIGTERM else abs(code) for worker in workers)


def _start(index: int) -> subprocess.Popen[bytes]:
    environment = dict(os.environ)
    if port := settings.current().worker.health_port:
        environment["RESILIENCE_WORKER__HEALTH_PORT"] = str(port + index)
    return subprocess.Popen([sys.executable, "-m", "resilience", "worker"], env=environment)
