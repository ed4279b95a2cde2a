"""What 0.11's users rely on without a worker process. tox runs this on 0.11 too."""

import os
import pickle
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.contrib.testing.worker import start_worker

import celery_batches
from celery_batches import Batches, SimpleRequest
from celery_batches.trace import apply_batches_task
from t.harness.process import wait_for

FIELDS = {
    "id": "id",
    "name": "total",
    "args": (1,),
    "kwargs": {"a": 2},
    "delivery_info": {"routing_key": "q"},
    "hostname": "host",
    "ignore_result": False,
    "reply_to": "me",
    "correlation_id": "c",
    "request_dict": {"retries": 0},
}


@pytest.fixture
def total():
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    app.conf.worker_hijack_root_logger = False

    @app.task(
        name="total", base=Batches, flush_every=2, flush_interval=0.1, lazy=False, shared=False
    )
    def total(requests):
        total.seen += [r.args[0] for r in requests]
        return sum(r.args[0] for r in requests)

    total.seen = []
    return total


def test_the_intended_package_is_under_test():
    assert hasattr(celery_batches, "LeaseMixin") == ("EXPECT_0_11" not in os.environ)


def test_a_request_is_built_by_position_or_keyword_and_pickles():
    for request in (SimpleRequest(*FIELDS.values()), SimpleRequest(**FIELDS)):
        copy = pickle.loads(pickle.dumps(request))
        assert {name: getattr(copy, name) for name in FIELDS} == FIELDS
        assert copy.chord is None


def test_the_defaults():
    assert all(hasattr(SimpleRequest, name) for name in FIELDS)
    assert (Batches.flush_every, Batches.flush_interval, Batches.typing) == (10, 30, False)


def test_run_takes_stand_ins(total):
    assert total.run([SimpleNamespace(args=[1]), SimpleNamespace(args=[2])]) == 3


def test_apply_batches_task_returns_what_the_body_does(total):
    assert apply_batches_task(total, ([SimpleRequest(**FIELDS)],), 0, None) == 1


def test_apply_runs_a_batch_of_one(total):
    assert total.apply((5,), {"any": "thing"}).get() == 5


def test_eager_mode_takes_any_arguments_and_goes_through_apply_async(total):
    total.app.conf.task_always_eager = True
    apply_async = total.apply_async
    total.apply_async = lambda args, kwargs: apply_async((args[0] + 1, *args), kwargs)
    assert total.delay(5, 6, seven=7).get() == 6


def test_an_embedded_worker_on_the_memory_transport(total):
    with start_worker(total.app, perform_ping_check=False):
        for n in range(3):
            total.delay(n)
        wait_for(lambda: total.seen == [0, 1, 2], "three requests")
