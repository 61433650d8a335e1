"""stamina retries inside the activity, and Temporal does not."""

from functools import partial

import psycopg
import stamina

from benchmarks.contenders import on_temporal, temporal

connect = partial(on_temporal.connect, attempts=1)
work = partial(temporal.work, stamina.retry(on=psycopg.OperationalError))
