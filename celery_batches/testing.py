"""Test a batch task with no broker, through the worker's own outcome code.

::

    good, bad = run_batch(ingest, [make_request(1), make_request("x")])
    assert (good.state, good.value) == ("SUCCESS", 1)
    assert bad.state == "FAILURE"
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from celery import states, uuid

from .client import payloads
from .compat.tasks import unproxied
from .core.buffer import Limits
from .core.clock import ManualClock
from .core.engine import Engine, Place
from .core.registry import Delivery
from .core.schedule import Rules
from .core.task_queue import Config
from .fake import FakeWorker, fake_worker
from .options import Options
from .request import STATES, Outcome, SimpleRequest, Status
from .run import lifespan
from .run.batch import local_batch, trace
from .run.record import Mode
from .task import Batches

__all__ = ["FakeWorker", "Result", "fake_worker", "make_request", "run_batch"]


@dataclass(frozen=True)
class Result:
    """What became of one request."""

    request: SimpleRequest
    #: SUCCESS, FAILURE, RETRY, REJECTED or IGNORED; PENDING if it got no outcome.
    state: str
    #: The result, or the exception.
    value: Any


def make_request(*args: Any, **kwargs: Any) -> SimpleRequest:
    """Build the request for ``task.delay(*args, **kwargs)``. Set other attributes afterwards."""
    return SimpleRequest(uuid(), args=list(args), kwargs=kwargs)


def run_batch(task: Any, requests: Iterable[SimpleRequest]) -> list[Result]:
    """Run the requests as one batch, and return their results in the same order.

    Hooks, signals, retry limits and ``isolate_failures`` act as on a worker. Nothing is stored or
    published: a retry, a link or an errback is not run. The requests are left as they were.
    """
    task = unproxied(task)
    if not isinstance(task, Batches):
        raise TypeError(f"{task!r} is not a Batches task")
    lifespan.enter(task)
    return _run_in_parts(task, list(requests))


def _run_in_parts(task: Batches, requests: list[SimpleRequest]) -> list[Result]:
    engine = Engine(ManualClock(), lambda delivery: str(delivery.serial))
    rules = Rules(isolate_failures=Options.of(task).isolate_failures)
    queue = engine.configure(task.name, Config(Limits(len(requests) or 1, 0), rules))
    deliveries = [Delivery(task.name, request.id, request, 0) for request in requests]
    for delivery in deliveries:
        engine.registry.add(delivery)
        engine.place(delivery, Place())
    outcomes: dict[Delivery, Outcome] = {}
    while (run := engine.take(queue)) and engine.submit(queue, run):
        batch = local_batch(split=queue.schedule.leaves_failures_open(run)[0])
        ending = trace(
            task, batch, [_fresh(each.message, task) for each in run.deliveries], Mode.DRY
        )
        outcomes.update(zip(run.deliveries, ending.outcomes, strict=True))
        run.health = ending.health
        engine.end(queue, run, ending.outcomes)
    return [_result(each.message, outcomes[each]) for each in deliveries]


def _fresh(request: SimpleRequest, task: Any) -> SimpleRequest:
    """Build the request anew for one run, as a worker does from its message."""
    fresh = copy.copy(request)
    args = request.args
    if getattr(task, "has_payload", False):
        args = list(task.signature(args).args)  # as they would be sent
    fresh.args, fresh.kwargs = copy.deepcopy((args, request.kwargs))
    fresh.name = request.name or task.name
    fresh.task = task.name
    fresh.ignore_result = request.ignore_result or bool(task.ignore_result)
    fields = {"id": request.id, "task": task.name, "retries": request.retries}
    fresh.request_dict = {**fresh.headers, **fields, **request.request_dict}
    vars(fresh).pop("payload", None)
    return payloads.load(task, fresh)


def _result(request: SimpleRequest, outcome: Outcome) -> Result:
    value = outcome.value.exc if outcome.status is Status.RETRIED else outcome.value
    return Result(request, STATES.get(outcome.status, states.PENDING), value)
