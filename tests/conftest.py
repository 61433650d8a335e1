from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
import pytest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from resilience.testing.proxy import FaultProxy
from resilience.testing.stack import LocalStack


def execute(url, query, params=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, params)
        return [] if cursor.description is None else cursor.fetchall()


@pytest.fixture(scope="session")
def stack():
    with LocalStack() as stack:
        yield stack


@pytest.fixture
def url(stack):
    """The URL of a new, empty database. A test may leave PostgreSQL stopped."""
    name = f"test_{uuid4().hex}"
    stack.postgres.start()
    execute(stack.postgres.url, f"CREATE DATABASE {name}")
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
