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
from .core.isolation import Search
from .fake import FakeWorker, fake_worker
from .options import Options
from .request import STATES, Outcome, SimpleRequest, Status
from .run import aio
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
    return aio.clear_of_loop(task, lambda: _run_in_parts(task, list(requests)))


def _run_in_parts(task: Batches, requests: list[SimpleRequest]) -> list[Result]:
    isolate = Options.of(task).isolate_failures
    search: Search[int] = Search(len(requests))
    outcomes: dict[int, Outcome] = {}
    part = list(range(len(requests)))
    while part:
        batch = local_batch(split=isolate and len(part) > 1 and search.may_split)
        run = trace(task, batch, [_fresh(requests[i], task) for i in part], Mode.DRY)
        outcomes.update(zip(part, run.outcomes, strict=True))
        suspects = [i for i in part if outcomes[i].status is Status.SUSPECTED]
        search.record(run.health, suspects)
        part = search.take() if search else []
    return [_result(request, outcomes[i]) for i, request in enumerate(requests)]


def _fresh(request: SimpleRequest, task: Any) -> SimpleRequest:
    """Build the request anew for one run, as a worker does from its message."""
    fresh = copy.copy(request)
    fresh.args, fresh.kwargs = copy.deepcopy((request.args, request.kwargs))
    fresh.name, fresh.task = request.name or task.name, task.name
    fresh.ignore_result = request.ignore_result or bool(task.ignore_result)
    fields = {"id": request.id, "task": task.name, "retries": request.retries}
    fresh.request_dict = {**fresh.headers, **fields, **request.request_dict}
    vars(fresh).pop("payload", None)
    if getattr(task, "has_payload", False):
        fresh.args = list(task.signature(fresh.args).args)  # as they would be sent
    return payloads.load(task, fresh)


def _result(request: SimpleRequest, outcome: Outcome) -> Result:
    value = outcome.value.exc if outcome.status is Status.RETRIED else outcome.value
    return Result(request, STATES.get(outcome.status, states.PENDING), value)
