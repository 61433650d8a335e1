"""Run every benchmark, or those named: `jobs`, or some of its cases, as `jobs,bulk,latency`."""

import subprocess
import sys
import time

ALL = [
    "decorator",
    "background",
    "postgres",
    "orms",
    "http",
    "commands",
    "schedules",
    "jobs",
    "enqueued",
    "paths",
    "scale",
    "outage",
    "resources",
]

for name in sys.argv[1:] or ALL:
    module, *cases = name.split(",")
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *cases], check=True)
    print(f"\n({module} took {time.monotonic() - began:.0f} s)", flush=True)
