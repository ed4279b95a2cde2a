"""The broker interface, and its implementation on kombu's public API alone."""

import _socket
import copy
import inspect
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kombu.utils.objects import cached_property

from ..compat import hooks
from ..compat.producer import Outgoing
from ..compat.types import Connection, Consumer, Queue
from ..core.crashes import HEADER
from ..core.partitions import Locks
from ..core.prefetch import PrefetchBudget
from ..core.registry import BrokerAction, Delivery
from ..message import Parts, RawMessage
from ..options import Settings
from .sending import copy_to, publish_one

#: Seconds to wait for a broker that has stopped answering.
PATIENCE = 5
#: Seconds for which a broker keeps a task's notes after the last was written.
NOTES_LAST = 86400

#: The end of a claim that is no longer ours.
LOST = -math.inf

#: Takes a claimed message, with its task id, its queue and whether it is plain.
Receive = Callable[[RawMessage, str, str, bool], None]


@dataclass
class Host:
    """What the worker gives to each adapter, which lasts for one connection only."""

    consumer: Consumer
    settings: Settings
    budget: PrefetchBudget
    #: Every task of ours, with its lease.
    leases: Mapping[str, float | None]
    #: Asks for a tick of the worker's loop, in which ``fetch`` is called.
    wake: Callable[[], None]
    wake_at: Callable[[float], None]
    #: Returns, by encoded name, the batch tasks that can be given messages without kombu.
    receivers: Callable[[], dict[bytes, Receive]]
    #: Left by one adapter for the next: what the broker holds for nobody, and if it was ours.
    orphaned_tags: list[tuple[str, bool]] = field(default_factory=list)
    #: The same: what Redis knows this worker's locks by, for each task.
    tokens: dict[str, Any] = field(default_factory=dict)
    #: The same: RabbitMQ's consumer timeout, for the queues on which it has been met.
    consumer_timeouts: dict[str | None, float] = field(default_factory=dict)


class NotesRefused(Exception):
    """The broker will never keep notes for this task, as it is set up."""


class CrashLog(Protocol):
    """Where the workers share the notes of ``core.history``, by a request's fingerprint."""

    #: Whether new notes push old ones out.
    drops_notes: bool

    def read(self, task: str, fingerprints: Collection[str]) -> Mapping[str, Any]:
        """Return at least the notes on these, and all the task's waits."""

    def write(self, task: str, notes: Mapping[str, Any]) -> None:
        """A note that is ``None`` is erased."""


class Revokes(Protocol):
    """Where the ids and stamps that have been revoked outlast the workers."""

    def add(self, names: Sequence[str]) -> None: ...

    def find(self, names: Sequence[str]) -> set[str]: ...


class LeaseClient(Protocol):
    """A connection on which claims are renewed. It serves one thread."""

    #: Whether a new message's lease begins only with its first renewal.
    renews_on_arrival: bool
    #: Whether it can go on after an error. If not, it is closed and another is opened.
    outlasts_errors: bool
    #: How many claims one call renews.
    per_call: int

    def period(self, lease: float) -> float:
        """Return the longest that a claim may go unrenewed."""

    def renew(self, deliveries: Sequence[Delivery]) -> dict[Delivery, float]:
        """Return when each claim now ends, or ``LOST``. One left out is to be tried again."""

    def sweep(self, own: Callable[[], Iterable[Delivery]], first: bool) -> int:
        """Return to their queues the messages of workers that have died, and count them.

        ``first`` is true if this worker has never done so, on any connection.
        """

    def close(self) -> None: ...


class Broker:
    """Settles messages and steers prefetch, for one connection of the consumer."""

    #: Whether a message stays ours when the connection is lost, to be settled over the next.
    keeps_claims = False
    #: Whether each queue has a prefetch of its own.
    steers_queues = False
    #: Whether the broker does anything with a rejected message that it does not with an acked one.
    tells_reject_from_ack = True
    #: Whether a requeue is known to return a message once. If not, that is left to kombu.
    hands_back = True
    #: Whether a message is returned by publishing a copy of it.
    returns_by_copy = False
    #: Whether ``settle``, and ``publish``, wait for answers, and so are called on another thread.
    settles_slowly = False
    publishes_slowly = False
    #: Whether it can give all messages of a key to one worker at a time.
    has_partitions = False
    crash_log: CrashLog | None = None
    revokes: Revokes | None = None
    #: Opens a connection for renewing claims, where the broker has such a thing.
    open_leases: Callable[[], LeaseClient] | None = None
    #: After how many seconds the broker delivers a message again, unless it has a lease.
    visibility_timeout = math.inf
    #: For ``Delivery.epoch``, where a broker can lose its data and keep its connections.
    epoch: object = None

    def __init__(self, host: Host) -> None:
        self.host = host
        self.consumer = host.consumer.task_consumer
        self.channel = self.consumer.channel
        self.connection_errors = host.consumer.connection_errors
        #: What is off or different here, for the worker to say once.
        self.caveats: list[str] = []
        #: What is added to Celery's prefetch.
        self._extra = 0
        self._qos = host.consumer.qos
        hooks.SET_PREFETCH.wrap(self._qos, self._set_prefetch)

    @staticmethod
    def prepare(connection: Connection) -> None:
        pass

    def admit(self, delivery: Delivery) -> None:
        """Take charge of a message from kombu: set ``claimed``, and ``queue`` if known."""
        message = delivery.message.kombu
        tag = (message.delivery_info or {}).get("consumer_tag")
        delivery.claimed = tag not in (message.channel.no_ack_consumers or ())
        self._make_room(delivery)

    def to_kombu(self, message: RawMessage) -> Any:
        """Return kombu's form of a message, which is built anew if it did not come that way."""
        return message.kombu

    def first_claim(self, lease: float, queue: str | None = None) -> float:
        """Return how long a message with this lease is ours before it has been renewed."""
        return math.inf

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        """Tell the broker. After an error, what is left in the list may be given again."""
        if action is BrokerAction.HAND_BACK and not self.hands_back:
            return
        for delivery in deliveries:
            message = delivery.message.kombu
            # The class's methods: the message's own lead back to the registry.
            if message.acknowledged:
                continue
            if action is BrokerAction.ACK:
                type(message).ack(message)
            else:
                type(message).reject(message, requeue=action is not BrokerAction.REJECT)

    def verify(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Return those of these overdue deliveries that another worker may have."""
        return []

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        """Learn that these are no longer to be settled on the consumer's channel."""

    def refuses_copies(self) -> str | None:
        """Say what permission is missing for queueing a copy of a message, if any."""
        return None

    @staticmethod
    def limit_calls(connection: Connection) -> None:
        """See that no call on a connection that Celery is about to open waits for ever."""

    def is_silent(self, seconds: float) -> bool:
        """Say whether a new connection gets no answer in this time. Safe from any thread."""
        began = time.monotonic()
        try:
            self._connect_within(seconds)
        except Exception:
            return time.monotonic() >= began + 0.9 * seconds
        return False

    def cut(self, connection: Connection) -> None:
        """Make calls on one of Celery's connections fail, now and later. Safe from any thread."""

    def consumer_timeout(self, queue: str | None = None) -> float:
        """Return after how long the broker ends a claim, renewed or not: here, or in any queue."""
        return math.inf

    def knows_consumer_timeout(self, queue: str | None) -> bool:
        """Say whether that is more than the broker's default, which an operator may have raised."""
        return False

    def check(self) -> None:
        """Raise one of ``connection_errors`` if the channel or the connection has been closed."""

    def redeliveries(self, parts: Parts) -> int:
        """Return how often the broker has delivered this copy before, as far as it tells."""
        return 0

    def in_order(self, arrivals: Mapping[Delivery, Parts]) -> list[Delivery]:
        """Return the arrivals, oldest first, except those whose place cannot yet be told."""
        return list(arrivals)

    def nears_delivery_limit(self, queue: str | None, headers: Mapping[str, Any]) -> bool:
        """Say whether the broker would drop a message after a few more deliveries."""
        return False

    def withholds(self, task: str) -> bool:
        """Say whether the task may get no more messages until those that it holds are settled."""
        return False

    def can_park(self, queue: str | None) -> bool:
        """Say whether ``publish`` can keep a copy out of this queue until its ``returns_at``."""
        return False

    def publish(self, deliveries: list[Delivery]) -> None:
        """Queue a copy of each message, and take those that are safely queued out of the list.

        One that is refused stays there, behind the others, and does not hold them up.
        """
        left = deliveries[::-1]
        refused = []
        error = None
        while left and not isinstance(error, self.connection_errors):
            delivery = left.pop()
            try:
                publish_one(self._channel_for_copies(delivery), self._copy(delivery))
            except Exception as exc:
                refused.append(delivery)
                error = exc
        deliveries[:] = [*reversed(left), *refused]
        if error:
            raise error

    def locks(self, task: str, queue: Callable[[int], Queue]) -> Locks | None:
        """Return the locks of a task's partitions, unless the broker shares the keys out itself."""
        return None

    def consume(self, queue: Queue, only_if_there: bool) -> None:
        """Where there are no locks: take messages from a task's one partition too."""

    def restore_orphans(self) -> None:
        """Return the messages that an earlier connection left held for nobody."""

    def fetch(self) -> None:
        """Bring the prefetch up to date, and take in whatever is waiting."""
        self._set_extra(self._extra_due())

    def limit_wait(self, seconds: float) -> None:
        """Keep the next ``drain_events`` from blocking much beyond its timeout."""

    def stop_fetching(self) -> None:
        self.consumer.cancel()

    @property
    def fetching(self) -> bool:
        """Whether, once stopped, a request for messages is still open."""
        return False

    def lost(self, held: Sequence[Delivery]) -> None:
        """Learn that the connection is gone."""

    def close(self) -> None:
        """Close any connection of the adapter's own."""

    def _connect_within(self, seconds: float) -> None:
        """Connect and disconnect, where ``cut`` would be of use."""

    def _copy(self, delivery: Delivery) -> Outgoing:
        return copy_message(delivery)

    def _channel_for_copies(self, delivery: Delivery) -> Any:
        return self.channel

    def _make_room(self, delivery: Delivery) -> None:
        # A polling transport looks at the prefetch before the next tick can raise it.
        if delivery.task in self.host.budget.tasks:
            if self.host.budget.automatic:
                self._set_extra(self._extra + 1)
            self.host.wake()

    def _extra_due(self) -> int:
        return self.host.budget.beyond_prefetch()

    def _set_extra(self, extra: int) -> None:
        if extra != self._extra:
            self._extra = extra
            self._qos.callback(prefetch_count=self._qos.value)

    def _set_prefetch(self, set_prefetch: Callable[..., Any], prefetch_count: int) -> Any:
        return set_prefetch(prefetch_count=prefetch_count and prefetch_count + self._extra)


def copy_message(delivery: Delivery) -> Outgoing:
    parts = delivery.message.readable_parts(delivery.task, delivery.id)
    changes: dict[str, Any] = {"redelivered": True} if delivery.redelivered else {}
    if delivery.retries:  # or its note would not be read
        changes = {"redelivered": True}
    if delivery.crashes and delivery.crashes.held:
        changes = {HEADER: list(delivery.crashes), "redelivered": True}
    if delivery.passed_to:
        key, properties = delivery.passed_to
        parts = parts._replace(properties={**parts.properties, **properties})
        passed = copy_to("", key, parts, changes, PATIENCE)
        passed.route = passed.route._replace(flags=["mandatory"])  # the partition may not exist yet
        return passed
    if delivery.queue:  # its exchange might route it to other queues as well
        exchange = ""
        key = delivery.queue
    else:
        exchange = parts.delivery_info["exchange"]
        key = parts.delivery_info["routing_key"]
    return copy_to(exchange, key, parts, changes, PATIENCE)


def shut_down(sock: Any) -> None:
    """End the calls that wait on a socket. A green socket's own method is not thread-safe."""
    if sock is not None:
        twin = _socket.socket(fileno=os.dup(sock.fileno()))
        try:
            twin.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass  # it was not connected
        finally:
            twin.close()


def open_channel(connection: Connection, **options: Any) -> Any:
    """Open a channel of a virtual transport on a connection of its own, with no retries."""
    own = connection.clone(transport_options={**connection.transport_options, **options})
    transport = own.transport
    hooks.CHANNEL_CLASS.replace(transport, _with_own_locks(transport.Channel))
    return transport.create_channel(transport)


def _with_own_locks(cls: type) -> type:
    """Return a subclass for the lease thread, whose cached properties have locks of their own.

    kombu has one lock for all instances. From Python 3.12 gevent and eventlet make that a green
    one, and two native threads that meet at it end the worker or hang.
    """
    properties = {}
    for name in dir(cls):
        if isinstance(found := inspect.getattr_static(cls, name, None), cached_property):
            properties[name] = copy.copy(found)
            properties[name].lock = threading.RLock()
    return type(cls.__name__, (cls,), properties)
