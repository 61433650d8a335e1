import sys
from pathlib import Path

import httpx
import pytest

TOKEN = "a-token-of-some-length"
JOBS = """
    from pydantic import BaseModel
    from temporalio import workflow
    from resilience import job

    class Order(BaseModel):
        cents: int
        parts: list["Order"] = []

    @job(http=True)
    def pay(order: Order) -> int:
        return order.cents

    @workflow.defn
    class Greeting:
        @workflow.run
        async def run(self, name: str = "you") -> str:
            return name
"""


@pytest.fixture
def shop(served):
    served.write("activities.py", JOBS)
    served.write("settings.toml", '[api]\nworkflows = ["Greeting"]')
    return served


def test_schemathesis_finds_no_fault(shop):
    shop.environment["RESILIENCE_API__TOKEN"] = TOKEN
    server = shop.start("serve", "--port", "0")
    shop.worker()  # without one, resuming a stored workflow is rightly a 503
    url = server.wait_for("api.started")["url"]
    assert url.startswith("http://127.0.0.1:")
    assert httpx.get(f"{url}/openapi.json").status_code == 401
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,"
        "response_headers_conformance,response_schema_conformance,ignored_auth"
    )
    run = shop.run(
        *("run", f"{url}/openapi.json", "--header", f"Authorization: Bearer {TOKEN}"),
        *(
            "--checks",
            checks,
            "--phases",
            "coverage,fuzzing",
            "--seed",
            "1",
            "--max-examples",
            "10",
        ),
        command=[Path(sys.executable).with_name("schemathesis")],
    )
    assert run.returncode == 0, run.stdout + run.stderr
    server.terminate()
    assert server.wait(20) == 0
    assert TOKEN not in server.output


def test_another_address_needs_a_token(project):
    refused = project.run("serve", "--host", "0.0.0.0", "--port", "0")
    assert refused.returncode == 2
    assert "[api] token" in refused.stderr


def test_an_unknown_workflow_stops_the_command(shop):
    shop.write("settings.toml", '[api]\nworkflows = ["Greting"]')
    refused = shop.run("serve", "--port", "0")
    assert refused.returncode == 2
    assert "'Greting'" in refused.stderr


def test_a_missing_extra_is_named(project):
    run = project.python("import sys; sys.modules['fastapi'] = None; import resilience.api")
    assert "SetupError: HTTP needs the `api` extra" in run.stderr
