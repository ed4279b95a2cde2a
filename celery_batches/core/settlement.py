"""The ways in which a delivery leaves the worker, and what the broker is owed for each.

Most are one action on the message: an ack, a reject or a hand-back. For the others something must
be published first, a dead letter or a copy, and the ack follows the broker's confirm.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .clock import Clock
from .history import History
from .policy import Outcome
from .registry import GONE, IN_POOL, WAITING, BrokerAction, Delivery, Event, Registry, State

#: Seconds that an ack which is slow, or has been refused, may yet take.
_SOON = 5


@dataclass(frozen=True)
class Traits:
    """What the broker is like."""

    #: A message stays ours when the connection is lost, to be settled over the next.
    keeps_claims: bool = False
    #: It cannot take a message back, so one is returned by publishing a copy.
    returns_by_copy: bool = False
    #: The worker's user may publish copies.
    takes_copies: bool = True


class Outbox(NamedTuple):
    """Names one task's dead letters, or its copies. One that is refused holds up no other."""

    task: str
    letters: bool
    #: Its copies stand for a requeue or a hand-back, not for a request that could have stayed.
    returns: bool = False
    #: Its copies are to wait for an ETA that is far off.
    parks: bool = False


class Settlement:
    def __init__(
        self,
        clock: Clock,
        registry: Registry,
        history: History,
        on_leave: Callable[[Delivery], None],
    ) -> None:
        """``on_leave`` is called for each delivery that leaves while it waits for a batch."""
        self._clock = clock
        self._registry = registry
        self._history = history
        self._on_leave = on_leave
        self.traits = Traits()
        # These two are the commands. Whoever carries one out takes it from here.
        self.owed: defaultdict[BrokerAction, list[Delivery]] = defaultdict(list)
        self.to_publish: defaultdict[Outbox, list[Delivery]] = defaultdict(list)
        #: The queues that are this worker's partitions, and those of them that it is leaving.
        self.partitions: set[str] = set()
        self.leaving: set[str] = set()
        #: Has a delivery's ``Request`` settle it, which calls ``settle``. False if that fails.
        self.ask_request: Callable[[Delivery, BrokerAction], bool] = lambda *_: False

    def settle(self, deliveries: Sequence[Delivery], action: BrokerAction) -> None:
        """Ack, reject or requeue. The first action on a delivery is the one that counts."""
        if action is BrokerAction.REQUEUE:
            self._copy_back([each for each in deliveries if each.claimed])
        self._owe(self._leave(deliveries, Event.SETTLE), action)

    def ask(self, deliveries: Sequence[Delivery], action: BrokerAction) -> None:
        """Settle, by way of ``acknowledge()`` or ``reject()`` wherever there is a ``Request``."""
        direct = []
        for delivery in deliveries:
            request = delivery.request
            if request is None or request.acknowledged or not delivery.claimed:
                direct.append(delivery)
            elif not delivery.asked:  # or it was at an early ack, and has chosen when to pass it on
                delivery.asked = True
                if not self.ask_request(delivery, action):
                    direct.append(delivery)
        self.settle(direct, action)

    def finish(
        self,
        deliveries: Sequence[Delivery],
        action: BrokerAction = BrokerAction.ACK,
        ran_long: bool = False,
    ) -> None:
        """Settle one task's requests for good. One that comes back all the same is not to run."""
        now = self._clock.now
        unusual = []
        for delivery in deliveries:
            delivery.finished = True
            if ran_long or delivery.fingerprint or delivery.lost or delivery.lease_ends <= now:
                unusual.append(delivery)
        self._history.erase(unusual)
        for delivery in unusual:
            if delivery.may_be_lost(now):
                self._history.complete(delivery)
        if not self.traits.keeps_claims and (claimed := [d for d in unusual if d.claimed]):
            self._history.acked(claimed)
        self.ask(deliveries, action)

    def requeue(self, deliveries: Sequence[Delivery]) -> None:
        """Have requests run again, even if they have been acked."""
        self._copy_back(deliveries)
        self.ask([each for each in deliveries if each.state not in GONE], BrokerAction.REQUEUE)

    def hand_back(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Return work to the front of its queue, and list what was still there to be returned."""
        present = [each for each in deliveries if each.state not in GONE]
        self._history.remember(each for each in present if each.retries and not each.finished)
        self._copy_back(present)
        staying = [each for each in present if each.state is not State.PUBLISHING]
        self._owe(self._leave(staying, Event.LET_GO), BrokerAction.HAND_BACK)
        return present

    def leave(self, partitions: Collection[str], again: bool = False) -> None:
        """Hand back all that waits of these partitions. See ``core.partitions``."""
        queues = set(partitions) if again else set(partitions) - self.leaving
        self.leaving |= queues
        held = self._registry.snapshot() if queues else ()
        # A request that is HELD may be just between two states, unless a round asks.
        states = (*WAITING, State.HELD) if again else WAITING
        self.hand_back([each for each in held if each.queue in queues and each.state in states])

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        """Let go of a lost partition's deliveries, though they may be running.

        They are handed back, which does nothing to those that the next owner has restored. If the
        broker has lost its data, the others are nowhere else.
        """
        self._note_lost(deliveries)
        self._owe(self._leave(deliveries, Event.LET_GO), BrokerAction.HAND_BACK)

    def copy(
        self, deliveries: Sequence[Delivery], returns: bool = False, parks: bool = False
    ) -> None:
        """Replace messages by copies, which join the back of their queue."""
        allowed = self.traits.takes_copies
        for delivery in self._leave(
            [d for d in deliveries if allowed or not d.claimed], Event.PUBLISH
        ):
            self.to_publish[Outbox(delivery.task, False, returns, parks)].append(delivery)

    def set_on_trial(
        self, deliveries: Sequence[Delivery], on_trial: bool, returns: bool = False
    ) -> None:
        for delivery in deliveries:
            if delivery.crashes:
                delivery.crashes = delivery.crashes._replace(on_trial=int(on_trial))
        self.copy(deliveries, returns)

    def dead_letter(self, delivery: Delivery, failure: Outcome) -> None:
        if delivery.lost:  # it may yet succeed on another worker, so the letter is left to that
            self._history.complete(delivery, str(failure.value))
        elif self._leave([delivery], Event.PUBLISH):
            delivery.failure = failure
            self.to_publish[Outbox(delivery.task, letters=True)].append(delivery)

    def published(self, outbox: Outbox, deliveries: Sequence[Delivery]) -> None:
        self._registry.move(deliveries, Event.PUBLISHED)
        if outbox.letters:
            self.finish(deliveries)
        else:
            self.settle(deliveries, BrokerAction.ACK)

    def put_back(self, name: BrokerAction | Outbox, deliveries: list[Delivery]) -> None:
        """Take back the part of a command that the broker has not accepted."""
        (self.to_publish[name] if isinstance(name, Outbox) else self.owed[name])[:0] = deliveries
        if name is BrokerAction.ACK:
            self.doubt_acks(deliveries)

    def doubt_acks(self, deliveries: Iterable[Delivery]) -> None:
        """Note the runs whose claim may end before their ack, for it is no longer renewed."""
        for delivery in deliveries:
            if delivery.finished and delivery.lease_ends < self._clock.now + _SOON:
                self._history.complete(delivery)

    def refused(self, outbox: Outbox, deliveries: list[Delivery], can_stay: bool) -> list[Delivery]:
        """Do without a copy where that is safe, and have the rest tried again.

        Returns those that are ready again and are to be placed, if they ``can_stay``.
        """
        is_needed = outbox.letters or self.traits.returns_by_copy
        may_requeue = outbox.returns or can_stay  # if it came back at once, it would be dropped
        spared = [d for d in deliveries if d.claimed and (may_requeue or not d.near_limit)]
        spared = self._registry.move(() if is_needed else spared, Event.PUBLISHED)
        if left := [delivery for delivery in deliveries if delivery.state is State.PUBLISHING]:
            self.put_back(outbox, left)
        if can_stay and not outbox.returns:
            for delivery in spared:
                delivery.near_limit = False
                delivery.returns_at = delivery.passed_to = None
            return self._registry.move(spared, Event.RERUN)
        self._owe(self._leave(spared, Event.LET_GO), BrokerAction.HAND_BACK)
        return []

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        """Drop deliveries that are no longer this worker's to settle."""
        self._note_lost(deliveries)
        self._owe(self._leave(deliveries, Event.LET_GO), BrokerAction.FORGET)

    def lose_claims(self) -> None:
        """Drop all that the broker has taken back with a lost connection."""
        self.forget([delivery for delivery in self._registry.snapshot() if delivery.claimed])
        self._history.doubt_acks()
        for delivery in self.owed.get(BrokerAction.ACK, ()):
            if delivery.finished:  # and not replaced by a copy
                self._history.complete(delivery)
        self.owed.clear()

    def leave_letters(self) -> None:
        """Have whoever gets these requests next publish their letters, and not run them."""
        for delivery in self._registry.snapshot():
            if delivery.state is State.PUBLISHING and delivery.claimed:
                self._leave_note(delivery)

    def stop_publishing(self) -> list[Delivery]:
        """Hand back what still waits for a confirm. Returns what was acked, and so is lost."""
        waiting = [d for d in self._registry.snapshot() if d.state is State.PUBLISHING]
        acked = [delivery for delivery in waiting if not delivery.claimed]
        self.leave_letters()
        self.to_publish.clear()
        self._owe(self._leave(waiting, Event.LET_GO), BrokerAction.HAND_BACK)
        return acked

    def _note_lost(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            if delivery.claimed:
                delivery.lost = True
                self._leave_note(delivery)

    def _leave_note(self, delivery: Delivery) -> None:
        """Tell whoever gets a request next what its redelivery would not."""
        if delivery.state is State.PUBLISHING and delivery.failure:  # only its letter is left to do
            self._history.complete(delivery, str(delivery.failure.value))
        elif delivery.crashes and delivery.state in IN_POOL:  # its run has not died
            self._history.remember([delivery])

    def _copy_back(self, deliveries: Iterable[Delivery]) -> None:
        """Send as copies those that the broker cannot take back, or would count against them."""
        for delivery in deliveries:
            counted = delivery.near_limit or (delivery.crashes and delivery.crashes.on_trial)
            if counted or self.traits.returns_by_copy or not delivery.claimed:
                delivery.redelivered = True
                delivery.failure = None
                self.set_on_trial([delivery], False, returns=True)

    def _leave(self, deliveries: Sequence[Delivery], event: Event) -> list[Delivery]:
        for delivery in deliveries:
            if delivery.state in WAITING:
                delivery.failure = None
                self._on_leave(delivery)
        return self._registry.move(deliveries, event)

    def _owe(self, deliveries: Sequence[Delivery], action: BrokerAction) -> None:
        if not (claimed := self._registry.release(deliveries)):
            return
        self.owed[action] += claimed
        if self.partitions and action not in (BrokerAction.ACK, BrokerAction.REJECT):
            queues = self.partitions.intersection(each.queue for each in claimed)
            if queues - self.leaving:
                self.leave(queues)
