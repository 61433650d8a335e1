"""The tables of `settings.toml`."""

import re
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, SecretStr

from resilience._internal.durations import Duration, seconds
from resilience.policy.policy import Policy
from resilience.policy.values import Listed, Number, Table, Text
from resilience.settings.postgres_url import for_libpq
from resilience.settings.schedule_tables import SchedulesTable, UnitsTable

Count = Annotated[int, Field(ge=1), Number]


def fold(name: str) -> str:
    """A name as the environment can spell it, so that `SEND_MAIL` finds `send-mail`."""
    return re.sub(r"\W", "_", name.lower())


class RetryTable(Policy):
    """`[retry]`."""

    jobs: dict[str, Policy] = Field(default_factory=dict)

    def for_job(self, name: str, arguments: Policy) -> Policy:
        """`[retry]`, then the decorator's arguments, then `[retry.jobs.NAME]`."""
        policy = self.overruled_by(arguments)
        for key, table in self.jobs.items():
            if fold(key) == fold(name):
                policy = policy.overruled_by(table)
        return policy if self.enabled else policy.model_copy(update={"enabled": False})


def _connection_string(url: SecretStr) -> SecretStr:
    return SecretStr(for_libpq(url.get_secret_value()))


def _address(address: str) -> str:
    if not re.fullmatch(r"[^\s/@]+:[0-9]{1,5}", address):
        raise ValueError('should be a host and port, such as "localhost:7233"')
    return address


class PostgresTable(Table):
    """`[postgres]`."""

    url: Annotated[SecretStr, AfterValidator(_connection_string)] | None = None
    """A libpq or SQLAlchemy URL, or a connection string. It is treated as a secret."""
    outage_wait: Duration = 600.0
    """How long jobs wait for the database when it is down. 0 turns the wait off."""
    pool_size: Count = 10
    """How many connections are opened for work. As many again may be opened for locks."""
    pool_timeout: Duration = 30.0
    """How long a call waits for a free connection."""
    receipt_retention: Annotated[Duration, Field(gt=0)] = 35 * 86400.0
    """How long committed work is remembered, and so for how long `retry` is possible."""
    session_pooler: bool = False
    """Set this if the pooler in front of the database is in session mode, where locks are safe."""
    sessionmaker: Text | None = None
    """"module:name" of your own SQLAlchemy session factory or engine, from which `db` is made."""


def _rate(text: object) -> object:
    """Calls a second."""
    count, slash, period = re.sub(r"(?i)\s+per\s+", "/", str(text)).partition("/")
    with suppress(ValueError, ZeroDivisionError):
        length = seconds(period if re.match(r"\s*[\d.]", period) else f"1{period.strip()}")
        if slash and period.strip() and 0 < (rate := float(count) / length) <= 1_000_000:
            return rate
    raise ValueError('should look like "5/s", "100/m" or "1000/h"')


Rate = Annotated[float, BeforeValidator(_rate)]


class ResourceTable(Table):
    """`[resources.NAME]`."""

    rate: Rate | None = None
    """The most attempts in a period, over all workers: "5/s", "100/m" or "1000/h"."""
    concurrency: Annotated[Count, Field(le=10_000)] | None = None
    """The most attempts at once, over all workers."""
    outage_wait: Duration = 600.0
    """How long work waits for the resource when it is down or refuses calls."""

    @property
    def has_limits(self) -> bool:
        return bool(self.rate or self.concurrency)


class ResourcesTable(Table):
    """`[resources]`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, ResourceTable]

    @property
    def named(self) -> dict[str, ResourceTable]:
        return self.__pydantic_extra__


class TemporalTable(Table):
    """`[temporal]`."""

    address: Annotated[Text, AfterValidator(_address)] = "localhost:7233"
    """The server's host and port."""
    namespace: Text = "default"
    """The namespace that jobs run in."""
    task_queue: Text = "resilience"
    """The task queue of workflows, activities, and jobs that name none."""
    plugins: Annotated[tuple[Text, ...], Listed] = ()
    """"module:name" of each plugin of Temporal's SDK that our clients and workers get."""


class WorkerTable(Table):
    """`[worker]`."""

    modules: Annotated[tuple[Text, ...], Listed] = ("workflows", "activities")
    """The modules and packages in which to find jobs, workflows and activities."""
    lifespan: Text | None = None
    """"module:function" for a sync or async context manager that the worker enters at its start. What
    it yields is `context.shared`.
    """
    concurrency: Count = 100
    """How many activities run at once on each queue. Quick jobs and map items each have as many."""
    shutdown_grace: Duration = 25.0
    """How long running work has to finish when the worker is told to stop."""
    health_port: Annotated[int, Field(ge=1, le=65535), Number] | None = None
    """The port of `/healthz`, `/readyz` and `/metrics`. With none, they are not served."""
    health_host: Text = "127.0.0.1"
    """The address that they are served on. Use "0.0.0.0" in a container."""
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())
    ] = "info"
    """"debug", "info", "warning" or "error"."""


class JobsTable(Table):
    """`[jobs]`."""

    retention: Annotated[Duration, Field(gt=0)] = 30 * 86400.0
    """How long the row of an enqueued job is kept after the job has ended."""


class ApiTable(Table):
    """`[api]`."""

    token: Annotated[SecretStr, Field(min_length=16)] | None = None
    """A bearer token of 16 characters or more, which each request then needs. It is a secret."""
    workflows: Annotated[tuple[Text, ...], Listed] = ()
    """The names of your own workflows that can be started and resumed over HTTP."""


TABLES: dict[str, type[Table]] = {
    "retry": RetryTable,
    "postgres": PostgresTable,
    "resources": ResourcesTable,
    "temporal": TemporalTable,
    "worker": WorkerTable,
    "jobs": JobsTable,
    "api": ApiTable,
    "units": UnitsTable,
    "schedules": SchedulesTable,
}
