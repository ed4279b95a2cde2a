"""Ordinary tasks. Those with a mixin run as Celery runs them, with the registry looking on."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.exceptions import InvalidTaskError, TaskRevokedError
from celery.utils.log import get_logger
from celery.worker import state
from kombu.exceptions import ContentDisallowed, DecodeError

from ..core.inflight import Delivery, Event, State, Verdict
from .jobs import Job, Jobs
from .leases import LeaseHolder
from .messages import Messages, check_headers
from .settlement import Settlement
from .shared import TICK, Shared
from .slots import Slots

logger = get_logger(__name__)

#: Set in a running request's ``delivery_info``, which a pool in this process shares with us.
WITHDRAWN_KEY = "celery_batches_withdrawn"

_MALFORMED = (InvalidTaskError, ContentDisallowed, DecodeError, ValueError, TypeError, KeyError)


@dataclass
class Singles:
    shared: Shared
    settlement: Settlement
    messages: Messages
    jobs: Jobs
    slots: Slots
    leases: LeaseHolder

    def __post_init__(self) -> None:
        self._process = self.shared.consumer.on_task_request
        self.shared.consumer.on_task_request = self._on_request

    def track(self, name: str, handler: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap Celery's strategy for a task."""
        shared = self.shared

        def on_message(message: Any, body: Any, ack: Any, reject: Any, *rest: Any) -> Any:
            delivery = message.batches_delivery = self.messages.admit(name, message, body)
            shared.registry.move([delivery], Event.DEFER)  # until Celery says that it is due
            shared.loop.wake_at(delivery.received + TICK)
            own_ack, own_reject = self.settlement.callbacks_for(delivery)
            message.ack = lambda multiple=False: own_ack()
            message.reject = lambda requeue=False: own_reject(None, None, requeue)
            message.requeue = partial(message.reject, True)
            # Celery's promises settle late, but they also restore the prefetch after a reconnect.
            callbacks = partial(_both, own_ack, ack), partial(_both, own_reject, reject)
            headers, message.headers = message.headers, dict(message.headers)  # 5.2 writes to them
            try:
                check_headers(headers)
                return handler(message, body, *callbacks, *rest)
            except _MALFORMED as exc:
                self.messages.reject_malformed(delivery, exc)
            finally:
                message.headers = headers

        return on_message

    def _on_request(self, request: Any) -> None:
        """Stand between Celery and the pool, for every ordinary task."""
        shared = self.shared
        delivery = getattr(request.message, "batches_delivery", None)
        if delivery is not None:
            shared.loop.call(self._ready, delivery, request)
        elif shared.stopping:
            state.task_ready(request)  # it returns to its queue when the connection closes
        elif self.slots.must_queue(holding=len(shared.registry) > 0):
            self.slots.claim(partial(self._start_foreign, request))
        else:
            self._process(request)

    def _start_foreign(self, request: Any) -> bool:
        self._process(request)
        return True

    def _ready(self, delivery: Delivery, request: Any) -> None:
        if self.shared.registry.move([delivery], Event.DUE):
            delivery.request = request
            self.slots.claim(partial(self._start, delivery))
        else:
            state.task_ready(request)

    def _start(self, delivery: Delivery) -> bool:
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

    def _watch(self, job: Job, request: Any) -> None:
        """Put ourselves in the request's pool callbacks, and mute them once the job has ended."""
        loop = self.shared.loop
        on_accepted, on_timeout = request.on_accepted, request.on_timeout
        on_success, on_failure = request.on_success, request.on_failure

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
                on_failure(result)
            elif result[0] is not False:
                on_success(result, **kwargs)

        request.on_accepted, request.on_timeout = accepted, timed_out
        request.on_success = partial(ending, returned)
        request.on_failure = partial(ending, on_failure)

    def _ended(self, job: Job, request: Any) -> None:
        (delivery,) = job.deliveries
        if self.jobs.end(job) and delivery.state is not State.DONE:
            state.task_ready(request)
            if delivery.claimed:  # cancelled: Celery leaves it for the connection's end
                self.settlement.hand_back([delivery])
            else:
                self.settlement.settle([delivery], Verdict.ACK)


def _both(first: Callable[..., Any], second: Callable[..., Any], *args: Any) -> None:
    first(*args)
    second(*args)
