"""The same job on each system: insert one row, in a transaction, into a table with no constraint.

Each module has `work()`, which a worker process runs, and `connect()`, a context manager for a
client with `start(numbers, text)`, `run(number, text)` and `failed()`.
"""

import os

SLOTS = 20
POOL = 10
TABLE = "CREATE TABLE rows (n int, note text, at timestamptz DEFAULT clock_timestamp())"
INSERT = "INSERT INTO rows (n, note) VALUES (%s, %s)"
BAD_INPUT = -1


def url():
    return os.environ["RESILIENCE_POSTGRES__URL"]


def address():
    return os.environ["RESILIENCE_TEMPORAL__ADDRESS"]


def fault_run():
    return "BENCH_RUNS" in os.environ


def begin(n):
    """The top of every body. In fault runs, a byte in a file counts each run."""
    if fault_run():
        with open(os.environ["BENCH_RUNS"], "ab", buffering=0) as file:  # noqa: PTH123
            file.write(b".")
    if n == BAD_INPUT:
        raise ValueError("bad input")


def hold():
    """Seconds that a body stays in its transaction."""
    return 0.05 if fault_run() else 0
