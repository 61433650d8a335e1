import json
import os
import socket

import pytest

from resilience import AsyncDatabase
from resilience.cli.inputs import read_inputs
from resilience.drill import FAULTS, Drill, Harness, Timeline
from resilience.drill.report import Check
from resilience.errors import SetupError

TWICE = "SELECT n, count(*) FROM t GROUP BY n HAVING count(*) > 1"
JOBS = """
    import os, time, psycopg
    from resilience import SyncJobs, job

    @job
    def careless(n: int) -> None:
        with psycopg.connect(os.environ["RESILIENCE_POSTGRES__URL"]) as db:
            db.execute("INSERT INTO t VALUES (%s)", [n])

    @job
    def careful(n: int, db: psycopg.Connection) -> None:
        db.execute("INSERT INTO t VALUES (%s)", [n])

    @job(batch=True)
    def batched(n: int, db: psycopg.Connection) -> None:
        db.execute("INSERT INTO t VALUES (%s)", [n])

    @job(batch=True)
    def slow_child(n: int, db: psycopg.Connection) -> None:
        time.sleep(2)
        db.execute("INSERT INTO t VALUES (%s)", [n])

    @job
    def parent(n: int, db: psycopg.Connection) -> None:
        with SyncJobs.connect() as jobs:
            jobs.enqueue(slow_child, n, connection=db)
            jobs.enqueue(careful, n, connection=db, delay="1h")
            jobs.run(careful, -n, delay="1h")

    @job
    def unwell(n: int) -> None:
        time.sleep(600 * n)
        raise ValueError("no good")
"""


@pytest.fixture
def drill(project):
    project.write("activities.py", JOBS)
    project.write("setup.sql", "CREATE TABLE t (n int)")

    def drill(job, inputs, *options):
        project.write("inputs.jsonl", "\n".join(map(json.dumps, inputs)))
        return project.run("drill", job, "--inputs=inputs.jsonl", "--setup=setup.sql", *options)

    return drill


def verdict_of(result, status):
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def test_it_catches_a_job_that_writes_twice(drill):
    verdict = verdict_of(drill("careless", range(4), "--local", "--json", "--check", TWICE), 1)
    assert {job["state"] for job in verdict["jobs"]} == {"succeeded"}
    assert verdict["checks"][0]["problem"].count(", 2)") == 2  # the lost reply, the killed worker


@pytest.mark.parametrize("job", ["careful", "batched"])
def test_the_same_job_on_db_passes_and_two_inputs_meet_every_fault(drill, job):
    checks = ["--check", TWICE, "--check", "SELECT count(*) = 2 FROM t"]
    verdict = verdict_of(drill(job, range(2), "--local", "--json", *checks), 0)
    assert sorted(verdict["faults"]) == sorted(fault.name for fault in FAULTS)
    assert verdict["retries"] >= 3  # the receipt settles a lost reply with no retry


def test_the_checks_wait_for_children_and_only_the_worker_imports_a_hook(project, drill):
    project.write("settings.toml", '[retry]\non_give_up = "hooks:tell"')
    project.write("hooks.py", "import os; os.environ['PGHOST']\ndef tell(error, work): ...")
    verdict_of(
        drill("parent", [1, 2], "--local", "--json", "--check=SELECT count(*) = 2 FROM t"), 0
    )


def test_jobs_that_fail_or_never_end_fail_it_and_no_fault_is_claimed(drill):
    verdict = verdict_of(drill("unwell", [0, 1], "--local", "--json", "--patience=2"), 1)
    assert [job["state"] for job in verdict["jobs"]] == ["failed", "unfinished"]
    assert verdict["faults"] == []


def test_it_refuses_without_local(drill):
    result = drill("careful", [1])
    assert result.returncode == 2 and "add --local" in result.stderr


def test_an_unknown_job_is_named(drill):
    result = drill("carefull", [1], "--local")
    assert result.returncode == 2 and "carefull" in result.stderr


def test_production_is_never_reached(project, drill):
    with socket.create_server(("127.0.0.1", 0)) as production:
        port = production.getsockname()[1]
        address = f"127.0.0.1:{port}"
        url = f"postgresql://app@{address}/app"
        project.write("settings.toml", f'postgres.url = "{url}"\ntemporal.address = "{address}"')
        project.write(".env", f"REPORTS_URL={url}")
        project.environment |= {
            "DATABASE_URL": url,
            "RESILIENCE_POSTGRES__URL": url,
            "TEMPORAL_ADDRESS": address,
            "PGHOSTADDR": "127.0.0.1",
            "PGPORT": str(port),
        }
        project.write(
            "workflows.py",
            f"""
            import os, dotenv, psycopg
            from resilience import configure, job

            dotenv.load_dotenv(".env")
            configure(postgres=dict(url="{url}"), temporal=dict(address="{address}", task_queue="q"))

            @job(exclusive=True)
            def reach(variable: str) -> None:
                psycopg.connect(os.environ.get(variable, variable)).close()
            """,
        )
        result = drill("reach", ["DATABASE_URL", "REPORTS_URL", "", url], "--local", "--json")
        *redirected, written_in = verdict_of(result, 1)["jobs"]
        assert {job["state"] for job in redirected} == {"succeeded"}
        assert "only to its own PostgreSQL" in written_in["error"]
        production.setblocking(False)
        with pytest.raises(BlockingIOError):
            production.accept()


async def test_a_frozen_worker_works_again_when_thawed(project):
    project.write("activities.py", "from resilience import job\n@job\ndef one() -> int: return 1")
    before = dict(os.environ)
    async with Harness(Timeline()) as harness:
        harness.workers[0].freeze()
        handle = await harness.jobs.run("one")
        with pytest.raises(TimeoutError):
            await handle.result(timeout=0.5)
        harness.workers[0].thaw()
        assert await handle.result(timeout=30) == 1
    assert dict(os.environ) == before


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
def test_a_seed_fixes_the_waves_and_each_line_runs_once(size):
    drill = Drill("job", dict.fromkeys(range(size), "1"), seed=3)
    assert drill.waves() == drill.waves()
    assert [line for _, lines in drill.waves() for line in lines] == list(range(size))


def test_a_check_passes_only_on_true_or_no_rows(url):
    problems = {
        "SELECT 'a' LIKE '%'": None,
        "SELECT 1 WHERE false": None,
        "SELECT false": "returned (false)",
        "SELECT 1": "returned (1)",
        "SELECT NULL": "returned (null)",
        "VALUES (true), (false)": "returned (false)",
        "": "is not a query",
        "TABLE absent": 'could not run: relation "absent" does not exist',
    }
    assert {sql: Check.run(url, sql).problem for sql in problems} == problems
    assert not Check.run(url, "SELECT true; SELECT false").passed


@pytest.mark.parametrize("bad", [b"{secret", b"\xff", b"NaN", b"[" * 100_000], ids=len)
def test_inputs_stream_until_a_bad_line_which_is_named(tmp_path, bad):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b"\xef\xbb\xbf1.10\r\n\n" + bad)
    lines = read_inputs(path)
    assert next(lines).json == "1.10"
    with pytest.raises(SetupError, match=r"in\.jsonl: line 3 (?!.*secret)"):
        next(lines)


async def test_a_lost_commit_reply_under_a_lock_is_settled_by_the_receipt(proxy, rows):
    async def insert(connection, n):
        await connection.execute("INSERT INTO t VALUES (%s)", [n])

    async with AsyncDatabase(proxy.url) as db:
        for n in range(5):
            async with db.lock("key") as lock:
                proxy.drop_next_commit_reply(containing=b"resilience.seal('n")
                await lock.once(f"n{n}", insert, n)
    assert (rows(), proxy.dropped_commit_replies) == ([0, 1, 2, 3, 4], 5)


def test_a_setup_command_reaches_only_the_drills_server(project, drill):
    with socket.create_server(("127.0.0.1", 0)) as production:
        port = production.getsockname()[1]
        project.write(
            "make.py",
            f"""
            import asyncio, asyncpg, django.conf, django.db, psycopg2, pytest

            url = "postgresql://app@127.0.0.1:{port}/app"
            for connect in (psycopg2.connect, lambda url: asyncio.run(asyncpg.connect(url))):
                with pytest.raises(Exception, match="only to its own PostgreSQL"):
                    connect(url)
            written_in = dict(ENGINE="django.db.backends.postgresql", HOST="127.0.0.1", PORT={port})
            django.conf.settings.configure(DATABASES=dict(default=dict(written_in, NAME="app")))
            django.db.connection.cursor().execute("TABLE t")
            raise SystemExit("it found the table")
            """,
        )
        result = drill("careful", [1], "--local", "--setup", "python make.py")
        assert result.returncode == 2 and result.stderr.endswith("\nit found the table\n")
        production.setblocking(False)
        with pytest.raises(BlockingIOError):
            production.accept()
