"""Outcomes with ``now=True`` that are cut short, or given from an odd place."""

import asyncio
import contextlib
import threading
from unittest.mock import Mock

import pytest
from celery import Celery
from celery.canvas import Signature
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import OperationalError

from celery_batches import Batches, SimpleRequest
from celery_batches.run import lifespan
from celery_batches.run.batch import apply_batches_task


@pytest.fixture
def app():
    with Celery(broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        yield app
    lifespan.leave_all()


@pytest.mark.parametrize("error", [OperationalError, SoftTimeLimitExceeded])
@pytest.mark.parametrize("what", ["link", "chord", "errback", "failure"])
def test_what_an_early_outcome_left_undone_is_done_at_the_end(app, monkeypatch, what, error):
    @app.task(base=Batches, shared=False, acks_late=what != "failure")
    def task(requests):
        with contextlib.suppress(SoftTimeLimitExceeded):
            if what in ("errback", "failure"):
                requests[0].fail(KeyError(), now=True)
            else:
                requests[0].succeed(1, now=True)
        assert step.call_count == 1

    request = SimpleRequest(f"{what}-{error.__name__}", task.name)
    step = Mock(side_effect=[error(), None])
    owner, name, field = {
        "link": (Signature, "apply_async", "callbacks"),
        "chord": (app.backend, "on_chord_part_return", "chord"),
        "errback": (app.backend, "_call_task_errbacks", "errbacks"),
        "failure": (app.backend, "mark_as_failure", "errbacks"),
    }[what]
    monkeypatch.setattr(owner, name, step)
    request.request_dict[field] = [app.signature("next")]
    setattr(request, field, request.request_dict[field])
    apply_batches_task(task, ([request],))
    assert step.call_count == 2


def test_a_replaced_request_is_counted_in_its_chord_once(app, monkeypatch):
    @app.task(base=Batches, shared=False, ignore_result=True)
    def task(requests):
        requests[0].succeed(1, now=True)

    older, newest = (SimpleRequest(id, task.name, chord={"task": "next"}) for id in "ab")
    newest._replaced = [older]
    count = Mock(side_effect=[None, OperationalError(), None, None])
    monkeypatch.setattr(app.backend, "on_chord_part_return", count)
    apply_batches_task(task, ([newest],))
    assert [call.args[0].id for call in count.call_args_list] == ["a", "b", "b"]


def test_an_outcome_from_a_task_of_the_lifespan_is_not_stored_on_the_loop(app, monkeypatch):
    async def answer(queue):
        (await queue.get()).succeed(1, now=True)

    @contextlib.asynccontextmanager
    async def server():
        queue = asyncio.Queue()
        yield queue, asyncio.create_task(answer(queue))

    @app.task(base=Batches, shared=False, bind=True, lifespan=server)
    async def task(self, requests):
        queue, answering = self.lifespan_state
        queue.put_nowait(requests[0])
        await answering
        await asyncio.to_thread(stored.wait, 60)

    threads = []
    stored = threading.Event()

    def store(*_):
        threads.append(threading.get_ident())
        stored.set()

    monkeypatch.setattr(app.backend, "mark_as_done", store)
    apply_batches_task(task, ([SimpleRequest("id", task.name)],))
    assert threads == [threading.get_ident()]
