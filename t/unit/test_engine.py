import math
from dataclasses import replace

import pytest

from celery_batches.core import redelivery
from celery_batches.core.buffer import Limits
from celery_batches.core.clock import ManualClock
from celery_batches.core.crashes import Crashes
from celery_batches.core.engine import Claim, Engine, Place, RunAlone
from celery_batches.core.policy import Outcome, Status
from celery_batches.core.registry import BrokerAction, Delivery, State
from celery_batches.core.schedule import Rules
from celery_batches.core.settlement import Outbox
from celery_batches.core.task_queue import Config, TaskQueue
from celery_batches.core.waits import name_of
from celery_batches.run import batch

SUCCEEDED = Outcome(Status.SUCCEEDED)
FAILED = Outcome(Status.FAILED, "It raised")
PAIRS = Config(Limits(size=2, interval=10, room=2))


def engine_with(*tasks, config=PAIRS, **options):
    engine = Engine(ManualClock(wall=1e9), lambda delivery: delivery.id, **options)
    for task in tasks:
        engine.configure(task, config)
    assert engine.look() == []
    return engine


def receive(engine, task, id, **fields):
    delivery = Delivery(task, id, None, engine.clock.now, claimed=True, **fields)
    engine.registry.add(delivery)
    engine.place(delivery, Place())
    return delivery


def start(engine):
    """Begin the one batch that is due."""
    (claim,) = engine.look()
    run = engine.take(claim.queue)
    assert engine.submit(claim.queue, run)
    engine.start(run.deliveries)
    return claim.queue, run


def test_a_part_filled_batch_is_due_at_the_time_that_next_look_names():
    engine = engine_with("a")
    assert engine.next_look() == math.inf
    receive(engine, "a", "1")
    assert engine.look() == []
    assert engine.next_look() == 10
    engine.clock.now = 10
    assert engine.look() == [Claim(engine.queues["a"])]


def test_a_batch_is_formed_only_when_it_has_a_slot():
    engine = engine_with("a")
    first = receive(engine, "a", "1")
    engine.clock.now = 10
    (claim,) = engine.look()
    second = receive(engine, "a", "2")
    assert engine.look() == []
    assert engine.take(claim.queue).flush.items == [first, second]


def queues_looked_at(monkeypatch, tasks):
    """Count each use of any task's queue, or of its figures, while ten messages go through."""
    engine = engine_with(*map(str, range(tasks)), buffer_bytes=1000)
    used = []

    def spy(queue, name):
        used.append(queue)
        return object.__getattribute__(queue, name)

    class Figures(dict):
        def __getitem__(self, task):
            used.append(task)
            return super().__getitem__(task)

    engine.registry.ready_bytes = Figures(engine.registry.ready_bytes)
    with monkeypatch.context() as patch:
        patch.setattr(TaskQueue, "__getattribute__", spy, raising=False)
        for number in range(5):
            receive(engine, "0", f"{number}a", size=1)
            assert engine.look() == []
            receive(engine, "0", f"{number}b", size=1)
            engine.end(*start(engine), [SUCCEEDED] * 2)
    assert len(engine.settlement.owed[BrokerAction.ACK]) == 10
    return len(used)


def test_the_work_for_a_message_does_not_grow_with_the_number_of_tasks(monkeypatch):
    assert 0 < queues_looked_at(monkeypatch, 1) == queues_looked_at(monkeypatch, 200)


@pytest.mark.parametrize("other", ["a", "b"])
def test_a_refused_outbox_holds_up_no_ack(other):
    engine = engine_with("a", "b")
    settlement = engine.settlement
    outbox = Outbox("a", letters=True)
    bad = receive(engine, "a", "bad")
    good = receive(engine, "a", "good")
    engine.end(*start(engine), [FAILED, SUCCEEDED])
    settlement.put_back(outbox, settlement.to_publish.pop(outbox))

    later = [receive(engine, other, id) for id in "12"]
    engine.end(*start(engine), [SUCCEEDED] * 2)
    assert settlement.owed.pop(BrokerAction.ACK) == [good, *later]
    assert (bad.state, bad.claimed) == (State.PUBLISHING, True)

    settlement.published(outbox, settlement.to_publish.pop(outbox))
    assert settlement.owed == {BrokerAction.ACK: [bad]}
    assert not engine.registry


def test_letters_that_wait_take_none_of_a_tasks_budget():
    engine = engine_with("a")
    engine.budget.queues["celery"].add("a")
    room = engine.budget.room("celery")
    for id in "12":
        receive(engine, "a", id)
    engine.end(*start(engine), [FAILED] * 2)
    assert engine.budget.unacked() == 2
    assert engine.budget.room("celery") == room


def test_a_run_that_outlives_its_connection_acks_nothing_on_the_next():
    engine = engine_with("a")
    for id in "12":
        receive(engine, "a", id)
    queue, run = start(engine)
    engine.disconnect()
    engine.end(queue, run, [SUCCEEDED] * 2)
    assert not engine.settlement.owed
    assert all(engine.history.is_complete(engine.history.look_up(d, {})) for d in run.deliveries)


def test_no_batch_begins_beside_a_copy_that_is_on_trial():
    """Where the broker keeps no notes, that copy would be blamed if the batch killed the worker."""
    engine = engine_with("a", config=replace(PAIRS, rules=Rules(max_crashes=3)))
    on_trial = receive(engine, "a", "suspect", crashes=Crashes(held=3, alone=2, on_trial=1))
    for id in "12":
        receive(engine, "a", id)
    (command,) = engine.look()
    assert isinstance(command, RunAlone)
    assert command.run.flush.items == [on_trial]


def test_a_far_eta_leaves_no_timer_behind_at_each_flush():
    engine = engine_with("a")
    receive(engine, "a", "far", eta=1e6)
    for number in range(100):
        receive(engine, "a", str(number))
        engine.look()
        engine.clock.now += 10
        queue, run = start(engine)
        engine.end(queue, run, [SUCCEEDED])
        engine.look()
    assert len(engine._timers) <= 5


def test_a_request_whose_ack_is_refused_until_its_lease_ends_does_not_run_again():
    engine = engine_with("a")
    first = [receive(engine, "a", id, lease=3, lease_ends=3) for id in "xy"]
    queue, run = start(engine)
    engine.end(queue, run, [SUCCEEDED] * 2)
    settlement = engine.settlement
    settlement.put_back(BrokerAction.ACK, settlement.owed.pop(BrokerAction.ACK))
    again = Delivery("a", "x", None, 4, claimed=True, crashes=Crashes())
    engine.registry.add(again)
    redelivery.sort_out(engine, queue, {again: 1}, {})
    assert settlement.owed == {BrokerAction.ACK: [*first, again]}


def test_a_run_that_dies_marks_a_terminated_request_as_one_that_recording_skips():
    engine = engine_with("a")
    terminated, _ = [receive(engine, "a", id) for id in "xy"]
    queue, run = start(engine)
    engine.withdraw(run, {terminated}, Outcome(Status.TERMINATED))
    wanted = engine.died(queue, run, Status.TIMED_OUT, TimeoutError())
    assert [outcome is batch.WITHDRAWN for outcome in wanted] == [True, False]


IN_ORDER = Rules(max_batches_per_key=1, keep_order=True, max_crashes=3, is_partitioned=True)


def test_a_flush_at_a_shutdown_does_not_overtake_a_run_that_has_lost_its_process():
    engine = engine_with("a", config=replace(PAIRS, rules=IN_ORDER))
    deliveries = [receive(engine, "a", id) for id in "1234"]
    queue, run = start(engine)
    engine.flush_only([queue])
    engine.abort(queue, run)
    assert engine.look() == []
    assert engine.not_to_run() == deliveries


def test_in_a_partition_a_suspect_does_not_overtake_an_earlier_request():
    engine = engine_with("a", config=replace(PAIRS, rules=IN_ORDER))
    earlier = receive(engine, "a", "1", crashes=Crashes())
    receive(engine, "a", "2", crashes=Crashes(held=1))
    engine.clock.now = 10
    assert start(engine)[1].deliveries[0] is earlier


def test_a_pause_by_hand_holds_a_suspect_that_has_only_just_come():
    engine = engine_with("a")
    suspect = Delivery("a", "1", None, 0, claimed=True, crashes=Crashes(held=1))
    engine.registry.add(suspect)
    engine.place(suspect, Place("key"))
    engine.queues["a"].waits.pause(name_of("key"))
    engine.clock.now = 10
    assert engine.look() == []
