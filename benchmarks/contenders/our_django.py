"""The same job through Django. It has a worker of its own, since Django adds a stage to every job."""

import django
from django.conf import settings
from django.db import connection
from psycopg.conninfo import conninfo_to_dict

from benchmarks.contenders import INSERT, our_job, url
from resilience import job


@job(timeout="10s", atomic=True)
def atomic(row: tuple[int, str]) -> None:
    with connection.cursor() as cursor:
        cursor.execute(INSERT, row)


def connect():
    return our_job.connect("atomic")


async def work():
    options = conninfo_to_dict(url())
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    settings.configure(DATABASES={"default": database | {"OPTIONS": options, "CONN_MAX_AGE": 60}})
    django.setup()
    await our_job.work(jobs=[atomic])
