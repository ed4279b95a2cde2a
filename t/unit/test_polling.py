from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from celery_batches.core.polling import LINGER, SHORTEST_PAUSE, Command, Mode, PollPolicy


class PollingMachine(RuleBasedStateMachine):
    """Drives the policy as the Redis adapter does."""

    @initialize(can=st.booleans(), must=st.booleans(), tracked=st.booleans())
    def begin(self, can, must, tracked):
        self.now, self.queues, self.stopped, self.interrupts = 0.0, ["a"], False, 0
        self.policy = policy = PollPolicy(0)
        policy.can_poll, policy.must_poll, policy.is_tracked = can, must, tracked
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
    def message(self):
        self.policy.on_message(self.now)

    @rule()
    def stop(self):
        self.stopped = True
        self.policy.stop()

    @precondition(lambda self: self.policy.command is Command.NONE)
    @rule()
    def start(self):
        policy, self.interrupts = self.policy, 0
        policy.start_command(self.now, self.queues)
        if self.stopped or (policy.can_poll and policy.must_poll):
            assert not policy.may_pop

    @rule()
    def reply(self):
        self.policy.on_connection(waiting=False)

    @rule()
    def notice(self):
        self.policy.on_notice(self.now)
        assert self.policy.next_poll <= self.now + SHORTEST_PAUSE

    @rule()
    def interrupt(self):
        self.interrupts += self.policy.should_interrupt(self.now, self.queues)
        assert self.interrupts <= 1

    @precondition(lambda self: self.policy.poll_is_due(self.now, self.queues))
    @rule(taken=st.booleans(), more=st.booleans())
    def poll(self, taken, more):
        assert not (self.stopped or self.policy.may_pop)
        assert self.last_empty is None or self.now >= self.last_empty + SHORTEST_PAUSE
        self.last_empty = None if taken or more else self.now
        self.policy.on_poll(self.now, self.queues, taken, more)

    @invariant()
    def an_open_queue_is_polled_soon(self):
        soon = self.now + (1.001 if self.policy.is_tracked else 0.051)
        if self.queues and self.policy.mode(soon) is Mode.POLL and not self.policy.may_pop:
            assert self.policy.poll_is_due(soon, self.queues)


TestPolling = PollingMachine.TestCase
TestPolling.settings = settings(derandomize=True, deadline=None, max_examples=200)


def test_kombu_is_left_to_itself_until_a_message_is_ours_and_brpop_returns_after_the_last():
    policy = PollPolicy(0)
    assert policy.start_command(0, ["a"]) is Command.KOMBU
    policy.on_message(5)
    policy.on_connection(waiting=False)
    policy.on_poll(5, ["a"], taken=False, more=False)
    assert policy.start_command(5, ["a"]) is Command.IDLE
    policy.on_connection(waiting=False)
    assert policy.start_command(5 + LINGER, ["a"]) is Command.BRPOP


def test_messages_that_come_with_no_notice_are_counted_until_there_is_one():
    policy = PollPolicy(0)
    policy.is_tracked = True
    for now in range(3):
        policy.on_poll(now, ["a"], taken=True, more=False)
    assert policy.missed == 2
    policy.on_notice(3)
    policy.on_poll(3, ["a"], taken=True, more=False)
    assert policy.missed == 0
