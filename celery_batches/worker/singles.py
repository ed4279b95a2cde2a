"""Ordinary tasks on their way to a pool slot. Those with a mixin are kept in the registry."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.exceptions import InvalidTaskError
from celery.worker import state
from kombu.exceptions import ContentDisallowed, DecodeError

from ..core.inflight import Delivery, Event
from .messages import Messages, check_headers
from .settlement import Settlement
from .shared import TICK, Shared
from .single_runs import SingleRuns
from .slots import Slots

_MALFORMED = (InvalidTaskError, ContentDisallowed, DecodeError, ValueError, TypeError, KeyError)


@dataclass
class Singles:
    shared: Shared
    settlement: Settlement
    messages: Messages
    slots: Slots
    runs: SingleRuns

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
            self.slots.claim(partial(self.runs.start, delivery))
        else:
            state.task_ready(request)


def _both(first: Callable[..., Any], second: Callable[..., Any], *args: Any) -> None:
    first(*args)
    second(*args)
