"""The commands that flush, pause, resume and change a batch task."""

from collections.abc import Callable
from typing import Any

from celery.exceptions import ImproperlyConfigured

from ..compat.types import Panel
from ..core.flush import Reason
from ..core.waits import ALL, Waits, name_of
from ..options import LIVE, checked
from .tasks import BatchTask


def batches_flush(
    panel: Panel, task: str | None = None, key: Any = None, **_: object
) -> dict[str, str]:
    """Flush a batch task's ready requests now: all, or those of one key."""
    if not (batch_task := _find(panel, task)):
        return _unknown(task)
    buffer = batch_task.queue.buffer
    wanted = _text_of(key)
    keys = [each for each in buffer.waiting_keys() if key is None or str(each) == wanted]
    count = buffer.force(keys, Reason.CONTROL)
    runtime = panel.consumer.batches_step.runtime
    runtime.loop.call(runtime.engine.stir, batch_task.name)
    return {"ok": f"flushing {count} requests of {task}"}


def batches_pause(
    panel: Panel, task: str | None = None, key: Any = None, **_: object
) -> dict[str, str]:
    """Begin no more batches of a task, or of one of its keys, until it is resumed."""
    return _change_wait(panel, task, key, Waits.pause, "paused")


def batches_resume(
    panel: Panel, task: str | None = None, key: Any = None, **_: object
) -> dict[str, str]:
    """End the wait of one key, or of a task and all its keys."""
    return _change_wait(panel, task, key, Waits.resume, "resumed")


def _change_wait(
    panel: Panel, task: str | None, key: Any, change: Callable[[Waits, str], None], done: str
) -> dict[str, str]:
    if not (batch_task := _find(panel, task)):
        return _unknown(task)
    runtime = panel.consumer.batches_step.runtime
    name = ALL if key is None else name_of(_text_of(key))
    runtime.loop.call(change, batch_task.queue.waits, name)
    runtime.loop.call(runtime.engine.stir, batch_task.name)
    return {"ok": f"{done} {task}" if key is None else f"{done} a key of {task}"}


def _text_of(key: Any) -> str:
    """A key comes as text or as JSON, which has no tuples."""
    return str(tuple(key) if isinstance(key, list) else key)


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
    if batch_task.options.partitions and "max_batches_per_key" in values:
        return {"error": "with partitions, max_batches_per_key is 1"}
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
