"""``celery_batches.testing``, used as a project's own tests would use it."""

import asyncio
import json
from collections import Counter

import pytest
from celery import Celery, current_task, shared_task, signals
from celery.exceptions import Ignore, ImproperlyConfigured, MaxRetriesExceededError, Reject
from kombu.exceptions import EncodeError

from celery_batches import Batches
from celery_batches.testing import make_request, run_batch


@pytest.fixture
def app():
    with Celery(broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def batches(app):
    """``@app.task``, which until the app is finalized gives a proxy, as in a user's module."""
    return lambda **options: app.task(base=Batches, shared=False, **options)


def numbered(count):
    return [make_request(n) for n in range(count)]


def never_run(requests):
    pytest.fail("the body ran")


def states(results):
    return [result.state for result in results]


def test_a_request_is_built_like_a_call_to_delay():
    first, second = make_request(1, "a", id=7), make_request()
    assert (first.args, first.kwargs, first.retries) == ([1, "a"], {"id": 7}, 0)
    assert first.id != second.id


def test_each_request_has_its_own_state_and_value(batches):
    error = ValueError("bad")

    @batches()
    def task(requests):
        requests[0].succeed(42)
        requests[1].fail(error)
        requests[2].retry(error)
        requests[3].reject()
        requests[4].reject(requeue=True)
        return "goes to signals only"

    requests = numbered(6)
    results = run_batch(task, iter(requests))
    assert states(results) == ["SUCCESS", "FAILURE", "RETRY", "REJECTED", "REJECTED", "PENDING"]
    assert [results[n].value for n in (0, 1, 2, 5)] == [42, error, error, None]
    assert [result.value.requeue for result in results[3:5]] == [False, True]
    assert [result.request for result in results] == requests


@pytest.mark.parametrize(
    ("error", "state"), [(KeyError(), "FAILURE"), (Ignore(), "IGNORED"), (Reject(), "REJECTED")]
)
def test_an_exception_decides_only_the_requests_without_an_outcome(batches, error, state):
    @batches()
    def task(requests):
        requests[0].succeed()
        raise error

    assert states(run_batch(task, numbered(3))) == ["SUCCESS", state, state]


def test_the_body_sees_requests_as_a_worker_would_give_them(batches):
    @batches(name="mine", bind=True)
    def task(self, requests):
        [r] = requests
        assert (type(requests), current_task.name) == (list, "mine")
        assert self.request.id not in (None, r.id)
        fields = [r.request_dict[key] for key in ("id", "task", "retries", "tenant")]
        r.succeed([r.name, r.retries, r.headers, *fields])

    request = make_request()
    request.retries, request.headers = 2, {"tenant": "acme"}
    [result] = run_batch(task, [request])
    assert result.value == ["mine", 2, {"tenant": "acme"}, request.id, "mine", 2, "acme"]


def test_the_requests_are_left_as_they_were(batches):
    @batches()
    def task(requests):
        request = requests.pop()
        request.succeed(request.args[0].pop() + request.kwargs["row"].pop("n"))

    requests = [make_request([1], row={"n": 2})]
    assert [run_batch(task, requests)[0].value for _ in range(2)] == [3, 3]


def test_nothing_is_stored_or_published(app, batches):
    @batches(bind=True)
    def task(self, requests):
        self.backend.mark_as_done(requests[0].id, "by hand", request=requests[0])
        self.update_state(requests[1].id, "PROGRESS")
        requests[1].succeed()
        requests[2].retry()
        raise ValueError

    requests, published = numbered(4), []
    for request in requests:
        request.callbacks = request.errbacks = [app.signature("next")]

    def note(sender, **_):
        published.append(sender)

    signals.before_task_publish.connect(note)
    try:
        results = run_batch(task, requests)
    finally:
        signals.before_task_publish.disconnect(note)
    assert states(results) == ["SUCCESS", "SUCCESS", "RETRY", "FAILURE"]
    assert results[0].value == "by hand"
    assert {app.AsyncResult(request.id).state for request in requests} == {"PENDING"}
    assert published == []


def test_a_value_that_cannot_be_stored_fails_only_its_request(batches):
    @batches()
    def task(requests):
        requests[0].succeed(object())
        requests[1].succeed(1)

    bad, good = run_batch(task, numbered(2))
    assert (bad.state, type(bad.value), good.state) == ("FAILURE", EncodeError, "SUCCESS")


def test_an_ignored_result_may_be_any_value(batches):
    @batches(ignore_result=True)
    def task(requests):
        requests[0].succeed(json)

    [result] = run_batch(task, numbered(1))
    assert (result.state, result.value) == ("SUCCESS", json)


def test_hooks_fire_once_for_the_batch(batches):
    calls = []
    names = ("before_start", "on_success", "on_failure", "after_return")

    @batches(**{name: lambda *_, name=name: calls.append(name) for name in names})
    def task(requests):
        pass

    run_batch(task, numbered(5))
    assert calls == ["before_start", "on_success", "after_return"]


def test_isolation_ends_500_rows_as_495_successes_and_5_failures(batches):
    bad, sizes = {3, 4, 250, 377, 499}, []

    @batches(isolate_failures=True)
    def task(requests):
        sizes.append(len(requests))
        if found := bad & {r.args[0] for r in requests}:
            raise ValueError(*found)
        for request in requests:
            request.succeed()

    results = run_batch(task, numbered(500))
    assert Counter(states(results)) == {"SUCCESS": 495, "FAILURE": 5}
    assert [r.value.args for r in results if r.state == "FAILURE"] == [(n,) for n in sorted(bad)]
    assert sizes[0] == 500
    assert len(sizes) <= 1 + 2 * 9 * len(bad)


def test_isolation_reaches_a_shared_task():
    @shared_task(base=Batches, isolate_failures=True)
    def kit_shared(requests):
        for request, value in [(r, 1 / r.args[0]) for r in requests]:
            request.succeed(value)

    assert states(run_batch(kit_shared, numbered(2))) == ["FAILURE", "SUCCESS"]


def test_isolation_does_not_run_a_decided_request_again(batches):
    seen = []

    @batches(isolate_failures=True)
    def task(requests):
        for request in requests:
            seen.append(request.args[0])
            request.succeed(1 / (request.args[0] - 2))

    assert states(run_batch(task, numbered(4))) == ["SUCCESS", "SUCCESS", "FAILURE", "SUCCESS"]
    assert seen == [0, 1, 2, 2, 3]


def test_isolation_gives_up_when_everything_fails(batches):
    runs = []

    @batches(isolate_failures=True)
    def task(requests):
        runs.append(requests)
        raise OSError("outage")

    assert set(states(run_batch(task, numbered(500)))) == {"FAILURE"}
    assert len(runs) < 100


def test_an_error_in_autoretry_for_retries_instead_of_splitting(batches):
    runs = []

    @batches(isolate_failures=True, autoretry_for=(OSError,))
    def task(requests):
        runs.append(requests)
        raise OSError

    assert states(run_batch(task, numbered(4))) == ["RETRY"] * 4
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("how", "error"),
    [("request", MaxRetriesExceededError), ("self", KeyError), ("autoretry", OSError)],
)
def test_each_request_counts_its_own_retries(batches, how, error):
    @batches(bind=True, max_retries=2, autoretry_for=(OSError,))
    def task(self, requests):
        if how == "self":
            raise self.retry(exc=KeyError())
        if how == "autoretry":
            raise OSError
        for request in requests:
            request.retry()

    requests = numbered(3)
    for retries, request in enumerate(requests):
        request.retries = retries
    results = run_batch(task, requests)
    assert states(results) == ["RETRY", "RETRY", "FAILURE"]
    assert type(results[2].value) is error


def test_async_bodies_share_one_loop(batches):
    loops = []

    @batches(isolate_failures=True)
    async def task(requests):
        loops.append(asyncio.get_running_loop())
        values = await asyncio.gather(*(asyncio.sleep(0, 1 / r.args[0]) for r in requests[:1]))
        for request in requests:
            request.succeed(values[0])

    assert states(run_batch(task, numbered(2))) == ["FAILURE", "SUCCESS"]
    assert loops == [loops[0]] * 3


def test_an_async_body_can_be_run_from_an_async_test(batches):
    @batches(bind=True)
    async def task(self, requests):
        await asyncio.sleep(0)
        requests[0].succeed(current_task.name)
        raise self.retry()

    async def test():
        return run_batch(task, numbered(2))

    first, second = asyncio.run(test())
    assert (first.value, second.state) == (task.name, "RETRY")


def test_no_requests_is_no_run(batches):
    assert run_batch(batches()(never_run), []) == []


def test_a_bad_option_is_refused_as_by_a_worker(batches):
    with pytest.raises(ImproperlyConfigured, match="flush_every"):
        run_batch(batches(flush_every=0)(never_run), numbered(1))


def test_an_ordinary_task_is_refused(app):
    with pytest.raises(TypeError, match="not a Batches task"):
        run_batch(app.task(shared=False)(never_run), numbered(1))


def test_an_error_in_dont_autoretry_for_fails_and_a_batch_joins_no_chord(batches):
    @batches(bind=True, autoretry_for=(Exception,), dont_autoretry_for=(ValueError,))
    def task(self, requests):
        self.add_to_chord(self.s())

    (result,) = run_batch(task, numbered(1))
    assert (result.state, "not member of any chord" in str(result.value)) == ("FAILURE", True)
