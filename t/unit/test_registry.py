from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from celery_batches.core.prefetch import PrefetchBudget, Share
from celery_batches.core.registry import TRANSITIONS, BrokerAction, Delivery, Event, Registry, State

MOVES = [event for event in Event if event not in (Event.SETTLE, Event.LET_GO)]


class RegistryMachine(RuleBasedStateMachine):
    deliveries = Bundle("deliveries")

    def __init__(self):
        super().__init__()
        self.registry, self.all, self.forgotten = Registry(), [], set()

    @rule(target=deliveries, task=st.sampled_from("ab"))
    def receive(self, task):
        delivery = Delivery(task, "the same id", None, 0, claimed=True)
        self.registry.add(delivery)
        self.all.append(delivery)
        return delivery

    @rule(delivery=deliveries, event=st.sampled_from(MOVES))
    def move(self, delivery, event):
        if delivery.state is State.DONE:
            assert self.registry.move([delivery], event) == []
        elif delivery.state in TRANSITIONS[event]:
            assert self.registry.move([delivery], event) == [delivery]
        else:
            with pytest.raises(KeyError):
                self.registry.move([delivery], event)

    @rule(delivery=deliveries, action=st.sampled_from(list(BrokerAction)[:3]))
    def settle(self, delivery, action):
        self.registry.settle([delivery], action)
        assert not delivery.claimed

    @rule(delivery=deliveries)
    def hand_back(self, delivery):
        self.registry.hand_back([delivery])
        assert delivery.state is State.DONE

    @rule(delivery=deliveries)
    def forget(self, delivery):
        if delivery.claimed:
            self.forgotten.add(delivery)
        self.registry.forget([delivery])

    @invariant()
    def each_claim_ends_in_one_action(self):
        owed = self.registry.owed
        actions = Counter(d for v in owed if v is not BrokerAction.REPUBLISH for d in owed[v])
        for delivery in self.all:
            assert actions[delivery] == (not delivery.claimed and delivery not in self.forgotten)
            assert not (delivery.claimed and delivery.state is State.DONE)

    @invariant()
    def nothing_is_returned_twice(self):
        owed = self.registry.owed
        returned = [*owed.get(BrokerAction.HAND_BACK, ()), *owed.get(BrokerAction.REPUBLISH, ())]
        assert len(returned) == len(set(returned))

    @invariant()
    def the_counts_are_right(self):
        held = [delivery for delivery in self.all if delivery.state is not State.DONE]
        assert self.registry.snapshot() == held
        for task in "ab":
            assert +Counter(self.registry.counts[task]) == Counter(
                d.state for d in held if d.task == task
            )
            assert self.registry.claims[task] == sum(d.claimed for d in held if d.task == task)


TestRegistry = RegistryMachine.TestCase
TestRegistry.settings = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(("automatic", "charged"), [(True, 2 + 1), (False, 7 + 1)])
def test_celerys_prefetch_is_charged_only_for_what_has_no_budget(automatic, charged):
    registry = Registry()
    budget = PrefetchBudget(registry, automatic)
    budget.tasks["batch"] = Share(5, 5, 5)
    held = [("batch", State.READY)] * 7 + [("batch", State.SCHEDULED)] * 3
    for task, state in [*held, ("single", State.READY)]:
        registry.add(Delivery(task, "", None, 0, state, claimed=True))
    assert budget.within_prefetch() == charged
