"""The broker that the workers share. It checks what it is told."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from celery_batches.core.crashes import Crashes
from celery_batches.core.history import Note
from celery_batches.core.registry import BrokerAction, Delivery

from .scenario import Call, Kind


class Violation(AssertionError):
    """A guarantee has been broken."""


def require(holds: object, guarantee: str, *details: object) -> None:
    if not holds:
        raise Violation(f"{guarantee}: {details}")


@dataclass(frozen=True)
class Message:
    call: Call
    redelivered: bool = False
    #: What ``Broker.redeliveries`` would say of it.
    count: int = 0
    #: The header in which a copy carries its crashes.
    crashes: Crashes | None = None
    is_copy: bool = False


@dataclass(eq=False)
class Receipt:
    """One delivery as the broker sees it. It stands in for the ``RawMessage``."""

    message: Message
    worker: object
    settled: bool = False


def call_of(delivery: Delivery) -> Call:
    return delivery.message.message.call


class Broker:
    def __init__(self, kind: Kind, on_message: Callable[[], None]) -> None:
        self.kind = kind
        self.queues: defaultdict[str, deque[Message]] = defaultdict(deque)
        self.claims: dict[Receipt, None] = {}
        self.notes: dict[str, Note | None] = {}
        self._on_message = on_message

    def send(self, message: Message) -> None:
        message.call.messages += 1
        self._queue(message, front=False)

    def fetch(self, queue: str, worker: object) -> Receipt:
        receipt = Receipt(self.queues[queue].popleft(), worker)
        self.claims[receipt] = None
        return receipt

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        for delivery in sorted(deliveries, key=lambda each: -each.serial):
            receipt = delivery.message
            call = call_of(delivery)
            require(not receipt.settled, "settled once", action, call)
            receipt.settled = True
            if action is BrokerAction.FORGET:
                require(receipt not in self.claims, "never stranded", call)
            elif receipt not in self.claims:
                # On a new channel, the same tag would name another message.
                require(self.kind.traits.keeps_claims, "no stale ack", action, call)
            elif action in (BrokerAction.ACK, BrokerAction.REJECT):
                del self.claims[receipt]
                call.messages -= 1
                is_safe = call.messages or call.is_accounted_for
                require(is_safe or not call.task.config.policy.acks_late, "nothing lost", call)
            elif not self.kind.traits.returns_by_copy:  # or it stays until the connection ends
                self._restore(receipt, crashed=False, front=action is BrokerAction.HAND_BACK)

    def publish_copy(self, delivery: Delivery) -> None:
        crashes = delivery.crashes if delivery.crashes and delivery.crashes.held else None
        self.send(Message(call_of(delivery), delivery.redelivered, crashes=crashes, is_copy=True))

    def held_by(self, worker: object) -> list[Receipt]:
        return [receipt for receipt in self.claims if receipt.worker is worker]

    def take_back(self, receipts: Iterable[Receipt]) -> None:
        """End claims, as their lease or their connection has ended."""
        for receipt in reversed([each for each in receipts if each in self.claims]):
            self._restore(receipt, crashed=True, front=True)

    def _restore(self, receipt: Receipt, crashed: bool, front: bool) -> None:
        del self.claims[receipt]
        kind = self.kind
        count = receipt.message.count
        if kind.counts_receives or (crashed and kind.traits.keeps_claims):
            count += 1
        elif kind.has_notes and not kind.traits.keeps_claims:  # a classic queue has only a flag
            count = 1
        self._queue(replace(receipt.message, redelivered=True, count=count), front)

    def _queue(self, message: Message, front: bool) -> None:
        queue = self.queues[message.call.queue]
        (queue.appendleft if front else queue.append)(message)
        self._on_message()
