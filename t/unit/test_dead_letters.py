"""Dead letters under ``fake_worker``, and what a letter may say of an error."""

import uuid
from datetime import timedelta
from typing import Generic, TypeVar
from unittest import mock

import pytest
from celery import Celery
from kombu import Queue
from pydantic import BaseModel

from celery_batches import Batches, SimpleRequest, batch_task
from celery_batches.brokers.stored.amqp import AmqpQueue
from celery_batches.brokers.stored.base import FAILED_AT, in_order
from celery_batches.message import Parts
from celery_batches.testing import fake_worker


class Order(BaseModel):
    tenant: str
    cents: int


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as app:
        yield app


def test_letters_are_filtered_purged_and_rewritten_for_a_new_schema(app):
    saved = []

    @batch_task(app=app, flush_every=1, shared=False)
    def save(requests: list[SimpleRequest[Order]]):
        saved.extend(request.payload for request in requests)

    def upgrade(old):
        return Order(tenant=old["tenant"], cents=100 * old["euros"])

    with fake_worker(save) as worker:
        save.apply_async([{"tenant": "a", "euros": 1}], argsrepr="hidden")
        worker.advance(60)
        save.apply_async([{"tenant": "b", "euros": 2}])
        (recent,) = save.dead_letters(since=timedelta(seconds=30), error="cents")
        assert (recent.payload, recent.failed_at) == ({"tenant": "b", "euros": 2}, worker.now())
        with pytest.raises(KeyError):
            save.replay_dead_letters(transform=lambda old: old["typo"])
        with pytest.raises(TypeError, match="tenant"):
            save.purge_dead_letters(tenant="b")
        assert save.purge_dead_letters(id=[]) == 0
        assert save.purge_dead_letters(id=recent.id) == 1
        assert save.replay_dead_letters(transform=upgrade) == 1
        assert list(save.dead_letters()) == []
    assert saved == [Order(tenant="a", cents=100)]
    assert worker.batches[-1][0].argsrepr == "hidden"


def test_a_replayed_request_is_still_alone_after_a_retry(app):
    @batch_task(app=app, flush_every=1, max_retries=1, shared=False)
    def stubborn(requests):
        requests[0].retry(ValueError(), countdown=0)

    with fake_worker(stubborn) as worker:
        stubborn.delay(1)
        assert stubborn.replay_dead_letters(alone=True) == 1
    runs = [request for (request,) in worker.batches]
    assert [run.request_dict.get("x-batches-alone") for run in runs] == [None, None, True, True]
    assert "x-batches-alone" not in runs[-1].headers


@pytest.mark.parametrize("how", ["raised", "chained", "quoted"])
def test_neither_a_letter_nor_the_log_has_pydantics_inputs(app, caplog, how):
    @batch_task(app=app, flush_every=1, shared=False)
    def parse(requests):
        try:
            Order(tenant="a", cents=requests[0].payload)
        except ValueError as exc:
            if how == "raised":
                raise
            raise RuntimeError(f"no order: {exc if how == 'quoted' else ''}") from exc

    secret = "hunter2"
    with fake_worker(parse):
        parse.delay(secret)
        (letter,) = parse.dead_letters()
    assert "valid integer" in letter.traceback and "valid integer" in caplog.text
    assert secret not in letter.error + letter.traceback + caplog.text


T = TypeVar("T")


class Box(BaseModel, Generic[T]):
    content: T


@pytest.mark.parametrize("how", ["generic", "listed"])
def test_pydantics_inputs_are_left_out_in_their_other_forms(app, caplog, how):
    @batch_task(app=app, flush_every=1, shared=False)
    def parse(requests):
        try:
            Order(tenant="a", cents=Box[str](content=requests[0].payload))
        except ValueError as exc:
            raise ValueError(exc.errors() if how == "listed" else str(exc)) from None

    secret = "hunter2"
    with fake_worker(parse):
        parse.delay(secret)
        (letter,) = parse.dead_letters()
    assert "valid integer" in letter.error
    assert secret not in letter.error + letter.traceback + caplog.text


def test_a_letter_has_no_chained_error_that_the_log_has_not(app, caplog):
    @batch_task(app=app, flush_every=2, shared=False)
    def parse(requests):
        for request in requests:
            try:
                raise RuntimeError("bad row") from KeyError(request.payload)
            except RuntimeError as exc:
                request.fail(exc)

    words = "alpha", "hunter2"
    with fake_worker(parse):
        for word in words:
            parse.delay(word)
        stored = "".join(letter.traceback or "" for letter in parse.dead_letters())
    assert [w in stored for w in words] == [w in caplog.text for w in words] == [True, False]


def test_an_id_may_be_a_uuid(app):
    @batch_task(app=app, flush_every=1, shared=False)
    def broken(requests):
        raise ValueError

    with fake_worker(broken):
        ids = [uuid.UUID(broken.delay(n).id) for n in range(2)]
        assert broken.purge_dead_letters(id=ids[0]) == broken.purge_dead_letters(id=ids) == 1


ORDERED = {"base": Batches, "flush_every": 10, "flush_interval": 1, "max_batches_per_key": 1}


def test_a_request_that_is_replayed_alone_keeps_its_place_in_its_key(app):
    @app.task(**ORDERED, flush_key=lambda request: "k", max_outage=None, shared=False)
    def broken(requests):
        raise ValueError

    with fake_worker(broken) as worker:
        broken.delay(2)
        worker.advance(2)
        broken.delay(1)
        broken.replay_dead_letters(alone=True)
        broken.delay(3)
        worker.advance(2)
    assert [[each.payload for each in batch] for batch in worker.batches] == [[2], [1], [2], [3]]


def test_letters_go_back_in_the_order_of_arrival_and_not_of_failure(app):
    @app.task(**ORDERED, flush_key=lambda request: "k", isolate_failures=True, shared=False)
    def broken(requests):
        for request in requests:
            if request.payload == 3:
                request.fail(KeyError())
        if requests[0].payload == 1:
            raise ValueError

    with fake_worker(broken) as worker:
        for number in 1, 2, 3:
            broken.delay(number)
        worker.advance(2000)
        assert [each.payload for each in broken.dead_letters()] == [1, 3]
        broken.replay_dead_letters(limit=1)
        worker.advance(2000)
        assert [each.payload for each in broken.dead_letters()] == [1, 3]


def test_interrupted_looks_at_a_quorum_queue_keep_the_order_of_letters_with_one_time():
    """1.1 gave one time to a whole batch. The copies of what was read go behind the rest."""
    headers = {FAILED_AT: "2026-01-01T00:00:00+00:00", "x-delivery-count": 1}
    stored = [(n, Parts(dict(headers), {}, {}, None, None, b"")) for n in range(10)]

    def to_the_back(copies):
        stored.extend((n, stored[0][1]._replace(headers=c.headers)) for n, c in copies.items())
        del stored[: len(copies)]

    queue = AmqpQueue(None, Queue("dead"))
    with mock.patch.object(queue, "_remove", to_the_back):
        for read in 3, 4, 5:
            queue._give_back(stored[:read])
            assert [number for number, _ in in_order(stored)] == list(range(10))
