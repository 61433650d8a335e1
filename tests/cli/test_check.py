import json

from psycopg.conninfo import make_conninfo

from resilience.testing import LocalStack


def findings(project):
    result = project.run("check", "--json")
    return result.returncode, {found.pop("subject"): found for found in json.loads(result.stdout)}


def test_a_sound_setup_passes(served):
    served.write("activities.py", "from resilience import job\n@job\ndef tick(db): ...")
    code, found = findings(served)
    assert code == 0
    assert {subject for subject in found if found[subject]["verdict"] != "ok"} == {"workers"}
    assert found.keys() >= {"settings", "code", "temporal", "postgres", "pooler", "schema"}


def test_each_fault_comes_with_its_mend(served, url, sql, queue):
    sql(f"""CREATE ROLE "{queue}" LOGIN PASSWORD 'hunter2'""")
    served.environment["RESILIENCE_POSTGRES__URL"] = make_conninfo(
        url, user=queue, password="hunter2"
    )
    served.environment["RESILIENCE_TEMPORAL__NAMESPACE"] = "nowhere"
    served.write("settings.toml", "[schedules.s]\nrun = 'gone'\nevery = 5")
    code, found = findings(served)
    assert code == 1
    assert "names gone" in found["code"]["detail"]
    assert "namespace" in found["temporal"]["mend"]
    assert "resilience migrate" in found["schema"]["mend"]
    assert "hunter2" not in str(found)


def test_it_says_when_the_local_database_has_replaced_ours(project):
    project.write(".env", "RESILIENCE_POSTGRES__URL=postgresql://app@db.invalid/app")
    with LocalStack(project.folder / ".resilience"):
        assert "replaces the one in .env" in findings(project)[1]["settings"]["detail"]
