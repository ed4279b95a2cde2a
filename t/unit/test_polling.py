from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from celery_batches.core.polling import SHORTEST_PAUSE, PollPolicy


class PollingMachine(RuleBasedStateMachine):
    """Drives the policy as the Redis adapter does."""

    @initialize(tracked=st.booleans())
    def begin(self, tracked):
        self.now = 0.0
        self.queues = ["a"]
        self.policy = PollPolicy(0)
        self.policy.is_tracked = tracked
        self.last_empty = None

    @rule(seconds=st.sampled_from([0.001, 0.01, 0.2, 2]))
    def wait(self, seconds):
        self.now += seconds

    @rule(queues=st.lists(st.sampled_from("ab"), unique=True))
    def open_and_close(self, queues):
        self.queues, self.last_empty = queues, None
        if not queues:
            self.policy.on_closed(self.now)

    @rule()
    def notice(self):
        self.policy.on_notice(self.now)
        assert self.policy.next_poll <= self.now + SHORTEST_PAUSE

    @precondition(lambda self: self.policy.is_due(self.now, self.queues))
    @rule(taken=st.booleans(), more=st.booleans())
    def poll(self, taken, more):
        assert self.last_empty is None or self.now >= self.last_empty + SHORTEST_PAUSE
        self.last_empty = None if taken or more else self.now
        self.policy.on_poll(self.now, self.queues, taken, more)

    @invariant()
    def an_open_queue_is_polled_soon(self):
        soon = self.now + (1.001 if self.policy.is_tracked else 0.051)
        if self.queues:
            assert self.policy.is_due(soon, self.queues)


TestPolling = PollingMachine.TestCase
TestPolling.settings = settings(derandomize=True, deadline=None, max_examples=200)


def test_messages_that_come_with_no_notice_are_counted_until_there_is_one():
    policy = PollPolicy(0)
    policy.is_tracked = True
    for now in range(3):
        policy.on_poll(now, ["a"], taken=True, more=False)
    assert policy.missed == 2
    policy.on_notice(3)
    policy.on_poll(3, ["a"], taken=True, more=False)
    assert policy.missed == 0


def test_a_call_that_follows_an_ack_is_fetched_at_once_and_the_pause_then_returns():
    policy = PollPolicy(0)
    policy.is_tracked = True
    policy.on_poll(0, ["a"], taken=False, more=False)
    policy.on_notice(0)
    assert not policy.is_due(0, ["a"])
    policy.on_ack(0)
    due = []
    for _ in range(4):
        due.append(policy.is_due(0, ["a"]))
        policy.on_poll(0, ["a"], taken=False, more=False)
        policy.on_notice(0)
    assert due == [True, True, True, False]
