import json
import signal

from tests.waiting import until

APP = """
    from pathlib import Path

    from resilience import job

    print("loading")

    @job
    def double(n: int) -> int:
        if not Path("mended").exists():
            raise ValueError("broken")
        return 2 * n
"""
APPROVING = """
    from temporalio import workflow

    from resilience import bookmark

    @workflow.defn
    class Approving:
        @workflow.run
        async def run(self) -> str:
            return await bookmark("approval", str)
"""


def answer(project, *arguments, code=0):
    result = project.run(*arguments, "--json")
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


def test_a_job_fails_and_is_retried(served, queue):
    served.write("activities.py", APP)
    served.write("input.json", "21\n")
    served.worker()
    failed = answer(served, "run", "double", "@input.json", "--id", queue, "--wait", code=1)
    assert failed["error"] == {"type": "ValueError", "message": "broken"}
    status = served.run("status", queue)
    assert status.returncode == 1
    assert "ValueError: broken" in status.stdout
    conflict = answer(served, "run", "double", "1", "--id", queue, code=2)
    assert conflict["error"]["type"] == "JobConflict"
    served.write("mended", "")
    assert served.run("retry", queue, "--wait").stdout == "42\n"
    assert [job["id"] for job in answer(served, "list", "--state", "failed")] == [queue]


def test_waiting_shows_the_bookmark_until_it_is_resumed(served, queue):
    served.write("workflows.py", APPROVING)
    served.worker()
    waiting = served.start("run", "Approving", "--id", queue, "--wait")
    until(lambda: "waits at approval" in waiting.output)
    answer(served, "resume", queue, "approval", '"yes"')
    assert waiting.wait(20) == 0
    assert waiting.output.endswith('"yes"\n')


def test_ctrl_c_leaves_the_job_running(served, queue):
    waiting = served.start("run", "elsewhere", "--id", queue, "--wait")
    until(lambda: "no worker polls" in waiting.output)
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(20) == 130
    assert "is left running" in waiting.output
    assert answer(served, "status", queue)["state"] == "QUEUED"
    assert f"asked {queue} to stop" in served.run("cancel", queue).stdout
    assert answer(served, "cancel", "nobody", code=2)["error"]["type"] == "JobNotFound"


def test_migrate_agrees_with_its_sql(served, sql):
    script = served.run("migrate", "--sql").stdout
    assert sql("SELECT to_regclass('resilience.jobs')") == [(None,)]
    migrated = answer(served, "migrate")
    sql(script)
    assert migrated["previous_version"] == 0
    assert sql("SELECT max(version) FROM resilience.migrations") == [(migrated["version"],)]
