import pytest

from tests.postgres.twins import LOCKS


@pytest.fixture
def locks(sql):
    """The number of advisory locks held, or with False, waited for."""
    return lambda granted=True: sql(LOCKS, [granted])[0][0]


@pytest.fixture
def kill(sql):
    return lambda connection: sql(
        "SELECT pg_terminate_backend(%s, 5000)", [connection.info.backend_pid]
    )
