from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from celery_batches.core.clock import ManualClock
from celery_batches.core.history import History
from celery_batches.core.policy import Outcome, Status
from celery_batches.core.prefetch import PrefetchBudget, Share
from celery_batches.core.registry import (
    GONE,
    TRANSITIONS,
    BrokerAction,
    Delivery,
    Event,
    Registry,
    State,
)
from celery_batches.core.settlement import Settlement, Traits

#: The others are applied only by ``Settlement``.
MOVES = [Event.DEFER, Event.DUE, Event.TAKE, Event.DISPATCH, Event.START, Event.END, Event.RERUN]


class RegistryMachine(RuleBasedStateMachine):
    deliveries = Bundle("deliveries")

    def __init__(self):
        super().__init__()
        clock = ManualClock()
        self.registry = Registry()
        history = History(clock, lambda delivery: str(delivery.serial))
        self.settlement = Settlement(clock, self.registry, history, lambda delivery: None)
        self.all = []
        self.copied = []

    @initialize(returns_by_copy=st.booleans(), takes_copies=st.booleans())
    def connect(self, returns_by_copy, takes_copies):
        self.settlement.traits = Traits(returns_by_copy=returns_by_copy, takes_copies=takes_copies)

    @rule(target=deliveries, task=st.sampled_from("ab"), size=st.integers(1, 9))
    def receive(self, task, size):
        delivery = Delivery(task, "the same id", None, 0, claimed=True, size=size)
        self.registry.add(delivery)
        self.all.append(delivery)
        return delivery

    @rule(delivery=deliveries, event=st.sampled_from(MOVES))
    def move(self, delivery, event):
        if delivery.state in GONE:
            assert self.registry.move([delivery], event) == []
        elif delivery.state in TRANSITIONS[event]:
            assert self.registry.move([delivery], event) == [delivery]
        else:
            with pytest.raises(KeyError):
                self.registry.move([delivery], event)

    @rule(
        delivery=deliveries,
        action=st.sampled_from([BrokerAction.ACK, BrokerAction.REJECT, BrokerAction.REQUEUE]),
    )
    def settle(self, delivery, action):
        self.settlement.settle([delivery], action)
        assert not delivery.claimed or delivery.state is State.PUBLISHING

    @rule(delivery=deliveries)
    def hand_back(self, delivery):
        self.settlement.hand_back([delivery])
        assert delivery.state in GONE

    @rule(delivery=deliveries)
    def forget(self, delivery):
        self.settlement.forget([delivery])
        assert delivery.state is State.DONE

    @rule(delivery=deliveries)
    def dead_letter(self, delivery):
        was_claimed = delivery.claimed
        self.settlement.dead_letter(delivery, Outcome(Status.FAILED))
        assert delivery.state in GONE
        assert delivery.claimed == was_claimed

    @rule()
    def confirm(self):
        while self.settlement.to_publish:
            outbox, deliveries = self.settlement.to_publish.popitem()
            self.copied += [] if outbox.letters else deliveries
            self.settlement.published(outbox, deliveries)
            assert all(delivery.state is State.DONE for delivery in deliveries)

    @invariant()
    def each_claim_ends_in_one_action(self):
        actions = Counter(each for owed in self.settlement.owed.values() for each in owed)
        for delivery in self.all:
            assert actions[delivery] == (not delivery.claimed)
            assert not (delivery.claimed and delivery.state is State.DONE)

    @invariant()
    def nothing_is_returned_twice(self):
        owed = self.settlement.owed
        returned = [*owed.get(BrokerAction.HAND_BACK, ()), *self.copied]
        returned += [each for waiting in self.settlement.to_publish.values() for each in waiting]
        assert len(returned) == len(set(returned))

    @invariant()
    def the_counts_are_right(self):
        held = [delivery for delivery in self.all if delivery.state is not State.DONE]
        assert self.registry.snapshot() == held
        for task in "ab":
            own = [delivery for delivery in held if delivery.task == task]
            counts = {state: n for state, n in self.registry.counts[task].items() if n}
            assert counts == Counter(d.state for d in own)
            assert self.registry.claims[task] == sum(d.claimed for d in own)
            ready = [delivery for delivery in own if delivery.state is State.READY]
            assert self.registry.ready_bytes[task] == sum(d.size for d in ready)


TestRegistry = RegistryMachine.TestCase
TestRegistry.settings = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(("automatic", "charged"), [(True, 2 + 1), (False, 7 + 1)])
def test_celerys_prefetch_is_charged_only_for_what_has_no_budget(automatic, charged):
    registry = Registry()
    budget = PrefetchBudget(registry, automatic, lambda: budget.update("batch", Share(5, 5, 5)))
    held = [("batch", State.READY)] * 7 + [("batch", State.SCHEDULED)] * 3
    for task, state in [*held, ("single", State.READY)]:
        registry.add(Delivery(task, "", None, 0, state, claimed=True))
    assert budget.within_prefetch() == charged
