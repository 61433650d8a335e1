import json
import shlex


def test_the_printed_lines_run_as_they_are(project):
    printed = project.run("init").stdout.splitlines()
    worker, run = [shlex.split(line)[1:] for line in printed if line.startswith("  resilience ")]
    process = project.start(*worker)
    try:
        process.wait_for("worker.started")
        result = project.run(*run)
        assert json.loads(result.stdout) == {"account": "ada", "cents": 900}, result.stderr
    finally:
        process.terminate()
        process.wait(60)


def test_nothing_is_overwritten(project):
    mine = {"settings.toml": '[worker]\nmodules = ["mine"]\n', "first_job.py": "# mine\n"}
    for name, text in mine.items():
        project.write(name, text)
    answer = json.loads(project.run("init", "--json").stdout)
    assert (answer["written"], answer["kept"]) == ([], list(mine))
    assert 'modules = ["mine", "first_job"]' in answer["advice"]
    assert {name: (project.folder / name).read_text() for name in mine} == mine
