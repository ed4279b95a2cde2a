"""Typed payloads on a worker, and the test kit beside one."""

import math

import pytest
from celery import Celery
from kombu.exceptions import EncodeError

from celery_batches import Batches
from celery_batches.testing import fake_worker
from t.harness.options import NEVER
from t.harness.process import wait_for


@pytest.mark.parametrize("keyed", [{}, {"keyed": {}}], ids=["in the pool", "for its key"])
def test_an_invalid_payload_fails_alone_before_the_body_and_names_its_fields(
    cluster, backend, keyed
):
    dead = f"dead-{cluster.queue[1:]}"
    good = {"tenant": "a", "qty": 1, "at": "2030-01-02T03:04:05"}
    first, bad, last = cluster.send("typed", [good, {**good, "qty": "secret"}, {**good, "qty": 3}])
    (empty,) = cluster.send("typed", [good], extra=1)
    size = 2 if keyed else 4  # one that has no key joins no batch
    options = {"flush_every": size, "flush_interval": NEVER, "dead_letter_queue": dead}
    worker = cluster.worker(module="t.integration.apps.typed", typed=options, **keyed)
    assert (first.get(timeout=30), last.get(timeout=30)["qty"]) == (good, 3)
    with pytest.raises(ValueError, match="Invalid Event: qty: Input should be a valid integer"):
        bad.get(timeout=30)
    with pytest.raises(ValueError, match="one positional argument"):
        empty.get(timeout=30)
    cluster.assert_nothing_left()
    worker.holds(0)
    assert (cluster.batches("start"), cluster.broker.depth(dead)) == ([[1, 3]], 2)
    assert "secret" not in worker.logs()


def test_a_retry_and_a_chain_pass_a_payload_on_unchanged_or_fail_it_alone(cluster, backend):
    app = cluster.app
    binary = {"__type__": "base64", "__value__": "/wA="}  # as kombu writes b"\xff\x00"
    upload = {"user_id": 7, "data": binary, "limits": {"most": math.inf}}
    prepare = app.signature("prepare", queue=cluster.queue)
    describe = app.signature("describe", queue=cluster.queue)
    good = (prepare.clone((upload,)) | describe.clone()).delay()
    secret = (prepare.clone(({**upload, "token": "hunter2"},)) | describe.clone()).delay()
    cluster.worker(module="t.integration.apps.typed", typed={"flush_interval": 0.2})
    assert good.get(timeout=30) == repr({**upload, "data": b"\xff\x00"})
    with pytest.raises(EncodeError, match="Upload would not arrive as it was sent: token"):
        secret.get(timeout=30)
    cluster.assert_nothing_left()


SEQUENCES = {
    "size and interval": ({"flush_every": 3, "flush_interval": 2}, [{}] * 7),
    "keys and weights": (
        {
            "flush_every": 3,
            "flush_interval": 2,
            "flush_key": True,
            "weigh": True,
            "flush_weight": 10,
        },
        [{"key": n % 2, "weight": n} for n in range(8)],
    ),
    "coalescing and debounce": (
        {"flush_every": 4, "flush_interval": NEVER, "coalesce": True, "debounce": 2},
        [{"doc": n % 3} for n in range(9)],
    ),
    "isolation and retries": (
        {"flush_every": 4, "flush_interval": 2, "isolate_failures": True, "max_retries": 1},
        [{}, {"do": "retry"}, {"do": "raise"}, {}],
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_the_fake_worker_makes_the_batches_that_a_real_one_does(cluster, backend, name):
    options, calls = SEQUENCES[name]
    calls = [{"do": "succeed", **kwargs} for kwargs in calls]
    real = [cluster.send("batch", [n], **kwargs)[0] for n, kwargs in enumerate(calls)]
    cluster.worker(batch=options)

    def body(requests):
        for request in requests:
            number, do = request.args[0], request.kwargs["do"]
            if do == "raise":
                raise ValueError(number)
            request.retry(ValueError(number), countdown=0) if do == "retry" else request.succeed()

    functions = {
        "flush_key": lambda request: request.kwargs["key"],
        "weigh": lambda request: request.kwargs["weight"],
        "coalesce": lambda request: request.kwargs["doc"],
    }
    options = {name: functions.get(name, value) for name, value in options.items()}
    task = Celery(set_as_current=False).task(base=Batches, shared=False, **options)(body)
    with fake_worker(task) as worker:
        fake = [task.delay(n, **kwargs) for n, kwargs in enumerate(calls)]
        worker.advance(10)
    wait_for(lambda: all(result.ready() for result in real), "the real worker")
    batches = [[request.args[0] for request in batch] for batch in worker.batches]
    assert sorted(batches) == sorted(cluster.batches("start"))
    assert [result.state for result in fake] == [result.state for result in real]
