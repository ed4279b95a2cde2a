"""RabbitMQ, and other brokers reached through py-amqp."""

import contextlib
import logging
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import amqp
from amqp.exceptions import AccessRefused
from celery.exceptions import WorkerShutdown
from celery.worker import state
from kombu.common import PREFETCH_COUNT_MAX

from ...compat import confirms, hooks
from ...compat.consumer import stopping
from ...compat.types import Connection, Queue
from ...core.partitions import Locks
from ...core.registry import BrokerAction, Delivery, State
from ...message import RETURNS, Parts, RawMessage
from ..base import PATIENCE, Broker, Host, copy_message, shut_down
from ..sending import Outgoing, limited_wait, to_amqp
from .closing import Closing
from .crash_log import AmqpCrashLog
from .frames import decode, peek
from .locks import AmqpLocks
from .parking import Parking
from .reader import Offer, Reader
from .windows import Windows, has_one_consumer, is_stream

logger = logging.getLogger(__name__)

# A method frame with a delivery tag and one flag. ``multiple=True`` would be no faster, and
# would ack other tasks' messages.
_FRAME = struct.Struct(">BHIHHQBB")
_BASIC = 60
_ACK = 80
_REJECT = 90
_NACK = 120
#: The method and its flag, which for a requeue is a different bit in a reject and in a nack.
_METHODS = {
    BrokerAction.ACK: (_ACK, 0),
    BrokerAction.REJECT: (_REJECT, 0),
    BrokerAction.REQUEUE: (_REJECT, 1),
    BrokerAction.HAND_BACK: (_NACK, 2),  # from RabbitMQ 4.3 that is no failed delivery
}
#: A message of more bytes than this is soon counted against ``batches_buffer_bytes``.
_LARGE = 1 << 16
#: RabbitMQ's defaults: a consumer's timeout in seconds, and a quorum queue's deliveries.
_CONSUMER_TIMEOUT = 1800
_DELIVERY_LIMIT = 20


def _with_limited_calls(connection: Any) -> Any:
    def give_up(exc: TimeoutError) -> None:  # which Celery's loops take for an empty poll
        shut_down(connection.sock)
        raise amqp.RecoverableConnectionError("RabbitMQ does not answer") from exc

    wait = limited_wait(connection, lambda: PATIENCE if stopping() else confirms.TIMEOUT, give_up)
    hooks.AMQP_WAIT.replace(connection, wait)
    return connection


class AmqpBroker(Broker):
    steers_queues = True
    publishes_slowly = True
    has_partitions = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._amqp = self.channel.connection
        self._connection = host.consumer.connection.clone()
        self._closing = Closing(self.channel)
        self._windows = Windows(host, self.consumer, self._closing.watch)
        self._crash_log = self.crash_log = AmqpCrashLog(lambda: self._open(PATIENCE))
        #: Batch requests that count against the prefetch of Celery's own channel.
        self._on_main_channel: list[Delivery] = []
        if any(map(is_stream, self.consumer.queues)):
            self.hands_back = False
            self.caveats.append(
                "A stream takes no message back, so hand-back, requeues and rejects are off. Use "
                "flush_on_shutdown, or what waits at a shutdown is skipped"
            )
        self._parking = Parking()
        self._may_park = True
        self._reader: Reader | None = None
        self._may_buffer = host.settings.fast_path

    def admit(self, delivery: Delivery) -> None:
        message = delivery.message.kombu
        tag = message.delivery_info["consumer_tag"]
        delivery.queue, window = self._windows.source_of(tag)
        delivery.claimed = tag not in message.channel.no_ack_consumers
        if window:
            delivery.message.window = window
            is_redelivered = bool(message.delivery_info.get("redelivered"))
            window.is_behind = is_redelivered and any(map(message.headers.get, RETURNS))
            window.unacked = window.unacked + 1
            if window.unacked >= window.size or delivery.message.size > _LARGE:
                self.host.wake()
        elif message.channel is self.channel and delivery.task in self.host.budget.tasks:
            self._on_main_channel.append(delivery)
            if self.host.budget.automatic or message.headers.get("eta"):
                self.host.wake()

    def to_kombu(self, message: RawMessage) -> Any:
        if message.kombu:
            return message.kombu
        parts = message.parts()
        raw = amqp.Message(message.data[2], **parts.properties)
        raw.delivery_info = parts.delivery_info
        built = message.channel.message_to_python(raw)
        built.accept = self.consumer.accept
        return built

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        if action is not BrokerAction.ACK:
            # A reject on a stream would close the connection. An ack there only frees the prefetch.
            streams = {queue.name for queue in self.consumer.queues if is_stream(queue)}
            self._send(BrokerAction.ACK, [d for d in deliveries if d.queue in streams])
            kept = set(self._windows.kept if action is BrokerAction.HAND_BACK else ())
            kept.update(streams, () if action is BrokerAction.REJECT else self._windows.partitions)
            deliveries[:] = [delivery for delivery in deliveries if delivery.queue not in kept]
        if action is BrokerAction.HAND_BACK:
            self._hand_back_oldest(deliveries)
        self._send(action, deliveries)

    def _hand_back_oldest(self, deliveries: list[Delivery]) -> None:
        """A quorum queue keeps the order of return, and one channel can overtake another.

        So what came on Celery's channel, before the queue had a window, must be back first.
        That holds for 32 messages: RabbitMQ keeps any more in the channel for a while.
        """
        on_main = (each for each in deliveries if each.message.channel is self.channel)
        oldest = [d for d in on_main if self._argument(d.queue, "x-queue-type") == "quorum"]
        if 0 < len(oldest) < len(deliveries):
            sent = set(oldest)
            self._send(BrokerAction.HAND_BACK, oldest)
            deliveries[:] = [delivery for delivery in deliveries if delivery not in sent]
            try:
                self.channel.flow(True)  # which changes nothing, and is answered in turn
            except WorkerShutdown as exc:  # a remote command came first, and can wait for the rest
                state.should_stop = exc.code or 0

    def _send(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        messages = [delivery.message for delivery in deliveries]
        if not self.host.settings.fast_path:
            super().settle(action, deliveries)
        elif not self._amqp.connected:
            raise ConnectionResetError("The connection is closed")
        elif messages:
            method, flag = _METHODS[action]
            pack = _FRAME.pack
            frames = [
                pack(1, m.channel.channel_id, 13, _BASIC, method, m.tag, flag, 206)
                for m in messages
            ]
            self._amqp.transport.write(b"".join(frames))
        for message in messages:
            if message.window:
                message.window.unacked -= 1

    def consumer_timeout(self, queue: str | None = None) -> float:
        names = [queue] if queue else [each.name for each in self.consumer.queues]
        timeouts = (self._known_timeout(name) or _CONSUMER_TIMEOUT for name in names)
        return min(timeouts, default=self.host.settings.consumer_timeout or _CONSUMER_TIMEOUT)

    def knows_consumer_timeout(self, queue: str | None) -> bool:
        return self._known_timeout(queue) is not None

    def _known_timeout(self, queue: str | None) -> float | None:
        own = self._argument(queue, "x-consumer-timeout")
        given = own / 1000 if own else self.host.settings.consumer_timeout
        return min(filter(None, (given, self.host.consumer_timeouts.get(queue))), default=None)

    def _argument(self, queue: str | None, name: str) -> Any:
        found = (each.queue_arguments for each in self.consumer.queues if each.name == queue)
        return (next(found, None) or {}).get(name)

    def check(self) -> None:
        self._closing.check()

    def lost(self, held: Sequence[Delivery]) -> None:
        if timeout := self._closing.consumer_timeout:
            late = (d for d in held if d.claimed and time.monotonic() - d.received > 0.9 * timeout)
            self.host.consumer_timeouts.update((delivery.queue, timeout) for delivery in late)
        self.close()

    def close(self) -> None:
        self._crash_log.close()

    def redeliveries(self, parts: Parts) -> int:
        count = parts.headers.get("x-delivery-count")  # from a quorum queue
        flagged = bool(parts.delivery_info.get("redelivered"))
        return count if flagged and isinstance(count, int) and count > 0 else flagged

    def in_order(self, arrivals: Mapping[Delivery, Parts]) -> list[Delivery]:
        """Undo what a quorum queue does to a partition's order.

        It delivers returned messages in the order of their return. So if an owner goes before it
        has them all, the first come last. But of two messages the older has then been delivered
        more often, or else as often and comes first. That shows once all of them are here.
        """
        behind = self._windows.behind()
        partitions = self._windows.partitions
        returns = {d: p.returns() if d.queue in partitions else 0 for d, p in arrivals.items()}
        known = (each for each in arrivals if not (returns[each] and each.queue in behind))
        return sorted(known, key=lambda each: -returns[each])

    def nears_delivery_limit(self, queue: str | None, headers: Mapping[str, Any]) -> bool:
        count = headers.get("x-delivery-count")  # from a quorum queue
        if not (isinstance(count, int) and count > 0):
            return False
        limit = self._argument(queue, "x-delivery-limit") or _DELIVERY_LIMIT
        return bool(0 < limit <= 2 * count + 1)  # a lost connection may count more than once

    def can_park(self, queue: str | None) -> bool:
        """A copy for a queue that has gone would hold up all that is parked behind it."""
        found = self.consumer._queues.get(queue)
        lasts = found and found.durable and not (found.auto_delete or found.expires)
        return bool(self._may_park and lasts and not is_stream(found))

    def publish(self, deliveries: list[Delivery]) -> None:
        copies: dict[Outgoing, Delivery] = {}
        left: list[Outgoing] = []
        try:
            with self._own_connection(PATIENCE) as own:
                copies = {self._copy_on(own, delivery): delivery for delivery in deliveries}
                left = list(copies)
                to_amqp(own, left)
        except Exception:
            self._parking.declared.clear()
            raise
        finally:
            if copies:
                deliveries[:] = map(copies.__getitem__, left)

    def _copy_on(self, connection: Any, delivery: Delivery) -> Outgoing:
        if not delivery.returns_at:
            return copy_message(delivery)
        try:
            return self._parking.copy(connection, delivery)
        except (AccessRefused, amqp.PreconditionFailed):
            self._may_park = False
            raise

    def locks(self, task: str, queue: Callable[[int], Queue]) -> Locks:
        return AmqpLocks(task, self.host.consumer.connection, self._windows, queue)

    def refuses_copies(self) -> str | None:
        try:
            with self._own_connection(PATIENCE) as own:
                channel = own.channel()
                channel.tx_select()  # the permission is checked, and nothing is sent
                channel.basic_publish(amqp.Message(), exchange="", routing_key="")
                channel.tx_rollback()
        except AccessRefused:
            return "write permission on the exchange amq.default"
        except Exception as exc:
            logger.debug("Could not check the permission to publish: %r", exc)
        return None

    @staticmethod
    def limit_calls(connection: Connection) -> None:
        """Celery checks no heartbeats during a call, so on a silent connection it would not end."""
        hooks.ESTABLISH.wrap(connection, lambda establish: _with_limited_calls(establish()))

    def cut(self, connection: Connection) -> None:
        shut_down(connection._connection._transport.sock)

    def _connect_within(self, seconds: float) -> None:
        with self._own_connection(seconds):
            pass

    def _open(self, timeout: float) -> Any:
        """An alarm blocks a connection that publishes, so that must not be the consumer's."""
        options = {"confirm_publish": False, "read_timeout": timeout, "write_timeout": timeout}
        connection = self._connection.clone(heartbeat=0, connect_timeout=timeout)
        connection.transport_options = {**connection.transport_options, **options}
        own = connection.transport.establish_connection()
        own.sock.settimeout(timeout)
        return own

    @contextlib.contextmanager
    def _own_connection(self, timeout: float) -> Iterator[Any]:
        own = self._open(timeout)
        try:
            yield own
            own.close()
        finally:
            own.collect()

    def fetch(self) -> None:
        self._crash_log.close_if_idle()
        if self._may_buffer and self.host.budget.queues:
            self._reader = self._reader or Reader(self._amqp, self.host.wake, self._make_offer)
            self._reader.dispatch()
        self._windows.fit()
        super().fetch()

    def stop_fetching(self) -> None:
        if self._amqp.connected:
            self._amqp.sock.settimeout(PATIENCE)
        # The standby must not begin while our work runs, nor before what we hold is back in the
        # queue. Closing the connection does both in one step.
        self._windows.kept = {q.name for q in self.consumer.queues if has_one_consumer(q)}
        super().stop_fetching()

    def _make_offer(self) -> Offer:
        receivers = self.host.receivers()
        sources = self._windows.sources()

        def offer(method: bytes, header: bytes, body: bytes) -> bool:
            end = 5 + method[4]  # of the consumer's tag, which the delivery's follows
            source = sources.get(method[5:end])
            if not (source and (found := peek(header)) and found[0] in receivers):
                return False
            task, id, plain = found
            tag = int.from_bytes(method[end : end + 8], "big")
            channel, queue, window = source
            message = RawMessage(channel, tag, decode, (method, header, body), len(body))
            message.window = window
            window.unacked = window.unacked + 1
            window.is_behind = False
            if method[end + 8] & 1:  # which says that it is redelivered
                window.is_behind = any(name.encode() in header for name in RETURNS)
                plain = False
            receivers[task](message, id.decode(errors="replace"), queue, plain)
            if not plain or window.unacked >= window.budget + window.slack:  # it may be used up
                self.host.wake()
            return True

        return offer

    def _extra_due(self) -> int:
        self._on_main_channel = held = [d for d in self._on_main_channel if d.claimed]
        if not self._qos.value:
            return 0
        if self.host.budget.automatic:
            return len(held)
        return sum(delivery.state in (State.SCHEDULED, State.PUBLISHING) for delivery in held)

    def _set_prefetch(self, set_prefetch: Callable[..., Any], prefetch_count: int) -> Any:
        most = min(prefetch_count + self._extra, PREFETCH_COUNT_MAX)
        return set_prefetch(prefetch_count=prefetch_count and most)
