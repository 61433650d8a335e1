"""What real exporters send, from real processes."""

import gzip
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from resilience.devserver.process import Port
from tests.waiting import until

JOBS = """
    from resilience import Transient, job

    @job(http=True, exclusive="card:{card}", initial_delay=0.01)
    async def charge(card: str, db, context) -> None:
        if card == "declined":
            raise ValueError(card)
        if context.attempt == 1:
            raise Transient(f"no answer for {card}")
"""


@pytest.fixture
def collector(served):
    """The spans that reach an OTLP endpoint."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        served.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        served.environment["OTEL_BSP_SCHEDULE_DELAY"] = "100"
        yield spans
        server.shutdown()


@pytest.fixture
def port():
    with closing(Port()) as port:
        yield port.number


def get(port, path):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", timeout=20, trust_env=False)


def test_one_trace_runs_from_the_request_to_each_attempt(served, collector, port):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    served.write("activities.py", JOBS)
    served.worker()
    served.start("serve", "--port", str(port)).wait_for("api.started")
    httpx.post(
        f"http://127.0.0.1:{port}/v1/jobs/charge",
        json="4111-1111",
        headers={"traceparent": f"00-{trace}-00f067aa0ba902b7-01"},
        trust_env=False,
    ).raise_for_status()

    def names():
        return [span.name for span in collector if span.trace_id.hex() == trace]

    until(lambda: {"StartWorkflow:charge", "CompleteWorkflow:charge"} <= set(names()))
    until(lambda: any(name.startswith("POST /v1/jobs") for name in names()))
    assert names().count("RunActivity:resilience.step") == 2
    assert "4111-1111" not in str(collector)


def test_metrics_and_probes_through_an_outage(served, stack, port):
    def sample(name, **labels):
        families = text_string_to_metric_families(get(port, "/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    served.write("activities.py", JOBS)
    served.environment["RESILIENCE_WORKER__HEALTH_PORT"] = str(port)
    served.worker()
    assert get(port, "/readyz").json() == {"temporal": "ok", "postgres": "ok", "polling": "ok"}
    assert served.run("run", "charge", '"4111-1111"', "--wait").returncode == 0
    assert served.run("run", "charge", '"declined"', "--wait").returncode == 1
    assert sample("resilience_retries_total", job="charge") == 1
    assert sample("resilience_recoveries_total", job="charge") == 1
    assert sample("resilience_give_ups_total", reason="permanent") == 1
    assert sample("resilience_job_duration_seconds_count", outcome="failed") == 1
    assert sample("resilience_lock_wait_seconds_count", outcome="acquired") == 3
    assert "4111-1111" not in get(port, "/metrics").text

    stack.postgres.crash()
    served.run("run", "charge", '"4111-1111"')
    until(lambda: sample("resilience_outage_active") == 1)
    assert (get(port, "/readyz").status_code, get(port, "/healthz").status_code) == (503, 200)
    stack.postgres.start()
    until(lambda: sample("resilience_outage_duration_seconds_count") == 1)
    until(lambda: get(port, "/readyz").status_code == 200)


def test_a_worker_waiting_for_temporal_is_healthy_but_not_ready(project, port):
    project.write("activities.py", "from resilience import job\n@job\ndef tick(): ...")
    with closing(Port()) as nobody:
        project.environment["RESILIENCE_TEMPORAL__ADDRESS"] = f"127.0.0.1:{nobody.number}"
        project.environment["RESILIENCE_WORKER__HEALTH_PORT"] = str(port)
        project.start("worker").wait_for("worker.waiting_for_temporal")
        assert (get(port, "/readyz").status_code, get(port, "/healthz").status_code) == (503, 200)
