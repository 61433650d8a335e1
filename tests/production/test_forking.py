"""A master process imports the application and forks its workers, as `gunicorn --preload` does."""

import sys

import pytest

from tests.production.application import JOBS, succeeds

pytestmark = pytest.mark.timeout(120)

MASTER = """
    import os, signal, sys
    from resilience import Database, SyncJobs, Transient, resilient

    db, jobs = Database(), SyncJobs.connect()

    def insert(connection, n: int) -> None:
        connection.execute("INSERT INTO t VALUES (%s)", [n])

    @resilient(initial_delay="1ms")
    def record(n, faults):
        with db.lock("key") as lock:
            lock.once(f"key:{n}", insert, n)
        if faults:
            raise faults.pop()

    def request(n):
        record(n, [Transient()])
        with db.connection() as connection:
            enqueued = jobs.enqueue("quick", n + 1, connection=connection)
        assert jobs.run("quick", n + 2).result("30s") == n + 2
        assert enqueued.result("30s") == n + 1

    if sys.argv[1] == "used":
        request(0)
    children = []
    for n in (3, 6):
        if (child := os.fork()) == 0:
            signal.alarm(40)
            request(n)
            sys.exit()  # with every destructor, none of which may touch the master's sockets
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
    request(9)
"""


@pytest.mark.parametrize(("before_the_fork", "first"), [("imported", 3), ("used", 0)])
def test_the_children_and_the_master_all_work(served, rows, before_the_fork, first):
    served.write("activities.py", JOBS)
    served.write("master.py", MASTER)
    served.worker()
    succeeds(served.run("master.py", before_the_fork, command=[sys.executable]))
    assert rows() == list(range(first, 12))
