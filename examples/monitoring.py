"""Serve a worker's metrics to Prometheus on one port, and touch a file for a liveness probe."""

import os
from pathlib import Path

from celery import Celery, signals
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import start_http_server

from celery_batches import Batches

app = Celery(broker=os.environ["BROKER_URL"])


@signals.worker_init.connect
def serve_metrics(**_):
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    start_http_server(int(os.environ.get("METRICS_PORT", 9100)), os.environ.get("METRICS_HOST", ""))


@signals.heartbeat_sent.connect
def show_life(**_):
    """The consumer's loop sends a heartbeat every two seconds, unless it is stuck."""
    Path(os.environ.get("ALIVE_FILE", "/tmp/worker-alive")).touch()


@app.task(name="ingest", base=Batches, flush_every=4, flush_interval=60)
def ingest(requests):
    for request in requests:
        request.succeed() if request.args[0] else request.fail(ValueError("zero"))
