"""The ``inspect inflight`` and ``inspect batches`` commands."""

from __future__ import annotations

import time
from dataclasses import fields
from typing import Any

from ..core.inflight import State
from .lane import Lane
from .shared import Shared


def _shared(panel: Any) -> Shared | None:
    found = getattr(panel.consumer, "batches_runtime", None)
    return found.shared if found else None


def inflight(panel: Any, **_: Any) -> list[dict[str, Any]]:
    """List the messages held for batch tasks and tasks with a mixin."""
    shared, now = _shared(panel), time.monotonic()
    return [
        {"task": d.task, "id": d.id, "state": d.state.value, "age": round(now - d.received, 3)}
        for d in (shared.registry.snapshot() if shared else ())
    ]


def batches(panel: Any, **_: Any) -> dict[str, Any]:
    """Show each batch task's options, waiting requests and flushes."""
    shared = _shared(panel)
    return {name: _summary(shared, lane) for name, lane in shared.lanes.items()} if shared else {}


def _summary(shared: Shared, lane: Lane) -> dict[str, Any]:
    options = {field.name: getattr(lane.options, field.name) for field in fields(lane.options)}
    counts, runs = shared.registry.counts[lane.task.name], lane.reasons.total()
    return {
        "options": {
            name: getattr(value, "__qualname__", type(value).__name__) if callable(value) else value
            for name, value in options.items()
        },
        "states": {state.value: counts[state] for state in State if state is not State.DONE},
        "oldest_wait": round(max(time.monotonic() - lane.buffer.oldest(), 0), 3),
        "batches": runs,
        "fill_rate": round(lane.flushed / runs / lane.options.flush_every, 3) if runs else None,
        "flush_reasons": dict(lane.reasons),
    }
