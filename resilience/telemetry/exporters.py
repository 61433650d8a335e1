"""Sets up the OpenTelemetry SDK for our commands, from the standard `OTEL_*` variables."""

import os
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any

from opentelemetry import metrics, trace
lazy from opentelemetry.exporter.prometheus import PrometheusMetricReader
lazy from opentelemetry.sdk.metrics import MeterProvider
lazy from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
lazy from opentelemetry.sdk.trace import TracerProvider
lazy from opentelemetry.sdk.trace.export import BatchSpanProcessor

from resilience.errors import SetupError
from resilience.telemetry import tracing

INSTALL = "pip install 'workflow-resilience[otel]'"


def set_up_exporters(*, scraped: bool = False) -> None:
    """`scraped` adds the reader behind `/metrics`. Providers that are already set are kept."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    spans, readings = _exporters("traces"), _exporters("metrics")
    scraped = scraped and can_be_scraped()
    if not (spans or readings or scraped):
        return
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "resilience")
    if spans and not tracing.is_on():
        provider = TracerProvider()
        for exporter in spans:
            provider.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
    if (readings or scraped) and not isinstance(metrics.get_meter_provider(), MeterProvider):
        readers = [
            r if isinstance(r, MetricReader) else PeriodicExportingMetricReader(r) for r in readings
        ]
        if scraped and "prometheus" not in os.environ.get("OTEL_METRICS_EXPORTER", ""):
            readers.append(PrometheusMetricReader())
        metrics.set_meter_provider(MeterProvider(readers))


def can_be_scraped() -> bool:
    return bool(
        entry_points(group="opentelemetry_metrics_exporter", name="prometheus")
        and find_spec("prometheus_client")
    )


def _exporters(signal: str) -> list[Any]:
    def otlp(setting: str) -> str | None:
        names = (f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}", f"OTEL_EXPORTER_OTLP_{setting}")
        return next(filter(None, map(os.environ.get, names)), None)

    variable = f"OTEL_{signal.upper()}_EXPORTER"
    chosen = os.environ.get(variable) or ("otlp" if otlp("ENDPOINT") else "none")
    exporters = []
    for name in {name.strip().lower() for name in chosen.split(",")} - {"none", ""}:
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
        if not (found := entry_points(group=f"opentelemetry_{signal}_exporter", name=name)):
            raise SetupError(
                f"the OTEL_* variables ask for the {signal} exporter {name}, which is not installed; "
                f"{INSTALL} has OTLP over HTTP, and {variable}=none turns it off"
            )
        exporters.append(found[name].load()())
    return exporters
