"""A prefetch of its own for each AMQP queue that has delivered batch requests.

RabbitMQ fixes a consumer's prefetch when it subscribes, so the way to change it is to subscribe
again. That happens on a second channel, where Celery's channel-wide limit does not apply.

Cancelling would promote the standby of a single-active-consumer queue, and lose the place in a
stream. Those get one subscription, from the start, that is large enough for every batch task
and for some ETAs. A partition has no standby, and a channel of its own: see ``locks``.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from celery.worker import state
from kombu import Consumer

from ...compat import hooks
from ...compat.types import Message, Queue
from ...core.partitions import Partition
from ...core.prefetch import Need, Window, WindowState
from ..base import Host

#: What a quorum queue makes of an unlimited prefetch.
_QUORUM_CAP = 2000


def has_one_consumer(queue: Queue) -> bool:
    return bool((queue.queue_arguments or {}).get("x-single-active-consumer"))


def is_stream(queue: Queue) -> bool:
    return (queue.queue_arguments or {}).get("x-queue-type") == "stream"


class Windows:
    def __init__(self, host: Host, consumer: Any, watch: Callable[[Any], Any]) -> None:
        self._host = host
        self._budget = host.budget
        self._celery = host.consumer
        self._consumer = consumer
        self._watch = watch
        #: Our subscriptions by consumer tag, and the queue of any tag that has been seen.
        self._windows: dict[str, Window] = {}
        self._queues: dict[str, str] = {}
        #: The queues whose subscriptions end only with the connection.
        self.kept: set[str] = set()
        #: The partitions that are consumed, and their channels, by queue.
        self.partitions: dict[str, Partition] = {}
        self._channels: dict[str, Any] = {}
        self._sources: dict[bytes, tuple[Any, str, Window]] = {}
        #: Each queue's newest window.
        self._latest: dict[str, Window] = {}
        self._numbers = itertools.count()
        # Celery's consumer keeps the tags, so that cancel_consumer and the like go on working.
        hooks.AMQP_CANCEL.wrap(consumer.channel, self._cancel)
        hooks.AMQP_CONSUME.wrap(consumer, self._consume)

    @functools.cached_property
    def _channel(self) -> Any:
        return self._watch(self._consumer.channel.connection.channel())

    def _channel_of(self, queue: str | None) -> Any:
        return self._channels.get(queue or "") or self._channel

    def open(self, partition: Partition, queue: Queue) -> None:
        """Begin with a small window, for the size of the messages is not known."""
        connection = self._consumer.channel.connection
        self._channels[queue.name] = self._watch(connection.channel())
        self.partitions[queue.name] = partition
        self._consumer._queues[queue.name] = queue  # ``add_queue`` would declare it again
        self._subscribe(queue, None, Window(0, self._celery.initial_prefetch_count or 100))

    def keep(self, queue: str) -> None:
        """Ignore what a subscription delivers from now on. It returns when the channel closes."""
        self.kept.add(queue)
        self._sources.pop(self._consumer._active_tags.get(queue, "").encode(), None)

    def close(self, queue: str) -> None:
        if channel := self._channels.get(queue):
            channel.close()
            tag = self._consumer._active_tags.pop(queue, None)
            self._consumer._queues.pop(queue, None)
            self._queues.pop(tag, None)
            self._windows.pop(tag, None)
            self._latest.pop(queue, None)
            del self._channels[queue], self.partitions[queue]
        self.kept.discard(queue)

    def source_of(self, tag: str) -> tuple[str | None, Window | None]:
        if tag not in self._queues:
            self._queues = {tag: queue for queue, tag in self._consumer._active_tags.items()}
        return self._queues.get(tag), self._windows.get(tag)

    def sources(self) -> dict[bytes, tuple[Any, str, Window]]:
        """Return the channel, queue and window of each of our subscriptions, by encoded tag."""
        return self._sources

    def behind(self) -> dict[str, Window]:
        """Return the partitions that may not yet have delivered all that was returned to them."""
        latest = self._latest.items()
        return {name: each for name, each in latest if each.is_behind and name in self.partitions}

    def catch_up(self, task: str) -> None:
        """A new message shows that all the returned ones have come. So does an empty queue."""
        for name, window in self.behind().items():
            if self.partitions[name].task == task and name not in self.kept:
                reply = self._channels[name].queue_declare(name, passive=True)
                if reply.consumer_count:  # a quorum queue with no leader reports none of either
                    window.note_ready(reply.message_count)

    def fit(self) -> None:
        """Subscribe again to each queue whose window no longer suits its tasks."""
        budget = self._budget
        prefetch = self._celery.initial_prefetch_count
        self._fit_partitions()
        if not budget.automatic or (not prefetch and budget.unacked() < _QUORUM_CAP):
            return
        for name in [name for name in self._consumer._queues if name not in self.partitions]:
            queue = self._consumer._queues[name]
            tag = self._consumer._active_tags.get(name)
            fixed = queue.no_ack or has_one_consumer(queue) or is_stream(queue)
            if tag is None or fixed or name not in budget.queues:
                continue
            old = self._windows.get(tag)
            need = budget.need(name)
            now = old.state(need, len(state.reserved_requests)) if old else WindowState.STARVED
            if old and now is WindowState.TOO_LARGE and prefetch and not queue.auto_delete:
                old.paused = True
                self._channel.basic_cancel(tag)
            elif now is WindowState.STARVED:
                self._subscribe(queue, tag, Window.after(old, need, prefetch or Window.MOST))

    def _fit_partitions(self) -> None:
        tags = self._consumer._active_tags
        needs: dict[str, Need] = {}
        counts = Counter(partition.task for partition in self.partitions.values())
        for name, partition in list(self.partitions.items()):
            old = self._windows.get(tags.get(name))
            if not old or old.unacked < old.size or name in self.kept:
                continue
            task = partition.task
            if self._budget.automatic or old.is_behind:
                needs[task] = needs.get(task) or self._budget.need(name)
                window = old.next_for(partition, needs[task], counts[task])
            else:  # only a takeover goes beyond Celery's prefetch
                window = Window(0, old.slack) if old.budget else None
            if window:
                partition.waiting = 0
                self._subscribe(self._consumer._queues[name], tags[name], window)

    def _consume(self, consume: Any, queue: Queue, *args: Any, **kwargs: Any) -> Any:
        budget = self._budget
        prefetch = self._celery.initial_prefetch_count
        fixed = (has_one_consumer(queue) or is_stream(queue)) and not queue.no_ack
        if fixed and budget.tasks and budget.automatic and prefetch:
            most = sum(share.most for share in budget.tasks.values())
            if queue.name not in self._consumer._active_tags:
                self._subscribe(queue, None, Window(most, prefetch + Window.MOST_FOR_ETAS))
        return consume(queue, *args, **kwargs)

    def _subscribe(self, queue: Queue, old_tag: str | None, window: Window) -> None:
        celery = self._consumer

        def on_message(message: Message) -> None:
            if queue.name in self.kept:  # it returns when the connection closes
                return
            if message.headers.get("eta"):
                window.etas += 1
                if window.etas >= window.slack:
                    self._host.wake()
            celery.on_message(message)

        channel = self._channel_of(queue.name)
        consumer = Consumer(
            channel,
            [queue],
            on_message=on_message,
            on_decode_error=celery.on_decode_error,
            accept=celery.accept,
            auto_declare=False,
            # A quorum queue of RabbitMQ 3 takes back a channel's messages in the order of the tags.
            tag_prefix=f"batches.{next(self._numbers):012}.",
        )
        consumer.qos(prefetch_count=window.size)
        # Cancelling first keeps the messages in order, but would delete an auto-delete queue.
        if old_tag and not queue.auto_delete:
            celery.channel.basic_cancel(old_tag)
        consumer.consume()
        tag = celery._active_tags[queue.name] = consumer._active_tags[queue.name]
        self._queues[tag] = queue.name
        self._windows[tag] = self._latest[queue.name] = window
        self._sources[tag.encode()] = channel, queue.name, window
        if old_tag and queue.auto_delete:
            self._queues[old_tag] = queue.name
            celery.channel.basic_cancel(old_tag)
        self._queues.pop(old_tag or "", None)

    def _cancel(self, cancel_on_main: Any, tag: str, *args: Any, **kwargs: Any) -> None:
        queue = self._queues.get(tag) if tag in self._windows else self.source_of(tag)[0]
        self._sources.pop(tag.encode(), None)
        if queue in self.kept:
            return
        window = self._windows.pop(tag, None)
        if not (window and window.paused):
            cancel = self._channel_of(queue).basic_cancel if window else cancel_on_main
            cancel(tag, *args, **kwargs)
