"""What went wrong in a run."""

import re
from statistics import median
from typing import Any

from chaos.cluster import CONCURRENCY, HERE, RATE, Cluster

ROOM = {
    "megabytes": 30,
    "pooled_threads": 15,
    "other_threads": 5,
    "tasks": 150,
    "sockets_and_files": 25,
}
"""How far a late median may be above an early one. The load itself moves them about this much."""


def violations(cluster: Cluster) -> list[str]:
    with cluster.connect() as connection, connection.cursor().copy("COPY calls FROM STDIN") as copy:
        for call in cluster.provider.calls:
            copy.write_row(call)
    text = (HERE / "invariants.sql").read_text().format(rate=RATE, concurrency=CONCURRENCY)
    invariants = re.findall(r"-- (.*)\n([^;]*);", text)
    return [
        f"{what}: {len(rows)}, such as {rows[:3]}"
        for what, query in invariants
        if (rows := cluster.sql(query))
    ]


def vitals(events: list[dict[str, Any]]) -> dict[str, tuple[float, float]]:
    """Each one's median in the second quarter of the run, when all is warm, and in the last."""
    samples = [event for event in events if event["event"] == "vitals"]
    quarter = max(len(samples) // 4, 1)
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {name: (median(s[name] for s in early), median(s[name] for s in late)) for name in ROOM}


def growth(measured: dict[str, tuple[float, float]]) -> list[str]:
    return [
        f"{name} grew from {a} to {b}" for name, (a, b) in measured.items() if b > a + ROOM[name]
    ]
