"""The registry: every delivery that the worker holds, and what it owes the broker for each.

Invariants:

* A delivery's state changes only through ``TRANSITIONS``.
* Its claim on the broker's message is given up once, so it is owed at most one action.
  The exception is by design: work that was acked early can still be published again.
* A delivery that is ``DONE`` has left the registry and ignores whatever arrives late.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from .crashes import Crashes


class State(str, Enum):
    SCHEDULED = "scheduled"  # waits for its ETA
    READY = "ready"  # waits for a batch and a pool slot
    HELD = (
        "held"  # in neither the buffer nor the pool; user code keeps it, or its dead letter waits
    )
    DISPATCHED = "dispatched"  # given to the pool
    RUNNING = "running"  # accepted by the pool
    DONE = "done"


class Event(str, Enum):
    DEFER = "defer"
    DUE = "due"
    TAKE = "take"
    DISPATCH = "dispatch"
    START = "start"
    END = "end"
    SPLIT = "split"
    SETTLE = "settle"
    LET_GO = "let go"


class BrokerAction(str, Enum):
    ACK = "ack"
    REJECT = "reject"
    REQUEUE = "requeue"  # as Celery's reject(requeue=True) does
    HAND_BACK = "hand back"  # to the front of its queue
    REPUBLISH = "republish"  # a hand-back of what is already acked


TRANSITIONS: dict[Event, dict[State, State]] = {
    Event.DEFER: {State.READY: State.SCHEDULED},
    Event.DUE: {State.SCHEDULED: State.READY},
    Event.TAKE: {State.READY: State.HELD},
    Event.DISPATCH: {State.HELD: State.DISPATCHED},
    Event.START: {State.DISPATCHED: State.RUNNING},
    Event.END: {State.DISPATCHED: State.HELD, State.RUNNING: State.HELD},
    Event.SPLIT: {State.HELD: State.READY},
    Event.SETTLE: {
        State.SCHEDULED: State.DONE,
        State.READY: State.DONE,
        State.HELD: State.DONE,
        # An early ack ends the claim, not the run.
        State.DISPATCHED: State.DISPATCHED,
        State.RUNNING: State.RUNNING,
    },
    Event.LET_GO: dict.fromkeys(State, State.DONE),
}

_READY = State.READY
IN_POOL = frozenset({State.DISPATCHED, State.RUNNING})


@dataclass(slots=True, eq=False)
class Delivery:
    """One message as delivered once. The same task id may be held many times."""

    task: str
    id: str
    #: A ``RawMessage``.
    message: Any
    received: float
    state: State = State.READY
    #: The broker still waits to hear what became of the message.
    claimed: bool = False
    #: The queue that it came from, where the transport tells.
    queue: str | None = None
    #: Seconds, while the claim is to be renewed.
    lease: float | None = None
    #: When the claim may have passed to another worker.
    lease_ends: float = math.inf
    #: What tells that the broker has lost its data since it recorded the claim.
    epoch: Any = None
    #: The bytes of the message.
    size: int = 0
    key: Hashable = None
    #: Set if it has run, or may have run, before.
    crashes: Crashes | None = None
    #: What another delivery of its message is known by. Set once that is needed.
    fingerprint: str | None = None
    #: The broker took it back before it was settled.
    lost: bool = False
    #: Its request is over, and only the ack is left.
    finished: bool = False
    #: What its latest run failed with, while it is kept.
    error: BaseException | None = None
    #: Its latest renewal is under way or has succeeded.
    renewed: bool = False
    #: Celery's ``Request``, kept only if user code has seen it, and only until it is done.
    request: Any = None
    #: Its ``Request`` has been asked to ack or reject it.
    asked: bool = False
    #: From its headers: when it expires on the wall clock, its time limits, and if it has stamps.
    expires: float = math.inf
    time_limits: tuple[float | None, ...] = ()
    stamped: bool = False
    started: float | None = None
    #: Its place in the order of arrival.
    serial: int = 0

    @property
    def returnable(self) -> bool:
        """Whether it may go back to its queue unasked. Work that was acked and begun may not."""
        return self.claimed or self.started is None


class Registry:
    """The deliveries of one consumer, in order of arrival."""

    def __init__(self) -> None:
        self._deliveries: dict[int, Delivery] = {}
        self._arrivals = 0
        self.counts: defaultdict[str, dict[State, int]] = defaultdict(
            lambda: dict.fromkeys(State, 0)
        )
        self.claims: defaultdict[str, int] = defaultdict(int)
        self.ready_bytes: defaultdict[str, int] = defaultdict(int)
        self.owed: defaultdict[BrokerAction, list[Delivery]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._deliveries)

    def snapshot(self) -> list[Delivery]:
        """List the deliveries. This alone may be called from any thread."""
        return list(self._deliveries.values())

    def get(self, serial: int) -> Delivery | None:
        return self._deliveries.get(serial)

    def add(self, delivery: Delivery) -> None:
        self._arrivals = delivery.serial = self._arrivals + 1
        self._deliveries[delivery.serial] = delivery
        self.counts[delivery.task][delivery.state] += 1
        self.claims[delivery.task] += delivery.claimed
        if delivery.state is _READY:
            self.ready_bytes[delivery.task] += delivery.size

    def move(self, deliveries: Iterable[Delivery], event: Event) -> list[Delivery]:
        """Apply an event, and return the deliveries that were still there to take it."""
        table, done = TRANSITIONS[event], State.DONE
        moved = [delivery for delivery in deliveries if delivery.state is not done]
        for delivery in moved:
            before = delivery.state
            after = delivery.state = table[before]
            counts = self.counts[delivery.task]
            counts[before] -= 1
            if before is _READY:
                self.ready_bytes[delivery.task] -= delivery.size
            elif after is _READY:
                self.ready_bytes[delivery.task] += delivery.size
            if after is done:
                del self._deliveries[delivery.serial]
                delivery.request = None  # which refers to it, and would keep it from being freed
            else:
                counts[after] += 1
        return moved

    def settle(self, deliveries: Iterable[Delivery], action: BrokerAction) -> None:
        """Ack, reject or requeue. The first action on a delivery is the one that counts."""
        self._release(self.move(deliveries, Event.SETTLE), action)

    def hand_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return work to its queue, whether or not it has been acked."""
        moved = self.move(deliveries, Event.LET_GO)
        if acked := [delivery for delivery in moved if not delivery.claimed]:
            self.owed[BrokerAction.REPUBLISH] += acked
        self._release(moved, BrokerAction.HAND_BACK)

    def forget(self, deliveries: Iterable[Delivery]) -> None:
        """Drop deliveries that are no longer this worker's to settle."""
        self._release(self.move(deliveries, Event.LET_GO), None)

    def _release(self, deliveries: list[Delivery], action: BrokerAction | None) -> None:
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        for delivery in claimed:
            delivery.claimed = False
            self.claims[delivery.task] -= 1
        if claimed and action:
            self.owed[action] += claimed
