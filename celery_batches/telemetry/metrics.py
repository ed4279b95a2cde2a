"""OpenTelemetry's metrics.

The main process records them all. If it has no provider, a batch's own are left to the pool,
whose processes may have one each.
"""

import functools
import inspect
import os
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ..core.registry import Registry, State
from ..request import Status
from ..run.protocol import Batch
from .otel import has_opentelemetry

# OpenTelemetry's default buckets suit milliseconds. These are its messaging conventions', and on.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)
_BUCKETS = {"s": _SECONDS, "1": (0.1, 0.25, 0.5, 0.75, 0.9, 1)}

_INSTRUMENTS = {
    "size": ("histogram", "{message}", "Requests in a batch"),
    "fill": ("histogram", "1", "A batch's size over flush_every"),
    "wait": ("histogram", "s", "How long a batch's oldest request was ready"),
    "lag": ("histogram", "s", "From the publishing of a batch's first request to its dispatch"),
    "duration": ("histogram", "s", "How long a batch ran"),
    "flushes": ("counter", "{batch}", "Batches, by why they were flushed"),
    "requests": ("counter", "{message}", "Requests, by how their run ended"),
    "hand_backs": ("counter", "{message}", "Messages returned to their queue"),
    "lost_leases": ("counter", "{message}", "Messages whose lease ran out"),
}

#: Each with its process, for a forked one has a stale copy.
_registries: "weakref.WeakKeyDictionary[Registry, int]" = weakref.WeakKeyDictionary()


def has_provider() -> bool:
    if not has_opentelemetry():
        return False
    from opentelemetry import metrics

    # The API's own providers record nothing, and their classes are private.
    return "opentelemetry.metrics" not in type(metrics.get_meter_provider()).__module__


def measure(name: str, value: float, task: str, **labels: str) -> None:
    if has_opentelemetry():
        own = {f"celery_batches.{label}": text for label, text in labels.items()}
        _instrument(name)(value, {"celery.task_name": task, **own})


def measure_batch(task: str, batch: Batch, size: int, runtime: float) -> None:
    measure("size", size, task)
    measure("wait", batch.wait, task)
    measure("duration", runtime, task)
    measure("flushes", 1, task, **({"flush_reason": batch.reason} if batch.reason else {}))
    for name, value in ("fill", batch.fill), ("lag", batch.lag):
        if value is not None:
            measure(name, value, task)


def count_requests(task: str, counts: Mapping[Status, int]) -> None:
    for status, count in counts.items():
        measure("requests", count, task, outcome=status.value)


def watch(registry: Registry) -> None:
    """Have the held requests reported, from when the application has imported OpenTelemetry."""
    if registry not in _registries and has_opentelemetry():
        _registries[registry] = os.getpid()
        _held_gauge()


@functools.cache
def _held_gauge() -> None:
    from opentelemetry import metrics

    def observe(options: object) -> Iterator[Any]:
        for registry, pid in list(_registries.items()):
            if pid != os.getpid():
                continue
            for task, counts in list(registry.counts.items()):
                for state in set(State) - {State.DONE}:
                    labels = {"celery.task_name": task, "celery_batches.state": state.value}
                    yield metrics.Observation(counts[state], labels)

    metrics.get_meter("celery_batches").create_observable_gauge(
        "celery_batches.held", [observe], "{message}", "Requests that the worker holds, by state"
    )


_LEVELS = {
    "partitions": ("{partition}", "Partitions that the worker owns"),
    "parked": ("{message}", "Requests that wait in the broker for their ETA"),
    "waiting_keys": ("{key}", "Keys that wait for a retry, a pause or their rate limit"),
    "dead_letters": ("{message}", "Dead letters that wait"),
    "dead_letter_age": ("s", "The age of the oldest dead letter"),
}


def note_level(name: str, task: str, value: float) -> None:
    if has_opentelemetry():
        _levels(name, os.getpid())[task] = value


def note_dead_letters(task: str, count: int, oldest: float | None) -> None:
    # Where the broker does not tell, the letters are at least as old as our knowledge of them.
    oldest = oldest or _levels("dead_letter_age", os.getpid()).get(task) or time.time()
    note_level("dead_letters", task, count)
    note_level("dead_letter_age", task, oldest if count else 0)


@functools.cache
def _levels(name: str, pid: int) -> dict[str, float]:
    """Make a gauge, and return its values by task. For an age, that is when it began."""
    from opentelemetry import metrics

    values: dict[str, float] = {}
    unit, description = _LEVELS[name]

    def observe(options: object) -> Iterator[Any]:
        for task, value in list(values.items()) if pid == os.getpid() else ():
            level = time.time() - value if unit == "s" and value else value
            yield metrics.Observation(level, {"celery.task_name": task})

    create = metrics.get_meter("celery_batches").create_observable_gauge
    create(f"celery_batches.{name}", [observe], unit, description)
    return values


@functools.cache
def _instrument(name: str) -> Any:
    from opentelemetry import metrics

    kind, unit, description = _INSTRUMENTS[name]
    create = getattr(metrics.get_meter("celery_batches"), f"create_{kind}")
    options: dict[str, Any] = {"unit": unit, "description": description}
    advice = "explicit_bucket_boundaries_advisory"  # from opentelemetry-api 1.30
    if unit in _BUCKETS and advice in inspect.signature(create).parameters:
        options[advice] = _BUCKETS[unit]
    made = create(f"celery_batches.{name}", **options)
    return made.add if kind == "counter" else made.record
