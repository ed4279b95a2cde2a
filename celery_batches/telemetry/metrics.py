"""OpenTelemetry metrics."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_INSTRUMENTS = {
    "size": ("histogram", "{message}", "Requests in a batch"),
    "wait": ("histogram", "s", "How long a batch's oldest request was ready"),
    "duration": ("histogram", "s", "How long a batch ran"),
    "flushes": ("counter", "{batch}", "Batches, by why they were flushed"),
    "hand_backs": ("counter", "{message}", "Messages returned to their queue"),
    "lost_leases": ("counter", "{message}", "Messages whose lease ran out"),
}

# OpenTelemetry's default buckets suit milliseconds. These are its messaging conventions', and on.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)


def has_opentelemetry() -> bool:
    return "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules


@functools.cache
def _instrument(name: str) -> Callable[[float, dict[str, str]], None]:
    from opentelemetry import metrics

    kind, unit, description = _INSTRUMENTS[name]
    create = getattr(metrics.get_meter("celery_batches"), f"create_{kind}")
    options: dict[str, Any] = {"unit": unit, "description": description}
    advice = "explicit_bucket_boundaries_advisory"  # from opentelemetry-api 1.30
    if unit == "s" and advice in inspect.signature(create).parameters:
        options[advice] = _SECONDS
    made = create(f"celery_batches.{name}", **options)
    record: Callable[[float, dict[str, str]], None] = made.add if kind == "counter" else made.record
    return record


def measure(name: str, value: float, task: str, reason: str | None = None) -> None:
    if has_opentelemetry():
        why = {"celery_batches.flush_reason": reason} if reason else {}
        _instrument(name)(value, {"celery.task_name": task, **why})
