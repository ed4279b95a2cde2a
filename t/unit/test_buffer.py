"""The buffer against a model that is too slow and too plain to be wrong."""

import itertools
import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from celery_batches.core.buffer import Buffer, Limits, Reason

KEYS = st.sampled_from("abc")
WEIGHTS = st.integers(0, 12)
LIMITS = st.builds(
    Limits,
    size=st.integers(1, 5),
    interval=st.sampled_from([0, 1, 10]),
    weight=st.sampled_from([math.inf, 10]),
    room=st.sampled_from([math.inf, 6]),
)


class BufferMachine(RuleBasedStateMachine):
    @initialize(limits=LIMITS)
    def begin(self, limits):
        self.buffer, self.now, self.numbers = Buffer(limits), 0, itertools.count()
        self.ready, self.etas, self.about = {}, {}, {}

    def of_key(self, key):
        return [item for item in self.ready if self.about[item][0] == key]

    def weight(self, items):
        return sum(self.about[item][1] for item in items)

    def filled(self, key):
        items, limits = self.of_key(key), self.buffer.limits
        return len(items) >= limits.size or self.weight(items) >= limits.weight

    def overdue(self):
        return [i for i, at in self.ready.items() if self.now >= at + self.buffer.limits.interval]

    def due(self):
        crowded = len(self.ready) >= self.buffer.limits.room
        return bool(self.overdue() or crowded or any(map(self.filled, "abc")))

    @rule(key=KEYS, weight=WEIGHTS)
    def add(self, key, weight):
        item, before = next(self.numbers), self.buffer.next_flush()
        self.ready[item], self.about[item] = self.now, (key, weight)
        news = self.buffer.add(item, self.now, key, weight)
        assert news or self.buffer.next_flush() == before

    @rule(key=KEYS, weight=WEIGHTS, delay=st.integers(1, 20))
    def schedule(self, key, weight, delay):
        item = next(self.numbers)
        self.etas[item], self.about[item] = self.now + delay, (key, weight)
        self.buffer.schedule(item, self.now + delay, key, weight)

    @rule(seconds=st.integers(0, 6))
    def pass_time(self, seconds):
        self.now += seconds
        due = sorted((i for i, eta in self.etas.items() if eta <= self.now), key=self.etas.get)
        assert self.buffer.advance(self.now) == due
        for item in due:
            del self.etas[item]
            self.ready[item] = self.now

    @precondition(lambda self: self.about)
    @rule(data=st.data())
    def discard(self, data):
        item = data.draw(st.sampled_from(list(self.about)))
        self.buffer.discard(item)
        self.ready.pop(item, None)
        self.etas.pop(item, None)

    @rule(limits=LIMITS)
    def change_limits(self, limits):
        self.buffer.set_limits(limits)

    @rule()
    def take(self):
        flush, limits = self.buffer.take(self.now), self.buffer.limits
        assert (flush is not None) == self.due()
        if flush is None:
            return
        items = flush.items
        waiting = self.of_key(self.about[items[0]][0])
        assert items == waiting[: len(items)]
        assert len(items) <= limits.size
        assert len(items) == 1 or self.weight(items) <= limits.weight
        one_more = waiting[: len(items) + 1]
        assert (
            one_more == items or len(items) == limits.size or self.weight(one_more) > limits.weight
        )
        assert not self.overdue() or self.overdue()[0] == items[0]
        assert (flush.reason is Reason.SIZE) == (len(items) == limits.size)
        assert flush.wait == self.now - self.ready[items[0]]
        for item in items:
            del self.ready[item]

    @invariant()
    def agrees_with_the_model(self):
        assert len(self.buffer) == len(self.ready)
        assert (self.buffer.next_flush() <= self.now) == self.due()
        assert self.buffer.next_eta() <= min(self.etas.values(), default=math.inf)


TestBuffer = BufferMachine.TestCase
TestBuffer.settings = settings(derandomize=True, deadline=None, max_examples=200)


def test_keys_that_have_gone_leave_nothing_behind():
    buffer = Buffer(Limits(size=10, interval=30, room=100))
    for n in range(100_000):
        buffer.add(n, 0, key=n)
        buffer.take(0)
    assert len(buffer) == len(buffer._groups) == 99
