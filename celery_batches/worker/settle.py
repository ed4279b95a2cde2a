"""Tell the broker what the engine's ``Settlement`` owes it.

Each action, and each task's letters and copies, is a *lane* with a backoff of its own, so one that
is refused holds up no other. A call that waits for an answer is made on another thread.
"""

import contextlib
import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from ..brokers import PATIENCE, Broker
from ..core.chunks import abridged, chunks
from ..core.clock import Backoff
from ..core.registry import BrokerAction, Delivery, State
from ..core.settlement import Outbox
from ..telemetry.metrics import measure
from .background import Background
from .context import Context, Part
from .letters import Letters
from .notes import Notes
from .renewal import Renewer

logger = logging.getLogger(__name__)

#: Where each message may take a call: how many go together, so that progress can be seen.
_AT_A_TIME = 50
#: Seconds for which requests that are to be parked are gathered, where a call is dear.
_PARK_EVERY = 0.2

Errors = tuple[type[BaseException], ...]
#: Takes out of the list what the broker has accepted, if it raises.
_Call = Callable[[list[Delivery]], None]


@dataclass
class _Lane:
    backoff: Backoff = field(default_factory=Backoff)
    #: How many calls are under way.
    calls: int = 0
    #: To be called when the next attempt has ended.
    callbacks: list[Callable[[], None]] = field(default_factory=list)
    #: The deliveries of the last call, until the other thread begins it.
    waiting: list[Delivery] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_due(self) -> bool:
        return self.backoff.until <= time.monotonic()

    def join(self, deliveries: list[Delivery]) -> bool:
        """Add to a call that still waits, for one call for each small batch would fall behind."""
        with self._lock:
            if self.waiting is None or len(self.waiting) + len(deliveries) > _AT_A_TIME:
                return False
            self.waiting += deliveries
            return True

    def begin(self, deliveries: list[Delivery]) -> None:
        with self._lock:
            if self.waiting is deliveries:
                self.waiting = None


class Settler(Part):
    def __init__(self, context: Context, notes: Notes, letters: Letters, renewer: Renewer) -> None:
        super().__init__(context)
        self.settlement.ask_request = _ask_request
        self._notes = notes
        self._letters = letters
        self._renewer = renewer
        self._background = Background(self.consumer.app, "batches-settle")
        self._lanes: defaultdict[BrokerAction | Outbox, _Lane] = defaultdict(_Lane)
        self._timed_out = -math.inf
        self._last_answer = -math.inf
        #: The calls that are under way, each with what it is for.
        self.calls: dict[object, tuple[BrokerAction | Outbox, list[Delivery]]] = {}
        #: Is given the requests of batch tasks that stay, because their copy was refused.
        self.readmit: Callable[[list[Delivery]], None] = lambda deliveries: None

    @property
    def is_progressing(self) -> bool:
        """Whether calls are under way to a broker that has just answered one."""
        return bool(self.calls) and time.monotonic() < self._last_answer + PATIENCE

    @property
    def is_owing(self) -> bool:
        """Whether there is anything to wait for. A letter that was just refused is not."""
        waiting = self.settlement.to_publish
        to_publish = any(not each.letters or self._lanes[each].is_due for each in waiting)
        return bool(self.calls or self.settlement.owed or to_publish)

    @property
    def has_timed_out(self) -> bool:
        """Whether a call to the broker has just failed slowly, as the next one would."""
        return time.monotonic() < self._timed_out + PATIENCE

    def hand_back(self, deliveries: Sequence[Delivery]) -> None:
        returned = self.settlement.hand_back(deliveries)
        for task, count in Counter(delivery.task for delivery in returned).items():
            measure("hand_backs", count, task)

    def after_letters(self, task: str, callback: Callable[[], None]) -> None:
        """Call a function when the task's new letters have been offered to the broker."""
        outbox = Outbox(task, letters=True)
        if outbox in self.settlement.to_publish and self._lanes[outbox].is_due:
            self._lanes[outbox].callbacks.append(callback)
        else:
            callback()

    def end_backoffs(self, letters: bool = True) -> None:
        for name, lane in self._lanes.items():
            if letters or not _is_letters(name):
                lane.backoff = Backoff()

    def send(self, fatal: Errors = ()) -> None:
        """Send what is owed, acks first. After an error it stays owed, and ``fatal`` is raised."""
        self._notes.write()  # first, for whoever gets a message next may look at once
        if not (broker := self.connector.latest):
            return
        before = self._timed_out
        for action in BrokerAction if self.settlement.owed else ():
            if action in self.settlement.owed and self._timed_out == before:
                self._settle(broker, action, fatal)
        for name, deliveries in self.calls.values():
            if name is BrokerAction.ACK:
                self.settlement.doubt_acks(deliveries)
        for outbox in list(self.settlement.to_publish):
            if outbox.letters or self._timed_out == before:
                self._publish(broker, outbox)

    def send_early_acks(self) -> None:
        """On the solo pool the body is about to take this thread, and must not begin unacked."""
        self._notes.write()
        if deliveries := self.settlement.owed.pop(BrokerAction.ACK, None):
            ack = partial(self.connector.broker.settle, BrokerAction.ACK)
            self._start(BrokerAction.ACK, ack, deliveries, None)
        self.send()

    def give_up(self) -> None:
        """Say what the broker was never told."""
        for name, deliveries in self.calls.values():
            if isinstance(name, BrokerAction):
                self.settlement.put_back(name, deliveries)
        for action, deliveries in self.settlement.owed.items():
            logger.error(
                "The broker cannot be reached to %s %d messages, which return when their claim "
                "ends: %s",
                *(action.value, len(deliveries), describe(deliveries, len(deliveries))),
            )
        self.settlement.owed.clear()

    def _settle(self, broker: Broker, action: BrokerAction, fatal: Errors) -> None:
        if action is BrokerAction.FORGET:
            broker.forget(self.settlement.owed.pop(action))
        elif self._lanes[action].is_due:
            deliveries = self.settlement.owed.pop(action)
            call = partial(self._hand_back, broker)
            if action is not BrokerAction.HAND_BACK:
                call = partial(broker.settle, action)
            # kombu sees to a reject itself, and its channel serves one thread.
            is_slow = broker.settles_slowly and action is not BrokerAction.REJECT
            if is_slow and self._lanes[action].join(deliveries):
                return
            for part in chunks(deliveries, _AT_A_TIME) if is_slow else [deliveries]:
                self._start(action, call, list(part), self._background if is_slow else None, fatal)

    def _hand_back(self, broker: Broker, deliveries: list[Delivery]) -> None:
        deliveries.sort(key=attrgetter("serial"))
        self._renewer.await_renewal()  # or one under way could hide the message again
        broker.settle(BrokerAction.HAND_BACK, deliveries)

    def _publish(self, broker: Broker, outbox: Outbox) -> None:
        lane = self._lanes[outbox]
        if lane.calls or not lane.is_due:
            return
        waiting = self.settlement.to_publish.pop(outbox)
        deliveries = [delivery for delivery in waiting if delivery.state is State.PUBLISHING]
        if outbox.letters:
            publish = partial(self._letters.publish, self.tasks.batches[outbox.task])
            self._start(outbox, publish, deliveries, self._letters.background)
        else:
            deliveries.sort(key=attrgetter("serial"))
            thread = self._background if broker.publishes_slowly else None
            for part in chunks(deliveries, _AT_A_TIME) if broker.settles_slowly else [deliveries]:
                self._start(outbox, broker.publish, list(part), thread)

    def _start(
        self,
        name: BrokerAction | Outbox,
        call: _Call,
        deliveries: list[Delivery],
        thread: Background | None,
        fatal: Errors = (),
    ) -> None:
        lane = self._lanes[name]
        token = object()
        self.calls[token] = name, deliveries
        ended = partial(self._ended, token, lane.callbacks, time.monotonic())
        lane.callbacks = []
        lane.calls += 1
        if thread is None:
            left, error = _attempt(call, deliveries, contextlib.nullcontext())
            ended(left, error, fatal)
            return

        def on_thread() -> None:
            lane.begin(deliveries)
            self.loop.post(ended, *_attempt(call, deliveries, thread.lock))

        lane.waiting = deliveries
        thread.call(on_thread)

    def _ended(
        self,
        token: object,
        callbacks: list[Callable[[], None]],
        began: float,
        left: list[Delivery],
        error: Exception | None,
        fatal: Errors = (),
    ) -> None:
        broker = self.connector.broker
        name, given = self.calls.pop(token)
        lane = self._lanes[name]
        lane.calls -= 1
        # What the broker waits for is tried each second, for its claim is running out.
        lane.backoff.record(time.monotonic(), bool(left), None if _is_letters(name) else 1)
        if isinstance(name, Outbox) and name.parks and not left:
            self._pace(lane, given, began)
        self._tell_engine(name, given, left)
        if not left:
            self._last_answer = time.monotonic()
        else:
            if isinstance(error, fatal):
                raise error
            self._log_refusal(name, len(left), error)
            is_slow = time.monotonic() > began + 1  # and the next call would take as long
            if is_slow and isinstance(error, broker.connection_errors) and not _is_letters(name):
                self._timed_out = time.monotonic()
        for callback in callbacks:
            callback()

    def _pace(self, lane: _Lane, parked: list[Delivery], began: float) -> None:
        now = time.monotonic()
        if not all(delivery.returns_at for delivery in parked):  # they will come straight back
            lane.backoff.until = now + max(4 * (now - began), 1)
        elif self.connector.broker.publishes_slowly:  # each call may open a connection
            lane.backoff.until = began + _PARK_EVERY

    def _tell_engine(
        self, name: BrokerAction | Outbox, given: list[Delivery], left: list[Delivery]
    ) -> None:
        if isinstance(name, Outbox):
            unsent = set(left)
            self.settlement.published(name, [each for each in given if each not in unsent])
            self.readmit(self.settlement.refused(name, left, name.task in self.tasks.batches))
            self.loop.wake()
            return
        if self.connector.broker.settles_slowly:
            self.connector.broker.forget(given)
            self.settlement.doubt_acks(given)  # a renewal under way may have shortened a claim
        if left:
            self.settlement.put_back(name, left)

    def _log_refusal(self, name: BrokerAction | Outbox, count: int, error: object) -> None:
        if isinstance(name, BrokerAction):
            logger.warning("Could not %s %d messages: %r", name.value, count, error)
        elif name.letters:
            text = "Could not publish %d dead letters to %s, and will try again: %r"
            logger.error(text, count, self.tasks.options[name.task].dead_letter_queue, error)
        else:
            logger.warning("Could not queue a copy of %d messages: %r", count, error)


def _ask_request(delivery: Delivery, action: BrokerAction) -> bool:
    try:
        if action is BrokerAction.ACK:
            delivery.request.acknowledge()
        else:
            delivery.request.reject(requeue=action is BrokerAction.REQUEUE)
    except Exception:
        logger.exception("Error in the Request of %s[%s]", delivery.task, delivery.id)
        return False
    return True


def _is_letters(name: BrokerAction | Outbox) -> bool:
    return isinstance(name, Outbox) and name.letters


def _attempt(
    call: _Call, deliveries: list[Delivery], lock: contextlib.AbstractContextManager[object]
) -> tuple[list[Delivery], Exception | None]:
    """Return what the broker has not accepted, and why."""
    left = list(deliveries)
    try:
        with lock:
            if left:
                call(left)
    except Exception as exc:
        return left, exc
    return [], None


def describe(deliveries: Sequence[Delivery], most: int = 10) -> str:
    return abridged([f"{delivery.task}[{delivery.id}]" for delivery in deliveries], most)
