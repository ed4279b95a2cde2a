"""``fake_worker`` and ``batch_task``. The broker's URL is one that nothing listens on."""

import dataclasses
from datetime import date, timedelta
from types import SimpleNamespace
from typing import Annotated

import pytest
from celery import Celery, chord
from celery.exceptions import ImproperlyConfigured, TimeoutError
from kombu.exceptions import EncodeError
from pydantic import BaseModel, Field, SecretStr, ValidationError
from typing_extensions import TypedDict

from celery_batches import Batches, InvalidPayload, SimpleRequest, batch_task
from celery_batches.testing import fake_worker, make_request, run_batch


class Event(BaseModel):
    day: date
    qty: int = Field(alias="Quantity")


class Renamed(BaseModel):
    a: int = Field(0, validation_alias="A")
    b: int = Field(0, serialization_alias="B")
    private: int = Field(0, exclude=True)


@dataclasses.dataclass
class Point:
    x: int


class Row(TypedDict):
    day: date


@pytest.fixture
def app():
    with Celery(
        broker="redis://127.0.0.1:1", backend="redis://127.0.0.1:1", set_as_current=False
    ) as app:
        yield app


def double(requests):
    for request in requests:
        request.succeed(
            2 * request.args[0] if isinstance(request.args[0], int) else request.args[0]
        )


def define(app, body=double, **options):
    return app.task(base=Batches, shared=False, **options)(body)


def numbers(worker):
    return [[request.args[0] for request in batch] for batch in worker.batches]


def test_a_batch_runs_at_its_size_or_when_the_clock_reaches_its_interval(app):
    task = define(app, flush_every=2, flush_interval=2)
    with fake_worker(task) as worker:
        results = task.delay_many([(1,), (2,)]) + [task.delay(3)]  # noqa: RUF005
        for _ in range(19):
            worker.advance(seconds=0.1)
        with pytest.raises(TimeoutError, match="PENDING"):
            results[2].get()
        worker.advance(seconds=0.1)
        assert (numbers(worker), worker.reasons) == ([[1, 2], [3]], ["size", "interval"])
    assert [result.get() for result in results] == [2, 4, 6]


def test_an_eta_a_retry_and_an_expiry_go_by_the_clock(app):
    def flaky(requests):
        for request in requests:
            request.succeed() if request.retries else request.retry(countdown=60)

    task = define(app, flaky, flush_interval=1)
    with fake_worker(task) as worker:
        late, stale = task.apply_async((1,), countdown=10), task.apply_async((2,), expires=0.5)
        worker.advance(10.9)
        assert (numbers(worker), stale.state) == ([], "REVOKED")
        worker.advance(61)
        assert late.state == "RETRY"
        worker.advance(0.1)
        assert (numbers(worker), late.state) == ([[1], [1]], "SUCCESS")


def test_a_broken_key_fails_its_request_which_is_a_dead_letter(app):
    task = define(
        app, flush_every=1, flush_key=lambda r: r.kwargs["tenant"], dead_letter_queue="dead"
    )
    with fake_worker(task) as worker:
        result = task.delay(1)
        ((request, error),) = worker.dead_letters
        assert (request.id, type(error), result.state) == (result.id, KeyError, "FAILURE")


def test_a_canvas_goes_through_its_tasks_and_other_calls_are_listed(app):
    task = define(app, flush_interval=1)
    with fake_worker(task) as worker:
        total = chord([task.s(1), task.s(2)], task.s(), app=app)()
        (task.s(5) | app.signature("notify")).delay()
        worker.advance(2)
        assert (total.get(), worker.other_calls) == ([2, 4], [("notify", [10], {})])


def test_nothing_is_left_for_the_next_test(app):
    app.conf.task_always_eager = True
    task = define(app)
    before = app.backend, task.backend, app.send_task, app.now
    with pytest.raises(KeyError), fake_worker(task):
        first = task.delay(1)
        raise KeyError
    assert (app.backend, task.backend, app.send_task, app.now) == before
    assert app.conf.task_always_eager
    with fake_worker(task) as worker:
        worker.advance(60)
        assert (worker.batches, task.AsyncResult(first.id).state) == ([], "PENDING")


@pytest.mark.parametrize(
    ("kind", "value", "sent"),
    [
        (Event, Event(day=date(2030, 1, 2), Quantity=3), {"day": "2030-01-02", "qty": 3}),
        (Renamed, Renamed(A=1, b=2), {"a": 1, "b": 2}),
        (Point, Point(1), {"x": 1}),
        (Row, {"day": date(2030, 1, 2)}, {"day": "2030-01-02"}),
        (Annotated[set[int], Field(min_length=1)], {1}, [1]),
    ],
)
def test_a_payload_is_sent_as_plain_json_and_arrives_as_its_type(app, kind, value, sent):
    seen = []

    @batch_task(app=app, shared=False, flush_interval=0, coalesce=lambda r: seen.append(r.payload))
    def ingest(requests: list[SimpleRequest[kind]]) -> None:
        for request in requests:
            seen.append(request.payload)
            request.succeed() if request.retries else request.retry(countdown=0)

    with fake_worker(ingest) as worker:
        for send in (
            ingest.delay,
            lambda v: ingest.s(v).delay(),
            lambda v: ingest.delay_many([(v,)]),
        ):
            send(value)
        ingest.delay(sent)
    assert (numbers(worker), seen) == ([[sent]] * 8, [value] * 16)
    assert run_batch(ingest, [make_request(value)])[0].state == "RETRY"
    assert ingest.apply((value,)).state == "SUCCESS"


def test_a_shared_bound_task_with_a_base_takes_a_payload(app):
    class Base(Batches):
        factor = 7

    @batch_task(bind=True, base=Base, name="t.unit.shared")
    def scale(self, requests: "list[SimpleRequest[Point]]") -> None:
        for request in requests:
            request.succeed([Point(request.payload.x * self.factor)])

    task = app.tasks["t.unit.shared"]
    good, bad = run_batch(task, [make_request({"x": "2"}), make_request({"y": 2})])
    assert (good.value, str(bad.value)) == ([{"x": 14}], "Invalid Point: x: Field required")


def test_a_validation_error_and_a_model_reach_the_caller_of_an_untyped_task(app):
    def check(requests):
        for request in requests:
            try:
                request.succeed(Event(**request.kwargs))
            except ValidationError as error:
                request.fail(error)

    task = define(app, check, flush_every=1)
    with fake_worker(task):
        assert task.delay(day="2030-01-02", Quantity=1).get() == {
            "day": "2030-01-02",
            "Quantity": 1,
        }
        with pytest.raises(InvalidPayload, match="day: Field required; Quantity: Input should be"):
            task.delay(Quantity="x").get()


def test_a_lock_that_would_never_be_released_is_refused(app):
    from celery_once import QueueOnce
    from celery_singleton import Singleton

    for other in Singleton, QueueOnce:
        for bases in (other, Batches), (Batches, other):
            with pytest.raises(ImproperlyConfigured, match="never release the lock"):
                app.task(base=type("Both", bases, {}), name=repr(bases), lazy=False, shared=False)(
                    double
                )


def test_a_secret_is_not_sent_masked(app):
    @batch_task(app=app, shared=False)
    def login(requests: list[SimpleRequest[dict[str, SecretStr]]]) -> None: ...

    with fake_worker(login), pytest.raises(EncodeError, match="masks a secret"):
        login.delay({"password": SecretStr("hunter2")})


def test_an_invalid_payload_counts_toward_its_batch_and_an_expired_call_does_not(app):
    @batch_task(app=app, shared=False, flush_every=3)
    def ingest(requests: list[SimpleRequest[int]]) -> None: ...

    with fake_worker(ingest) as worker:
        ingest.apply_async((0,), expires=-1)
        ingest.delay_many([(1,), ("x",), (2,)])
    assert numbers(worker) == [[1, 2]]


def test_a_requeued_request_returns_at_the_next_advance(app):
    def requeue(requests):
        requests[0].reject(requeue=True)

    task = define(app, requeue, flush_every=1, acks_late=True)
    with fake_worker(task) as worker:
        result = task.delay(1)
        worker.advance()
        with pytest.raises(NotImplementedError):
            result.revoke()
    assert [batch[0].redelivered for batch in worker.batches] == [False, True]


def test_djangos_eager_setting_is_set_aside_and_left_as_it_was(app):
    settings = SimpleNamespace(CELERY_TASK_ALWAYS_EAGER=True)
    app.config_from_object(settings, namespace="CELERY")
    task = define(app, flush_every=2)
    with fake_worker(task) as worker:
        task.delay(1), task.delay(2)
    assert (numbers(worker), app.conf.task_always_eager) == ([[1, 2]], True)
    settings.CELERY_TASK_ALWAYS_EAGER = False
    assert not app.conf.task_always_eager


def results_of(app, body):
    @batch_task(app=app, shared=False, flush_every=3, isolate_failures=True)
    def task(requests):
        return body(requests)

    with fake_worker(task) as worker:
        results = task.delay_many([(3,), (1,), (2,)])
    assert len(worker.batches) == 1
    return [result.result if result.successful() else str(result.result) for result in results]


def test_a_batch_task_that_returns_has_succeeded(app):
    def answers_one(requests):
        requests[1].succeed("mine")
        return {"rows": 3}

    assert results_of(app, answers_one) == [None, "mine", None]


@pytest.mark.parametrize("kind", [list, iter, "array"])
def test_a_list_that_a_batch_task_returns_gives_each_request_its_value(app, kind):
    kind = pytest.importorskip("numpy").array if kind == "array" else kind
    assert results_of(app, lambda requests: kind([2 * r.payload for r in requests])) == [6, 2, 4]


def test_a_list_of_another_length_is_an_error_that_names_both(app):
    assert (
        results_of(app, lambda requests: [1, 2])
        == ["The body returned 2 values for 3 requests"] * 3
    )


def test_values_are_not_guessed_for_a_list_that_the_body_has_reordered(app):
    def sorts(requests):
        values = [request.payload for request in requests]
        requests.sort(key=lambda request: request.payload)
        return values

    assert all("reordered its list" in error for error in results_of(app, sorts))


def test_an_outage_pauses_the_fake_worker_too(app):
    def down(requests):
        if worker.now() < over:
            raise OSError("down")

    task = batch_task(app=app, shared=False, flush_every=10)(down)
    with fake_worker(task) as worker:
        over = worker.now() + timedelta(seconds=20)
        results = task.delay_many((n,) for n in range(400))
        worker.advance(31)
    assert (len(worker.dead_letters), sum(result.successful() for result in results)) == (35, 365)
