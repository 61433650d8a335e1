"""What a map stores in Temporal. As in `messages`, fields are only ever added."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from resilience.jobs.messages import Lineage
from resilience.jobs.status import Failure

MAP = "resilience.map"
SHARD = "resilience.shard"
BATCH = "resilience.batch"
START_SHARDS = "resilience.wake"
CANCEL_SHARDS = "resilience.dismiss"
START_SHARD = "resilience.go"
REPORT = "resilience.report"
SHARD_PROGRESS = "resilience.tally"
STATE_MEMO = "resilience.map"

MAX_SHARDS_PER_PLACE = 4
"""Shards that have only slow items left may run up to this many times the parallelism."""
MAX_ITEMS = 250
"""In a shard. Its history stays within Temporal's 50 MB even if escaping doubles every result."""
MAX_BRIEF_ITEMS = 1000
"""The same, if the job returns nothing or a number. Each shard costs about 20 writes in Temporal."""
MAX_RESULT = 2**16
_REFUSED = '{"resilience.refused":'

type Item = tuple[int, str]
"""Its index, and its input as JSON."""


@dataclass(frozen=True)
class Manifest:
    """The input of a map's workflow."""

    job: str
    lineage: Lineage
    prefix: str
    """Of its shards' ids."""
    shards: int
    total: int
    digest: str
    parallelism: int


@dataclass(frozen=True)
class StartShard:
    """The signal that tells a stored shard to run."""

    map_id: str
    number: int
    job: str
    lineage: Lineage


@dataclass(frozen=True)
class Batch:
    """The request for a shard's activity."""

    go: StartShard
    done: list[int] = field(default_factory=list)
    one_by_one: bool = False


@dataclass(frozen=True)
class Report:
    """What a shard's activity tells its workflow."""

    results: dict[int, str] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    all_begun: bool = False
    """Only slow and retrying items are left, so another shard can begin."""
    alone: int | None = None
    """The item that is about to run by itself, and is to blame if the worker dies."""
    inputs: dict[int, str] = field(default_factory=dict)
    """Items with their generated defaults filled in, stored before they run."""
    problem: str = ""
    """What items are waiting for."""


@dataclass(frozen=True)
class ShardProgress:
    """How one shard stands."""

    number: int
    succeeded: int = 0
    failed: int = 0
    all_begun: bool = False
    ended: bool = False
    problem: str = ""


@dataclass
class MapState:
    """What a map's workflow keeps when it continues as new."""

    woken: int = 0
    succeeded: int = 0
    failed: int = 0
    active: dict[int, ShardProgress] = field(default_factory=dict)
    cancelled: bool = False


@dataclass(frozen=True)
class Shards:
    """Some of a map's shards, to start or to cancel."""

    map_id: str
    manifest: Manifest
    numbers: list[int]
    woken: bool


def join(items: Iterable[Item]) -> str:
    """A JSON array with an item on each line, which can be split again without parsing it."""
    lines = (f"[{index},{text}]".replace("\n", " ") for index, text in items)
    return "[" + ",\n".join(lines) + "]"


def split(shard: str) -> Iterator[Item]:
    for line in shard[1:-1].split(",\n"):
        index, _, text = line[1:-1].partition(",")
        yield int(index), text


def refused(reason: str) -> str:
    """Stands in for an item that could not be sent, so that it fails alone."""
    return _REFUSED + json.dumps(reason) + "}"


def refusal_in(text: str) -> str | None:
    return str(json.loads(text[len(_REFUSED) : -1])) if text.startswith(_REFUSED) else None
