"""Every delivery that the worker holds, and the states that it goes through.

Invariants:

* A delivery's state changes only through ``TRANSITIONS``, and only on the consumer's thread.
* Its claim on the broker's message is given up once, so it is owed at most one action.
* A delivery that is ``DONE`` or ``PUBLISHING`` ignores whatever arrives late.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from operator import attrgetter
from typing import Any

from .crashes import Crashes
from .policy import Outcome


class State(str, Enum):
    SCHEDULED = "scheduled"  # waits for its ETA
    READY = "ready"  # waits for a batch and a pool slot
    HELD = "held"  # in neither the buffer nor the pool; lasts only if user code keeps it
    DISPATCHED = "dispatched"  # given to the pool
    RUNNING = "running"  # accepted by the pool
    PUBLISHING = "publishing"  # waits for the broker to confirm its dead letter or its copy
    DONE = "done"


class Event(str, Enum):
    DEFER = "defer"
    DUE = "due"
    TAKE = "take"
    DISPATCH = "dispatch"
    START = "start"
    END = "end"
    RERUN = "rerun"
    SETTLE = "settle"
    PUBLISH = "publish"
    PUBLISHED = "published"
    LET_GO = "let go"


class BrokerAction(str, Enum):
    """In the order in which they are sent."""

    FORGET = "forget"  # the broker has taken it back, and only the adapter is told
    ACK = "ack"
    REJECT = "reject"
    REQUEUE = "requeue"  # as Celery's reject(requeue=True) does
    HAND_BACK = "hand back"  # to the front of its queue


WAITING = (State.READY, State.SCHEDULED)
IN_POOL = (State.DISPATCHED, State.RUNNING)
GONE = (State.DONE, State.PUBLISHING)

TRANSITIONS: dict[Event, dict[State, State]] = {
    Event.DEFER: {State.READY: State.SCHEDULED},
    Event.DUE: {State.SCHEDULED: State.READY},
    Event.TAKE: {State.READY: State.HELD},
    Event.DISPATCH: {State.HELD: State.DISPATCHED},
    Event.START: {State.DISPATCHED: State.RUNNING},
    Event.END: dict.fromkeys(IN_POOL, State.HELD),
    Event.RERUN: {State.HELD: State.READY},
    Event.SETTLE: {
        **dict.fromkeys((*WAITING, State.HELD), State.DONE),
        **{state: state for state in IN_POOL},  # an early ack ends the claim, not the run
    },
    Event.PUBLISH: dict.fromkeys((*WAITING, State.HELD, *IN_POOL), State.PUBLISHING),
    Event.PUBLISHED: {State.PUBLISHING: State.HELD},
    Event.LET_GO: {state: State.DONE for state in State if state is not State.DONE},
}


@dataclass(slots=True, eq=False)
class Delivery:
    """One message as delivered once. The same task id may be held many times."""

    task: str
    id: str
    #: A ``RawMessage``, into which the core never looks.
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
    #: Its place in the order of arrival.
    serial: int = 0
    key: Hashable = None
    started: float | None = None

    # What its headers say.

    #: When it is due, if that was still to come as it arrived.
    eta: float | None = None
    #: It has an ETA, due or not, and the worker has yet to see whether it is to hold it.
    has_new_eta: bool = False
    #: While it is being parked: when the broker is to deliver it again.
    returns_at: float | None = None
    #: On the wall clock.
    expires: float = math.inf
    time_limits: tuple[float | None, ...] = ()
    stamped: bool = False
    #: An operator has asked for it to run in a batch of its own.
    alone: bool = False

    # Its history.

    #: It has been delivered before, or is being sent back.
    redelivered: bool = False
    #: How often it has been retried in place, which its message does not say.
    retries: int = 0
    #: Whether it has been requeued in place, and when its latest wait ends.
    requeued: bool = False
    not_before: float = -math.inf
    #: If it came from a plain queue: its partition, and the properties that it needs there.
    passed_to: tuple[str, dict[str, str]] | None = None
    #: The broker would drop it after a few more deliveries.
    near_limit: bool = False
    #: Set if it may have run before, and its crashes are counted.
    crashes: Crashes | None = None
    #: What another delivery of its message is known by. Set once that is needed.
    fingerprint: str | None = None
    #: The broker took it back before it was settled.
    lost: bool = False
    #: Its request is over, and only the ack is left.
    finished: bool = False
    #: How its latest run failed, while it is kept or its dead letter waits.
    failure: Outcome | None = None

    #: Celery's ``Request``, kept only if user code has seen it, and only until it is done.
    request: Any = None
    #: Its ``Request`` has been asked to ack or reject it.
    asked: bool = False

    @property
    def returnable(self) -> bool:
        """Whether it may go back to its queue unasked. Work that was acked and begun may not."""
        return self.claimed or self.started is None

    def may_be_lost(self, now: float) -> bool:
        """Say whether the broker has taken it back, or may have."""
        return self.lost or bool(self.claimed and self.lease and self.lease_ends <= now)


class Registry:
    """The deliveries of one consumer, in order of arrival."""

    def __init__(self) -> None:
        self._deliveries: dict[int, Delivery] = {}
        self._arrivals = 0
        # Each of these is by task.
        self.counts: defaultdict[str, dict[State, int]] = defaultdict(
            lambda: dict.fromkeys(State, 0)
        )
        self.claims: defaultdict[str, int] = defaultdict(int)
        self.ready_bytes: defaultdict[str, int] = defaultdict(int)
        self.scheduled_bytes = 0
        #: The tasks to which something has happened. Only those need be looked at.
        self.changed: set[str] = set()

    def __len__(self) -> int:
        return len(self._deliveries)

    def snapshot(self) -> list[Delivery]:
        """List the deliveries. This alone may be called from any thread."""
        return list(self._deliveries.values())

    def get(self, serial: int) -> Delivery | None:
        return self._deliveries.get(serial)

    def add(self, delivery: Delivery) -> None:
        task = delivery.task
        self._arrivals = delivery.serial = self._arrivals + 1
        self._deliveries[delivery.serial] = delivery
        self.counts[task][delivery.state] += 1
        self.claims[task] += delivery.claimed
        self.changed.add(task)
        if delivery.state is _READY:
            self.ready_bytes[task] += delivery.size

    def move(self, deliveries: Iterable[Delivery], event: Event) -> list[Delivery]:
        """Apply an event, and return the deliveries that were still there to take it."""
        table = TRANSITIONS[event]
        moved = []
        # A batch's deliveries are alike, so the books are kept for each stretch of them at once.
        for (task, before), alike in groupby(deliveries, _task_and_state):
            if before in GONE and before not in table:
                continue
            after = table[before]
            stretch = list(alike)
            for delivery in stretch:
                delivery.state = after
            self._count(task, stretch, before, after)
            moved += stretch
        return moved

    def release(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        """Give up the claims on deliveries, and return those that had one."""
        claimed = [delivery for delivery in deliveries if delivery.claimed]
        for delivery in claimed:
            delivery.claimed = False
            self.claims[delivery.task] -= 1
        return claimed

    def _count(self, task: str, deliveries: list[Delivery], before: State, after: State) -> None:
        self.changed.add(task)
        counts = self.counts[task]
        counts[before] -= len(deliveries)
        if State.SCHEDULED in (before, after):
            size = sum(map(_size, deliveries))
            self.scheduled_bytes += size if after is State.SCHEDULED else -size
        if _READY in (before, after):
            size = sum(map(_size, deliveries))
            self.ready_bytes[task] += size if after is _READY else -size
        if after is not State.DONE:
            counts[after] += len(deliveries)
            return
        for delivery in deliveries:
            del self._deliveries[delivery.serial]
            delivery.request = None  # which refers to it, and would keep it from being freed


_READY = State.READY
_task_and_state = attrgetter("task", "state")
_size = attrgetter("size")
