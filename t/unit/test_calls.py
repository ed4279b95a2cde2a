"""``call`` and ``send`` with no broker."""

import asyncio

import pytest
from celery import Celery

from celery_batches import Batches, SimpleRequest, batch_task
from celery_batches.compat.confirms import confirming
from celery_batches.testing import fake_worker


@pytest.fixture
def invert():
    app = Celery(set_as_current=False, broker="memory://")

    @batch_task(app=app, shared=False, flush_every=3, flush_interval=60)
    async def invert(requests: list[SimpleRequest[int]]) -> list[float]:
        return [1 / request.payload for request in requests]

    return invert


def test_eager_calls_return_and_raise(invert):
    invert.app.conf.task_always_eager = True
    assert asyncio.run(invert.call(2, timeout=1)) == 0.5
    assert asyncio.run(invert.send(4)).get() == 0.25
    with pytest.raises(ZeroDivisionError):
        asyncio.run(invert.call(0))


def test_callers_share_batches_and_move_the_fake_clock_until_theirs_is_due(invert):
    async def main():
        return await asyncio.gather(*map(invert.call, (1, 2, 4, 5, 10)))

    with fake_worker(invert) as worker:
        began = worker.now()
        assert asyncio.run(main()) == [1, 0.5, 0.25, 0.2, 0.1]
        assert list(map(len, worker.batches)) == [3, 2]
        assert (worker.now() - began).total_seconds() == 60


def test_a_fake_call_times_out_on_the_fake_clock_and_is_then_not_run(invert):
    with fake_worker(invert) as worker:
        with pytest.raises(TimeoutError):
            asyncio.run(invert.call(1, timeout=59))
        sent = asyncio.run(invert.send(2))
        assert not sent.ready()
        worker.advance(60)
        assert ([r.payload for r in worker.batches[0]], sent.get()) == ([2], 0.5)
        worker.pause(invert)
        with pytest.raises(TimeoutError):  # Nothing would ever end this wait.
            asyncio.run(invert.call(1))


def test_a_users_own_call_and_send_stay_whatever_the_order_of_the_bases():
    class Mailer:
        call = "a setting"

        def send(self):
            return "mailed"

    for bases in (Mailer, Batches), (Batches, Mailer):
        task = type("Mail", bases, {})()
        assert (task.call, task.send()) == ("a setting", "mailed")


def test_a_call_to_another_app_goes_to_its_broker_while_one_app_confirms():
    first, second = (Celery(set_as_current=False, broker=f"memory://{host}") for host in "ab")

    @second.task(base=Batches, shared=False, queue="unread")
    def task(requests): ...

    with confirming(first):
        task.delay(1)
        with second.producer_or_acquire() as producer:
            assert producer.connection.hostname == "b"
