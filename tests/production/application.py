"""One small application, which each shape of deployment has to run."""

import subprocess
import sys

JOBS = """
    from psycopg import AsyncConnection, Connection
    from resilience import JobContext, Transient, job

    @job(initial_delay="10ms")
    async def charge(n: int, db: AsyncConnection, context: JobContext) -> int:
        await db.execute("INSERT INTO t VALUES (%s)", [n])
        if context.attempt == 1:
            raise Transient("the first attempt is rolled back")
        return n

    @job(timeout="10s")
    def quick(n: int, db: Connection) -> int:
        db.execute("INSERT INTO t VALUES (%s)", [n])
        return n

    @job(exclusive=True)
    async def alone(n: int, db: AsyncConnection) -> int:
        await db.execute("INSERT INTO t VALUES (%s)", [n])
        return n
"""
CALLER = """
    import psycopg
    from activities import alone, charge, quick
    from resilience import Database, LockTimeout, SyncJobs

    def insert(connection, n: int) -> int:
        connection.execute("INSERT INTO t VALUES (%s)", [n])
        return n

    with SyncJobs.connect() as jobs, Database() as db, Database() as other:
        assert [db.once("key", insert, n) for n in (1, -1)] == [1, 1]
        handles = [jobs.run(charge, 2), jobs.run(quick, 3), jobs.run(alone, 4)]
        with db.connection() as connection:
            jobs.enqueue(charge, -2, connection=connection)
            connection.rollback()
            handles.append(jobs.enqueue(charge, 5, connection=connection))
        assert [handle.result("60s") for handle in handles] == [2, 3, 4, 5]
        jobs.map(quick, [6, 7]).wait("60s")
        with db.lock("key") as lock:
            try:
                with other.lock("key", timeout="50ms"):
                    raise AssertionError("two holders")
            except LockTimeout:
                lock.once("locked", insert, 8)
"""


def tool(*arguments):
    command = [sys.executable, "-m", *arguments]
    succeeds(subprocess.run(command, capture_output=True, text=True, umask=0o022))


def check_it_runs(project, rows, python=sys.executable):
    """`once`, locks, each kind of job, the outbox and `map`, with the worker in its own process."""
    project.write("activities.py", JOBS)
    project.write("caller.py", CALLER)
    worker = project.start("-m", "resilience", "worker", command=[python])
    worker.wait_for("worker.started")
    succeeds(project.run("caller.py", command=[python]))
    assert rows() == [1, 2, 3, 4, 5, 6, 7, 8]
    succeeds(project.run("-m", "resilience", "check", command=[python]))
    worker.terminate()
    assert worker.wait(40) == 0
    assert '"level": "error"' not in worker.output


def succeeds(finished):
    __tracebackhide__ = True
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
