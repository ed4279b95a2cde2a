"""Order by key, isolation, outages and the narrowing of crashes, with no broker."""

import itertools
import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_batches.core.buffer import Limits
from celery_batches.core.crashes import Crashes, Suspect, narrow
from celery_batches.core.flush import members
from celery_batches.core.outage import Health
from celery_batches.core.registry import Delivery, State
from celery_batches.core.schedule import Rules, Schedule

steady = settings(derandomize=True, deadline=None, max_examples=300)
CALLS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9).map(lambda n: n == 9)))


class Worker:
    """Drives a schedule. A run takes 10 ms, and fails if ``fails(requests, time)`` says so."""

    def __init__(self, rules, fails, size=10, slots=1):
        self.schedule = Schedule(Limits(size, 0.1), rules)
        self.fails, self.slots, self.now = fails, slots, 0.0
        self.runs, self.done, self.failed = [], [], []

    def send(self, keys):
        sent = [Delivery("t", str(n), n, self.now, key=key) for n, key in enumerate(keys)]
        for delivery in sent:
            self.schedule.buffer.add(delivery, self.now, delivery.key)
        return sent

    def work(self, until=1e6):
        schedule = self.schedule
        while (due := min(schedule.next_flush(), schedule.next_event())) < until:
            self.now = max(self.now, due)
            schedule.advance(self.now)
            runs = list(filter(None, (schedule.take(self.now) for _ in range(self.slots))))
            assert runs or min(schedule.next_flush(), schedule.next_event()) > self.now, "it spins"
            if runs:
                most = max(Counter(run.key for run in runs).values())
                assert most <= schedule.rules.max_batches_per_key
            self.now += 0.01
            for run in runs:
                self.end(run)
        self.now = max(self.now, until)

    def end(self, run):
        items, fails = run.flush.items, self.fails(run.flush.items, self.now)
        self.runs.append((self.now, items))
        again = items if fails and any(self.schedule.leaves_failures_open(run)) else []
        ended = [] if again else items
        (self.failed if fails else self.done).extend(ended)
        bad = self.schedule.end(
            run, self.now, Health.FAILED if fails else Health.PASSED, set(again)
        )
        self.failed += bad
        for delivery in *ended, *bad:
            assert delivery.state is not State.DONE, "it has ended twice"
            delivery.state = State.DONE


def isolating(ordered=False, max_outage=900):
    per_key = 1 if ordered else math.inf
    return Rules(math.inf, per_key, ordered, isolate_failures=True, max_outage=max_outage)


@steady
@given(CALLS, st.integers(1, 4), st.booleans(), st.sampled_from([None, 900]))
def test_exactly_the_bad_requests_fail_and_a_key_keeps_its_order(calls, slots, ordered, most):
    worker = Worker(
        isolating(ordered, most), lambda items, _: any(calls[d.message][1] for d in items), 4, slots
    )
    sent = worker.send(key for key, _ in calls)
    worker.work()
    assert set(worker.failed) == {d for d in sent if calls[d.message][1]}
    good = [d for d in sent if not calls[d.message][1]]
    assert set(worker.done) == set(good)
    if ordered:
        assert sorted(worker.done, key=lambda d: d.key) == sorted(good, key=lambda d: d.key)


@steady
@given(st.integers(1, 400), st.integers(1, 30), st.integers(1, 4), st.integers(0, 9), st.booleans())
def test_with_isolation_an_outage_fails_nothing(count, keys, slots, start, ordered):
    worker = Worker(isolating(ordered), lambda _, now: start / 100 <= now < 20.5, slots=slots)
    sent = worker.send(n % keys for n in range(count))
    worker.work(until=51)
    assert (worker.failed, set(worker.done)) == ([], set(sent))
    if ordered:
        assert sorted(worker.done, key=lambda d: d.key) == sorted(sent, key=lambda d: d.key)


def test_without_isolation_an_outage_costs_three_batches_and_a_probe_after_each_pause():
    worker = Worker(Rules(max_outage=900), lambda _, now: now < 100)
    worker.send([None] * 4000)
    worker.work()
    probes = [round(at) for at, items in worker.runs if len(items) == 1]
    assert probes[:9] == [0, 1, 3, 7, 15, 31, 61, 91, 121]
    assert (len(worker.failed), len(worker.done)) == (38, 3962)
    assert [len(items) for _, items in worker.runs[13:]] == [10] * 396


def test_an_outage_of_many_keys_costs_no_more_than_that_of_one():
    worker = Worker(Rules(max_outage=900), lambda _, now: now < 100)
    worker.send(n % 400 for n in range(4000))
    worker.work()
    assert (len(worker.failed), len(worker.done)) == (38, 3962)


def test_keys_that_are_down_for_good_hold_up_no_other():
    worker = Worker(Rules(max_outage=900), lambda items, _: items[0].key != "well")
    worker.send("abcd" * 200)
    worker.work(until=200)
    assert len(worker.failed) < 4 * 45
    sent = worker.send(["well"] * 100)
    worker.work(until=201)
    assert worker.done == sent


def tenants(rules):
    """The keys that are numbers are down."""
    return Worker(rules, lambda items, _: isinstance(items[0].key, int))


PAUSING = pytest.mark.parametrize(
    "rules", [Rules(max_outage=900), Rules(math.inf, 1, True, max_outage=900), isolating()]
)


@PAUSING
@pytest.mark.parametrize("down", [3, 4, 10, 200])
@pytest.mark.parametrize("after", [1, 5, 70])
def test_a_key_that_has_passed_waits_for_none_that_never_has(rules, down, after):
    worker = tenants(rules)
    worker.send(["well"])
    worker.work(until=1)
    worker.send([*range(down)] * 5)
    worker.work(until=1 + after)
    sent = worker.send(["well"] * 10)
    worker.work(until=worker.now + 0.1)
    assert worker.done[1:] == sent


@pytest.mark.parametrize("down", [3, 4, 10, 1000])
@pytest.mark.parametrize("have_passed", [False, True])
def test_keys_that_go_down_together_do_not_hold_up_those_behind_them(down, have_passed):
    worker = Worker(Rules(max_outage=900), lambda items, now: now > 20 and items[0].key < down)
    worker.send(range(down + 10) if have_passed else ())
    worker.work(until=20)
    sent = worker.send(range(down + 10))
    worker.work(until=21)
    assert set(sent[down:]) <= set(worker.done)


def test_healthy_keys_are_found_between_those_that_are_down():
    worker = tenants(Rules(max_outage=900))
    worker.send([*range(50), *map(str, range(50)), *range(50, 100)])
    worker.work(until=5)
    assert len(worker.done) == 50


def test_no_key_waits_for_the_probe_of_one_that_was_failing_already():
    worker = tenants(Rules(max_outage=900))
    worker.send([0, 1, 2] * 100)
    worker.work(until=10)
    hanging = worker.schedule.take(100)
    worker.now = 100
    sent = worker.send(["well"] * 10)
    worker.work(until=101)
    assert (hanging.probe, worker.done) == (True, sent)


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize(("keys", "proven"), [(1000, 0), (1000, 500), (1000, 1000), (4000, 100)])
def test_an_outage_costs_little_whichever_keys_have_passed_before(keys, proven, slots):
    worker = Worker(Rules(max_outage=900), lambda _, now: 20 < now < 120, slots=slots)
    worker.send(range(keys - proven, keys))
    worker.work(until=20)
    worker.send(n % keys for n in range(4000))
    worker.work(until=200)
    assert len(worker.failed) + len(worker.done) == 4000 + proven
    assert len(worker.failed) <= 2 * (slots + 2) * 4000 // keys + 9


def test_a_key_that_is_failing_has_one_probe_at_a_time():
    worker = tenants(Rules(max_outage=900))
    worker.send([0, 1, 2] * 100)
    for _ in range(3):
        worker.end(worker.schedule.take(0))
    probes = filter(None, [worker.schedule.take(1) for _ in range(8)])
    assert sorted(run.key for run in probes) == [0, 1, 2]


def test_if_the_probe_passes_there_is_no_pause():
    worker = Worker(Rules(max_outage=900), lambda items, _: items[0].message < 30)
    worker.send([None] * 60)
    worker.work(until=0.1)
    assert [len(items) for _, items in worker.runs] == [10, 10, 10, 1, 9, 10, 10]


def test_with_no_max_outage_nothing_is_paused():
    worker = Worker(Rules(), lambda *_: True)
    worker.send([None] * 100)
    worker.work(until=1)
    assert len(worker.failed) == 100


def test_what_is_kept_fails_after_max_outage_and_pauses_nothing_meanwhile():
    worker = Worker(isolating(max_outage=100), lambda items, _: items[0].key == "bad")
    worker.send(["bad"])
    worker.work(until=100)
    assert (worker.failed, bool(worker.schedule.outages), len(worker.runs)) == ([], False, 8)
    worker.work(until=101)
    assert len(worker.failed) == 1


def test_a_paused_key_takes_no_room_from_the_others():
    worker = Worker(Rules(max_outage=900), lambda *_: True)
    worker.schedule.buffer.set_limits(Limits(10, 0.1, room=80))
    worker.send("a" * 1034)
    worker.work(until=10)
    held = 1034 - len(worker.failed)
    assert worker.schedule.share(1, most_paused=5000).limit == held + 20
    assert worker.schedule.share(1, most_paused=0).limit == 20


@steady
@given(st.integers(2, 5000), st.data())
def test_a_few_crashes_leave_the_fatal_request_alone(size, data):
    fatal, batch = data.draw(st.integers(0, size - 1)), range(size)
    for crashes in itertools.count(1):
        suspects = [Suspect(n, Crashes(crashes)) for n in batch]
        batches = [flush.items for flush in narrow(suspects, Limits(size, 0), keep_order=False)]
        assert sorted(itertools.chain(*batches)) == sorted(batch)
        batch = next(each for each in batches if fatal in each)
        if batch == [fatal]:
            break
    assert crashes <= 4


def test_suspects_that_must_keep_their_order_do():
    suspects = [Suspect(n, Crashes(n % 3 + 1), key=n % 2) for n in range(20)]
    order = [n for flush in narrow(suspects, Limits(8, 0), True) for n in members(flush)]
    assert sorted(order, key=lambda n: n % 2) == [*range(0, 20, 2), *range(1, 20, 2)]


def test_only_a_last_chance_can_bring_a_request_to_max_crashes():
    assert Crashes(3, 2).after_crash(alone=True, short_of=3) == Crashes(4, 2)
    assert Crashes(3, 2).after_crash(alone=True) == Crashes(4, 3)
    assert Crashes.estimated(50, 500, max_crashes=3) == Crashes(50, 2)
    assert Crashes.estimated(0, 1, max_crashes=1).is_last_chance(1) is False
    assert Crashes.from_header([3, 2, 1], redeliveries=0) == Crashes(3, 2, on_trial=1)
    assert Crashes.from_header([3, 2, 1], redeliveries=1) == Crashes(4, 3)
    assert Crashes.from_header([3, 2, 0], redeliveries=1) == Crashes(3, 2)
    assert Crashes.from_header("junk", redeliveries=1) == Crashes()


def test_a_last_chance_is_never_given_an_ordinary_slot():
    schedule = Schedule(Limits(10, 0), Rules(max_crashes=3))
    deliveries = [Delivery("t", str(n), None, 0, crashes=Crashes(3, n)) for n in (2, 0)]
    for delivery in deliveries:
        schedule.add_suspect(Suspect(delivery, delivery.crashes), 0)
    schedule.advance(1)
    assert (schedule.take(1).flush.items, schedule.take(1)) == (deliveries[1:], None)
    assert schedule.last_chance(1).flush.items == deliveries[:1]


def test_a_batch_that_keeps_running_again_takes_turns_with_other_keys():
    schedule, keys = Schedule(Limits(1, 0), Rules(max_batches_per_key=1, keep_order=True)), []
    for key in "aabc":
        schedule.buffer.add(Delivery("task", key, None, 0, key=key), 0, key)
    for _ in range(6):
        run = schedule.take(0)
        keys.append(run.key)
        schedule.end(run, 0)
        if run.key == "a":
            schedule.repeat(run, run.flush.items)
    assert ("".join(keys), len(schedule.buffer)) == ("abacaa", 1)
