"""Carry out each request's outcome, as Celery would for an ordinary task.

The pool, eager mode and the test kit all come through here, and so does the main process when
a batch dies without a report.
"""

from __future__ import annotations

import contextlib
import logging
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any

from celery import Task, states
from celery.backends.base import DisabledBackend
from celery.canvas import maybe_signature
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry
from celery.utils.serialization import get_pickleable_exception
from celery.utils.time import get_exponential_backoff_interval
from kombu.exceptions import OperationalError

from . import compat, results
from .request import Outcome, SimpleRequest
from .results import Unreachable
from .wire import Ending, Fate

logger = logging.getLogger(__name__)

ACKED = Ending(Fate.ACKED)


class Mode(Enum):
    WORKER = "worker"
    EAGER = "eager"
    DRY = "dry"  # stores and publishes nothing


def outcome_of(error: Exception, task: Any, request: SimpleRequest) -> Outcome:
    """Say what an exception from the body means for a request that has no outcome."""
    if isinstance(error, Ignore):
        return Outcome("ignore")
    if isinstance(error, Reject):
        return Outcome("reject", error)
    if isinstance(error, Retry):
        # ``self.retry()`` has given its outcomes already, so the body sent the retry itself.
        return Outcome("ignore")
    retried = tuple(getattr(task, "autoretry_for", ()))
    excepted = tuple(getattr(task, "dont_autoretry_for", ()))
    if not isinstance(error, retried) or isinstance(error, excepted):
        return Outcome("fail", error)
    options = dict(getattr(task, "retry_kwargs", {}))
    if backoff := getattr(task, "retry_backoff", False):
        options["countdown"] = get_exponential_backoff_interval(
            factor=int(max(1.0, float(backoff))),
            retries=request.retries,
            maximum=int(getattr(task, "retry_backoff_max", 600)),
            full_jitter=getattr(task, "retry_jitter", True),
        )
    return Outcome("retry", error, options)


def may_retry(task: Any, request: SimpleRequest, outcome: Outcome) -> bool:
    limit = (outcome.options or {}).get("max_retries")
    limit = task.max_retries if limit is None else limit
    return limit is None or request.retries < limit


class Recorder:
    """Records the outcomes of one batch."""

    def __init__(self, task: Any, mode: Mode = Mode.WORKER, pipeline: bool = False) -> None:
        self.task = task
        self.mode = mode
        self.backend = task.backend
        self.stored = results.Stored(dry=mode is Mode.DRY)
        self._pipeline = pipeline and results.can_pipeline(self.backend)
        self._stores = mode is Mode.WORKER or (mode is Mode.EAGER and task.store_eager_result)
        self._outages = (OperationalError, *compat.connection_errors(self.backend))
        self._outage: Ending | None = None
        self._must_check = mode is Mode.WORKER and task.acks_late
        self._tracebacks: dict[int, tuple[BaseException, str]] = {}

    def start(self, requests: Sequence[SimpleRequest]) -> None:
        if self.mode is not Mode.WORKER or not self.task.track_started:
            return
        try:
            for request in filter(self._keeps_result, requests):
                meta = {"pid": os.getpid(), "hostname": request.hostname}
                self.backend.store_result(request.id, meta, states.STARTED, request=request)
        except Exception as exc:
            compat.raise_soft_limit_in(exc)
            logger.exception("Could not record the start of %s", self.task.name)

    def record(
        self, requests: Sequence[SimpleRequest], error: Exception | None = None, split: bool = False
    ) -> list[Ending]:
        """Carry out the outcomes. ``error`` is what the body raised, if anything."""
        done = self._store_plain_successes(requests) if self._pipeline else set()
        endings = []
        for request in requests:
            outcome = request._outcome
            if outcome is None:
                ending = self._without_outcome(request, error, split)
            elif request in done:
                ending = Ending(Fate.SUCCEEDED, outcome.value)
            else:
                ending = self._carry_out(request, outcome)
            endings.append(ending)
        return endings

    def has_succeeded(self, request: SimpleRequest) -> bool:
        """Ask the backend whether an earlier run, or one that was cut short, stored a result."""
        if self._outage or not (results.keeps_states(self.backend) and self._keeps_result(request)):
            return False
        try:
            return bool(self.backend.get_task_meta(request.id, cache=False)["status"] == "SUCCESS")
        except self._outages as exc:
            self._outage = Ending(Fate.UNRECORDED, exc)
        except Exception as exc:  # also how a backend that cannot be read answers
            compat.raise_soft_limit_in(exc)
            logger.debug("Could not read the state of %s", request.id, exc_info=True)
        return False

    def _without_outcome(
        self, request: SimpleRequest, error: Exception | None, split: bool
    ) -> Ending:
        if request.id in self.stored.results:
            return self._as_stored(request)
        if error is None:
            awaited = request.chain or request.chord or request.callbacks
            return Ending(Fate.UNANSWERED) if awaited else ACKED
        outcome = outcome_of(error, self.task, request)
        if split and outcome.kind == "fail":
            return Ending(Fate.SUSPECTED)
        return self._carry_out(request, outcome)

    def _as_stored(self, request: SimpleRequest) -> Ending:
        state, value = self.stored.results[request.id]
        return Ending(Fate.SUCCEEDED if state == states.SUCCESS else Fate.MARKED_FAILED, value)

    def _carry_out(self, request: SimpleRequest, outcome: Outcome) -> Ending:
        if outcome.kind == "ignore":
            return Ending(Fate.IGNORED)
        # Each attempt on a backend that is down takes seconds, so one is enough for a batch.
        # But a request that is acked already has only its retry to bring it back.
        retries = outcome.kind == "retry" and may_retry(self.task, request, outcome)
        if self._outage and (self.task.acks_late or not retries):
            return self._outage
        step: Callable[[SimpleRequest, Outcome], Ending] = getattr(self, f"_{outcome.kind}")
        try:
            try:
                return step(request, outcome)
            except (Unreachable, *self._outages):
                raise
            except Exception as exc:
                # A value that does not serialize, a broken link, or no retries left.
                return self._fail(request, Outcome("fail", exc))
        except Exception as exc:
            logger.exception("Could not record the outcome of %s[%s]", request.name, request.id)
            self._outage = Ending(Fate.UNRECORDED, exc)
            return self._outage

    def _succeed(self, request: SimpleRequest, outcome: Outcome) -> Ending:
        if self.mode is Mode.DRY:
            disabled = isinstance(self.backend, DisabledBackend)
            if not (disabled or compat.ignores_result(self.task, request)):
                self.backend.encode(self.backend.prepare_value(outcome.value))
            return Ending(Fate.SUCCEEDED, outcome.value)
        unstored, keep = request.id not in self.stored.results, self._keeps_result(request)
        with self._as_current(request) as context:
            will_write = unstored and (keep or request.chord)
            if self._must_check and will_write and (request.chain or request.callbacks):
                self._must_check = False
                results.check_writable(self.backend, context)
            self._continue_canvas(context, outcome.value)
            if unstored:
                self.backend.mark_as_done(request.id, outcome.value, context, keep)
        return Ending(Fate.SUCCEEDED, outcome.value)

    def _fail(self, request: SimpleRequest, outcome: Outcome) -> Ending:
        if request.id in self.stored.results:
            return self._as_stored(request)
        text = self._traceback(outcome.value)
        exc = get_pickleable_exception(outcome.value)
        if self.mode is not Mode.DRY:
            store = self._keeps_error(request)
            with self._as_current(request) as context:
                try:
                    self.backend.mark_as_failure(request.id, exc, text, context, store)
                except Exception as cause:
                    trace = cause.__traceback__
                    if isinstance(cause, self._outages) and not compat.came_from_errback(trace):
                        raise
                    logger.exception("Error while failing %s[%s]", request.name, request.id)
                    if store:
                        # If this works, the trouble was the request's own errback or exception.
                        plain = exc if self._encodes(exc) else RuntimeError(repr(cause))
                        self._store_failure(context, plain, text)
                    in_doubt = not store or compat.came_from_chord(trace)
                    if in_doubt and compat.is_outage(self.backend, cause, trace):
                        raise Unreachable(repr(cause)) from cause
        return Ending(Fate.FAILED, exc, text)

    def _store_failure(self, context: Any, exc: BaseException, text: str) -> None:
        try:
            self.backend.store_result(context.id, exc, states.FAILURE, text, request=context)
        except Exception as cause:
            if not compat.met_garbled_state(cause.__traceback__):  # no rerun would get past that
                raise Unreachable(repr(cause)) from cause

    def _encodes(self, exc: BaseException) -> bool:
        try:
            self.backend.encode(self.backend.prepare_exception(exc))
        except Exception:
            return False
        return True

    def _retry(self, request: SimpleRequest, outcome: Outcome) -> Ending:
        if request.id in self.stored.results:
            return self._as_stored(request)
        exc, options = outcome.value, outcome.options or {}
        if not may_retry(self.task, request, outcome):
            spent = MaxRetriesExceededError(f"Can't retry {request.name}[{request.id}]")
            return self._fail(request, Outcome("fail", exc or spent))
        text = self._traceback(exc) if exc else None
        with self._as_current(request) as context:
            # RETRY goes in first, or it could overwrite what the next run stores.
            if self._keeps_error(request) and not self._outage:
                self._store_retry(context, exc, text)
            try:
                retry = Task.retry(self.task, exc=exc, throw=False, **options)
            except Reject as refusal:  # how Celery says that it could not publish
                raise refusal.reason from None
        return Ending(Fate.RETRIED, retry, text)

    def _store_retry(self, context: Any, exc: BaseException | None, text: str | None) -> None:
        try:
            self.backend.mark_as_retry(context.id, exc, text, request=context)
        except Exception as cause:
            if self.task.acks_late:
                raise
            logger.exception("Could not record the retry of %s[%s]", context.task, context.id)
            if isinstance(cause, self._outages):
                self._outage = Ending(Fate.UNRECORDED, cause)

    def _reject(self, request: SimpleRequest, outcome: Outcome) -> Ending:
        if outcome.value.requeue:
            return Ending(Fate.REQUEUED, outcome.value)
        text = self._fail(request, outcome).traceback if compat.REJECT_IS_A_FAILURE else None
        return Ending(Fate.REJECTED, outcome.value, text)

    def _continue_canvas(self, context: Any, value: Any) -> None:
        app = self.task.app
        options = {"parent_id": context.id, "root_id": context.root_id or context.id}
        if app.conf.task_inherit_parent_priority:
            options["priority"] = context.delivery_info.get("priority")
        for link in context.callbacks or ():
            maybe_signature(link, app=app).apply_async((value,), **options)
        if context.chain:
            *rest, following = context.chain
            maybe_signature(following, app=app).apply_async((value,), chain=rest, **options)

    def _store_plain_successes(self, requests: Sequence[SimpleRequest]) -> set[SimpleRequest]:
        successes = [
            (r, r._outcome.value)
            for r in requests
            if r._outcome is not None
            and r._outcome.kind == "succeed"
            and not (r.chain or r.chord or r.callbacks or r.id in self.stored.results)
            and self._keeps_result(r)
        ]
        try:
            return results.store_successes(self.backend, successes) if successes else set()
        except Exception:
            # One at a time they get Celery's retries, and an error is laid at the right door.
            logger.debug("Could not store results in bulk", exc_info=True)
            return set()

    def _keeps_result(self, request: SimpleRequest) -> bool:
        return self._stores and not compat.ignores_result(self.task, request)

    def _keeps_error(self, request: SimpleRequest) -> bool:
        even_so = self.mode is Mode.WORKER and self.task.store_errors_even_if_ignored
        return bool(even_so or self._keeps_result(request))

    def _traceback(self, exc: BaseException) -> str:
        if id(exc) not in self._tracebacks:
            self._tracebacks[id(exc)] = exc, "".join(traceback.format_exception(exc))
        return self._tracebacks[id(exc)][1]

    @contextlib.contextmanager
    def _as_current(self, request: SimpleRequest) -> Iterator[Any]:
        """Make the request ``task.request``, which is where Celery's own code looks for it."""
        context = request._context(is_eager=self.mode is not Mode.WORKER)
        self.task.request_stack.push(context)
        try:
            yield context
        finally:
            self.task.request_stack.pop()
