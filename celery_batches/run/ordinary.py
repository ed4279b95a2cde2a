"""The run of an ordinary task with a mixin and ``acks_late``, which Celery's tracer records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..compat.confirms import confirming
from ..compat.types import Task
from .backend import Watch


@dataclass
class Unrecorded:
    """Is returned for a run whose state the backend would not take, or whose retry the broker."""

    error: str
    #: Its retry is published. Each further run would send that again, and so would each of those.
    retried: bool = False


def run_ordinary(task: Task, test_first: bool, trace: Callable[..., Any], *args: Any) -> Any:
    """Be the pool's job. Celery sends a chain before it stores, so each rerun would send it."""
    with Watch(task) as watch, confirming(task.app):
        if test_first and watch.is_down():
            return Unrecorded(repr(watch.outage))
        try:
            result = trace(*args)
        except Exception:
            if not watch.outage:
                raise
        else:
            # An embedded worker's tracer returns its own errors too, marked as internal.
            if not (watch.outage and result[0] and getattr(result[1], "internal", False)):
                return result
    return Unrecorded(repr(watch.outage), watch.retried)
