"""Redis: our messages are recorded under tags of our own, and kept out of kombu's memory.

So kombu's prefetch counts only other tasks' messages, and a lost connection neither restores
our running work nor stops us from acking it over the next.
"""

import contextlib
import functools
import itertools
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from queue import Empty
from typing import Any

import redis
from kombu.transport import virtual
from kombu.utils.json import loads

from ...compat import hooks
from ...compat.check import absent
from ...core.chunks import CHUNK
from ...core.registry import BrokerAction, Delivery
from ...message import Parts, RawMessage
from ..base import PATIENCE, Broker, Host
from .channel import adapt_channels, cut, is_full, notice_hub_exit, unless_full
from .envelope import decode, peek
from .fetch import Fetcher
from .store import RESTORES, RedisStore, lease_in, milliseconds

logger = logging.getLogger(__name__)

#: What a list item that is no kombu envelope makes kombu raise. Stock Celery exits on it.
_JUNK = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

_NEEDS = (
    *("_in_poll", "_brpop_read", "_q_for_pri", "_queue_cycle.consume", "_get_message_priority"),
    *("connection._deliver", "connection._callbacks", "qos._delivered", "qos._dirty"),
    *("qos.restore_by_tag", "_brpop_start", "handlers"),
    *("connection.cycle.poller.close", "connection.cycle._fd_to_chan"),
)


class StockRedisBroker(Broker):
    def stop_fetching(self) -> None:
        super().stop_fetching()
        with contextlib.suppress(AttributeError):  # kombu 5.2 would let it pop what we hand back
            if self.channel._in_poll:
                _finish_brpop(self.channel)


class RedisBroker(Broker):
    fallback = StockRedisBroker
    keeps_claims = steers_queues = has_crash_log = True
    tells_reject_from_ack = False

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connection = host.consumer.connection.clone()
        self._transport = self.channel.connection
        self.open_leases = functools.partial(RedisStore, self._connection)
        self.visibility_timeout = float(self.channel.visibility_timeout)
        self._name = uuid.uuid4().hex[:16]
        self._numbers = itertools.count()
        self._fetcher = Fetcher(host, self.consumer, self._name, lambda: self.store)
        #: The queue that is delivering, and whether its messages are recorded already.
        self._source: tuple[str, bool] = "", False
        self._left_hub = False
        #: When the latest call that records messages began.
        self._recorded_at = time.monotonic()

        channel, qos = self.channel, self.channel.qos
        hooks.REDIS_DELIVER.wrap(channel.connection, self._deliver)
        hooks.REDIS_APPEND.wrap(qos, self._append)
        hooks.REDIS_ACK.wrap(qos, self._ack)
        hooks.REDIS_REJECT.wrap(qos, self._reject)
        hooks.RESTORE_UNACKED.wrap(qos, self._restore_others)
        hooks.REDIS_READ.wrap(channel, self._read)
        channel.handlers["BRPOP"] = channel._brpop_read
        if host.consumer.hub:
            notice_hub_exit(channel, host.consumer.hub, self._on_hub_exit)

    @functools.cached_property
    def store(self) -> RedisStore:
        return RedisStore(self._connection)

    @property
    def crash_log(self) -> RedisStore:  # type: ignore[override]
        return self.store

    @staticmethod
    def missing(consumer: Any) -> list[str]:
        channel = consumer.task_consumer.channel
        if not channel.ack_emulation:
            return ["ack_emulation"]
        private = absent(channel, _NEEDS)
        if private := private + absent(consumer.task_consumer, ("_receive_callback", "_queues")):
            return private
        with contextlib.closing(RedisStore(consumer.connection.clone())) as store:
            refusal = store.refusal([queue.name for queue in consumer.task_consumer.queues])
        return [f"the use of our Lua scripts ({refusal})"] if refusal else []

    @staticmethod
    def prepare(connection: Any) -> None:
        adapt_channels(connection)

    @property
    def epoch(self) -> object:  # type: ignore[override]
        return store.epoch if (store := vars(self).get("store")) else None

    def admit(self, delivery: Delivery) -> None:
        delivery.queue, recorded = self._source
        message = delivery.message
        if not recorded:
            no_ack, stock_tag = self.consumer._queues[delivery.queue].no_ack, message.tag
            message.tag = message.kombu.delivery_tag = self._tag(None if no_ack else delivery.lease)
            if no_ack:
                return
            self._recorded_at = time.monotonic()
            self.store.hold([delivery])
            # Protocol 1 does not name its task in a header, so kombu has recorded it.
            if self.channel.qos._delivered.pop(stock_tag, None):
                self.store.remove([str(stock_tag)])
        delivery.claimed = True
        self._fetcher.on_ours(delivery)

    def to_kombu(self, message: RawMessage) -> Any:
        if message.kombu:
            return message.kombu
        built = self.channel.Message(loads(message.data), channel=self.channel)
        built.delivery_tag, built.accept = message.tag, self.consumer.accept
        return built

    def redeliveries(self, parts: Parts) -> int:
        count = parts.headers.get(RESTORES)
        return count if isinstance(count, int) else 0

    def first_claim(self, lease: float, queue: str | None = None) -> float:
        return lease - (time.monotonic() - self._recorded_at)  # the reply may have been slow

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        tags = [delivery.message.tag for delivery in deliveries]
        if action in (BrokerAction.ACK, BrokerAction.REJECT):
            self.store.remove(tags)
            return
        if action is BrokerAction.REPUBLISH:
            self.store.hold(deliveries)
        else:
            self.store.hold_again(deliveries)
        self.store.restore(tags, front=action is not BrokerAction.REQUEUE)

    def verify(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        gone = self.store.renew(deliveries)
        return gone and self.store.hold_again(gone)

    def cut(self, connection: Any) -> None:
        cut(connection)

    def restore_orphans(self) -> None:
        if orphans := self.host.orphaned_tags:
            self.store.restore([tag for tag, ours in orphans if ours])
            orphans[:] = [(tag, ours) for tag, ours in orphans if not ours]
            with unless_full():  # or else later
                while orphans:
                    self.store.restore_foreign(orphans[-1][0])
                    orphans.pop()

    def fetch(self) -> None:
        if self._left_hub:
            self._requeue_popped()
            raise redis.ConnectionError("kombu has stopped listening to Redis")
        self.restore_orphans()
        if limits := self._fetcher.poll_limits():
            self._poll(limits)

    def stop_fetching(self) -> None:
        # Cancelling would leave the BRPOP open, and what it then popped would be lost.
        self._fetcher.stop()
        if self.channel._in_poll:
            _finish_brpop(self.channel)
        super().stop_fetching()

    def lost(self, held: Sequence[Delivery]) -> None:
        self._fetcher.stop(interrupt=False)
        self._leave_for_next_connection()
        self.close()

    def close(self) -> None:
        if store := vars(self).pop("store", None):
            store.close()

    def _connect_within(self, seconds: float) -> None:
        RedisStore(self._connection, seconds).close()

    def _tag(self, lease: float | None) -> str:
        return f"{self._next_prefix()}000.{milliseconds(lease)}"

    def _next_prefix(self) -> str:
        return f"{self._name}.{next(self._numbers):010d}"  # tags sort in order of arrival

    def _poll(self, limits: dict[str, int]) -> None:
        host, prefix = self.host, self._next_prefix()
        leases = {task: milliseconds(lease) for task, lease in host.leases.items()}
        self._recorded_at = time.monotonic()
        try:
            queue, tags, envelopes, more = self.store.take(
                limits, leases, host.budget.tasks, prefix
            )
        except redis.RedisError:
            # Perhaps only the reply was lost.
            every = itertools.product(range(CHUNK), {0, *leases.values()})
            host.orphaned_tags += [(f"{prefix}{n:03d}.{lease}", True) for n, lease in every]
            raise
        self._fetcher.on_poll(list(limits), bool(tags), more)
        if tags:
            self.channel._queue_cycle.rotate(queue)
            pending = zip(tags, envelopes, strict=True)
            try:
                self._deliver_taken(queue, pending)
            finally:
                host.orphaned_tags += [(tag, True) for tag, _ in pending]

    def _deliver_taken(self, queue: str, pending: Iterator[tuple[str, bytes]]) -> None:
        channel, receivers, any_raw = self.channel, self.host.receivers(), False
        for tag, envelope in pending:
            if (found := peek(envelope)) and (receive := receivers.get(found[0])):
                raw, any_raw = RawMessage(channel, tag, decode, envelope, len(envelope)), True
                receive(raw, found[1].decode(errors="replace"), queue, found[2])
                continue
            message = self._unless_junk(queue, functools.partial(loads, envelope))
            if message is None:
                self.store.remove([tag])
                continue
            message.delivery_tag = tag
            task, leases = message.headers.get("task"), self.host.leases
            ours = self._is_ours(task) and milliseconds(leases[task]) == lease_in(tag)
            if not ours:
                virtual.QoS.append(channel.qos, message, tag)  # kombu's own, less the writing
                self._fetcher.on_foreign(queue, tag)
            self._source = queue, ours
            self.consumer._receive_callback(message)
        if any_raw:
            self._fetcher.on_ours()

    def _unless_junk(self, queue: str, payload: Callable[[], Any]) -> Any:
        """Return kombu's message for a list item. If it is none, log that."""
        try:
            message = self.channel.Message(payload(), channel=self.channel)
            message.headers.get("task")
        except _JUNK as exc:
            _log_junk(queue, exc)
            return None
        return message

    def _is_ours(self, task: object) -> bool:
        return isinstance(task, str) and task in self.host.leases

    def _leave_for_next_connection(self) -> None:
        """Take over restoring other tasks' messages, which kombu tries only once."""
        qos = self.channel.qos
        self.host.orphaned_tags += [(tag, False) for tag in qos._delivered if tag not in qos._dirty]
        qos._delivered.clear()

    def _requeue_popped(self) -> None:
        if self.channel._in_poll:
            with contextlib.suppress(redis.RedisError):  # Celery would exit on some
                self.consumer.cancel()  # with no consumer, kombu requeues what it reads
                _finish_brpop(self.channel)

    def _on_hub_exit(self) -> None:
        self._left_hub = True
        self.host.wake()

    def _deliver(self, deliver: Callable[[Any, str], None], payload: Any, queue: str) -> None:
        self._source = queue, False
        try:
            deliver(payload, queue)
        except _JUNK:
            if self._unless_junk(queue, lambda: payload) is not None:
                raise  # the error is its handler's

    def _read(self, read: Callable[[], Any]) -> Any:
        self._source = "", False
        try:
            return read()
        except (ValueError, RecursionError) as exc:
            if self._source[0]:  # it was read, so the error is its handler's
                raise
            _log_junk("a queue", exc)

    def _append(self, append: Callable[[Any, str], None], message: Any, tag: str) -> None:
        # Ours are recorded by ``admit``, unless the queue has been cancelled: then kombu
        # records the message only to requeue it.
        consumed = self._source[0] in self._transport._callbacks
        if consumed and self._is_ours(message.headers.get("task")):
            return
        try:
            append(message, tag)
        except redis.ResponseError as exc:
            if not is_full(exc):
                raise
            self.store.hold_foreign(message, tag)
            virtual.QoS.append(self.channel.qos, message, tag)
        self._fetcher.on_foreign(self._source[0], tag)

    def _ack(self, ack: Callable[[str], None], tag: str) -> None:
        with unless_full():
            return ack(tag)
        self.store.remove([tag])
        virtual.QoS.ack(self.channel.qos, tag)

    def _reject(self, reject: Callable[[str, bool], None], tag: str, requeue: bool = False) -> None:
        with unless_full():
            return reject(tag, requeue)
        if requeue:
            self.host.orphaned_tags.append((tag, False))
        else:
            self.store.remove([tag])
        virtual.QoS.ack(self.channel.qos, tag)

    def _restore_others(self, restore: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Celery 5.7.0 closes a failed connection twice. The second time the client is gone,
        # and the AttributeError would end the worker.
        try:
            if self._transport.client is not None:
                restore(*args, **kwargs)
        finally:
            self._leave_for_next_connection()


def _finish_brpop(channel: Any) -> None:
    if channel._in_poll.can_read(timeout=PATIENCE):
        with contextlib.suppress(Empty):
            channel._brpop_read()
    else:
        channel._in_poll.disconnect()


def _log_junk(queue: str, exc: Exception) -> None:
    logger.error("Dropping an item of %s that is no message: %s", queue, type(exc).__name__)
