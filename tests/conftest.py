import gc
import os
import signal
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
import pytest
import structlog
from hypothesis import settings as hypothesis_settings
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from resilience import Jobs, ResiliencePlugin, configure, settings
from resilience.jobs.definition import defined
from resilience.telemetry import events
from resilience.testing import FaultProxy, LocalStack, instant_retries
from tests.project import Project
from tests.promises.hosts import Host

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# A shell starts a background job with SIGINT ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A longer search: pytest tests/test_parsers.py tests/schedules --hypothesis-profile fuzz
hypothesis_settings.register_profile("fuzz", max_examples=5000, deadline=1000, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through every SDK, and could stall a workflow


def execute(url, query, params=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, params)
        return [] if cursor.description is None else cursor.fetchall()


@pytest.fixture(scope="session")
def stack():
    with LocalStack() as stack:
        # Tests crash the server and never the machine, so nothing needs to reach the disk.
        execute(stack.postgres.url, "ALTER SYSTEM SET fsync = off")
        execute(stack.postgres.url, "SELECT pg_reload_conf()")
        yield stack


@pytest.fixture
def url(stack):
    """The URL of a new, empty database. A test may leave PostgreSQL stopped."""
    name = f"test_{uuid4().hex}"
    stack.postgres.start()
    execute(stack.postgres.url, f"CREATE DATABASE {name} STRATEGY file_copy")
    yield urlsplit(stack.postgres.url)._replace(path=f"/{name}").geturl()
    stack.postgres.start()
    execute(stack.postgres.url, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture
def proxy(url):
    with FaultProxy(url) as proxy:
        yield proxy


@pytest.fixture
def sql(url):
    """Run a query on a new autocommit connection to `url`, and return its rows."""
    return lambda query, params=None: execute(url, query, params)


@pytest.fixture
async def client(stack):
    stack.temporal.start()
    return await Client.connect(stack.temporal.address, data_converter=pydantic_data_converter)


@pytest.fixture
def queue():
    return f"queue-{uuid4().hex}"


@pytest.fixture(autouse=True)
def fresh_settings(monkeypatch, tmp_path):
    """Each test starts in an empty folder, with default settings."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ:
        if name.startswith(("RESILIENCE_", "TEMPORAL_", "OTEL_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(settings, "_configured", {})
    monkeypatch.setattr(settings, "loaded", None)
    events._open_breakers.clear()
    events._throttled_at.clear()
    defined.clear()  # the jobs of other test modules


class Logs(list):
    def named(self, event):
        return [entry for entry in self if entry["event"] == event]


@pytest.fixture
def logs():
    capture = structlog.testing.LogCapture()
    capture.entries = Logs()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


@pytest.fixture
def instant():
    with instant_retries():
        yield


@pytest.fixture
def project(tmp_path):
    """A user's folder, in which to run our commands."""
    with Project(tmp_path) as project:
        yield project


@pytest.fixture
def served(project, stack, url, queue):
    """The same, with the servers in its environment."""
    stack.temporal.start()
    project.environment |= {
        "RESILIENCE_POSTGRES__URL": url,
        "RESILIENCE_TEMPORAL__ADDRESS": stack.temporal.address,
        "RESILIENCE_TEMPORAL__TASK_QUEUE": queue,
    }
    return project


@pytest.fixture
def configured(stack, url, queue):
    """This process's own settings name the servers."""
    stack.temporal.start()
    temporal = {"address": stack.temporal.address, "task_queue": queue}
    configure(postgres={"url": url}, temporal=temporal, retry={"initial_delay": "10ms"})


@pytest.fixture
async def jobs(configured):
    async with Jobs.connect() as jobs:
        yield jobs


@pytest.fixture
def working(configured, client, queue):
    """`async with working(*jobs)`: a worker as users build one."""

    def working(*functions, client=client, **options):
        runner = UnsandboxedWorkflowRunner()
        plugins = [ResiliencePlugin(functions)]
        return Worker(client, task_queue=queue, plugins=plugins, workflow_runner=runner, **options)

    return working


@pytest.fixture
def rows(sql):
    """Makes the table `t`, and gives the numbers in it."""
    sql("CREATE TABLE t (n int)")
    return lambda: [n for (n,) in sql("SELECT n FROM t ORDER BY n")]


@pytest.fixture
async def host(request, jobs, working):
    """One way to run work, chosen with `tests.promises.hosts.on`."""
    async with Host(request.param, jobs, working) as host:
        yield host


@pytest.fixture
async def orm(request, host, url):
    """A database client for `host`, chosen with `tests.promises.clients.through`."""
    from tests.promises.clients import client_named

    async with client_named(request.param, host, url) as client:
        yield client
