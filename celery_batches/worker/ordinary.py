"""Ordinary tasks. One with a mixin runs as Celery runs it, with us in its pool callbacks."""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.app.task import Context as TaskContext
from celery.exceptions import InvalidTaskError, TaskRevokedError, WorkerLostError
from celery.worker import state
from kombu.exceptions import ContentDisallowed, DecodeError

from ..compat import hooks
from ..compat.pool import exception_in
from ..compat.tasks import acks_on, close_django_connections, ignores_result, payload_of
from ..compat.types import Message, WorkerRequest
from ..core.engine import Engine
from ..core.registry import BrokerAction, Delivery, Event, State
from ..message import time_in, time_limits_in
from ..run.backend import Watch
from ..run.ordinary import Unrecorded, run_ordinary
from .context import Context, Part
from .leases import Leases
from .loop import TICK
from .pool import Job, Pool
from .requests import Requests
from .settle import Settler, describe
from .startup import warn_of_wait

logger = logging.getLogger(__name__)

#: Set in a running request's ``delivery_info``, which a pool in this process shares with us.
WITHDRAWN_KEY = "celery_batches_withdrawn"

#: Seconds before a request whose outcome could not be stored is requeued, so that it cannot spin.
_REQUEUE_AFTER = 3
#: Seconds for which the backend is then tested before every run.
_TEST_BACKEND_FOR = 30

_MALFORMED = (InvalidTaskError, ContentDisallowed, DecodeError, ValueError, TypeError, KeyError)


@dataclass(eq=False)
class OrdinaryJob(Job):
    request: WorkerRequest
    ordinary: "Ordinary"

    def withdraw(self, positions: list[int]) -> None:
        self.request.delivery_info[WITHDRAWN_KEY] = True

    def on_abort(self, engine: Engine) -> None:
        self.release(engine)

    def release(self, engine: Engine) -> None:
        engine.registry.move(self.deliveries, Event.END)
        state.task_ready(self.request)
        hooks.REQUEST_CANCEL.remove(self.request)

    def adapt(self, target: Any, args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        return self.ordinary.follow(self, target, args, options)


class Ordinary(Part):
    def __init__(
        self, context: Context, pool: Pool, settler: Settler, requests: Requests, leases: Leases
    ) -> None:
        super().__init__(context)
        self._pool = pool
        self._settler = settler
        self._requests = requests
        self._leases = leases
        self._unrecorded: deque[tuple[float, Delivery]] = deque()
        self._test_backend_until = -math.inf
        hooks.ON_TASK_REQUEST.wrap(self.consumer, self._on_request)

    def strategy(self, name: str, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap Celery's strategy for a task."""

        def on_message(message: Message, body: Any, ack: Any, reject: Any, *rest: Any) -> Any:
            delivery = self._requests.register(name, message, body)
            message.batches_serial = delivery.serial
            message.headers = dict(message.headers)  # 5.2 writes to them
            self.registry.move([delivery], Event.DEFER)  # until Celery says that it is due
            self.loop.wake_at(delivery.received + TICK)
            own_ack, own_reject = self._requests.route_acks(message, delivery)
            # Celery's promises settle late, but they also restore the prefetch after a reconnect.
            callbacks = partial(_both, own_ack, ack), partial(_both, own_reject, reject)
            try:
                self._look_at_waits(delivery, message.headers)
                if limits := time_limits_in(message.headers):
                    message.headers["timelimit"] = list(limits)
                return handler(message, body, *callbacks, *rest)
            except _MALFORMED as exc:
                self._requests.reject_malformed(delivery, exc)

        return on_message

    def _look_at_waits(self, delivery: Delivery, headers: dict[str, Any]) -> None:
        broker = self.connector.broker
        delivery.near_limit = broker.nears_delivery_limit(delivery.queue, headers)
        if eta := time_in(headers, "eta"):
            wait = eta.timestamp() - time.time()
            warn_of_wait(broker, delivery.task, self.tasks.options[delivery.task], wait, "an ETA")
            if wait > 0 and delivery.near_limit:  # a copy's count of deliveries begins anew
                delivery.redelivered = True
                self.loop.post(self.settlement.copy, [delivery])

    def requeue_unrecorded(self) -> None:
        while self._unrecorded and self._unrecorded[0][0] <= time.monotonic():
            self.settlement.requeue([self._unrecorded.popleft()[1]])

    def follow(
        self, job: OrdinaryJob, target: Any, args: Any, options: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Put ourselves in the request's pool callbacks, and return what the pool is to call."""
        accepted = options["accept_callback"]
        on_timeout = options["timeout_callback"]
        on_success = options["callback"]
        on_failure = options["error_callback"]

        def timed_out(soft: bool, timeout: float) -> None:
            if soft:
                on_timeout(soft, timeout)
            else:
                self._unless_withdrawn(job, self._timed_out, on_timeout, timeout)

        options.update(
            accept_callback=partial(self._accepted, job, accepted),
            timeout_callback=timed_out,
            callback=partial(self._unless_withdrawn, job, self._returned, on_success, on_failure),
            error_callback=partial(self._unless_withdrawn, job, self._failed, on_failure),
        )
        if not job.task.acks_late:
            return target, args
        return run_ordinary, (job.task, self._must_test_backend(job), target, *args)

    def _on_request(self, process: Callable[[WorkerRequest], None], request: WorkerRequest) -> None:
        """Stand between Celery and the pool, for every ordinary task."""
        if serial := getattr(request.message, "batches_serial", None):
            self.loop.call(self._ready, serial, request)
        elif self.loop.stopping:
            state.task_ready(request)  # it returns to its queue when the connection closes
        elif self._pool.is_reserved:
            self._pool.put_off(request, partial(self._on_request, process, request))
        elif self._pool.must_claim():
            self._pool.claim(lambda: process(request) or True)  # type: ignore[func-returns-value]
        else:
            process(request)

    def _ready(self, serial: int, request: WorkerRequest) -> None:
        if self._pool.is_reserved:
            self._pool.put_off(request, partial(self._ready, serial, request))
        elif delivery := self.registry.get(serial):
            self.registry.move([delivery], Event.DUE)
            delivery.request = request
            self._pool.claim(partial(self._start, delivery, request))
        else:
            state.task_ready(request)

    def _start(self, delivery: Delivery, request: WorkerRequest) -> bool:
        """Give a request to the pool, and say whether that used the slot."""
        if self.loop.stopping:
            return False
        if delivery.lease_ends <= time.monotonic():
            self._leases.verify([delivery])
        if not self.registry.move([delivery], Event.TAKE):
            state.task_ready(request)
            return False
        job = OrdinaryJob(request.task, request.id, [delivery], request, self)
        job.grace = self._pool.grace(delivery.task)
        self._pool.add(job)
        self.registry.move([delivery], Event.DISPATCH)
        hooks.REQUEST_CANCEL.wrap(request, partial(_cancel, job))
        try:
            job.handle = self._pool.submit_through(job, request.execute_using_pool)
        except Exception as exc:
            self._end(job)
            if isinstance(exc, TaskRevokedError):
                self.settlement.settle([delivery], BrokerAction.ACK)
            else:
                self._requests.reject_malformed(delivery, exc)
            return False
        return True

    def _must_test_backend(self, job: OrdinaryJob) -> bool:
        request = job.request
        canvas = payload_of(request)[2] or {}
        again = request.delivery_info.get("redelivered") or request.request_dict.get("redelivered")
        resends = again and (canvas.get("chain") or canvas.get("callbacks"))
        if not (resends or time.monotonic() < self._test_backend_until):
            return False
        return bool(
            canvas.get("chord") or not ignores_result(job.task, TaskContext(request.request_dict))
        )

    def _accepted(
        self, job: OrdinaryJob, on_accepted: Callable[..., None], pid: int, at: float
    ) -> None:
        if job in self._pool:
            self.loop.call(self._started, job, pid)
            on_accepted(pid, at)
            if self._pool.inline:
                self._settler.send_early_acks()

    def _started(self, job: OrdinaryJob, pid: int) -> None:
        if self._pool.accept(job, pid):
            self.engine.start(job.deliveries)

    def _end(self, job: OrdinaryJob) -> bool:
        if is_news := self._pool.end(job):
            job.release(self.engine)
        return is_news

    def _unless_withdrawn(self, job: OrdinaryJob, end: Callable[..., None], *args: Any) -> None:
        if WITHDRAWN_KEY not in job.request.delivery_info:
            try:
                end(job, *args)
            finally:
                self.loop.post(self._ended, job)

    def _timed_out(self, job: OrdinaryJob, on_timeout: Callable[..., None], timeout: float) -> None:
        self._drop_idle_connections()
        self._settle_if_recorded(job, partial(on_timeout, False, timeout))

    def _returned(
        self,
        job: OrdinaryJob,
        on_success: Callable[..., None],
        on_failure: Callable[..., None],
        result: Any,
    ) -> None:
        if isinstance(result, Unrecorded):
            self._not_recorded(job, result.error, result.retried)
        elif not isinstance(result, tuple):  # a pool in this process reports an exit or a kill
            try:
                self._failed(job, on_failure, result)
            except Exception:  # as prefork does; the solo pool would raise it in the consumer
                logger.exception("Could not record that %s failed", describe(job.deliveries))
        elif result[0]:
            self._settle_if_recorded(job, partial(on_success, result))
        elif result[0] is not False:  # gevent's word for a kill
            on_success(result)

    def _failed(self, job: OrdinaryJob, on_failure: Callable[..., None], info: Any) -> None:
        lost = isinstance(exception_in(info), (WorkerLostError, SystemExit))
        if lost and self._pool.returns_lost_run(job):
            self.loop.post(self._pool.abort, job)  # the shutdown hands back all that is not in it
        else:
            self._drop_idle_connections()
            self._settle_if_recorded(job, partial(on_failure, info))

    def _drop_idle_connections(self) -> None:
        if not self._pool.in_process:
            close_django_connections()

    def _settle_if_recorded(self, job: OrdinaryJob, handle: Callable[[], None]) -> None:
        """Let Celery handle a failure, unless it would ack a request that has no outcome."""
        request = job.request
        if not job.task.acks_late:
            handle()
            return
        # For a lost process Celery settles first and stores second, so that is held back.
        with _settling_last(request) as actions, Watch(job.task) as watch:
            try:
                handle()
            except MemoryError:  # stored, but Celery raises it again instead of settling
                (request.acknowledge if acks_on(job.task, "failure") else request.reject)()
            except Exception:
                if not watch.outage:
                    raise
                actions.clear()
                self._not_recorded(job, repr(watch.outage), watch.retried)

    def _not_recorded(self, job: OrdinaryJob, error: str, retried: bool) -> None:
        if retried:
            job.request.acknowledge()
        else:
            self.loop.post(self._requeue_later, job, error)

    def _requeue_later(self, job: OrdinaryJob, error: str) -> None:
        if self._end(job):
            logger.error("Could not record the outcome of %s: %s", describe(job.deliveries), error)
            self._unrecorded.append((time.monotonic() + _REQUEUE_AFTER, job.deliveries[0]))
            self._test_backend_until = time.monotonic() + _TEST_BACKEND_FOR

    def _ended(self, job: OrdinaryJob) -> None:
        (delivery,) = job.deliveries
        if self._end(job):
            if delivery.claimed:  # cancelled: Celery leaves it for the connection's end
                self._settler.hand_back([delivery])
            elif delivery.state is not State.DONE:
                self.settlement.settle([delivery], BrokerAction.ACK)


def _both(first: Callable[..., Any], second: Callable[..., Any], *args: Any) -> None:
    first(*args)
    second(*args)


def _cancel(job: OrdinaryJob, cancel: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        cancel(*args, **kwargs)
    except Exception as exc:  # before 5.7 it would end the worker
        job.withdraw([0])
        logger.warning("Could not record that %s is cancelled: %r", job.id, exc)


@contextlib.contextmanager
def _settling_last(request: WorkerRequest) -> Iterator[list[Callable[[], None]]]:
    """Collect the request's acks and rejects, and at the end carry out those still listed."""
    actions: list[Callable[[], None]] = []
    for hook in (hooks.REQUEST_ACK, hooks.REQUEST_REJECT):
        hook.wrap(request, lambda do, *args, **kw: actions.append(partial(do, *args, **kw)))
    try:
        yield actions
    finally:
        hooks.REQUEST_ACK.remove(request)
        hooks.REQUEST_REJECT.remove(request)
        for action in actions:
            action()
