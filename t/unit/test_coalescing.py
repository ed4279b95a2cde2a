"""No request is dropped in favour of one that may be older."""

import pytest
from celery import Celery
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_batches import Batches
from celery_batches.core.buffer import Buffer, Limits
from celery_batches.core.flush import members, only
from celery_batches.core.versions import Version
from celery_batches.testing import fake_worker


@pytest.fixture
def app():
    with Celery(broker="redis://127.0.0.1:1", set_as_current=False) as app:
        yield app


def index_sync(app, fail_first=False, **options):
    seen = []

    def body(requests):
        seen.append([request.args[0] for request in requests])
        if fail_first and len(seen) == 1:
            raise ConnectionError
        for request in requests:
            request.succeed(request.args[0])

    options |= {"coalesce": lambda request: "doc", "max_batches_per_key": 1, "debounce": 1}
    options |= {"autoretry_for": (ConnectionError,), "default_retry_delay": 2}
    return app.task(base=Batches, shared=False, **options)(body), seen


@pytest.mark.parametrize("after", [1.5, 2.5, 3.5])
def test_a_retry_does_not_replace_the_version_that_was_sent_while_it_waited(app, after):
    task, seen = index_sync(app, fail_first=True)
    with fake_worker(task) as worker:
        task.delay(1)
        worker.advance(after)
        second = task.delay(2)
        worker.advance(30)
    assert second.get() == 2
    assert [2] in seen


def test_an_earlier_call_with_a_countdown_does_not_replace_a_later_one(app):
    task, seen = index_sync(app)
    with fake_worker(task) as worker:
        results = task.apply_async([1], countdown=0.5), task.delay(2)
        worker.advance(30)
    assert (seen, [result.get() for result in results]) == ([[2]], [2, 2])


def test_a_call_whose_eta_has_passed_runs_after_an_earlier_one(app):
    task, seen = index_sync(app)
    with fake_worker(task) as worker:
        task.delay(1)
        task.apply_async([2], countdown=-1)
        worker.advance(30)
    assert seen == [[1, 2]]


def test_jitter_does_not_bring_an_older_version_back_last(app):
    seen = []

    @app.task(
        base=Batches,
        coalesce=lambda request: "doc",
        flush_interval=0.001,
        autoretry_for=(ConnectionError,),
        retry_backoff=100,
    )
    def index(requests):
        if requests[0].retries < 3:
            raise ConnectionError
        seen.extend(request.args[0] for request in requests)

    for _ in range(20):
        with fake_worker(index) as worker:
            index.delay_many([(1,), (2,)])
            worker.advance(3000)
    assert seen == [1, 2] * 20


def test_a_replacement_goes_behind_a_version_from_another_queue():
    buffer = Buffer(Limits(1, 0))
    for position, lane in enumerate("aba"):
        buffer.add(position, 0, version=Version("doc", position, lane))
    assert [buffer.take(0).items for _ in range(2)] == [[1], [2]]


def test_calls_of_different_priorities_both_run(app):
    task, seen = index_sync(app)
    with fake_worker(task) as worker:
        task.apply_async([1], priority=9)
        task.apply_async([2], priority=0)
        worker.advance(30)
    assert seen == [[1, 2]]


def test_where_the_order_is_in_doubt_what_has_come_back_runs_first():
    buffer = Buffer(Limits(10, 0))
    buffer.add("new", 0, version=Version("doc", 1))
    buffer.add("handed back", 0, version=Version("doc", 2, has_come_back=True))
    buffer.add("retried", 0, version=Version("doc", 3, has_come_back=True, retries=1))
    assert buffer.take(0).items == ["retried", "handed back", "new"]


def test_what_has_come_back_costs_no_waiting_request_its_place():
    buffer = Buffer(Limits(2, 0))
    buffer.add("a1", 0, version=Version("a", 1))
    buffer.add("b", 0, version=Version("b", 2))
    buffer.add("c", 0, version=Version("c", 3))
    buffer.add("replayed a", 0, version=Version("a", 4, has_come_back=True))
    buffer.add("a2", 0, version=Version("a", 5))
    assert [buffer.take(0).items for _ in range(2)] == [["replayed a", "a2"], ["b", "c"]]


STEPS = ["send", "send", "fetch", "fetch", "fetch", "pass", "retry", "revoke", "hand back", "crash"]


def succeed(flush, chance, ran, revoked):
    """Run a batch, and return the versions that succeed by it."""
    late = chance.choice([None, None, *members(flush)])  # revoked as the batch begins
    revoked.update([late[:2]] if late else [])
    flush = only(flush, lambda message: message != late)
    for message in flush.items:
        ran.add(message[:2])
        for other in flush.replaced.get(message, ()):
            assert other[0] == message[0]
            assert other[1] < message[1]
    return [message[:2] for message in members(flush)]


@settings(derandomize=True, deadline=None, max_examples=1000)
@given(st.lists(st.sampled_from(STEPS), max_size=80), st.randoms(use_true_random=False))
def test_the_last_version_reaches_the_body_and_none_succeeds_by_an_older_one(steps, chance):
    """Two workers share a queue. A message is (document, version, retries, has come back)."""
    queue, sent, ran, done, revoked = [], [], set(), set(), set()
    buffers = [Buffer(Limits(3, 0)) for _ in range(2)]
    held, serials = [[], []], iter(range(10**6))

    def leave(worker, messages):
        for message in messages:
            held[worker].remove(message)
            buffers[worker].discard(message)

    def take_step(step, worker):
        buffer = buffers[worker]
        if step == "send":
            sent.append((chance.choice("ab"), len(sent)))
            queue.append((*sent[-1], 0, False))
        elif step == "fetch" and queue:
            message = document, _, retries, back = queue.pop(0)
            held[worker].append(message)
            buffer.add(message, 0, version=Version(document, next(serials), None, back, retries))
        elif step in ("hand back", "crash"):  # to the front, or after a lease to anywhere
            place = chance.randint(0, len(queue)) if step == "crash" else 0
            queue[place:place] = [(*message[:3], True) for message in held[worker]]
            leave(worker, list(held[worker]))
        elif step == "revoke" and held[worker]:
            message = chance.choice(held[worker])
            revoked.add(message[:2])
            leave(worker, [message])
        elif step in ("pass", "retry") and (flush := buffer.take(0)):
            leave(worker, members(flush))
            if step == "retry":
                queue.extend((*message[:2], message[2] + 1, True) for message in members(flush))
                return
            done.update(succeed(flush, chance, ran, revoked))

    for step in steps:
        take_step(step, chance.randrange(2))
    while queue or any(held):
        take_step(chance.choice(["fetch", "pass"]), chance.randrange(2))
    wanted = [each for each in sent if each not in revoked]
    assert done == set(wanted)
    assert set(dict(wanted).items()) <= ran
