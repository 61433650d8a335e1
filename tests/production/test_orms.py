"""SQLAlchemy and Django, used as the manual of release 0.1.0 said."""

import json

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.production.application import JOBS, succeeds
from tests.project import ROOT

pytestmark = pytest.mark.timeout(120)

ALCHEMY_JOBS = """
    from psycopg import Connection
    from sqlalchemy import text
    from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
    from alchemy import session_on
    from resilience import JobContext, job

    class Model(DeclarativeBase): ...

    class Row(Model):
        __tablename__ = "t"
        n: Mapped[int] = mapped_column(primary_key=True)

    @job(initial_delay="10ms")
    def borrowing(db: Connection, context: JobContext) -> int:
        with session_on(db) as session:
            session.add(Row(n=1))
            session.commit()
            session.add(Row(n=-1))
            session.flush()
            session.rollback()
            if context.attempt == 1:
                session.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))
            session.add(Row(n=2))
        return context.attempt

    @job
    def mistaken(db: Connection) -> None:
        with session_on(db) as session:
            session.add(Row(n=-2))
            session.commit()
            session.execute(text("SELECT * FROM missing"))

    @job
    def naive(db: Connection) -> None:
        from sqlalchemy import create_engine
        with create_engine("postgresql+psycopg://", creator=lambda: db).begin() as connection:
            connection.execute(text("INSERT INTO t VALUES (-3)"))
"""
DJANGO_SITE = """
    import django
    from django.conf import settings

    settings.configure(DATABASES={{"default": {database}}})
    django.setup()

    from django.db import models

    class Row(models.Model):
        n = models.IntegerField(primary_key=True)

        class Meta:
            app_label, db_table = "shop", "t"
"""
DJANGO_JOBS = """
    from django.db import close_old_connections, connection, transaction
    from shop import Row
    from resilience import JobContext, job

    @job(initial_delay="10ms")
    def cut(context: JobContext) -> int:
        try:
            with transaction.atomic():
                Row.objects.create(n=1)
                if context.attempt < 3:
                    connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
            return context.attempt
        finally:
            close_old_connections()

    @job
    def mistaken() -> None:
        connection.cursor().execute("SELECT * FROM missing")
"""


@pytest.fixture
def alchemy(served):
    served.write("alchemy.py", (ROOT / "tests/production/alchemy_recipe.py").read_text())
    served.write("activities.py", ALCHEMY_JOBS)
    return served


@pytest.fixture
def django(served, url):
    parts = conninfo_to_dict(url)
    database = {key.upper().removeprefix("DB"): value for key, value in parts.items()}
    database["ENGINE"] = "django.db.backends.postgresql"
    served.write("shop.py", DJANGO_SITE.format(database=database))
    return served


def test_a_sqlalchemy_session_on_db_commits_with_the_job_or_not_at_all(alchemy, rows):
    worker = alchemy.worker()
    assert json.loads(succeeds(alchemy.run("run", "borrowing", "--wait"))) == 2
    assert "ProgrammingError" in alchemy.run("run", "mistaken", "--wait").stderr
    assert "must not commit or roll back" in alchemy.run("run", "naive", "--wait").stderr
    assert rows() == [1, 2]
    assert [event["sqlstate"] for event in worker.events("retry.scheduled")] == ["57P01"]


def test_a_django_job_is_retried_on_a_new_connection_and_not_for_a_mistake(django, rows):
    django.write("activities.py", DJANGO_JOBS)
    worker = django.worker()
    assert json.loads(succeeds(django.run("run", "cut", "--wait"))) == 3
    assert "ProgrammingError" in django.run("run", "mistaken", "--wait").stderr
    assert rows() == [1]
    assert [event["job"] for event in worker.events("retry.scheduled")] == ["cut", "cut"]


def test_django_keeps_a_dead_connection_until_it_is_told_to_close_it(django, rows):
    code = """
        import pytest
        from shop import Row
        from django.db import Error, close_old_connections, connection
        from resilience import is_transient

        for query in ("SELECT pg_terminate_backend(pg_backend_pid())", "SELECT 1", "SELECT 1"):
            with pytest.raises(Error) as caught:
                connection.cursor().execute(query)
            assert is_transient(caught.value), repr(caught.value)
        close_old_connections()
        Row.objects.create(n=1)
    """
    succeeds(django.python(code))
    assert rows() == [1]


@pytest.mark.parametrize("orm", ["django", "sqlalchemy"])
def test_a_job_is_enqueued_in_the_orms_transaction(django, rows, sql, orm):
    code = f"""
        import os, contextlib, sqlalchemy.orm, shop, django.db.transaction
        from resilience import SyncJobs

        @contextlib.contextmanager
        def in_django():
            with django.db.transaction.atomic():
                yield django.db.connection.connection

        @contextlib.contextmanager
        def in_sqlalchemy():
            url = os.environ["RESILIENCE_POSTGRES__URL"].replace(":", "+psycopg:", 1)
            with sqlalchemy.orm.Session(sqlalchemy.create_engine(url)) as session, session.begin():
                yield session.connection().connection.driver_connection

        with SyncJobs.connect() as jobs:
            with contextlib.suppress(KeyError), in_{orm}() as connection:
                jobs.enqueue("quick", -1, connection=connection)
                raise KeyError
            for _ in range(2):
                with in_{orm}() as connection:
                    handle = jobs.enqueue("quick", 1, connection=connection, id="{orm}-in-outbox")
            assert handle.result("30s") == 1
    """
    django.write("activities.py", JOBS)
    django.worker()
    succeeds(django.python(code))
    assert rows() == [1]
    assert sql("SELECT count(*) FROM resilience.jobs") == [(1,)]
