"""Carry out each request's outcome, as Celery would for an ordinary task.

The pool, eager mode and the test kit all come through here, and so does the main process for a
batch that died and for requests that never ran.

Each kind of outcome has a step, which calls Celery's own code for one request. Where the backend
allows, the states are first stored in bulk, and the steps do only what is left. A step that raises
fails its request alone, unless that was an outage: then the rest of the batch is unrecorded too.
"""

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Container, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any

import celery
from celery import signals, states
from celery.backends.base import DisabledBackend
from celery.canvas import maybe_signature
from celery.exceptions import Reject, Retry
from celery.utils.time import maybe_iso8601
from kombu.exceptions import EncodeError

from ..client import payloads
from ..compat import REJECT_IS_A_FAILURE
from ..compat.confirms import confirming
from ..compat.tasks import ignores_result, raise_soft_limit_in
from ..compat.types import Task
from ..core.policy import WITHDRAWN
from ..request import AWAITED, Outcome, SimpleRequest, Status, context_of
from . import bulk
from .backend import Watch, keeps_states
from .bulk import Write
from .errors import Errors
from .outcomes import SHORTEST_WAIT, choose, has_links, outcome_of, share, wait_in_place

logger = logging.getLogger(__name__)

_NO_CAUSE = Outcome(Status.RETRIED)

Step = Callable[[SimpleRequest, Outcome], Outcome]


class Mode(Enum):
    WORKER = "worker"
    EAGER = "eager"
    DRY = "dry"  # stores and publishes nothing


class Recorder:
    """Records the outcomes of one batch. Use it inside its ``watch``."""

    def __init__(
        self,
        task: Task,
        requests: Sequence[SimpleRequest] = (),
        mode: Mode = Mode.WORKER,
        pipeline: bool = False,
        in_place: bool = False,
    ) -> None:
        self._in_place = in_place
        self.task = task
        self.mode = mode
        self.backend = task.backend
        self.watch = Watch(task, requests, dry=mode is Mode.DRY)
        self._writer = bulk.writer_for(self.backend) if pipeline else None
        self._reads_in_bulk = self._writer is bulk.store_in_redis
        self._acks_late = task.acks_late
        self._has_backend = not isinstance(self.backend, DisabledBackend)
        self._stores = mode is Mode.WORKER or (mode is Mode.EAGER and task.store_eager_result)
        #: The outcome of all that is left, once there has been an outage.
        self._outage: Outcome | None = None
        #: The body is still running, and the same when the backend or the broker was down.
        self._is_early = False
        self._has_failed_early = False
        #: The steps that were taken early. They are not repeated if a later one was cut short.
        self._taken: dict[SimpleRequest, Outcome] = {}
        #: The requests whose state was stored in bulk.
        self._stored: set[SimpleRequest] = set()
        #: Those whose chain and links have been sent, with the results that that gave.
        self._continued: dict[SimpleRequest, list[Any]] = {}
        #: What the body stored by itself, by id.
        self._by_body: dict[str, tuple[str, Any]] = {}
        self.errors = Errors()
        self._failure = self.errors.failure

    def start(self, requests: Sequence[SimpleRequest]) -> None:
        """Store STARTED for ``track_started``. The body runs even if that fails."""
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

    def record_early(
        self, newest: Sequence[SimpleRequest], withdrawn: Container[SimpleRequest]
    ) -> dict[SimpleRequest, Outcome]:
        """Carry out some outcomes while the body runs. After an outage, all wait for its end."""
        if self._has_failed_early:
            return {}
        self._is_early = True
        try:
            return self.record(newest, withdrawn=withdrawn)
        finally:
            self._is_early = False
            self._has_failed_early = self._outage is not None
            self._outage = None

    def record(
        self,
        newest: Sequence[SimpleRequest],
        error: Exception | None = None,
        split: bool = False,
        withdrawn: Container[SimpleRequest] = (),
    ) -> dict[SimpleRequest, Outcome]:
        """Carry out the outcomes. ``error`` is what the body raised, if anything."""
        stored = self.watch.results
        every = (each for request in newest for each in (*request._replaced, request))
        self._by_body = {r.id: stored[r.id] for r in every if r.id in stored} if stored else {}
        self._stored = set()
        shared = None
        if error and self.task.coalesce:  # with a backoff each, an older version could come last
            retries = max((request.retries for request in newest), default=0)
            shared = outcome_of(error, self.task, retries)
        outcomes: dict[SimpleRequest, Outcome] = {}
        for request in newest:
            outcome = WITHDRAWN
            if request not in withdrawn:
                outcome = self._decide(request, error, shared, split)
            for older in request._replaced:  # first, so that retries keep their order
                gone = older in withdrawn
                outcomes[older] = WITHDRAWN if gone else share(outcome, older, self.errors)
            outcomes[request] = outcome
        with confirming(self.task.app):
            self._carry_out(outcomes)
        return outcomes

    def _carry_out(self, outcomes: dict[SimpleRequest, Outcome]) -> None:
        """Take each request's step, and replace its outcome by what came of that."""
        steps: dict[Status, Step] = {
            Status.SUCCEEDED: self._succeed,
            Status.FAILED: self._fail,
            Status.INVALID: self._fail,
            Status.RETRIED: self._retry,
            Status.REJECTED: self._reject,
            Status.EXPIRED: self._revoke,
            Status.TERMINATED: self._revoke,
        }
        todo = {
            request: outcome
            for request, outcome in outcomes.items()
            if outcome.status in steps and not self._needs_nothing(request, outcome)
        }
        if self._writer and todo and not self._outage:
            # Celery sends a request's chain and links before it stores the result.
            for request in list(filter(has_links, todo)):
                if todo[request].status is Status.SUCCEEDED:
                    outcomes[request] = self._attempt(self._continue_canvas, request, todo[request])
                    if outcomes[request].status is not Status.SUCCEEDED:
                        del todo[request]
            writes = map(self._write_for, todo, todo.values())
            # A soft time limit is of no use to a body that has ended.
            with contextlib.suppress(*() if self._is_early else (Exception,)):
                self._stored = self._store_in_bulk(list(filter(None, writes)))
        for request, outcome in todo.items():
            if request not in self._stored or request.errbacks:
                step = steps[outcome.status]
                taken = self._taken.get(request) or self._attempt(step, request, outcome)
                outcomes[request] = taken
                if self._is_early and not self._outage:
                    self._taken[request] = taken

    def _needs_nothing(self, request: SimpleRequest, outcome: Outcome) -> bool:
        if outcome.status is not Status.SUCCEEDED or request.chord or has_links(request):
            return False
        return not self._has_backend or ignores_result(self.task, request)

    def succeeded(self, requests: Sequence[SimpleRequest]) -> set[SimpleRequest]:
        """Ask the backend for which an earlier run, or one that was cut short, stored a result."""
        asked = [request for request in requests if self._keeps_result(request)]
        found: set[SimpleRequest] = set()
        if self._outage or not (asked and keeps_states(self.backend)):
            return found
        for group in [asked] if self._reads_in_bulk else [[request] for request in asked]:
            try:
                found.update(self.watch.call(partial(self._read_successes, group)))
            except Exception as exc:  # also how a backend that cannot be read answers
                raise_soft_limit_in(exc)
                if exc is self.watch.outage:
                    logger.error("Could not record the outcomes of %s: %r", self.task.name, exc)
                    self._outage = Outcome(Status.UNRECORDED, exc)
                    break
                logger.debug("Could not read the state of %s", group[0].id, exc_info=True)
        return found

    def _read_successes(self, requests: list[SimpleRequest]) -> list[SimpleRequest]:
        if self._reads_in_bulk:
            return bulk.read_successes(self.backend, requests)
        read = partial(self.backend.get_task_meta, cache=False)
        return [request for request in requests if read(request.id)["status"] == states.SUCCESS]

    def _decide(
        self, request: SimpleRequest, error: Exception | None, shared: Outcome | None, split: bool
    ) -> Outcome:
        """Return a request's outcome, with its value or error in the form that is stored."""
        given = request._outcome
        stored = self._by_body.get(request.id)
        if stored and (given is None or given.status in (Status.FAILED, Status.RETRIED)):
            self._continued[request] = []  # only ``succeed`` sends the chain and links
            state, value = stored
            status = Status.SUCCEEDED if state == states.SUCCESS else Status.MARKED_FAILED
            return Outcome(status, value)
        outcome = choose(self.task, request, error, shared, split)
        if outcome.status is Status.SUCCEEDED:
            return self._dumped(request, outcome)
        if outcome.status in (Status.FAILED, Status.INVALID):
            return self._failure(outcome.value)._replace(status=outcome.status)
        if outcome.status is Status.REQUEUED and self._in_place:
            return outcome._replace(wait=SHORTEST_WAIT)
        return outcome

    def _dumped(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        # The requests that this one has replaced get the same value.
        sharing = (request, *request._replaced)
        try:
            value = payloads.dump_result(self.task, sharing, outcome.value)
        except Exception as exc:
            return self._failure(exc)
        return outcome if value is outcome.value else outcome._replace(value=value)

    def _attempt(self, step: Step, request: SimpleRequest, outcome: Outcome) -> Outcome:
        # Each attempt on a backend that is down takes seconds, so one is enough for a batch.
        # But a request that is acked already has only its retry to bring it back.
        if self._outage and (self._acks_late or outcome.status is not Status.RETRIED):
            return self._unrecorded(outcome, self._outage)
        try:
            return step(request, outcome)
        except Exception as exc:
            if self._is_early:
                # At the end its state would pass for the body's, and nothing more would be done.
                if request.id not in self._by_body:
                    self.watch.results.pop(request.id, None)
                raise_soft_limit_in(exc)
            if self.watch.is_outage(exc, uses_backend=self._keeps_error(request)):
                logger.exception("Could not record the outcome of %s[%s]", request.name, request.id)
                self._outage = Outcome(Status.UNRECORDED, exc)
                return self._unrecorded(outcome, self._outage)
            # The fault is the request's own: a bad value or id, or a broken link.
            if step not in (self._fail, self._reject, self._revoke):
                self._stored.discard(request)
                return self._attempt(self._fail, request, self._failure(exc))
            logger.exception("Error while failing %s[%s]", request.name, request.id)
            return outcome

    def _unrecorded(self, outcome: Outcome, outage: Outcome) -> Outcome:
        """What is acked already will not run again, so its failure is final, stored or not."""
        comes_again = self._acks_late or self._is_early
        if comes_again or outcome.status not in (Status.FAILED, Status.RETRIED):
            return outage
        return self._failure(outage.value) if outcome.status is Status.RETRIED else outcome

    def _succeed(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        if self.mode is Mode.DRY:
            if self._has_backend and not ignores_result(self.task, request):  # it must encode
                self.backend.encode(self.backend.prepare_value(outcome.value))
            return outcome
        self._continue_canvas(request, outcome)
        if request.id not in self._by_body or request in self._stored:
            store = self._keeps_result(request) and request not in self._stored
            with self._as_current(request) as context:
                self.backend.mark_as_done(request.id, outcome.value, context, store)
        return outcome

    def _continue_canvas(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        if request in self._continued or not has_links(request):
            return outcome
        # The chain goes out before the result is stored, so each run in an outage would send it.
        writes = request.id not in self._by_body and (self._keeps_result(request) or request.chord)
        if writes and self.mode is Mode.WORKER and self._acks_late:
            self.watch.rehearse(request.id)
        app = self.task.app
        args = (outcome.value,)
        options: dict[str, Any] = {
            "parent_id": request.id,
            "root_id": request.root_id or request.id,
        }
        if app.conf.task_inherit_parent_priority:
            options["priority"] = request.delivery_info.get("priority")
        with self._as_current(request) as context:
            for link in request.callbacks or ():
                maybe_signature(link, app=app).apply_async(args, **options)
            if request.chain:
                *later, following = request.chain
                maybe_signature(following, app=app).apply_async(args, chain=later, **options)
        self._continued[request] = context.children
        return outcome

    def _fail(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        _, exc, text, *_ = outcome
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
        _, exc, text, about, _ = self._failure(outcome.value) if outcome.value else _NO_CAUSE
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
            if self._in_place and (wait := wait_in_place(self.task, options)) is not None:
                return Outcome(Status.RETRIED, Retry(exc=exc, when=wait), text, about, wait)
            if isinstance(request.expires, str):  # which Celery 5.2 cannot send again
                options.setdefault("expires", maybe_iso8601(request.expires))
            try:
                retry = celery.Task.retry(self.task, exc=exc, throw=False, **options)
            except Reject as refusal:  # how Celery says that it could not publish
                raise refusal.reason from None
        return Outcome(Status.RETRIED, retry, text, about)

    def _reject(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        is_awaited = str(request.reply_to).startswith(AWAITED)  # by a caller who would wait on
        if not (REJECT_IS_A_FAILURE or is_awaited) or request.id in self._by_body:
            return outcome
        failure = self._fail(request, self._failure(outcome.value))
        return outcome._replace(traceback=failure.traceback)

    def _revoke(self, request: SimpleRequest, outcome: Outcome) -> Outcome:
        reason = outcome.status.value  # "expired" and "terminated" are Celery's words too
        terminated = outcome.status is Status.TERMINATED
        with self._as_current(request) as context:
            self.backend.mark_as_revoked(request.id, reason, context, self._keeps_error(request))
        signals.task_revoked.send(
            sender=self.task,
            request=context,
            terminated=terminated,
            signum=signal.SIGKILL if terminated else None,
            expired=not terminated,
        )
        return outcome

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
            # The steps store them one at a time, which shows whose fault it is, or an outage.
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
        stack = self.task.request_stack
        stack.push(context)
        try:
            yield context
        finally:
            stack.pop()
