"""Redis: our messages are recorded under tags of our own, and kept out of kombu's memory.

So kombu's prefetch counts only other tasks' messages, and a lost connection neither restores
our running work nor stops us from acking it over the next.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from queue import Empty
from typing import Any

import redis
from kombu.transport import virtual
from kombu.utils.json import loads

from ..core.chunks import CHUNK
from ..core.inflight import Delivery, Verdict
from .generic import PATIENCE, Broker, Host, absent
from .redis_gate import Gate
from .redis_patches import adapt_channels, cut, is_full, notice_deafness, reuse_client, unless_full
from .redis_store import RedisStore, lease_in, milliseconds
from .sealed import Sealed, open_envelope, peek_envelope

logger = logging.getLogger(__name__)

#: What a list item that is no kombu envelope makes kombu raise. Stock Celery exits on it.
_JUNK = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

_NEEDS = (
    *("_in_poll", "_brpop_read", "_q_for_pri", "_queue_cycle.consume", "_get_message_priority"),
    *("connection._deliver", "connection._callbacks", "qos._delivered", "qos._dirty"),
    *("qos.restore_by_tag", "_create_client", "handlers"),
    "connection.cycle.poller.close",
)


class RedisBroker(Broker):
    keeps_claims = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connection = host.consumer.connection.clone()
        self.open_leases = functools.partial(RedisStore, self._connection)
        self._name = uuid.uuid4().hex[:16]
        self._numbers = itertools.count()
        self._gate = Gate(
            host, self.consumer, self._name, lambda queue: self.store.interrupt(queue)
        )
        #: The queue that is delivering, and whether its messages are recorded already.
        self._source: tuple[str, bool] = "", False
        self._patch_channel()
        if host.settings.fast_path:
            reuse_client(self.channel)
        #: The connection whose socket was replaced, if kombu has stopped listening for that.
        self._deaf: Any = None
        if host.consumer.hub:
            notice_deafness(self.channel, host.consumer.hub, self._on_deaf)

    @functools.cached_property
    def store(self) -> RedisStore:
        return RedisStore(self._connection)

    @staticmethod
    def missing(consumer: Any) -> list[str]:
        channel = consumer.task_consumer.channel
        if not channel.ack_emulation:
            return ["ack_emulation"]
        return absent(channel, _NEEDS) + absent(
            consumer.task_consumer, ("_receive_callback", "_queues")
        )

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
            if self.consumer._queues[delivery.queue].no_ack:
                message.delivery_tag = self._tag(None)
                return
            # Protocol 1 does not name its task in a header, so kombu has recorded it.
            stock_tag, message.delivery_tag = message.delivery_tag, self._tag(delivery.lease)
            self.store.hold([delivery])
            if self.channel.qos._delivered.pop(stock_tag, None):
                self.store.remove([str(stock_tag)])
        delivery.claimed = True
        self._gate.on_ours(delivery)

    def first_claim(self, lease: float) -> float:
        return lease

    def settle(self, verdict: Verdict, deliveries: list[Delivery]) -> None:
        tags = [delivery.message.delivery_tag for delivery in deliveries]
        if verdict in (Verdict.ACK, Verdict.REJECT):
            self.store.remove(tags)
            return
        if verdict is Verdict.REPUBLISH:
            self.store.hold(deliveries)
        else:
            self.store.hold_again(deliveries)
        self.store.restore(tags, front=verdict is not Verdict.REQUEUE)

    def verify(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        gone = self.store.renew(deliveries)
        return gone and self.store.hold_again(gone)

    def cut(self, connection: Any) -> None:
        cut(connection)

    def return_strays(self) -> None:
        if strays := self.host.strays:
            self.store.restore([tag for tag, ours in strays if ours])
            strays[:] = [(tag, ours) for tag, ours in strays if not ours]
            with unless_full():  # or else later
                while strays:
                    self.store.restore_foreign(strays[-1][0])
                    strays.pop()

    def fetch(self) -> None:
        if self._deaf:
            self._return_unheard()
            raise redis.ConnectionError("kombu has stopped listening to Redis")
        self.return_strays()
        if limits := self._gate.poll_limits():
            self._poll(limits)

    def stop_fetching(self) -> None:
        # Cancelling would leave the BRPOP open, and what it then popped would be lost.
        self._gate.shut()
        if polling := self.channel._in_poll:
            self._finish_brpop(polling)
        super().stop_fetching()

    def lost(self) -> None:
        self._gate.shut(interrupt=False)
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
        try:
            queue, tags, envelopes, more = self.store.take(
                limits, leases, host.allowance.budgets, prefix
            )
        except redis.RedisError:
            # Perhaps only the reply was lost.
            every = itertools.product(range(CHUNK), {0, *leases.values()})
            host.strays += [(f"{prefix}{n:03d}.{lease}", True) for n, lease in every]
            raise
        self._gate.on_poll(bool(tags), more)
        if tags:
            self.channel._queue_cycle.rotate(queue)
            pending = zip(tags, envelopes, strict=True)
            try:
                self._deliver_taken(queue, pending)
            finally:
                host.strays += [(tag, True) for tag, _ in pending]

    def _deliver_taken(self, queue: str, pending: Iterator[tuple[str, bytes]]) -> None:
        channel, intakes, unseal = self.channel, self.host.sealed_intakes(), self._unseal
        any_sealed = False
        for tag, envelope in pending:
            if (found := peek_envelope(envelope)) and (intake := intakes.get(found[0])):
                sealed = Sealed(channel, tag, (open_envelope, envelope), unseal)
                if intake(sealed, found[1].decode(errors="replace"), queue):
                    any_sealed = True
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
                self._gate.on_foreign(queue, tag)
            self._source = queue, ours
            self.consumer._receive_callback(message)
        if any_sealed:
            self._gate.on_ours()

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

    def _unseal(self, sealed: Sealed) -> Any:
        message = self.channel.Message(loads(sealed.item[1]), channel=self.channel)
        message.delivery_tag, message.accept = sealed.delivery_tag, self.consumer.accept
        return message

    def _leave_for_next_connection(self) -> None:
        """Take over restoring other tasks' messages, which kombu tries only once."""
        qos = self.channel.qos
        self.host.strays += [(tag, False) for tag in qos._delivered if tag not in qos._dirty]
        qos._delivered.clear()

    def _finish_brpop(self, connection: Any) -> None:
        if connection.can_read(timeout=PATIENCE):
            with contextlib.suppress(Empty):
                self.channel.handlers["BRPOP"]()
        else:
            connection.disconnect()

    def _return_unheard(self) -> None:
        """kombu forgets the BRPOP that it sent over a replaced socket, and so what that pops."""
        connection = self.channel.client.connection
        if self.channel._in_poll or (connection is self._deaf and connection._sock):
            with contextlib.suppress(redis.RedisError):  # Celery would exit on some
                self.consumer.cancel()  # with no consumer, kombu requeues what it reads
                self._finish_brpop(connection)

    def _on_deaf(self, connection: Any) -> None:
        self._deaf = connection
        self.host.wake()

    def _patch_channel(self) -> None:
        channel, qos, transport = self.channel, self.channel.qos, self.channel.connection
        deliver, append, ack = transport._deliver, qos.append, qos.ack
        reject: Callable[[str, bool], None] = qos.reject
        read, restore_once = channel.handlers["BRPOP"], qos.restore_unacked_once

        def _deliver(payload: Any, queue: str) -> None:
            self._source = queue, False
            try:
                deliver(payload, queue)
            except _JUNK:
                if self._unless_junk(queue, lambda: payload) is not None:
                    raise  # the error is its handler's

        def _append(message: Any, tag: str) -> None:
            # Ours are recorded by ``admit``, unless the queue has been cancelled: then kombu
            # records the message only to requeue it.
            consumed = self._source[0] in transport._callbacks
            if not (consumed and self._is_ours(message.headers.get("task"))):
                try:
                    append(message, tag)
                except redis.ResponseError as exc:
                    if not is_full(exc):
                        raise
                    self.store.hold_foreign(message, tag)
                    virtual.QoS.append(qos, message, tag)
                self._gate.on_foreign(self._source[0], tag)

        def _ack(tag: str) -> None:
            try:
                ack(tag)
            except redis.ResponseError as exc:
                if not is_full(exc):
                    raise
                self.store.remove([tag])
                virtual.QoS.ack(qos, tag)

        def _reject(tag: str, requeue: bool = False) -> None:
            with unless_full():
                return reject(tag, requeue)
            if requeue:
                self.host.strays.append((tag, False))
                virtual.QoS.ack(qos, tag)
            else:
                _ack(tag)

        def _read() -> Any:
            self._source = "", False
            try:
                return read()
            except (ValueError, RecursionError) as exc:
                if self._source[0]:  # it was read, so the error is its handler's
                    raise
                _log_junk("a queue", exc)

        def _restore_once(*args: Any, **kwargs: Any) -> None:
            # Celery 5.7.0 closes a failed connection twice. The second time the client is gone,
            # and the AttributeError would end the worker.
            try:
                if transport.client is not None:
                    restore_once(*args, **kwargs)
            finally:
                self._leave_for_next_connection()

        transport._deliver, qos.append, qos.ack = _deliver, _append, _ack
        qos.reject = _reject
        channel.handlers["BRPOP"], qos.restore_unacked_once = _read, _restore_once


def _log_junk(queue: str, exc: Exception) -> None:
    logger.error("Dropping an item of %s that is no message: %s", queue, type(exc).__name__)
