"""Layers, merged and checked one table at a time."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Any, cast

from pydantic import ValidationError

from resilience.errors import SettingsError
from resilience.policy.values import Table, explain, suggest
from resilience.settings.schedule_tables import SchedulesTable, UnitsTable
from resilience.settings.sources import LOCAL_STACK, Layer
from resilience.settings.tables import (
    TABLES,
    ApiTable,
    JobsTable,
    PostgresTable,
    ResourcesTable,
    ResourceTable,
    RetryTable,
    TemporalTable,
    WorkerTable,
    fold,
)


class Settings:
    """A table is checked when it is first used, so a program answers only for those it uses."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers

    @cached_property
    def retry(self) -> RetryTable:
        return cast(RetryTable, self._table("retry"))

    @cached_property
    def postgres(self) -> PostgresTable:
        return cast(PostgresTable, self._table("postgres"))

    @cached_property
    def resources(self) -> ResourcesTable:
        table = cast(ResourcesTable, self._table("resources"))
        for name in table.named:
            if ":" in name:
                problem = (
                    f"names a key, but every key has the limits of [resources.{name.split(':')[0]}]"
                )
                raise self.refuse(("resources", name), problem)
        return table

    def resource(self, name: str) -> ResourceTable:
        """Its table, if it has one. A near miss is refused, since its limits would not hold."""
        tables = {fold(key): (key, table) for key, table in self.resources.named.items()}
        if fold(name) in tables:
            written, table = tables[fold(name)]
            if table.has_limits and self.postgres.url is None:
                problem = "is shared by all workers through PostgreSQL, so it needs [postgres] url"
                key = "rate" if table.rate else "concurrency"
                raise self.refuse(("resources", written, key), problem)
            return table
        for near in get_close_matches(fold(name), tables, n=1, cutoff=0.8):
            problem = (
                f"is nearly the name {name}, which some work uses; correct one of them or, if they "
                f"are two resources, add a table [resources.{name}]"
            )
            raise self.refuse(("resources", tables[near][0]), problem)
        return ResourceTable()

    @cached_property
    def temporal(self) -> TemporalTable:
        return cast(TemporalTable, self._table("temporal"))

    @cached_property
    def worker(self) -> WorkerTable:
        return cast(WorkerTable, self._table("worker"))

    @cached_property
    def jobs(self) -> JobsTable:
        return cast(JobsTable, self._table("jobs"))

    @cached_property
    def api(self) -> ApiTable:
        return cast(ApiTable, self._table("api"))

    @cached_property
    def units(self) -> UnitsTable:
        return cast(UnitsTable, self._table("units"))

    @cached_property
    def schedules(self) -> SchedulesTable:
        return cast(SchedulesTable, self._table("schedules"))

    def speaks_for(self, task_queue: str) -> bool:
        """Whether `[units]` and `[schedules]` are meant for a worker on this queue."""
        table = self.temporal
        return task_queue == table.task_queue or "task_queue" not in table.model_fields_set

    @property
    def temporal_is_local(self) -> bool:
        local = [layer.tables["temporal"] for layer in self._layers if layer.origin == LOCAL_STACK]
        return any(table.get("address") == self.temporal.address for table in local)

    def replaced_by_local_database(self) -> str | None:
        """The source of a `[postgres] url` that the one of `--local` has overruled."""
        origins = [layer.origin for layer in self._layers if layer.holds(("postgres", "url"))]
        return origins[-2] if origins[1:] and origins[-1] == LOCAL_STACK else None

    def origin(self, *path: str) -> Layer | None:
        """The strongest layer that sets this key."""
        return next((layer for layer in reversed(self._layers) if layer.holds(path)), None)

    def refuse(self, path: tuple[str, ...], problem: str) -> SettingsError:
        holders = (self.origin(*path[:length]) for length in range(len(path), 0, -1))
        layer = next(filter(None, holders), Layer("settings", {}))
        return SettingsError(f"{layer.origin}: {layer.format_key(path)} {problem}")

    def check(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in TABLES:
                raise self.refuse((name,), f"is not a table; {suggest(name, TABLES)}")
            getattr(self, name)

    def check_all(self) -> None:
        """Check every table, and refuse what looks meant for us but would be ignored."""
        for error in self._strays():
            raise error
        self.check(TABLES)

    def _strays(self) -> Iterator[SettingsError]:
        homes = {key: name for name, table in TABLES.items() for key in table.model_fields}
        for layer in self._layers:
            for name, value in layer.tables.items():
                if name in TABLES:
                    continue
                table, _, key = name.partition("_")
                if layer.variables and table in TABLES and key in TABLES[table].model_fields:
                    yield self.refuse((name,), f"should be {layer.format_key((table, key))}")
                elif not layer.shared or _near(name, [*TABLES, "resilience"]):
                    hint = suggest(name, [*TABLES, "resilience"] if layer.shared else TABLES)
                    yield self.refuse((name,), f"is not a table; {hint}")
                elif "_" in name and name in homes and not isinstance(value, dict):
                    right = layer.format_key((homes[name], name))
                    yield SettingsError(f"{layer.origin}: {name} is in no table; write {right}")

    def _table(self, name: str) -> Table:
        merged: Any = {}
        for layer in self._layers:
            merged = _merge(merged, layer.tables.get(name, {}), layer)
        try:
            return TABLES[name].model_validate(merged)
        except ValidationError as error:
            problems = (explain(problem) for problem in error.errors())
            lines = (str(self.refuse((name, *path), words)) for path, words in problems)
            raise SettingsError("\n".join(lines)) from None


def _near(name: str, names: list[str]) -> bool:
    return name.lower() in ("retries", "postgresql") or bool(
        get_close_matches(name.lower(), names, cutoff=0.8)
    )


def _merge(weaker: Any, stronger: Any, layer: Layer) -> Any:
    if not isinstance(stronger, Mapping):
        return stronger
    if not isinstance(weaker, Mapping):
        return stronger or weaker
    merged = dict(weaker)
    spelling = {fold(key): key for key in weaker} if layer.variables else {}
    for key, value in stronger.items():
        key = spelling.get(key, key)
        merged[key] = _merge(weaker[key], value, layer) if key in weaker else value
    return merged
