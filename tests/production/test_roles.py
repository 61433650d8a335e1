from uuid import uuid4

import pytest
from psycopg.conninfo import make_conninfo

from tests.production.application import JOBS, check_it_runs, succeeds

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def role(served, url, sql, rows):
    """The project connects as a role that may write the table `t`, and create nothing."""
    name = f"app_{uuid4().hex}"
    sql(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'; GRANT SELECT, INSERT ON t TO {name}")
    served.environment["RESILIENCE_POSTGRES__URL"] = make_conninfo(
        url, user=name, password="secret"
    )
    return name


def test_two_grants_are_enough_once_the_owner_has_migrated(served, role, sql, rows):
    sql(succeeds(served.run("migrate", "--sql")))
    sql(f"GRANT USAGE ON SCHEMA resilience TO {role}")
    sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA resilience TO {role}")
    check_it_runs(served, rows)


def test_until_then_a_job_and_an_enqueue_say_what_to_do(served, role, rows):
    served.write("activities.py", JOBS)
    served.worker()
    job = served.run("run", "charge", "1", "--wait")
    enqueue = served.python("import resilience; resilience.SyncJobs().enqueue('charge', 1)")
    for refused in (job, enqueue):
        assert refused.returncode != 0
        assert "resilience migrate" in refused.stderr
    assert rows() == []
