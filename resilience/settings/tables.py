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
    outage_wait: Duration = 600.0
    pool_size: Count = 10
    pool_timeout: Duration = 30.0
    receipt_retention: Annotated[Duration, Field(gt=0)] = 35 * 86400.0
    session_pooler: bool = False
    sessionmaker: Text | None = None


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
    concurrency: Annotated[Count, Field(le=10_000)] | None = None
    outage_wait: Duration = 600.0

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
    namespace: Text = "default"
    task_queue: Text = "resilience"
    plugins: Annotated[tuple[Text, ...], Listed] = ()


class WorkerTable(Table):
    """`[worker]`."""

    modules: Annotated[tuple[Text, ...], Listed] = ("workflows", "activities")
    lifespan: Text | None = None
    concurrency: Count = 100
    shutdown_grace: Duration = 25.0
    health_port: Annotated[int, Field(ge=1, le=65535), Number] | None = None
    health_host: Text = "127.0.0.1"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())
    ] = "info"


class JobsTable(Table):
    """`[jobs]`."""

    retention: Annotated[Duration, Field(gt=0)] = 30 * 86400.0


class ApiTable(Table):
    """`[api]`."""

    token: Annotated[SecretStr, Field(min_length=16)] | None = None
    workflows: Annotated[tuple[Text, ...], Listed] = ()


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
