"""Order by key, limits on batches, and the narrowing of crashes, with no broker."""

import itertools
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from celery_batches.core.buffer import Limits
from celery_batches.core.crashes import Crashes, Suspect, narrow
from celery_batches.core.inflight import Delivery
from celery_batches.core.schedule import Rules, Schedule, members, only

steady = settings(derandomize=True, deadline=None, max_examples=200)


@steady
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=40),
    st.integers(1, 4),
    st.randoms(use_true_random=False),
)
def test_a_keys_requests_finish_in_order_and_never_overlap_through_isolation(calls, most, chance):
    schedule = Schedule(Limits(4, 0), Rules(most, 1, keep_order=True))
    waiting = [Delivery("t", str(n), bad, 0, key=key) for n, (key, bad) in enumerate(calls)]
    sent, jobs, finished = list(waiting), [], []
    while len(finished) < len(sent):
        step = chance.randrange(3)
        if step == 0 and waiting:
            schedule.buffer.add(waiting[0], 0, waiting.pop(0).key)
        elif taken := schedule.take(0):
            jobs.append(taken)
            schedule.running[id(taken[0])] = taken[0]
            assert len(jobs) <= most
            assert max(Counter(flush.items[0].key for flush, _ in jobs).values()) == 1
        elif jobs:
            flush, search = jobs.pop(chance.randrange(len(jobs)))
            del schedule.running[id(flush)]
            failed = any(delivery.message for delivery in flush.items)
            again = failed and len(flush.items) > 1
            finished += [] if again else flush.items
            schedule.split(only(flush, lambda _, again=again: again), search, failed)
        elif waiting:
            schedule.buffer.add(waiting[0], 0, waiting.pop(0).key)
        else:
            raise AssertionError("nothing runs, and nothing can")
    assert sorted(finished, key=lambda d: d.key) == sorted(sent, key=lambda d: d.key)


@steady
@given(st.integers(2, 500), st.integers(1, 1000), st.data())
def test_a_few_crashes_leave_the_fatal_request_alone(size, count, data):
    fatal, left = data.draw(st.integers(0, count - 1)), set(range(count))
    for crashes in itertools.count(1):
        suspects = [Suspect(n, str(n), Crashes(crashes)) for n in left]
        batches = [flush.items for _, flush in narrow(suspects, Limits(size, 0), keep_order=False)]
        assert sorted(itertools.chain(*batches)) == sorted(left)
        assert max(map(len, batches)) <= size // 2
        for batch in itertools.takewhile(lambda batch: fatal not in batch, batches):
            left -= set(batch)
        if left == {fatal}:
            break
    assert crashes <= 6


def test_suspects_that_must_keep_their_order_do():
    suspects = [Suspect(n, str(-n), Crashes(n % 3 + 1), key=n % 2) for n in range(20)]
    order = [n for _, flush in narrow(suspects, Limits(8, 0), True) for n in members(flush)]
    assert sorted(order, key=lambda n: n % 2) == [*range(0, 20, 2), *range(1, 20, 2)]


def test_only_a_redelivered_trial_proves_a_crash_and_a_first_hand_back_counts_for_nothing():
    assert Crashes.read(None, 1, free=1) is None
    assert Crashes.read(None, 1, free=0) == Crashes.read(None, 2, free=1) == Crashes(1)
    assert Crashes.read([2, 1, 0], 30, free=1) == Crashes(32, 1)
    assert Crashes.read([2, 1, 1], 0, free=1) == Crashes(2, 1, on_trial=1)
    assert Crashes.read([2, 1, 1], 1, free=1) == Crashes(3, 2)
    assert Crashes.read("junk", 0, free=0) is None


def test_many_suspects_run_alone_without_waiting_for_trials():
    schedule, waits = Schedule(Limits(10, 1), Rules(trials=True)), []
    for n in range(100):
        delivery = Delivery("task", str(n), None, 0, crashes=Crashes(2))
        schedule.add_suspect(Suspect(delivery, delivery.id, delivery.crashes), 0)
    schedule.advance(1)
    while taken := schedule.take(1):
        waits.append(schedule.needs_trial(taken[0]))
    assert waits == [False] * 79 + [True]


def test_suspects_back_off_only_once_they_are_few():
    def waits(count):
        suspects = [Suspect(n, str(n), Crashes(held=9)) for n in range(count)]
        return {wait for wait, _ in narrow(suspects, Limits(50, 1), keep_order=False)}

    assert (waits(100), waits(2)) == ({0}, {30})


def test_suspects_of_many_crashes_get_a_trial_however_many_they_are():
    schedule = Schedule(Limits(10, 1), Rules(trials=True))
    for n in range(100):
        delivery = Delivery("task", str(n), None, 0, crashes=Crashes(8))
        schedule.add_suspect(Suspect(delivery, delivery.id, delivery.crashes), 0)
    schedule.advance(1)
    assert schedule.needs_trial(schedule.take(1)[0])


def test_a_batch_that_keeps_running_again_takes_turns_with_other_keys():
    schedule, keys = Schedule(Limits(1, 0), Rules(max_batches_per_key=1)), []
    for key in "aabc":
        schedule.buffer.add(Delivery("task", key, None, 0, key=key), 0, key)
    for _ in range(6):
        flush, search = schedule.take(0)
        keys.append(flush.items[0].key)
        if keys[-1] == "a":
            schedule.repeat(flush, search)
    assert ("".join(keys), len(schedule.buffer)) == ("abacaa", 1)
