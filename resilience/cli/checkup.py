"""What `resilience check` looks at, and how each fault is fixed."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from psycopg import Error
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, GetSystemInfoRequest
from temporalio.client import Client
from temporalio.service import RPCError

from resilience import settings
from resilience._internal.durations import format_duration
from resilience.attempts.config import RetryConfig
from resilience.cli.exits import explain
from resilience.cli.targets import startable
from resilience.errors import SettingsError, SetupError
from resilience.jobs.definition import Job, defined
from resilience.jobs.history import is_polled
from resilience.policy.faults import is_transient
from resilience.postgres import schema
from resilience.postgres.connecting import Server, is_read_only
from resilience.postgres.lending import PooledConnection
from resilience.retry.decorator import parts_of
from resilience.settings.report import describe_rate
from resilience.settings.tables import fold
from resilience.temporal.activity_host import check_activity
from resilience.temporal.connection import client_plugins, connect_options
from resilience.worker.discovery import discover
from resilience.worker.runtime import WorkerRuntime

OLDEST_POSTGRES = 15
PRIORITY_SINCE = [1, 31]
_MAY_WRITE = """
    SELECT bool_and(has_table_privilege(oid, privilege)) FROM pg_class,
        unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS privilege
    WHERE relnamespace = 'resilience'::regnamespace AND relkind = 'r' AND relname <> 'migrations'
"""


@dataclass(frozen=True)
class Finding:
    """One line of `resilience check`."""

    verdict: Literal["ok", "warning", "failed"]
    subject: str
    detail: str
    mend: str = ""
    """How to fix it. `--json` shows it under this name."""


def check_code() -> tuple[list[Finding], bool]:
    """Also whether any job takes a lock outside a transaction."""
    findings = [Finding("ok", "settings", "every table is valid")]
    try:
        found = startable()
        jobs = [job for thing in found.values() if (job := Job.of(thing))]
        workflows = [t for t in found.values() if isinstance(t, type) and not Job.of(t)]
        activities = list(filter(None, map(parts_of, discover().activities.values())))
        runtime = WorkerRuntime(
            jobs, {"task_queue": settings.current().temporal.task_queue, "workflows": workflows}
        )
        for parts in activities:
            check_activity(runtime.state, *parts)
        used = list(
            _resources([*(job.config for job in jobs), *(parts[0] for parts in activities)])
        )
    except (SettingsError, SetupError) as error:
        return [*findings, Finding("failed", "code", str(error))], False
    code = Finding("ok", "code", f"{len(found)} jobs, units and workflows")
    return [*findings, code, *used], any(job.lock and not job.has_transaction for job in jobs)


async def check_servers(needs_locks: bool) -> list[Finding]:
    async def collect(
        subject: str, findings: AsyncIterator[Finding], refused: str
    ) -> list[Finding]:
        found = []
        try:
            async for finding in findings:
                found.append(finding)
        except (Error, RPCError, RuntimeError) as error:
            _, detail = explain(error) or (0, type(error).__name__)
            fix = f"start it, or correct [{subject}]" if is_transient(error) else refused
            found.append(Finding("failed", subject, detail, fix))
        return found

    temporal, postgres = await asyncio.gather(
        collect(
            "temporal",
            _temporal(),
            "correct [temporal] namespace, or TEMPORAL_API_KEY and TEMPORAL_TLS_*",
        ),
        collect(
            "postgres",
            _postgres(needs_locks),
            "correct [postgres] url, or grant the role the use of the schema",
        ),
    )
    return temporal + postgres


async def _temporal() -> AsyncIterator[Finding]:
    options = connect_options()
    client = await Client.connect(**options, plugins=client_plugins())
    await client.workflow_service.describe_namespace(
        DescribeNamespaceRequest(namespace=client.namespace)
    )
    yield Finding("ok", "temporal", f"namespace {client.namespace} at {options['target_host']}")
    jobs = list(defined.values())
    queues = [settings.current().temporal.task_queue, *(job.queue for job in jobs if job.queue)]
    for queue in dict.fromkeys(queues):
        if await is_polled(client, queue):
            yield Finding("ok", "workers", f"polling {queue}")
        else:
            yield Finding("warning", "workers", f"none polls {queue}", "run `resilience worker`")
    system = await client.workflow_service.get_system_info(GetSystemInfoRequest())
    for finding in ordering(jobs, system.server_version):
        yield finding


def ordering(jobs: Sequence[Job], version: str) -> Iterator[Finding]:
    """A server does not say whether these are on. Where they are off, it ignores them."""
    is_recent = [int(part) for part in re.findall(r"\d+", version)[:2]] >= PRIORITY_SINCE
    if any(job.priority for job in jobs):
        if is_recent:
            yield Finding("ok", "priority", f"on by default in Temporal {version}")
        else:
            fix = "upgrade to 1.31, or set matching.useNewMatcher in its dynamic configuration"
            yield Finding("warning", "priority", f"Temporal {version} may ignore it", fix)
    if any(job.fairness for job in jobs):
        if settings.current().temporal_is_local:
            yield Finding("ok", "fairness", "on in the local server")
        else:
            fix = "set matching.enableFairness in its dynamic configuration, or enable it in Cloud"
            yield Finding("warning", "fairness", "Temporal ignores it unless it is turned on", fix)


async def _postgres(needs_locks: bool) -> AsyncIterator[Finding]:
    table = settings.current().postgres
    if table.url is None:
        yield Finding(
            "warning",
            "postgres",
            "not set, so there is no `db`, outbox or outage wait",
            "set [postgres] url",
        )
        return
    if replaced := settings.current().replaced_by_local_database():
        detail = f"`worker --local` is running, and its database replaces the one in {replaced}"
        yield Finding("warning", "settings", detail, "to keep yours, use --local-temporal instead")
    with closing(await Server().connect(is_async=True)) as session:
        version = session.pgconn.server_version // 10_000
        if version < OLDEST_POSTGRES:
            yield Finding(
                "failed", "postgres", f"version {version}", f"upgrade to {OLDEST_POSTGRES} or later"
            )
        elif await is_read_only(session):
            yield Finding(
                "failed",
                "postgres",
                "the server is read-only",
                "name the primary in [postgres] url",
            )
        else:
            yield Finding("ok", "postgres", f"version {version}, writable")
        if session.baseline.is_direct:
            yield Finding("ok", "pooler", "none")
        elif table.session_pooler:
            yield Finding("ok", "pooler", "in session mode, says [postgres] session_pooler")
        else:
            fix = "bypass it or, in session mode, set [postgres] session_pooler = true"
            yield Finding(
                "failed" if needs_locks else "warning",
                "pooler",
                "locks outside a job's transaction are refused through it",
                fix,
            )
        yield await _schema(session)


def _has_limits() -> bool:
    return any(table.has_limits for table in settings.current().resources.named.values())


def _resources(configs: Iterable[RetryConfig]) -> Iterator[Finding]:
    """Each resource that is used or has a table. Only a job or an activity can be seen from here."""
    current = settings.current()
    used = {
        fold(name): name
        for c in configs
        for use in c.policy().uses
        for name in [use.partition(":")[0]]
    }
    for folded, name in ({fold(name): name for name in current.resources.named} | used).items():
        table = current.resource(name)
        facts = [
            table.rate and f"at most {describe_rate(table.rate)}",
            table.concurrency and f"{table.concurrency} at once",
            f"waited for up to {format_duration(table.outage_wait)}",
        ]
        detail = f"{name}: {', '.join(fact for fact in facts if isinstance(fact, str))}"
        if folded in used:
            yield Finding("ok", "resource", detail)
        else:
            fix = f'give one uses="{name}", unless a function that they call has it'
            yield Finding("warning", "resource", f"{detail}; no job or activity uses it", fix)


async def _schema(session: PooledConnection) -> Finding:
    installed, latest = await schema.installed_version(session), max(schema.migrations())
    if installed >= (schema.WITH_LIMITS if _has_limits() else schema.WITHOUT_LIMITS):
        if await session.fetch_value(_MAY_WRITE) != "t":
            grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA resilience to it"
            return Finding("failed", "schema", "this role may not write our tables", grant)
        if installed >= latest:
            return Finding("ok", "schema", f"version {installed}")
        detail = f"version {installed} of {latest}, on which a long outbox is slow"
        return Finding("warning", "schema", detail, "run `resilience migrate`")
    may_migrate = (
        "SELECT coalesce((SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace"
        " WHERE nspname = 'resilience'), has_database_privilege(current_database(), 'CREATE'))"
    )
    detail = f"version {installed} of {latest}"
    if await session.fetch_value(may_migrate) == "t":
        return Finding("ok", "schema", f"{detail}; it migrates itself on first use")
    return Finding(
        "failed", "schema", detail, "run `resilience migrate` as a role that may run DDL"
    )
