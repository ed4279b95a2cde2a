"""Run one batch, in the pool or eagerly: the body, the outcomes, the hooks and the signals."""

from __future__ import annotations

import contextlib
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import signals, states, uuid
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.nodenames import gethostname
from celery.utils.saferepr import saferepr
from kombu.serialization import prepare_accept_content
from kombu.utils.encoding import safe_repr

from . import compat, results, telemetry, wire
from .outcomes import Mode, Recorder
from .request import SimpleRequest
from .wire import Batch, Ending, Fate, Report

logger = logging.getLogger(__name__)

WITHDRAWN = Ending(Fate.WITHDRAWN)


@dataclass
class Run:
    """What came of calling the body once."""

    endings: list[Ending]
    retval: Any = None
    error: Exception | None = None


def apply_batches_task(
    task: Any, args: tuple[list[SimpleRequest]], loglevel: int = 0, logfile: str | None = None
) -> Any:
    """Run ``args[0]`` as one batch in this process, and return what the body returns."""
    return trace(task, local_batch(), args[0]).retval


def local_batch(id: str | None = None, split: bool = False) -> Batch:
    """Describe a batch that no worker dispatched."""
    id = id or uuid()
    return Batch(id, gethostname(), [], wire.Withdrawals(id, shared_memory=True), split=split)


def run_in_pool(task: Any, batch: Batch) -> Report:
    """Be the pool's job. The report holds nothing of the user's, so it always pickles."""
    began = time.monotonic()
    accept = prepare_accept_content(task.app.conf.accept_content)
    items = batch.open()
    endings = [WITHDRAWN] * len(items)
    requests: dict[int, SimpleRequest] = {}
    withdrawn = batch.withdrawals.read()
    with _no_collection():
        for position, item in enumerate(items):
            if position not in withdrawn:
                try:
                    requests[position] = wire.unpack(item, task, batch.hostname, accept)
                except Exception as exc:
                    compat.raise_soft_limit_in(exc)
                    endings[position] = Ending(Fate.INVALID, exc)

    if task.acks_late and task.app.conf.worker_deduplicate_successful_tasks:
        recorder = Recorder(task)
        for position, request in list(requests.items()):
            if request.redelivered and recorder.has_succeeded(request):
                endings[position] = Ending(Fate.IGNORED)
                del requests[position]

    def taken_away() -> set[SimpleRequest]:
        return {requests[p] for p in batch.withdrawals.read() if p in requests}

    if requests:
        run = trace(task, batch, list(requests.values()), taken_away=taken_away)
        for position, ending in zip(requests, run.endings, strict=True):
            endings[position] = ending
    return Report([as_text(e, task, batch.events) for e in endings], time.monotonic() - began)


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


def as_text(ending: Ending, task: Any, events: bool) -> Ending:
    fate, value, traceback = ending
    if value is None:
        return ending
    if fate is Fate.SUCCEEDED:
        return Ending(fate, saferepr(value, task.resultrepr_maxsize) if events else None)
    cause = value.exc if isinstance(value, Retry) else value
    return Ending(fate, safe_repr(cause), traceback if events else None)


def trace(
    task: Any,
    batch: Batch,
    requests: Sequence[SimpleRequest],
    mode: Mode = Mode.WORKER,
    taken_away: Callable[[], set[SimpleRequest]] = set,
) -> Run:
    """Call the body with the requests, and carry out their outcomes."""
    args = (list(requests),)  # the body may empty its list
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
        batch=requests,
    )
    about = {"sender": task, "task_id": batch.id, "task": task, "args": args, "kwargs": {}}
    state = retval = None
    with compat.as_current_task(task, context), telemetry.observe(task, batch, requests) as observe:
        try:
            signals.task_prerun.send(**about)
            began = time.monotonic()
            run = _run(task, batch, requests, args, mode, taken_away)
            observe(run.error, run.endings)
            state, retval = _announce(task, context, run, time.monotonic() - began)
        finally:
            signals.task_postrun.send(**about, retval=retval, state=state)
            if mode is Mode.WORKER:
                _safely(task.backend.process_cleanup)
                _safely(task.app.loader.on_process_cleanup)
    return run


def _run(
    task: Any,
    batch: Batch,
    requests: Sequence[SimpleRequest],
    args: tuple[list[SimpleRequest]],
    mode: Mode,
    taken_away: Callable[[], set[SimpleRequest]],
) -> Run:
    recorder = Recorder(task, mode, pipeline=batch.fast_path)
    run = Run([])
    try:
        recorder.start(requests)
        task.app.loader.on_task_init(batch.id, task)
        with results.watching(recorder.backend, recorder.stored):
            task.before_start(batch.id, args, {})
            run.retval = task(*args)
    except Exception as exc:
        run.error = exc
    if mode is Mode.EAGER and run.error is None and requests[0]._outcome is None:
        requests[0].succeed(run.retval)
    if gone := taken_away():
        kept = iter(recorder.record([r for r in requests if r not in gone], run.error, batch.split))
        run.endings = [WITHDRAWN if request in gone else next(kept) for request in requests]
    else:
        run.endings = recorder.record(requests, run.error, batch.split)
    return run


def _announce(task: Any, context: Any, run: Run, runtime: float) -> tuple[str, Any]:
    """Fire the hooks and signals once for the batch, and return its state and value."""
    call = context.id, context.args, context.kwargs
    error = run.error
    if run.endings and all(ending is WITHDRAWN for ending in run.endings):
        return states.IGNORED, None
    if error is None:
        _safely(task.on_success, run.retval, *call)
        signals.task_success.send(sender=task, result=run.retval, **compat.success_extras(runtime))
        _safely(task.after_return, states.SUCCESS, run.retval, *call, None)
        return states.SUCCESS, run.retval
    if isinstance(error, Ignore):
        return states.IGNORED, error
    if isinstance(error, Reject):
        logger.warning("Batch %s[%s] rejected: %s", task.name, context.id, error)
        return states.REJECTED, error

    # Each request counts its own retries, so the batch failed only if none had one left.
    retry = next((e.value for e in run.endings if e.fate is Fate.RETRIED), None)
    failed = [
        r.id for r, e in zip(context.batch, run.endings, strict=True) if e.fate is Fate.FAILED
    ]
    if isinstance(error, Retry) and not (retry or failed):
        retry = error
    if retry and (isinstance(error, Retry) or retry.exc is error):
        if failed:
            logger.error(
                "Batch %s[%s]: out of retries: %s", task.name, context.id, ", ".join(failed)
            )
        einfo = exception_info(error)
        _safely(task.on_retry, retry.exc, *call, einfo)
        signals.task_retry.send(sender=task, request=context, reason=retry, einfo=einfo)
        return states.RETRY, retry
    if isinstance(error, Retry):
        error = next(e.value for e in run.endings if e.fate is Fate.FAILED)
    announce_failure(task, context.id, context.args, error, failed)
    return states.FAILURE, error


def announce_failure(
    task: Any, batch_id: str, args: Any, error: BaseException, failed: Sequence[str]
) -> None:
    """Log a failed batch, and fire its hooks and ``task_failure``."""
    expected = isinstance(error, tuple(task.throws))
    logger.log(
        logging.INFO if expected else logging.ERROR if failed else logging.WARNING,
        "Batch %s[%s] raised %r; failed requests: %s",
        task.name,
        batch_id,
        error,
        ", ".join(failed) or "none",
        exc_info=None if expected else error,
    )
    einfo = exception_info(error)
    _safely(task.on_failure, error, batch_id, args, {}, einfo)
    signals.task_failure.send(
        sender=task,
        task_id=batch_id,
        exception=error,
        args=args,
        kwargs={},
        traceback=error.__traceback__,
        einfo=einfo,
    )
    _safely(task.after_return, states.FAILURE, error, batch_id, args, {}, None)


def exception_info(error: BaseException) -> Any:
    if error.__traceback__ is not None:
        return ExceptionInfo((type(error), error, error.__traceback__))
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def _safely(function: Callable[..., Any], *args: Any) -> None:
    """Call a hook whose error must not change what became of the requests."""
    try:
        function(*args)
    except Exception:
        logger.exception("Error in %s", getattr(function, "__qualname__", function))
