"""The buffer against a model that is too slow and too plain to be wrong."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from celery_batches.core.buffer import Buffer, Limits
from celery_batches.core.flush import Reason
from celery_batches.core.versions import Version

KEYS = "abc"
DISTINCT = "not coalesced"
PLACES = st.tuples(st.sampled_from(KEYS), st.integers(0, 12), st.sampled_from([DISTINCT, 1, None]))
LIMITS = st.builds(
    Limits,
    size=st.integers(1, 5),
    interval=st.sampled_from([0, 1, 10]),
    weight=st.sampled_from([math.inf, 10]),
    room=st.sampled_from([math.inf, 6]),
    debounce=st.sampled_from([math.inf, 2]),
)


def version_of(value, position):
    return None if value is DISTINCT else Version(value, position)


class BufferMachine(RuleBasedStateMachine):
    @initialize(limits=LIMITS)
    def begin(self, limits):
        self.buffer, self.now, self.numbers = Buffer(limits), 0, itertools.count()
        self.etas, self.about, self.arrivals = {}, {}, []
        #: For each key, a list for each value: when it began to wait, then its items.
        self.groups, self.last = {key: [] for key in KEYS}, {}
        #: The keys that have had a turn since each key became due.
        self.overtaken = {}
        self.holds = {}

    def weight(self, items):
        return sum(self.about[item][1] for item in items)

    def newest(self, key):
        return [alike[-1] for alike in self.groups[key]]

    def is_due(self, key):
        items, limits = self.newest(key), self.buffer.limits
        return bool(items and key not in self.holds) and (
            len(items) >= limits.size
            or self.weight(items) >= limits.weight
            or self.now >= min(alike[0] for alike in self.groups[key]) + limits.interval
            or self.now >= self.last[key] + limits.debounce
        )

    def count(self, keys=KEYS):
        return sum(len(alike) - 1 for key in keys for alike in self.groups[key])

    def arrive(self, item):
        key, _, value = self.about[item]
        for alike in self.groups[key]:
            if value is not DISTINCT and self.about[alike[-1]][2] == value:
                alike.append(item)
                break
        else:
            self.groups[key].append([self.now, item])
        self.arrivals.append(item)
        self.last[key] = self.now

    @rule(place=PLACES)
    def add(self, place):
        item, before = next(self.numbers), self.buffer.next_flush()
        self.about[item] = place
        self.arrive(item)
        news = self.buffer.add(item, self.now, *place[:2], version_of(place[2], item))
        assert news or self.buffer.next_flush() >= before

    @rule(place=PLACES, delay=st.integers(1, 20))
    def schedule(self, place, delay):
        item, place = next(self.numbers), (*place[:2], DISTINCT)  # see test_coalescing.py
        self.etas[item], self.about[item] = self.now + delay, place
        self.buffer.schedule(item, self.now + delay, *place[:2])

    @rule(seconds=st.integers(0, 6))
    def pass_time(self, seconds):
        self.now += seconds
        due = sorted((i for i, eta in self.etas.items() if eta <= self.now), key=self.etas.get)
        assert self.buffer.advance(self.now) == due
        for item in due:
            del self.etas[item]
            self.arrive(item)
        self.holds = {key: until for key, until in self.holds.items() if until > self.now}

    @rule(key=st.sampled_from(KEYS), seconds=st.sampled_from([1, 5, math.inf]))
    def hold(self, key, seconds):
        self.buffer.hold(key, self.now + seconds)
        self.holds[key] = max(self.now + seconds, self.holds.get(key, 0))
        self.overtaken.clear()

    @precondition(lambda self: self.holds)
    @rule(data=st.data())
    def release(self, data):
        key = data.draw(st.sampled_from(list(self.holds)))
        self.buffer.release(key)
        del self.holds[key]

    @precondition(lambda self: self.about)
    @rule(data=st.data())
    def discard(self, data):
        item = data.draw(st.sampled_from(list(self.about)))
        self.buffer.discard(item)
        self.etas.pop(item, None)
        key = self.about[item][0]
        left = ([since, *(i for i in items if i != item)] for since, *items in self.groups[key])
        self.groups[key] = [alike for alike in left if len(alike) > 1]
        self.overtaken.clear()

    @rule(limits=LIMITS)
    def change_limits(self, limits):
        self.buffer.set_limits(limits)
        self.overtaken.clear()

    @rule(blocked=st.sets(st.sampled_from(KEYS), max_size=2))
    def take(self, blocked):
        limits = self.buffer.limits
        open_keys = [key for key in KEYS if self.groups[key] and key not in {*blocked, *self.holds}]
        due, crowded = list(filter(self.is_due, open_keys)), self.count() >= limits.room
        flush = self.buffer.take(self.now, blocked)
        if flush is None:
            assert not (due or (crowded and open_keys))
            return
        items, key = flush.items, self.about[flush.items[0]][0]
        # A key that has been quiet for long enough stays due when more comes.
        assert key in due or (key in open_keys and (crowded or flush.reason is Reason.DEBOUNCE))
        waiting = self.newest(key)
        assert items == sorted(waiting[: len(items)], key=self.arrivals.index)
        assert len(items) <= limits.size
        assert len(items) == 1 or self.weight(items) <= limits.weight
        more = waiting[: len(items) + 1]
        assert (
            len(more) == len(items)
            or len(items) == limits.size
            or self.weight(more) > limits.weight
        )
        assert (flush.reason is Reason.SIZE) == (len(items) == limits.size)
        assert flush.wait == self.now - min(alike[0] for alike in self.groups[key])
        taken, self.groups[key] = self.groups[key][: len(items)], self.groups[key][len(items) :]
        assert flush.replaced == {alike[-1]: alike[1:-1] for alike in taken if alike[1:-1]}

        self.overtaken = {k: [*self.overtaken.get(k, []), key] for k in due if k != key}
        if limits.weight == math.inf:  # or a lighter replacement may have cost a key its place
            assert all(len(keys) == len(set(keys)) for keys in self.overtaken.values())

    @invariant()
    def agrees_with_the_model(self):
        assert len(self.buffer) == self.count()
        if any(map(self.is_due, KEYS)):
            assert self.buffer.next_flush() <= self.now
        events = [*self.etas.values(), *self.holds.values()]
        assert self.buffer.next_event() <= min(events, default=math.inf)
        assert (self.buffer.held, self.buffer.on_hold) == (self.holds, self.count(self.holds))
        assert all(self.buffer.count([key]) == self.count([key]) for key in KEYS)


TestBuffer = BufferMachine.TestCase
TestBuffer.settings = settings(derandomize=True, deadline=None, max_examples=300)


def test_keys_that_have_gone_leave_nothing_behind():
    buffer = Buffer(Limits(size=10, interval=30, room=100))
    for n in range(100_000):
        buffer.add(n, 0, key=n)
        buffer.take(0)
    assert len(buffer) == len(buffer.waiting_keys()) == 99
    assert len(buffer._timers) < 300


def test_a_flush_by_hand_takes_only_what_was_there():
    buffer = Buffer(Limits(size=10, interval=30))
    buffer.add(1, 0, "a"), buffer.add(2, 0, "b")
    assert buffer.force(["a"], Reason.CONTROL) == 1
    flush = buffer.take(0)
    buffer.add(3, 0, "a")
    assert (flush.items, flush.reason, buffer.take(0)) == ([1], Reason.CONTROL, None)


def test_a_value_that_keeps_coming_is_not_pushed_behind_a_backlog():
    buffer = Buffer(Limits(size=3, interval=1))
    for n in range(30):
        buffer.add(n, 0, version=Version("hot" if n % 10 == 0 else n, n))
    assert buffer.take(0).items == [1, 2, 20]


def test_a_lighter_replacement_leaves_a_flush_by_hand_due():
    buffer = Buffer(Limits(10, 5, weight=100))
    buffer.add("a", 0, weight=100, version=Version(1, 0))
    buffer.force([None], Reason.CONTROL)
    buffer.add("b", 0, weight=1, version=Version(1, 1))
    assert buffer.take(0).items == ["b"]


@given(st.lists(st.integers(1, 120), min_size=1), st.integers(1, 20))
@settings(derandomize=True, deadline=None)
def test_a_padded_batch_weighs_its_count_times_its_heaviest_and_goes_once_it_is_full(weights, size):
    buffer, batches = Buffer(Limits(size, 10, weight=100, padded=True)), []
    for n, weight in enumerate(weights):
        buffer.add(n, 0, weight=weight)
        while flush := buffer.take(0):
            batches.append(flush.items)
        waiting = weights[n + 1 - len(buffer) : n + 1]
        assert len(waiting) * max(waiting, default=0) < 100
    batches += [flush.items] if (flush := buffer.take(10)) else []
    assert [n for batch in batches for n in batch] == list(range(len(weights)))
    assert all(len(each) * max(weights[n] for n in each) <= 100 for each in batches if each[1:])
