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
from typing import Any

import redis
from kombu.transport import virtual
from kombu.utils.json import dumps, loads

from ...compat import hooks
from ...compat.types import Connection, Consumer, Queue
from ...core.chunks import CHUNK
from ...core.partitions import Locks
from ...core.registry import BrokerAction, Delivery
from ...message import Parts, RawMessage
from ..base import LOST, Broker, Host, Receive
from .channel import adapt_channels, cut, has_left_hub, unless_full
from .envelope import decode, peek
from .fetch import Fetcher
from .locks import RedisLocks, Tokens
from .parking import RedisRevokes, park
from .store import RESTORES, RedisStore, lease_in, milliseconds, token_in

logger = logging.getLogger(__name__)

#: What a list item that is no kombu envelope makes kombu raise. Stock Celery exits on it.
_JUNK = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
#: Seconds, for the partitions that a task has had, if it has since given up its lease as well.
_LOCK_LEASE = 60


def lacks(consumer: Consumer) -> str | None:
    """Say what this Redis lacks for the adapter, if anything."""
    if not consumer.task_consumer.channel.ack_emulation:
        return "ack_emulation"
    with contextlib.closing(RedisStore(consumer.connection.clone())) as store:
        refusal = store.refusal([queue.name for queue in consumer.task_consumer.queues])
    return refusal and f"the use of our Lua scripts ({refusal})"


class RedisBroker(Broker):
    keeps_claims = True
    steers_queues = True
    tells_reject_from_ack = False
    has_partitions = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connection = host.consumer.connection.clone()
        self._transport = self.channel.connection
        #: kombu's account of what it has delivered.
        self._records = self.channel.qos
        self.open_leases = functools.partial(RedisStore, self._connection)
        self.visibility_timeout = float(self.channel.visibility_timeout)
        self._name = uuid.uuid4().hex[:16]
        self._numbers = itertools.count()
        self._fetcher = Fetcher(host, self.channel, lambda: self.store)
        self.revokes = RedisRevokes(lambda: self.store)
        self._has_hub = host.consumer.hub is not None
        #: The queue whose message is on its way through kombu and Celery to ``admit``.
        self._source = ""
        #: When the latest call that records messages began.
        self._recorded_at = time.monotonic()

        hooks.REDIS_DELIVER.wrap(self._transport, self._on_pushed)
        hooks.REDIS_ACK.wrap(self._records, self._ack)
        hooks.REDIS_REJECT.wrap(self._records, self._reject)
        hooks.RESTORE_UNACKED.wrap(self._records, self._restore_others)

    @functools.cached_property
    def store(self) -> RedisStore:
        return RedisStore(self._connection)

    @property
    def crash_log(self) -> RedisStore:  # type: ignore[override]
        return self.store

    @staticmethod
    def prepare(connection: Connection) -> None:
        adapt_channels(connection)

    @property
    def epoch(self) -> object:  # type: ignore[override]
        return store.epoch if (store := vars(self).get("store")) else None

    def admit(self, delivery: Delivery) -> None:
        delivery.queue = self._source
        message = delivery.message
        if not self._is_acked(self._source):
            message.tag = self._tag(None)
            return
        self._records._delivered.pop(message.tag, None)
        delivery.claimed = True
        self._fetcher.on_ours(delivery)
        # The script finds the task's name only where Celery's protocol 2 puts it.
        if lease_in(message.tag) != milliseconds(delivery.lease):
            first_tag = message.tag
            token = token_in(first_tag)
            tag = f"{token}:{self._tag(delivery.lease)}" if token else self._tag(delivery.lease)
            message.tag = message.kombu.delivery_tag = tag
            self._hold(message.tag, message.kombu._raw, self._source, first_tag)

    def to_kombu(self, message: RawMessage) -> Any:
        if message.kombu:
            return message.kombu
        built = self.channel.Message(loads(message.data), channel=self.channel)
        built.delivery_tag = message.tag
        built.accept = self.consumer.accept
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
            self._fetcher.on_ack()
            return
        self.store.hold_again(deliveries)
        # A partition's messages go back when it is unlocked.
        tags = [tag for tag in tags if not token_in(tag)]
        self.store.restore(tags, front=action is BrokerAction.HAND_BACK)

    def can_park(self, queue: str | None) -> bool:
        return True

    def publish(self, deliveries: list[Delivery]) -> None:
        """Here a copy can go to the front of its queue."""
        if deliveries[0].returns_at:  # then all of them are to be parked
            self.store.hold_again(deliveries)
            park(self.store, deliveries, self.visibility_timeout)
            deliveries.clear()
        copied = [delivery for delivery in deliveries if not delivery.passed_to]
        if passed := {d: d.passed_to[0] for d in deliveries if d.passed_to}:
            self.store.hold_again(list(passed))
            self.store.pass_on({delivery.message.tag: passed[delivery] for delivery in passed})
        self.store.hold(copied)
        self.store.restore([delivery.message.tag for delivery in copied])
        deliveries.clear()

    def locks(self, task: str, queue: Callable[[int], Queue]) -> Locks:
        tokens = self.host.tokens.setdefault(task, Tokens())
        lease = self.host.leases[task] or _LOCK_LEASE
        return RedisLocks(task, lease, tokens, lambda: self.store, self._fetcher)

    def verify(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        ends = self.store.renew(deliveries)
        gone = [delivery for delivery in deliveries if ends[delivery] == LOST]
        for delivery in set(deliveries).difference(gone):
            delivery.lease_ends = ends[delivery]
        return gone and self.store.hold_again(gone)

    def cut(self, connection: Connection) -> None:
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
        if self._has_hub and has_left_hub(self._transport):
            raise redis.ConnectionError("kombu has stopped listening to Redis")
        self.restore_orphans()
        if limits := self._fetcher.poll_limits():
            self._poll(limits)

    def stop_fetching(self) -> None:
        self._fetcher.stop()
        super().stop_fetching()

    def lost(self, held: Sequence[Delivery]) -> None:
        self._fetcher.stop()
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
        host = self.host
        prefix = self._next_prefix()
        self._recorded_at = time.monotonic()
        try:
            batches = host.budget.tasks.keys()
            taken = self.store.take(limits, host.leases, batches, prefix, self._fetcher.partitions)
        except redis.RedisError:
            # Perhaps only the reply was lost.
            every = itertools.product(range(CHUNK), {0, *map(milliseconds, host.leases.values())})
            host.orphaned_tags += [(f"{prefix}{n:03d}.{lease}", True) for n, lease in every]
            raise
        self._fetcher.on_poll(list(limits), taken.queue, taken.more)
        if taken.is_refused:
            self._fetcher.remove_partition(taken.queue or "")
        elif taken.queue is not None:
            pending = zip(taken.tags, taken.envelopes, strict=True)
            try:
                self._deliver(taken.queue, pending)
            finally:
                host.orphaned_tags += [(tag, True) for tag, _ in pending]

    def _deliver(self, queue: str, pending: Iterator[tuple[str, bytes]]) -> None:
        channel = self.channel
        receivers = self.host.receivers() if self._is_acked(queue) else {}

        @functools.cache
        def receiver(task: str, lease: str) -> Receive | None:
            """A message that was recorded with another lease than its task's needs ``admit``."""
            fits = int(lease) == milliseconds(self.host.leases.get(task))
            return receivers.get(task.encode()) if fits else None

        for tag, envelope in pending:
            found = peek(envelope)
            if found and (receive := receiver(found[0], tag.rpartition(".")[2])):
                message = RawMessage(channel, tag, decode, envelope, len(envelope))
                receive(message, found[1], queue, found[2])
            else:
                self._deliver_through_kombu(queue, tag, envelope)

    def _deliver_through_kombu(self, queue: str, tag: str, envelope: bytes) -> None:
        try:
            message = self.channel.Message(loads(envelope), channel=self.channel)
            message.headers.get("task")
        except _JUNK as exc:
            logger.error("Dropping an item of %s that is no message: %s", queue, type(exc).__name__)
            self.store.remove([tag])
            return
        self._source = queue
        if self._is_acked(queue):
            message.delivery_tag = tag
            virtual.QoS.append(self._records, message, tag)  # kombu's own, less the writing
            self.consumer._receive_callback(message)
            if tag in self._records._delivered:  # ``admit`` has not taken it
                self._fetcher.on_foreign(queue, tag)
        else:
            self.store.remove([tag])
            self._transport._callbacks[queue](message._raw)

    def _on_pushed(self, deliver: Callable[[Any, str], None], payload: Any, queue: str) -> None:
        """Take a broadcast, or what a BRPOP has popped that was open before we came."""
        self._source = queue
        if self._is_acked(queue) and queue in self._transport._callbacks:
            tag = self._tag(None)
            self._deliver_through_kombu(queue, tag, self._hold(tag, payload, queue))
        else:
            deliver(payload, queue)

    def _hold(self, tag: str, payload: Any, queue: str, old_tag: str = "") -> bytes:
        """Record a message under a tag, in place of any old one, and return its envelope."""
        envelope: bytes = dumps(payload).encode()
        self._recorded_at = time.monotonic()
        try:
            self.store.hold_envelope(tag, envelope, queue, old_tag)
        except redis.RedisError:
            # Perhaps only the reply was lost, so Redis may have it under either.
            self.host.orphaned_tags += [(each, True) for each in (old_tag, tag) if each]
            raise
        return envelope

    def _is_acked(self, name: str) -> bool:
        """Say whether this is a queue of tasks, and not a ``no_ack`` one."""
        queue = self.consumer._queues.get(name)
        return not queue.no_ack if queue is not None else name in self._fetcher.partitions

    def _leave_for_next_connection(self) -> None:
        """Take over restoring other tasks' messages, which kombu tries only once."""
        qos = self._records
        self.host.orphaned_tags += [(tag, False) for tag in qos._delivered if tag not in qos._dirty]
        qos._delivered.clear()

    def _ack(self, ack: Callable[[str], None], tag: str) -> None:
        with unless_full():
            return ack(tag)
        self.store.remove([tag])
        virtual.QoS.ack(self._records, tag)

    def _reject(self, reject: Callable[[str, bool], None], tag: str, requeue: bool = False) -> None:
        with unless_full():
            return reject(tag, requeue)
        if requeue:
            self.host.orphaned_tags.append((tag, False))
        else:
            self.store.remove([tag])
        virtual.QoS.ack(self._records, tag)

    def _restore_others(self, restore: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Celery 5.7.0 closes a failed connection twice. The second time the client is gone,
        # and the AttributeError would end the worker.
        try:
            if self._transport.client is not None:
                restore(*args, **kwargs)
        finally:
            self._leave_for_next_connection()
