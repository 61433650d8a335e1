"""How long the quick commands take."""

import subprocess
import sys
from pathlib import Path
from time import perf_counter

from benchmarks.report import spread


def seconds(argument):
    started = perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("resilience"), argument], check=True, capture_output=True
    )
    return perf_counter() - started


print("\nCommands: seconds, median (range) of 9 rounds")
for argument in ("--help", "config"):
    print(f"  {argument:26} {spread([seconds(argument) for _ in range(9)])}")
