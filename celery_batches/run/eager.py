"""``Batches.apply``: a batch of one, run in the caller."""

from __future__ import annotations

from typing import Any

from celery import states, uuid
from celery.utils.functional import maybe_list
from celery.utils.nodenames import gethostname

from ..client import payloads
from ..compat.tasks import eager_result
from ..compat.types import Task
from ..request import STATES, SimpleRequest, Status
from . import lifespan
from .batch import local_batch, trace
from .record import Mode


def apply(task: Task, args: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
    id = options.get("task_id") or uuid()
    parent = task.app.current_task.request if task.app.current_task else None
    headers = options.get("headers") or {}
    retries = options.get("retries") or 0
    route = {key: options.get(key) for key in ("exchange", "routing_key", "priority")}
    request = SimpleRequest(
        id,
        task.name,
        args,
        dict(kwargs),
        {"is_eager": True, **route},
        gethostname(),
        options.get("ignore_result", task.ignore_result),
        request_dict={**headers, "id": id, "task": task.name, "retries": retries, "kwargs": kwargs},
        retries=retries,
        callbacks=maybe_list(options.get("link")),
        errbacks=maybe_list(options.get("link_error")),
        parent_id=parent and parent.id,
        root_id=(parent and parent.root_id) or id,
    )
    payloads.load(task, request)
    lifespan.enter(task)
    run = trace(task, local_batch(id), [request], Mode.EAGER)
    status, value, traceback, *_ = run.outcomes[0]
    throw = options.get("throw")
    if status is Status.RETRIED:
        return value.sig.apply(retries=retries + 1, throw=throw)
    if throw is None:
        throw = task.app.conf.task_eager_propagates
    if throw and STATES[status] == states.FAILURE:
        raise value
    return eager_result(task, id, value, STATES[status], traceback)
