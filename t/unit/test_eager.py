"""``apply`` and ``task_always_eager``: a batch of one, beside what an ordinary task gets."""

import asyncio
import logging
from functools import partial

import pytest
from celery import Celery, Task, chain, chord, group, uuid
from celery.exceptions import Ignore, ImproperlyConfigured, MaxRetriesExceededError, Reject

from celery_batches import Batches, SimpleRequest


@pytest.fixture
def app(caplog):
    # Celery 5.2 cannot format the traceback of an ordinary task's failure from Python 3.11 on.
    caplog.set_level(logging.CRITICAL, "celery.app.trace")
    with Celery(broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        app.conf.task_always_eager = True
        yield app


@pytest.fixture
def batches(app):
    return partial(define, app, base=Batches)


def define(app, **options):
    """``@app.task``, for a lambda too."""

    def decorate(body):
        if body.__name__ == "<lambda>":
            body.__name__ = "body"
        return app.task(shared=False, **options)(body)

    return decorate


@pytest.fixture
def double(batches):
    @batches(name="double")
    def double(requests):
        for request in requests:
            request.succeed(request.args[0] * 2)

    return double


@pytest.fixture(params=[Task, Batches])
def either(request, app):
    """Define ``body(task, request)`` as an ordinary task, and then as a batch task."""

    def as_task(body, **options):
        def run(self, *args, **kwargs):
            return body(self, args[0][0] if request.param is Batches else self.request)

        return app.task(name="either", base=request.param, bind=True, shared=False, **options)(run)

    return as_task


def raising(error):
    def body(task, request):
        raise error

    return body


def test_apply_runs_a_batch_of_one_and_gives_the_return_value(app, batches):
    app.conf.task_always_eager = False
    task = batches()(lambda requests: requests)
    result = task.apply((1, 2), {"a": 3}, task_id="mine")
    [request] = result.get()
    assert (result.id, result.state, type(request)) == ("mine", "SUCCESS", SimpleRequest)
    assert (request.id, request.args, request.kwargs) == ("mine", (1, 2), {"a": 3})


def test_always_eager_runs_delay_at_once(double):
    assert double.delay(2).get() == 4
    assert [result.get() for result in double.delay_many([(1,), (2,)])] == [2, 4]


def test_an_outcome_wins_over_the_return_value(batches):
    assert batches()(lambda requests: requests[0].succeed(1) or 2).delay().get() == 1


def test_fail_gives_a_failure_that_get_raises(batches):
    result = batches()(lambda requests: requests[0].fail(KeyError("k"))).delay()
    assert result.state == "FAILURE"
    with pytest.raises(KeyError):
        result.get()


def test_reject_gives_rejected(batches):
    assert batches()(lambda requests: requests[0].reject()).delay().state == "REJECTED"


def test_an_outcome_stands_when_the_body_then_raises(batches):
    assert batches()(lambda requests: requests[0].succeed(1) or 1 / 0).delay().get() == 1


def test_a_second_outcome_is_an_error(batches):
    @batches()
    def task(requests):
        requests[0].succeed(1)
        with pytest.raises(RuntimeError, match="already has the outcome"):
            requests[0].fail(KeyError())

    assert task.delay().get() == 1


def test_the_request_has_its_id_headers_and_route(either):
    task = either(lambda task, r: (task.request.is_eager, r.id, r.headers, r.delivery_info))
    eager, id, headers, route = task.apply(task_id="a", headers={"x": 1}, priority=3).get()
    assert (eager, id, headers, route["priority"]) == (True, "a", {"x": 1}, 3)


def test_the_result_is_named_as_an_ordinary_one_is(app, double):
    plain = define(app, name="plain")(lambda: None)
    assert double.apply((1,))._cache.get("name") == (plain.apply()._cache.get("name") and "double")


def test_a_raise_gives_a_failure_with_its_traceback(either):
    result = either(raising(KeyError("k"))).delay()
    assert (result.state, type(result.result)) == ("FAILURE", KeyError)
    assert "raise error" in result.traceback


@pytest.mark.parametrize(("error", "state"), [(Ignore, "IGNORED"), (Reject, "REJECTED")])
def test_ignore_and_reject_are_not_propagated(either, error, state):
    assert either(raising(error)).apply(throw=True).state == state


def test_a_failure_propagates_by_setting_or_by_argument(app, either):
    task = either(raising(KeyError("k")))
    with pytest.raises(KeyError):
        task.apply(throw=True)
    app.conf.task_eager_propagates = True
    with pytest.raises(KeyError):
        task.delay()
    assert task.apply(throw=False).state == "FAILURE"


def test_fail_propagates_too(app, batches):
    app.conf.task_eager_propagates = True
    with pytest.raises(KeyError):
        batches()(lambda requests: requests[0].fail(KeyError())).delay()


def test_a_retry_runs_at_once_with_the_same_id_arguments_and_headers(either):
    runs = []

    def body(task, r):
        runs.append((r.retries, r.id, list(r.args), r.kwargs, r.headers))
        if r.retries < 2:
            raise task.retry(countdown=3600)
        return "done"

    assert either(body).apply((1,), {"a": 2}, task_id="t", headers={"x": 3}).get() == "done"
    assert runs == [(retries, "t", [1], {"a": 2}, {"x": 3}) for retries in range(3)]


def test_autoretry_ends_in_the_error_itself(either):
    runs = []

    def body(task, request):
        runs.append(request.retries)
        raise OSError("down")

    result = either(body, autoretry_for=(OSError,), max_retries=2, retry_backoff=True).delay()
    assert (result.state, type(result.result), runs) == ("FAILURE", OSError, [0, 1, 2])


def test_a_request_that_always_retries_runs_out(batches):
    result = batches(max_retries=1)(lambda requests: requests[0].retry()).delay()
    assert (result.state, type(result.result)) == ("FAILURE", MaxRetriesExceededError)


def test_a_link_gets_the_value_once_even_after_a_retry(app, either):
    def body(task, request):
        if not request.retries:
            raise task.retry()
        return 7

    got = []
    note = define(app, name="note")(lambda value: got.append(value))
    either(body).apply_async(link=note.s())
    assert got == [7]


def test_an_errback_gets_the_request_and_the_error(app, either):
    got = []

    @app.task(shared=False)
    def errback(request, exc, traceback):
        got.append((request.id, type(exc)))

    result = either(raising(KeyError())).apply_async(link_error=errback.s())
    assert got == [(result.id, KeyError)]


def test_a_batch_task_goes_anywhere_in_a_canvas(app, batches, double):
    plus_one = define(app, name="plus_one")(lambda n: n + 1)
    total = batches(name="total")(lambda requests: sum(requests[0].args[0]))
    assert chain(double.s(1), plus_one.s(), double.s(), double.s()).delay().get() == 12
    assert group(double.s(n) for n in range(3)).delay().get() == [0, 2, 4]
    assert chord([double.s(1), double.s(2)], total.s()).delay().get() == 6


def test_a_request_knows_the_task_that_sent_it(app, batches):
    child = batches(name="child")(lambda requests: requests[0].parent_id)
    parent = define(app, name="parent")(lambda: child.delay().result)
    assert parent.apply(task_id="p").get() == "p"


@pytest.mark.parametrize(
    ("store", "ignore", "state"),
    [(False, False, "PENDING"), (True, False, "SUCCESS"), (True, True, "PENDING")],
)
def test_a_result_is_stored_only_with_store_eager_result(app, either, store, ignore, state):
    app.conf.task_store_eager_result = store
    result = either(lambda task, request: 7, ignore_result=ignore).delay()
    stored = app.AsyncResult(result.id)
    assert (stored.state, stored.result) == (state, 7 if state == "SUCCESS" else None)


def test_a_failure_is_stored_with_store_eager_result(app, batches):
    app.conf.task_store_eager_result = True
    result = batches()(lambda requests: 1 / 0).delay()
    assert type(app.AsyncResult(result.id).result) is ZeroDivisionError


def test_a_result_that_the_body_stored_is_not_overwritten(app, batches):
    app.conf.task_store_eager_result = True

    @batches()
    def task(requests):
        app.backend.mark_as_done(requests[0].id, "by hand", request=requests[0])
        return "returned"

    id = uuid()
    assert task.apply(task_id=id).get() == "returned"
    assert app.AsyncResult(id).result == "by hand"


def test_an_async_body_is_awaited(batches):
    @batches()
    async def task(requests):
        return await asyncio.sleep(0, requests[0].args[0])

    assert task.delay(5).get() == 5


def test_an_async_body_may_call_another_eagerly_but_only_from_a_thread(batches):
    @batches(bind=True)
    async def task(self, requests):
        [depth] = requests[0].args
        await asyncio.sleep(0)
        assert "to_thread" in str(task.delay(0).result)
        below = depth and (await asyncio.to_thread(task.delay, depth - 1)).result
        assert self.request.id == requests[0].id
        return depth + below

    assert task.delay(2).get() == 3


def test_an_async_caller_can_run_an_async_body_which_keeps_its_loop(app, batches):
    app.conf.task_store_eager_result = True
    loops = []

    @batches()
    async def task(requests):
        loops.append(asyncio.get_running_loop())
        app.backend.mark_as_done(requests[0].id, "by hand")

    async def view():
        return [app.AsyncResult(task.delay().id).result for _ in range(2)]

    assert asyncio.run(view()) == ["by hand"] * 2
    assert loops[0] is loops[1]


def test_pydantic_is_refused_at_definition(batches):
    # Where pydantic is not installed, Celery refuses first.
    with pytest.raises(ImproperlyConfigured, match=r"cannot be used with Batches|install pydantic"):
        batches(pydantic=True, lazy=False)(lambda requests: None)


def test_pydantic_is_refused_on_a_class():
    with pytest.raises(ImproperlyConfigured, match="pydantic=True"):

        class Validated(Batches):
            pydantic = True
