"""The harness's tasks, under real OpenTelemetry and Sentry SDKs that export to the ledger."""

import os

import sentry_sdk
from celery import signals
from celery.worker.control import inspect_command
from opentelemetry import metrics, trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from celery_batches import Batches
from t.harness.tasks import app, ledger, options

USED = os.environ["T_TELEMETRY"].split()


class Spans(SpanExporter):
    def export(self, spans):
        for span in spans:
            ledger.write(
                "span",
                scope=span.instrumentation_scope.name,
                name=span.name,
                kind=span.kind.name,
                id=span.context.span_id,
                parent=span.parent and span.parent.span_id,
                status=span.status.status_code.name,
                attributes=dict(span.attributes),
                links=[
                    [n.attributes["messaging.message.id"], n.context.span_id] for n in span.links
                ],
                events=[event.name for event in span.events],
            )
        return SpanExportResult.SUCCESS


def export_metrics(**_):
    """Write this process's totals."""
    data = reader.get_metrics_data()
    for scope in data.resource_metrics[0].scope_metrics if data else ():
        for metric in scope.metrics:
            for point in metric.data.data_points:
                fields = {k: getattr(point, k, None) for k in ("value", "count", "sum")}
                fields["bounds"] = getattr(point, "explicit_bounds", None)
                labels = dict(point.attributes)
                ledger.write(metric.name, unit=metric.unit, labels=labels, **fields)


if "opentelemetry" in USED:
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(Spans()))
    trace.set_tracer_provider(provider)
    reader = InMemoryMetricReader()

    def provide(**_):
        metrics.set_meter_provider(MeterProvider([reader]))

    signals.worker_process_init.connect(provide) if "in-the-pool" in USED else provide()
    CeleryInstrumentor().instrument()
    signals.worker_process_shutdown.connect(export_metrics)
    signals.worker_shutdown.connect(export_metrics)

    @inspect_command()
    def metrics_now(state):
        export_metrics()
        return {"ok": "exported"}


class Envelopes(Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            body = item.payload.json
            if item.type == "event":
                raised = body.get("exception", {}).get("values", [{}])[-1].get("value")
                crumbs = body.get("breadcrumbs", {}).get("values", ())
                ledger.write(
                    "sentry-event",
                    raised=raised,
                    message=body.get("message"),
                    tags=body.get("tags", {}),
                    contexts=body["contexts"],
                    crumbs=[c["message"] for c in crumbs if c.get("category") == "test"],
                )
            elif item.type == "check_in":
                ledger.write("check-in", id=body["check_in_id"], status=body["status"])
            elif item.type == "transaction":  # sentry-sdk 2
                span = body["contexts"]["trace"]
                note_segment(body["transaction"], span["op"], span)
            elif item.type == "span":
                for span in body["items"]:
                    if span["is_segment"]:
                        note_segment(span["name"], span["attributes"]["sentry.op"]["value"], span)


def note_segment(name, op, span):
    failed = "error" in (span.get("status") or "")
    ledger.write("sentry-span", name=name, op=op, trace=span["trace_id"], failed=failed)


if "sentry" in USED:
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",  # never connected to: the transport is the ledger
        transport=Envelopes,
        traces_sample_rate=1,
        **(
            {"trace_lifecycle": "stream"}
            if hasattr(sentry_sdk, "start_transaction") and "stream" in USED
            else {}
        ),
        integrations=[CeleryIntegration()],
        auto_enabling_integrations=False,
    )


@app.task(name="send")
def send(numbers):
    """Be a producer that is instrumented as the worker is."""
    for number in numbers:
        ledger.write("sent", id=app.tasks["batch"].delay(number).id)


@app.task(name="nested", base=Batches, flush_every=1)
async def nested(requests):
    with trace.get_tracer("test").start_as_current_span("inside"):
        raise ValueError("from an async body")


@app.task(name="tagging", base=Batches, **options.get("tagging", {}))
def tagging(requests):
    if tenant := requests[0].kwargs.get("tenant"):
        sentry_sdk.set_tag("tenant", tenant)
        sentry_sdk.add_breadcrumb(category="test", message=tenant)
    sentry_sdk.capture_message(f"batch {requests[0].args[0]}")


@app.task(name="bystander")
def bystander(number):
    sentry_sdk.capture_message(f"ordinary {number}")
