"""Carry out each request's outcome, as Celery would for an ordinary task.

The pool, eager mode and the test kit all come through here, and so does the main process for a
batch that died and for requests that never ran.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Container, Iterator, Sequence
from enum import Enum
from typing import Any

from amqp.exceptions import MessageNacked
from celery import Task, signals, states
from celery.backends.base import DisabledBackend
from celery.canvas import maybe_signature
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry
from celery.utils.time import get_exponential_backoff_interval, maybe_iso8601
from kombu.exceptions import EncodeError, OperationalError

from ..client import payloads
from ..compat import REJECT_IS_A_FAILURE
from ..compat.confirms import confirming
from ..compat.tasks import connection_errors, ignores_result, raise_soft_limit_in
from ..request import Outcome, SimpleRequest, Status, cause_of, context_of
from . import backend, bulk
from .backend import Watch
from .bulk import Write
from .errors import Errors

logger = logging.getLogger(__name__)

ACKED, SUSPECTED, WITHDRAWN = map(Outcome, (Status.ACKED, Status.SUSPECTED, Status.WITHDRAWN))
_NO_CAUSE = Outcome(Status.RETRIED)

Step = Callable[[SimpleRequest, Outcome], Outcome]


class Mode(Enum):
    WORKER = "worker"
    EAGER = "eager"
    DRY = "dry"  # stores and publishes nothing


def outcome_of(error: Exception, task: Any, retries: int) -> Outcome:
    """Say what an exception from the body means for a request that has no outcome."""
    # ``self.retry()`` has given its outcomes already, so with ``Retry`` the body sent it itself.
    if isinstance(error, (Ignore, Retry)):
        return Outcome(Status.IGNORED)
    if isinstance(error, Reject):
        return Outcome(Status.REQUEUED if error.requeue else Status.REJECTED, error)
    retried = tuple(getattr(task, "autoretry_for", ()))
    excepted = tuple(getattr(task, "dont_autoretry_for", ()))
    if not isinstance(error, retried) or isinstance(error, excepted):
        return Outcome(Status.FAILED, error)
    options = dict(getattr(task, "retry_kwargs", {}))
    if backoff := getattr(task, "retry_backoff", False):
        options["countdown"] = get_exponential_backoff_interval(
            factor=int(max(1.0, float(backoff))),
            retries=retries,
            maximum=int(getattr(task, "retry_backoff_max", 600)),
            full_jitter=getattr(task, "retry_jitter", True),
        )
    return Outcome(Status.RETRIED, error, options=options)


def may_retry(task: Any, request: SimpleRequest, outcome: Outcome) -> bool:
    limit = (outcome.options or {}).get("max_retries")
    limit = task.max_retries if limit is None else limit
    return limit is None or request.retries < limit


class Recorder:
    """Records the outcomes of one batch. Use it inside its ``watch``."""

    def __init__(
        self,
        task: Any,
        requests: Sequence[SimpleRequest] = (),
        mode: Mode = Mode.WORKER,
        pipeline: bool = False,
    ) -> None:
        self.task, self.mode, self.backend = task, mode, task.backend
        self.watch = Watch(task, requests, dry=mode is Mode.DRY)
        self._writer = bulk.writer_for(self.backend) if pipeline else None
        self._reads_in_bulk = self._writer is bulk.store_in_redis
        self._acks_late = task.acks_late
        self._has_backend = not isinstance(self.backend, DisabledBackend)
        self._stores = mode is Mode.WORKER or (mode is Mode.EAGER and task.store_eager_result)
        self._outage: Outcome | None = None
        #: The requests whose state was stored in bulk, and those whose canvas has been continued,
        #: with the results that that gave.
        self._stored: set[SimpleRequest] = set()
        self._continued: dict[SimpleRequest, list[Any]] = {}
        #: What the body stored by itself, by id.
        self._by_body: dict[str, tuple[str, Any]] = {}
        self._tested_ids: set[tuple[str, int]] = set()
        self.errors = Errors()
        #: What the body's error means for every request, where they must not differ.
        self._shared: Outcome | None = None

    def start(self, requests: Sequence[SimpleRequest]) -> None:
        if self.mode is not Mode.WORKER or not self.task.track_started:
            return
        kept = list(filter(self._keeps_result, requests))
        writes = [
            Write(r, states.STARTED, {"pid": os.getpid(), "hostname": r.hostname}) for r in kept
        ]
        done = self._store_in_bulk(writes)
        try:
            for request, state, meta, *_ in writes:
                if request not in done:
                    self.backend.store_result(request.id, meta, state, request=request)
        except Exception as exc:
            raise_soft_limit_in(exc)
            logger.exception("Could not record the start of %s", self.task.name)

    def record(
        self,
        newest: Sequence[SimpleRequest],
        error: Exception | None = None,
        split: bool = False,
        withdrawn: Container[SimpleRequest] = (),
    ) -> dict[SimpleRequest, Outcome]:
        """Carry out the outcomes. ``error`` is what the body raised, if anything."""
        self._by_body = dict(self.watch.results)
        if error and self.task.coalesce:  # with a backoff each, an older version could come last
            retries = max((request.retries for request in newest), default=0)
            self._shared = outcome_of(error, self.task, retries)
        requests: list[SimpleRequest] = []
        outcomes: list[Outcome] = []
        for request in newest:
            outcome = WITHDRAWN if request in withdrawn else self._decide(request, error, split)
            for older in request._replaced:  # first, so that retries keep their order
                requests.append(older)
                outcomes.append(WITHDRAWN if older in withdrawn else self._share(outcome, older))
            requests.append(request)
            outcomes.append(outcome)
        with confirming(self.task.app):
            self._carry_out(requests, outcomes)
        return dict(zip(requests, outcomes, strict=True))

    def _carry_out(self, requests: list[SimpleRequest], outcomes: list[Outcome]) -> None:
        steps: dict[Status, Step] = {
            Status.SUCCEEDED: self._succeed,
            Status.FAILED: self._fail,
            Status.INVALID: self._fail,
            Status.RETRIED: self._retry,
            Status.REJECTED: self._reject,
            Status.EXPIRED: self._expire,
        }
        todo = [
            n
            for n, outcome in enumerate(outcomes)
            if outcome.status in steps and not self._needs_nothing(requests[n], outcome)
        ]
        if self._writer and todo and not self._outage:
            for n in todo:  # Celery sends these before it stores the result
                if outcomes[n].status is Status.SUCCEEDED and _has_links(requests[n]):
                    outcomes[n] = self._attempt(self._continue_canvas, requests[n], outcomes[n])
                    if outcomes[n].status is not Status.SUCCEEDED:
                        self._stored.add(requests[n])
            todo = [n for n in todo if requests[n] not in self._stored]
            writes = (self._write_for(requests[n], outcomes[n]) for n in todo)
            with contextlib.suppress(Exception):  # a soft time limit; the body has ended
                self._stored = self._store_in_bulk(list(filter(None, writes)))
        for n in todo:
            request, outcome = requests[n], outcomes[n]
            if request not in self._stored or request.errbacks:
                outcomes[n] = self._attempt(steps[outcome.status], request, outcome)

    def _needs_nothing(self, request: SimpleRequest, outcome: Outcome) -> bool:
        if outcome.status is not Status.SUCCEEDED or request.chord or _has_links(request):
            return False
        return not self._has_backend or ignores_result(self.task, request)

    def succeeded(self, requests: Sequence[SimpleRequest]) -> set[SimpleRequest]:
        """Ask the backend for which an earlier run, or one that was cut short, stored a result."""
        asked = [request for request in requests if self._keeps_result(request)]
        found: set[SimpleRequest] = set()
        if self._outage or not (asked and backend.keeps_states(self.backend)):
            return found
        for group in [asked] if self._reads_in_bulk else [[request] for request in asked]:
            try:
                found.update(r for r, yes in zip(group, self._read(group), strict=True) if yes)
            except (OperationalError, *connection_errors(self.backend)) as exc:
                logger.error("Could not record the outcomes of %s: %r", self.task.name, exc)
                self._outage = Outcome(Status.UNRECORDED, exc)
                break
            except Exception as exc:  # also how a backend that cannot be read answers
                raise_soft_limit_in(exc)
                logger.debug("Could not read the state of %s", group[0].id, exc_info=True)
        return found

    def _read(self, requests: list[SimpleRequest]) -> Iterator[bool]:
        if self._reads_in_bulk:
            keys = [self.backend.get_key_for_task(request.id) for request in requests]
            return bulk.read_successes(self.backend, keys)
        metas = (self.backend.get_task_meta(request.id, cache=False) for request in requests)
        return (meta["status"] == states.SUCCESS for meta in metas)

    def _decide(self, request: SimpleRequest, error: Exception | None, split: bool) -> Outcome:
        outcome, stored = request._outcome, self._by_body.get(request.id)
        if stored and (outcome is None or outcome.status in (Status.FAILED, Status.RETRIED)):
            self._continued[request] = []  # only ``succeed`` does that
            state, value = stored
            return Outcome(
                Status.SUCCEEDED if state == states.SUCCESS else Status.MARKED_FAILED, value
            )
        if outcome is None:
            if error is None:
                return _unanswered(request)
            outcome = self._shared or outcome_of(error, self.task, request.retries)
            if split and outcome.status is Status.FAILED:
                return SUSPECTED
        if outcome.status is Status.SUCCEEDED:
            return self._dumped(request, outcome)
        if outcome.status is Status.RETRIED and not may_retry(self.task, request, outcome):
            # A last attempt is split, unless the body has retried this request by itself.
            whole = request._outcome is None or (
                isinstance(error, Retry) and error.exc is outcome.value
            )
            if split and whole:
                return SUSPECTED
            spent = MaxRetriesExceededError(f"Can't retry {request.name}[{request.id}]")
            return self._failure(outcome.value or spent)
        if outcome.status in (Status.FAILED, Status.INVALID):
            return self._failure(outcome.value)._replace(status=outcome.status)
        return outcome

    def _dumped(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        # The requests that this one has replaced get the same value.
        sharing = (request, *request._replaced)
        try:
            value = payloads.dump_result(self.task, sharing, outcome.value)
        except Exception as exc:
            return self._failure(exc)
        return outcome if value is outcome.value else outcome._replace(value=value)

    def _share(self, outcome: Outcome, older: SimpleRequest) -> Outcome:
        """Return what a request's outcome means for one that it has replaced."""
        status = outcome.status
        if status in (Status.ACKED, Status.UNANSWERED):
            return _unanswered(older)
        if status is Status.RETRIED:  # whatever its own count
            return outcome._replace(
                options={**(outcome.options or {}), "max_retries": older.retries + 1}
            )
        if status is Status.MARKED_FAILED:
            return self._failure(cause_of(outcome))
        return SUSPECTED if status is Status.WITHDRAWN else outcome

    def _attempt(self, step: Step, request: SimpleRequest, outcome: Outcome) -> Outcome:
        # Each attempt on a backend that is down takes seconds, so one is enough for a batch.
        # But a request that is acked already has only its retry to bring it back.
        if self._outage and (self._acks_late or outcome.status is not Status.RETRIED):
            return self._unrecorded(outcome, self._outage)
        try:
            return step(request, outcome)
        except Exception as exc:
            if self._is_outage(exc, request):
                logger.exception("Could not record the outcome of %s[%s]", request.name, request.id)
                self._outage = Outcome(Status.UNRECORDED, exc)
                return self._unrecorded(outcome, self._outage)
            # It is a bad value or id, or a broken link.
            if step not in (self._fail, self._reject, self._expire):
                self._stored.discard(request)
                return self._attempt(self._fail, request, self._failure(exc))
            logger.exception("Error while failing %s[%s]", request.name, request.id)
            return outcome

    def _unrecorded(self, outcome: Outcome, outage: Outcome) -> Outcome:
        """What is acked already will not run again, so its failure is final, stored or not."""
        if self._acks_late or outcome.status not in (Status.FAILED, Status.RETRIED):
            return outage
        return self._failure(outage.value) if outcome.status is Status.RETRIED else outcome

    def _is_outage(self, error: Exception, request: SimpleRequest) -> bool:
        if error is self.watch.outage or isinstance(error, (OperationalError, MessageNacked)):
            return True
        # A subclass may write in ways that the watch does not see.
        unseen = self._keeps_error(request) and not isinstance(error, EncodeError)
        return unseen and backend.refusal(self.backend) is not None

    def _succeed(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        if self.mode is Mode.DRY:
            if not (
                isinstance(self.backend, DisabledBackend) or ignores_result(self.task, request)
            ):
                self.backend.encode(self.backend.prepare_value(outcome.value))
            return outcome
        self._continue_canvas(request, outcome)
        if request.id not in self._by_body or request in self._stored:
            store = self._keeps_result(request) and request not in self._stored
            with self._as_current(request) as context:
                self.backend.mark_as_done(request.id, outcome.value, context, store)
        return outcome

    def _continue_canvas(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        if request in self._continued or not _has_links(request):
            return outcome
        self._continued[request] = []
        self._test_backend(request)
        app, args = self.task.app, (outcome.value,)
        options: dict[str, Any] = {
            "parent_id": request.id,
            "root_id": request.root_id or request.id,
        }
        if app.conf.task_inherit_parent_priority:
            options["priority"] = request.delivery_info.get("priority")
        with self._as_current(request) as context:
            self._continued[request] = context.children
            for link in request.callbacks or ():
                maybe_signature(link, app=app).apply_async(args, **options)
            if request.chain:
                *later, following = request.chain
                maybe_signature(following, app=app).apply_async(args, chain=later, **options)
        return outcome

    def _test_backend(self, request: SimpleRequest) -> None:
        """A chain is sent before the result is stored, so each run in an outage would send it."""
        shape = backend.shape_of(request.id)
        writes = request.id not in self._by_body and (self._keeps_result(request) or request.chord)
        if (
            self.mode is Mode.WORKER
            and self._acks_late
            and writes
            and shape not in self._tested_ids
        ):

            def test() -> None:
                if error := backend.refusal(self.backend, like=request.id):
                    raise error

            self.watch.write(test, tries=2)
            self._tested_ids.add(shape)

    def _fail(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        _, exc, text, _ = outcome
        if self.mode is not Mode.DRY and request.id not in self._by_body:
            store = self._keeps_error(request) and request not in self._stored
            with self._as_current(request) as context:
                try:
                    self.backend.mark_as_failure(request.id, exc, text, context, store)
                except EncodeError as cause:
                    plain = RuntimeError(repr(cause))
                    self.backend.mark_as_failure(request.id, plain, text, context, store)
        return outcome

    def _retry(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        _, exc, text, about = self._failure(outcome.value) if outcome.value else _NO_CAUSE
        with self._as_current(request) as context:
            try:  # RETRY goes in first, or it could overwrite what the next run stores
                if self._keeps_error(request) and not self._outage:
                    self.backend.mark_as_retry(request.id, exc, text, request=context)
            except Exception as cause:
                if self._acks_late:
                    raise
                logger.exception("Could not record the retry of %s[%s]", request.name, request.id)
                if cause is self.watch.outage:
                    self._outage = Outcome(Status.UNRECORDED, cause)
            options = dict(outcome.options or {})
            if isinstance(request.expires, str):  # which Celery 5.2 cannot send again
                options.setdefault("expires", maybe_iso8601(request.expires))
            try:
                retry = Task.retry(self.task, exc=exc, throw=False, **options)
            except Reject as refusal:  # how Celery says that it could not publish
                raise refusal.reason from None
        return Outcome(Status.RETRIED, retry, text, about)

    def _reject(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        if not REJECT_IS_A_FAILURE or request.id in self._by_body:
            return outcome
        failure = self._fail(request, self._failure(outcome.value))
        return outcome._replace(traceback=failure.traceback)

    def _expire(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        with self._as_current(request) as context:
            self.backend.mark_as_revoked(request.id, "expired", context, self._keeps_error(request))
        about = {"request": context, "terminated": False, "signum": None, "expired": True}
        signals.task_revoked.send(sender=self.task, **about)
        return outcome

    def _failure(self, error: BaseException) -> Outcome:
        rendered = self.errors[error]
        return Outcome(Status.FAILED, rendered.stored, rendered.traceback, {"error": error})

    def _write_for(self, request: SimpleRequest, outcome: Outcome) -> Write | None:
        # Were the run killed between storing a chord's members and counting them, it would hang.
        if request.chord or request.id in self._by_body:
            return None
        if outcome.status is Status.SUCCEEDED and self._keeps_result(request):
            return Write(
                request, states.SUCCESS, outcome.value, None, self._continued.get(request, ())
            )
        # Celery stores a failure for the rest of a chain too.
        if outcome.status is Status.FAILED and not request.chain and self._keeps_error(request):
            return Write(request, states.FAILURE, outcome.value, outcome.traceback)
        return None

    def _store_in_bulk(self, writes: list[Write]) -> set[SimpleRequest]:
        try:
            if self._writer and writes:
                return self._writer(self.backend, writes)
        except Exception as exc:
            raise_soft_limit_in(exc)
            # One at a time they get Celery's retries, and an error is laid at the right door.
            logger.debug("Could not store results in bulk", exc_info=True)
        return set()

    def _keeps_result(self, request: SimpleRequest) -> bool:
        return self._stores and not ignores_result(self.task, request)

    def _keeps_error(self, request: SimpleRequest) -> bool:
        even_so = self.mode is Mode.WORKER and self.task.store_errors_even_if_ignored
        return bool(even_so or self._keeps_result(request))

    @contextlib.contextmanager
    def _as_current(self, request: SimpleRequest) -> Iterator[Any]:
        """Make the request ``task.request``, which is where Celery's own code looks for it."""
        context = context_of(request, is_eager=self.mode is not Mode.WORKER)
        context.children.extend(self._continued.get(request, ()))
        self.task.request_stack.push(context)
        try:
            yield context
        finally:
            self.task.request_stack.pop()


def _unanswered(request: SimpleRequest) -> Outcome:
    return Outcome(Status.UNANSWERED) if request.chord or _has_links(request) else ACKED


def _has_links(request: SimpleRequest) -> bool:
    return bool(request.chain or request.callbacks)
