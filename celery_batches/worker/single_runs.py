"""The run of an ordinary task with a mixin: Celery's own, with us in its pool callbacks."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from traceback import format_exc
from typing import Any

from celery.exceptions import Reject, TaskRevokedError, WorkerLostError
from celery.worker import state

from .. import compat
from ..core.inflight import Delivery, Event, State, Verdict
from .jobs import Job, Jobs
from .leases import LeaseHolder
from .local_pool import TakesErrors
from .messages import Messages
from .settlement import Settlement, describe
from .shared import Shared
from .slots import Slots

logger = logging.getLogger(__name__)

#: Set in a running request's ``delivery_info``, which a pool in this process shares with us.
WITHDRAWN_KEY = "celery_batches_withdrawn"
#: Set there before a run that must first test the result backend.
CHECK_KEY = "celery_batches_check_backend"

#: Seconds before a request whose outcome could not be stored is requeued, so that it cannot spin.
_REST = 3
#: Seconds for which the backend is then tested before every run.
_DOUBT = 30


class Unrecordable(Reject):  # type: ignore[misc]
    """The backend will not take a request's state, or the broker its retry, so it must return."""


@dataclass
class SingleRuns:
    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs
    slots: Slots
    leases: LeaseHolder
    _resting: deque[tuple[float, Delivery]] = field(default_factory=deque)
    _doubt_until: float = -math.inf

    def start(self, delivery: Delivery) -> bool:
        """Give a request to the pool, and say whether that used the slot."""
        shared, request = self.shared, delivery.request
        if delivery.expires <= time.monotonic():
            self.leases.verify([delivery])
        if not shared.registry.move([delivery], Event.TAKE):
            state.task_ready(request)
            return False

        def withdraw(positions: list[int]) -> None:
            request.delivery_info[WITHDRAWN_KEY] = True

        job = Job(
            request.task, request.id, [delivery], withdraw, partial(state.task_ready, request)
        )
        self.jobs.add(job)
        self._watch(job, request)
        try:
            doubted = time.monotonic() < self._doubt_until
            if request.task.acks_late and (doubted or _may_resend_canvas(request)):
                request.delivery_info[CHECK_KEY] = True
            job.handle = request.execute_using_pool(shared.consumer.pool)
        except Exception as exc:
            self.jobs.end(job)
            state.task_ready(request)
            if isinstance(exc, TaskRevokedError):
                self.settlement.settle([delivery], Verdict.ACK)
            else:
                self.messages.reject_malformed(delivery, exc)
            return False
        return True

    def requeue_rested(self, now: float) -> None:
        rested = []
        while self._resting and self._resting[0][0] <= now:
            rested.append(self._resting.popleft()[1])
        if rested:
            self.settlement.requeue_unrecorded(rested)

    def _watch(self, job: Job, request: Any) -> None:
        """Put ourselves in the request's pool callbacks, and mute them once the job has ended."""
        loop = self.shared.loop
        on_accepted, on_timeout = request.on_accepted, request.on_timeout
        on_success, on_failure, cancel = request.on_success, request.on_failure, request.cancel
        if job.task.acks_late:
            on_failure = partial(self._failed_unacked, job, request, on_failure)

        def failed(info: Any, **kwargs: Any) -> None:
            lost = isinstance(compat.exception_in(info), (WorkerLostError, SystemExit))
            if lost and self.shared.returns_lost_run(job.task):
                loop.post(self.jobs.abort, job)  # the shutdown hands back all that is not in it
            else:
                on_failure(info, **kwargs)

        def cancelled(*args: Any, **kwargs: Any) -> None:
            try:
                cancel(*args, **kwargs)
            except Exception as exc:  # before 5.7 it would end the worker
                job.withdraw([0])
                logger.warning("Could not record that %s is cancelled: %r", job.id, exc)

        def accepted(pid: int, time_accepted: float) -> None:
            if job in self.jobs:
                loop.call(self.jobs.start, job, pid)
                on_accepted(pid, time_accepted)
                if self.slots.inline:
                    self.settlement.send()

        def ending(callback: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            if WITHDRAWN_KEY in request.delivery_info:
                return
            try:
                callback(*args, **kwargs)
            finally:
                loop.post(self._ended, job, request)

        def timed_out(soft: bool, timeout: float) -> None:
            if soft:
                on_timeout(soft, timeout)
            else:
                ending(on_timeout, soft, timeout)

        def returned(result: Any, **kwargs: Any) -> None:
            # Pools in this process report an exit and a kill as if they were results.
            if not isinstance(result, tuple):
                try:
                    failed(result)
                except Exception:  # as prefork does; the solo pool would raise it in the consumer
                    logger.exception("Could not record that %s failed", describe(job.deliveries))
            elif result[0] is not False:
                on_success(result, **kwargs)

        request.on_accepted, request.on_timeout = accepted, timed_out
        request.on_success = TakesErrors(ending, returned)
        request.on_failure, request.cancel = partial(ending, failed), cancelled

    def _failed_unacked(
        self, job: Job, request: Any, on_failure: Callable[..., None], info: Any, **kwargs: Any
    ) -> None:
        """Let Celery handle a failure, unless it would ack a request that has no outcome."""
        error = compat.exception_in(info)
        keep = partial(self.shared.loop.post, self._unrecorded, job, request)
        escaped = compat.escaped_the_tracer(job.task.app, info, **kwargs)
        if escaped and compat.is_outage(job.task.backend, error, getattr(info, "tb", None)):
            # Each further run would send the retry again, and each of those would do likewise.
            if compat.had_retried(info.traceback):
                request.acknowledge()
            else:
                keep(error)
            return
        if isinstance(error, Unrecordable):
            keep(error)
            return

        # For a lost process Celery settles first and stores second, so its verdict is held back.
        with _verdicts_held(request) as verdicts:
            try:
                on_failure(info, **kwargs)
            except MemoryError:  # stored, but Celery raises it again instead of settling
                (request.acknowledge if compat.acks_on(job.task, "failure") else request.reject)()
            except Exception as exc:
                if compat.had_retried(format_exc()):
                    request.acknowledge()
                elif compat.is_outage(job.task.backend, exc, exc.__traceback__):
                    verdicts.clear()
                    keep(exc)
                else:
                    raise

    def _unrecorded(self, job: Job, request: Any, error: Exception) -> None:
        if self.jobs.end(job):
            logger.error("Could not record the outcome of %s: %r", describe(job.deliveries), error)
            state.task_ready(request)
            self._resting.append((time.monotonic() + _REST, job.deliveries[0]))
            self._doubt_until = time.monotonic() + _DOUBT

    def _ended(self, job: Job, request: Any) -> None:
        (delivery,) = job.deliveries
        if self.jobs.end(job) and delivery.state is not State.DONE:
            state.task_ready(request)
            if delivery.claimed:  # cancelled: Celery leaves it for the connection's end
                self.settlement.hand_back([delivery])
            else:
                self.settlement.settle([delivery], Verdict.ACK)


def _may_resend_canvas(request: Any) -> bool:
    canvas = compat.payload(request)[2] or {}
    again = request.delivery_info.get("redelivered") or request.request_dict.get("redelivered")
    return bool(again and (canvas.get("chain") or canvas.get("callbacks")))


@contextlib.contextmanager
def _verdicts_held(request: Any) -> Iterator[list[Callable[[], None]]]:
    """Collect the request's acks and rejects, and at the end carry out those still listed."""
    acknowledge, reject = request.acknowledge, request.reject
    verdicts: list[Callable[[], None]] = []
    request.acknowledge = partial(verdicts.append, acknowledge)
    request.reject = lambda requeue=False: verdicts.append(partial(reject, requeue=requeue))
    try:
        yield verdicts
    finally:
        del request.acknowledge, request.reject
        for verdict in verdicts:
            verdict()
