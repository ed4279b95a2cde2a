"""A prefetch of its own for each AMQP queue that has delivered batch requests.

RabbitMQ fixes a consumer's prefetch when it subscribes, so the way to change it is to subscribe
again. That happens on a second channel, where Celery's channel-wide limit does not apply. What
the old consumer holds does not count against the new one, which is also how any number of
requests can wait for their ETA without using up a 16-bit count.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from celery.worker import state
from kombu import Consumer
from kombu.common import PREFETCH_COUNT_MAX

from .generic import Host

#: The most that is added to a window so that a flood of ETAs needs fewer subscriptions.
_MAX_SLACK = 1000


@dataclass
class _Window:
    budget: int
    #: What the prefetch has beyond the budget: Celery's own count, and room for ETAs.
    slack: int
    parked_before: int
    etas: int = 0
    tag: str = ""


class Windows:
    def __init__(self, host: Host, consumer: Any) -> None:
        self._host, self._consumer = host, consumer
        self._windows: dict[str, _Window] = {}
        self._queues: dict[str, str] = {}
        self._own_tags: set[str] = set()
        # Celery's consumer keeps the tags, so that cancel_consumer and the like go on working.
        self._cancel_on_main = consumer.channel.basic_cancel
        consumer.channel.basic_cancel = self._cancel

    @functools.cached_property
    def _channel(self) -> Any:
        return self._consumer.channel.connection.channel()

    def queue_of(self, tag: str) -> str | None:
        if tag not in self._queues:
            self._queues = {tag: queue for queue, tag in self._consumer._active_tags.items()}
        return self._queues.get(tag)

    def own(self) -> dict[bytes, tuple[Any, str]]:
        """Return the channel and queue of each of our consumers, by its encoded tag."""
        return {w.tag.encode(): (self._channel, queue) for queue, w in self._windows.items()}

    def fit(self) -> None:
        """Subscribe again to each queue whose window no longer gives its tasks their budget."""
        allowance = self._host.allowance
        for queue in self._consumer.queues:
            tag = self._consumer._active_tags.get(queue.name)
            if tag is None or queue.no_ack or queue.name not in allowance.queues:
                continue
            window, budget = self._windows.get(queue.name), allowance.budget(queue.name)
            parked = sum(map(allowance.parked, allowance.queues[queue.name]))
            if window and (window.tag, window.budget) == (tag, budget):
                clogged = max(window.etas, parked - window.parked_before) >= window.slack
                # A new window is filled at once, so wait until the last one's work is used up.
                hungry = allowance.room(queue.name) > 0 and len(state.reserved_requests) < budget
                if not (clogged and hungry):
                    continue
            slack = self._host.consumer.initial_prefetch_count
            slack += min(max(parked, window.etas if window else 0), _MAX_SLACK)
            self._subscribe(queue, tag, _Window(budget, slack, parked))

    def _subscribe(self, queue: Any, old_tag: str, window: _Window) -> None:
        celery = self._consumer

        def on_message(message: Any) -> None:
            if message.headers.get("eta"):
                window.etas += 1
                if window.etas >= window.slack:
                    self._host.wake()
            celery.on_message(message)

        consumer = Consumer(
            self._channel,
            [queue],
            on_message=on_message,
            on_decode_error=celery.on_decode_error,
            accept=celery.accept,
            auto_declare=False,
        )
        consumer.qos(prefetch_count=min(window.budget + window.slack, PREFETCH_COUNT_MAX))
        # Cancelling first keeps the messages in order, but would delete an auto-delete queue.
        if not queue.auto_delete:
            self._cancel(old_tag)
        consumer.consume()
        window.tag = celery._active_tags[queue.name] = consumer._active_tags[queue.name]
        self._queues.update({old_tag: queue.name, window.tag: queue.name})
        self._own_tags.add(window.tag)
        self._windows[queue.name] = window
        if queue.auto_delete:
            self._cancel(old_tag)
        del self._queues[old_tag]

    def _cancel(self, tag: str, *args: Any, **kwargs: Any) -> Any:
        cancel = self._channel.basic_cancel if tag in self._own_tags else self._cancel_on_main
        self._own_tags.discard(tag)
        return cancel(tag, *args, **kwargs)
