import pytest

from resilience.devserver import postgres_server
from resilience.devserver.programs import _from_conda_forge
from resilience.testing import LocalStack
from tests.production.application import check_it_runs

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def stack(package, monkeypatch):
    monkeypatch.setattr(postgres_server, "postgres_programs", lambda: _from_conda_forge(package))
    with LocalStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("package", "versions"),
    [("postgresql=15", [15]), ("postgresql", range(18, 100))],
    ids=["oldest", "newest"],
)
def test_the_application_runs(served, rows, sql, versions):
    [(version,)] = sql("SELECT current_setting('server_version_num')::int / 10000")
    assert version in versions
    check_it_runs(served, rows)
