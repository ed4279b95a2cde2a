"""``control batches_flush`` and ``control batches_set``."""

from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..compat.types import Panel
from ..core.flush import Reason
from ..options import LIVE, checked
from .tasks import BatchTask


def batches_flush(
    panel: Panel, task: str | None = None, key: Any = None, **_: object
) -> dict[str, str]:
    """Flush a batch task's ready requests now: all, or those of one key."""
    if not (batch_task := _find(panel, task)):
        return _unknown(task)
    buffer = batch_task.queue.buffer
    wanted = str(tuple(key) if isinstance(key, list) else key)  # it has come as text or JSON
    keys = [each for each in buffer.waiting_keys() if key is None or str(each) == wanted]
    count = buffer.force(keys, Reason.CONTROL)
    runtime = panel.consumer.batches_step.runtime
    runtime.loop.call(runtime.engine.stir, batch_task.name)
    return {"ok": f"flushing {count} requests of {task}"}


def batches_set(
    panel: Panel, task: str | None = None, options: Any = (), **more: Any
) -> dict[str, str]:
    """Change a batch task's size, interval or limits, until the worker restarts."""
    if not (batch_task := _find(panel, task)):
        return _unknown(task)
    if not isinstance(options, dict):
        words = [options] if isinstance(options, str) else options
        options = {name: value for name, _, value in (str(word).partition("=") for word in words)}
    given = {**options, **more}
    if not given or not given.keys() <= set(LIVE):
        wrong = f"cannot set {', '.join(sorted(given.keys() - set(LIVE)))}: " if given else ""
        return {"error": f"{wrong}give NAME=VALUE for any of {', '.join(LIVE)}"}
    try:
        values = {
            name: checked(name, None if str(v).lower() == "none" else v)
            for name, v in given.items()
        }
    except ImproperlyConfigured as exc:
        return {"error": str(exc)}
    for name, value in values.items():
        setattr(batch_task.task, name, value)
    runtime = panel.consumer.batches_step.runtime
    runtime.loop.call(runtime.follow_options, batch_task)
    return {"ok": f"{task}: {', '.join(f'{name}={value}' for name, value in values.items())}"}


def _find(panel: Panel, task: str | None) -> BatchTask | None:
    step = getattr(panel.consumer, "batches_step", None)
    return step.runtime.tasks.batches.get(task) if step and step.runtime else None


def _unknown(task: str | None) -> dict[str, str]:
    return {"error": f"{task!r} is not a batch task on this worker"}
