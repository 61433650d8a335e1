import pytest

from resilience import AsyncDatabase, Database
from resilience._internal.sync_bridge import maybe_await
from tests.postgres.twins import LOCKS, Twin


@pytest.fixture
def locks(sql):
    """The number of advisory locks held, or with False, waited for."""
    return lambda granted=True: sql(LOCKS, [granted])[0][0]


@pytest.fixture
def kill(sql):
    return lambda connection: sql(
        "SELECT pg_terminate_backend(%s, 5000)", [connection.info.backend_pid]
    )


@pytest.fixture(params=[Database, AsyncDatabase])
async def database(request, url):
    made = []

    def make(url=url, **options):
        made.append(request.param(url, **options))
        return Twin(made[-1])

    yield make
    for each in made:
        await maybe_await(each.close())
