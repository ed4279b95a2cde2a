"""Run one batch, in the pool or eagerly: the body, the outcomes, the hooks and the signals."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states, uuid
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.nodenames import gethostname
from kombu.serialization import prepare_accept_content

from .. import telemetry
from ..client.payloads.values import is_numpy
from ..compat.tasks import as_current_task, raise_soft_limit_in, success_extras, unproxied
from ..compat.types import Task
from ..core.chunks import CHUNK, abridged, chunks
from ..core.outage import Health
from ..core.policy import PASSES, WITHDRAWN
from ..exceptions import PauseKey
from ..message import build_request, unreadable_request
from ..request import Outcome, SimpleRequest, Status, cause_of
from ..telemetry.metrics import count_requests, has_provider, measure_batch
from . import failures, lifespan
from .early import ALONE, Early, Pooled
from .errors import Errors
from .failures import safely
from .protocol import Batch, Ending, Report, as_text, report_of
from .record import Mode, Recorder

logger = logging.getLogger(__name__)

_SUCCEEDED = Outcome(Status.SUCCEEDED)


def apply_batches_task(
    task: Task, args: tuple[list[SimpleRequest]], loglevel: int = 0, logfile: str | None = None
) -> Any:
    """Run ``args[0]`` as one batch in this process, and return what the body returns."""
    lifespan.enter(unproxied(task))
    return trace(task, local_batch(), args[0]).retval


def local_batch(id: str | None = None, split: bool = False) -> Batch:
    """Describe a batch that no worker dispatched."""
    return Batch(id or uuid(), gethostname(), split=split)


def run_in_pool(task: Task, batch: Batch) -> Report:
    """Be the pool's job."""
    began = time.monotonic()
    ending = run_items(task, batch)
    report = report_of(ending, task, batch, time.monotonic() - began)
    _drop_tracebacks([ending.error, *(r._outcome.value for r in ending.every if r._outcome)])
    return report


def run_items(task: Task, batch: Batch) -> Ending:
    """Decode a batch and run it. The outcomes are in the order of its items."""
    try:
        lifespan.enter(task)
    except Exception:
        logger.exception("The lifespan of %s has failed, so its requests will run later", task.name)
        return Ending([Outcome(Status.POSTPONED)] * len(batch.items))
    outcomes = [WITHDRAWN] * len(batch.items)
    requests = _build(task, batch, range(len(outcomes)))
    if task.acks_late and task.app.conf.worker_deduplicate_successful_tasks:
        again = [request for request in requests.values() if request.redelivered]
        done = Recorder(task, pipeline=batch.fast_path).succeeded(again)
        for position in [position for position in requests if requests[position] in done]:
            outcomes[position] = Outcome(Status.IGNORED)
            del requests[position]

    def withdrawn() -> set[SimpleRequest]:
        return {requests[p] for p in batch.withdrawals.read() if p in requests}

    @functools.cache
    def positions() -> dict[SimpleRequest, int]:
        return {request: position for position, request in requests.items()}

    def announce(early: dict[SimpleRequest, Outcome], errors: Errors) -> None:
        if batch.report_early:
            texts = as_text(early.values(), task, batch, errors)
            batch.report_early(
                batch.id, dict(zip(map(positions().__getitem__, early), texts, strict=True))
            )

    if not requests:
        return Ending(outcomes)
    newest = newest_of(requests, batch.alike)
    ending = trace(task, batch, newest, Mode.WORKER, Pooled(withdrawn, announce))
    for position, request in requests.items():
        outcomes[position] = ending.every[request]
    ending.outcomes = outcomes
    return ending


def newest_of(requests: dict[int, SimpleRequest], alike: Sequence[int]) -> list[SimpleRequest]:
    """Return the requests that the body gets, each knowing those that it has replaced."""
    if not alike:
        return list(requests.values())
    newest = []
    for start, end in itertools.pairwise(itertools.accumulate(alike, initial=0)):
        if same := [requests[position] for position in range(start, end) if position in requests]:
            newest.append(same.pop())
            newest[-1]._replaced = same
    return newest


def record_unfinished(
    task: Task,
    batch: Batch,
    wanted: Sequence[Outcome],
    lock: AbstractContextManager[Any],
    error: Exception | None = None,
    began: float | None = None,
) -> Ending:
    """Give outcomes to requests whose run died with ``error``, or never began.

    The lock is held for a few at a time. ``began`` is given if the run took its span with it.
    """
    outcomes = [WITHDRAWN] * len(wanted)
    places: dict[int, SimpleRequest] = {}
    every: dict[SimpleRequest, Outcome] = {}
    recorder = Recorder(task, pipeline=batch.fast_path, in_place=batch.in_place)
    for part in chunks([n for n, outcome in enumerate(wanted) if outcome is not WITHDRAWN], CHUNK):
        with lock, recorder.watch:
            requests = _build(task, batch, part)
            for position, request in requests.items():
                places[position] = request
                request._outcome = wanted[position]
            done = recorder.succeeded(list(requests.values()))
            every.update(dict.fromkeys(done, _SUCCEEDED))
            every.update(recorder.record([r for r in requests.values() if r not in done]))
        if len(part) == CHUNK:
            time.sleep(0.001)  # for whoever waits for the lock, or on a green pool for its turn
    held = list(places.values())
    ending = Ending(outcomes, error=error, every=every, errors=recorder.errors)
    with lock, telemetry.observe(task, batch, held, began, span=began is not None) as observe:
        failures.conclude(task, batch, every, error, recorder.errors)
        observe(error, every)
        if error:
            _announce_failure(task, batch.id, (held,), error, ending)
    if expired := [request.id for request in held if every[request].status is Status.EXPIRED]:
        logger.info(
            "Discarding %d expired requests of %s: %s", len(expired), task.name, abridged(expired)
        )
    for position, request in places.items():
        outcomes[position] = every[request]
    return ending


def _build(task: Task, batch: Batch, positions: Iterable[int]) -> dict[int, SimpleRequest]:
    """Return the requests that are still wanted by position. A malformed one has failed already."""
    accept = prepare_accept_content(task.app.conf.accept_content)
    requests = {}
    withdrawn = batch.withdrawals.read()
    with _no_collection():
        for position in positions:
            if position not in withdrawn:
                decode, data = batch.items[position]
                try:
                    requests[position] = build_request(decode(data), task, batch.hostname, accept)
                except Exception as exc:
                    raise_soft_limit_in(exc)
                    about = batch.ids[position], task, batch.hostname, exc
                    requests[position] = unreadable_request((decode, data), *about)
    for position in batch.returns.keys() & requests.keys():
        request = requests[position]
        retries, is_requeued = batch.returns[position]
        request.retries = request.request_dict["retries"] = request.retries + retries
        if is_requeued:
            request.redelivered = request.delivery_info["redelivered"] = True
    return requests


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Decoding makes thousands of objects and no garbage. Looking for some adds a fifth to it."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _drop_tracebacks(values: Iterable[Any]) -> None:
    """An exception and the frames that hold it are a cycle, which would keep the batch alive."""
    for error in values:
        while isinstance(error, BaseException) and error.__traceback__:
            error.__traceback__ = None
            error = error.__context__


def trace(
    task: Task,
    batch: Batch,
    requests: Sequence[SimpleRequest],
    mode: Mode = Mode.WORKER,
    pooled: Pooled = ALONE,
) -> Ending:
    """Call the body with the requests, and carry out their outcomes."""
    valid = [request for request in requests if not request._invalid]
    args = (list(valid),)  # the body may empty its list
    context = Context(
        id=batch.id,
        task=task.name,
        args=args,
        kwargs={},
        headers={},
        hostname=batch.hostname,
        delivery_info=dict(requests[0].delivery_info if requests else {}),
        called_directly=False,
        is_eager=mode is not Mode.WORKER,
        retries=max((request.retries for request in requests), default=0),
        batch=valid,
    )
    about = {"sender": task, "task_id": batch.id, "task": task, "args": args, "kwargs": {}}
    state = retval = None
    with as_current_task(task, context), telemetry.observe(task, batch, requests) as observe:
        try:
            signals.task_prerun.send(**about)
            began = time.monotonic()
            run = _run(task, batch, requests, args, mode, pooled)
            runtime = time.monotonic() - began
            observe(run.error, run.every)
            if batch.measure and has_provider():
                measure_batch(task.name, batch, len(requests), runtime)
                count_requests(task.name, Counter(each.status for each in run.every.values()))
            state, retval = _announce(task, context, run, runtime)
        finally:
            signals.task_postrun.send(**about, retval=retval, state=state)
            if mode is Mode.WORKER:
                safely(task.backend.process_cleanup)
                safely(task.app.loader.on_process_cleanup)
    return run


def _run(
    task: Task,
    batch: Batch,
    requests: Sequence[SimpleRequest],
    args: tuple[list[SimpleRequest]],
    mode: Mode,
    pooled: Pooled,
) -> Ending:
    """Do the part of a run that comes between ``task_prerun`` and the hooks of its end."""
    recorder = Recorder(task, requests, mode, batch.fast_path, batch.in_place)
    run = Ending([], errors=recorder.errors)
    given = list(args[0])
    error: Exception | None = None
    early = Early(recorder, batch, requests, pooled)
    with recorder.watch:
        try:
            if given or not requests:  # a batch of only invalid requests skips the body
                recorder.start(given)
                with early:
                    run.retval = _call_body(task, batch.id, args)
        except Exception as exc:
            error = exc
        waiting = [r for r in given if r._outcome is None and r.id not in recorder.watch.results]
        if error is None and task.has_payload:
            error = _answer(given, args[0], waiting, run.retval)
        elif error is None and mode is Mode.EAGER and requests[0]._outcome is None:
            requests[0].succeed(run.retval)
        run.error = error
        expected = (Ignore, Reject, PauseKey, *task.throws)
        unexpected = run.cause is not None and not isinstance(run.cause, expected)
        split = batch.split or (batch.keep and unexpected)
        run.every = recorder.record(early.rest(), error, split, pooled.withdrawn())
    failures.conclude(task, batch, run.every, error, run.errors)
    run.every.update(early.done)
    run.outcomes = [run.every[request] for request in requests]
    # The worker pauses a task whose runs keep failing, so it must know what this one showed.
    if isinstance(error, Ignore) or any(outcome.status in PASSES for outcome in run.outcomes):
        run.health = Health.PASSED
    elif unexpected and (waiting or isinstance(error, Retry)):
        run.health = Health.FAILED
    return run


def _call_body(task: Task, batch_id: str, args: tuple[list[SimpleRequest]]) -> Any:
    task.app.loader.on_task_init(batch_id, task)
    task.before_start(batch_id, args, {})
    value = task(*args)
    # A generator has yet to do its work, and its errors are the body's.
    return list(value) if task.has_payload and isinstance(value, Iterator) else value


def _answer(
    given: list[SimpleRequest], left: list[SimpleRequest], waiting: list[SimpleRequest], values: Any
) -> Exception | None:
    """Give an outcome to the requests for which a ``batch_task`` body has returned without one.

    ``left`` is the list that it was ``given``, as it has left that.
    """
    if not (isinstance(values, list) or (is_numpy(values) and values.ndim)):
        for request in waiting:
            request._outcome = _SUCCEEDED
        return None
    if len(values) != len(given):
        error = ValueError(f"The body returned {len(values)} values for {len(given)} requests")
    elif waiting and len(left) == len(given) and left != given:
        error = ValueError(
            "The body reordered its list, so it is not known whose values it returned. Sort a "
            "copy, or call request.succeed()"
        )
    else:
        value_of = dict(zip(given, values, strict=True))
        for request in waiting:
            request._outcome = Outcome(Status.SUCCEEDED, value_of[request])
        return None
    for request in waiting:  # and not split or retried, for the body has done its work
        request.fail(error)
    return error


def _announce(task: Task, context: Any, run: Ending, runtime: float) -> tuple[str, Any]:
    """Fire the hooks and signals once for the batch, and return its state and value."""
    call = context.id, context.args, context.kwargs
    error = run.error
    if run.outcomes and all(outcome is WITHDRAWN for outcome in run.outcomes):
        return states.IGNORED, None
    if error is None:
        safely(task.on_success, run.retval, *call)
        signals.task_success.send(sender=task, result=run.retval, **success_extras(runtime))
        safely(task.after_return, states.SUCCESS, run.retval, *call, None)
        return states.SUCCESS, run.retval
    if isinstance(error, Ignore):
        return states.IGNORED, error
    if isinstance(error, PauseKey):
        return states.RETRY, error
    if isinstance(error, Reject):
        logger.warning("Batch %s[%s] rejected: %s", task.name, context.id, error)
        return states.REJECTED, error

    # Each request counts its own retries, so the batch failed only if none had one left.
    retried = next((each for each in run.outcomes if each.status is Status.RETRIED), None)
    retry = retried and retried.value
    failed = [o.value for o in run.outcomes if o.status in (Status.FAILED, Status.SUSPECTED)]
    if isinstance(error, Retry) and not (retry or failed):
        retry = error
    if retry and (isinstance(error, Retry) or (retried and cause_of(retried) is error)):
        einfo = exception_info(error)
        safely(task.on_retry, run.cause, *call, einfo)
        signals.task_retry.send(sender=task, request=context, reason=retry, einfo=einfo)
        return states.RETRY, retry
    if isinstance(error, Retry):
        error = next((cause for cause in failed if cause is not None), error.exc or error)
    _announce_failure(task, context.id, context.args, error, run)
    return states.FAILURE, error


def _announce_failure(
    task: Task, batch_id: str, args: Any, error: BaseException, ending: Ending
) -> None:
    """Log a failed batch, and fire its hooks and ``task_failure``, unless it is to be split."""
    every = ending.every
    if any(outcome.status is Status.SUSPECTED for outcome in every.values()):
        what = "is split" if len(every) > 1 else "will run again"
        text = ending.errors[error].text
        logger.info("Batch %s[%s] raised %.500s, and %s", task.name, batch_id, text, what)
        safely(task.after_return, states.FAILURE, error, batch_id, args, {}, None)
        return
    failed = [request.id for request, outcome in every.items() if outcome.status is Status.FAILED]
    failures.log_batch(task, batch_id, error, failed, ending.errors)
    einfo = exception_info(error)
    safely(task.on_failure, error, batch_id, args, {}, einfo)
    signals.task_failure.send(
        sender=task,
        task_id=batch_id,
        exception=error,
        args=args,
        kwargs={},
        traceback=error.__traceback__,
        einfo=einfo,
    )
    safely(task.after_return, states.FAILURE, error, batch_id, args, {}, None)


def exception_info(error: BaseException) -> Any:
    """``ExceptionInfo`` needs a traceback, which an error that was never raised lacks."""
    if error.__traceback__ is not None:
        return ExceptionInfo((type(error), error, error.__traceback__))
    try:
        raise error
    except BaseException:
        return ExceptionInfo()
