"""A prefetch of its own for each AMQP queue that has delivered batch requests.

RabbitMQ fixes a consumer's prefetch when it subscribes, so the way to change it is to subscribe
again. That happens on a second channel, where Celery's channel-wide limit does not apply.
"""

import functools
from typing import Any

from celery.worker import state
from kombu import Consumer
from kombu.common import PREFETCH_COUNT_MAX

from ...compat import hooks
from ...core.prefetch import Window, WindowState
from ..base import Host


class Windows:
    def __init__(self, host: Host, consumer: Any) -> None:
        self._host, self._consumer = host, consumer
        #: Our subscriptions by consumer tag, and the queue of any tag that has been seen.
        self._windows: dict[str, Window] = {}
        self._queues: dict[str, str] = {}
        # Celery's consumer keeps the tags, so that cancel_consumer and the like go on working.
        hooks.AMQP_CANCEL.wrap(consumer.channel, self._cancel)

    @functools.cached_property
    def _channel(self) -> Any:
        return self._consumer.channel.connection.channel()

    def queue_of(self, tag: str) -> str | None:
        if tag not in self._queues:
            self._queues = {tag: queue for queue, tag in self._consumer._active_tags.items()}
        return self._queues.get(tag)

    def sources(self) -> dict[bytes, tuple[Any, str]]:
        """Return the channel and queue of each of our subscriptions, by its encoded tag."""
        active = self._consumer._active_tags.items()
        return {tag.encode(): (self._channel, q) for q, tag in active if tag in self._windows}

    def fit(self) -> None:
        """Subscribe again to each queue whose window no longer gives its tasks their budget."""
        budget = self._host.budget
        for queue in self._consumer.queues:
            name, tag = queue.name, self._consumer._active_tags.get(queue.name)
            if tag is None or queue.no_ack or name not in budget.queues:
                continue
            old, limit = self._windows.get(tag), budget.limit(name)
            exempt = sum(map(budget.exempt, budget.queues[name]))
            now = old and old.state(limit, exempt, budget.room(name), len(state.reserved_requests))
            if now not in (WindowState.OPEN, WindowState.USED_UP):
                prefetch = self._host.consumer.initial_prefetch_count
                self._subscribe(queue, tag, Window.after(old, limit, exempt, prefetch))

    def _subscribe(self, queue: Any, old_tag: str, window: Window) -> None:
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
        consumer.qos(prefetch_count=min(window.size, PREFETCH_COUNT_MAX))
        # Cancelling first keeps the messages in order, but would delete an auto-delete queue.
        if not queue.auto_delete:
            celery.channel.basic_cancel(old_tag)
        consumer.consume()
        tag = celery._active_tags[queue.name] = consumer._active_tags[queue.name]
        self._queues.update({old_tag: queue.name, tag: queue.name})
        self._windows[tag] = window
        if queue.auto_delete:
            celery.channel.basic_cancel(old_tag)
        del self._queues[old_tag]

    def _cancel(self, cancel_on_main: Any, tag: str, *args: Any, **kwargs: Any) -> Any:
        cancel = self._channel.basic_cancel if self._windows.pop(tag, None) else cancel_on_main
        return cancel(tag, *args, **kwargs)
