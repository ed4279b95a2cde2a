"""The process's event loop, and lifespans."""

import asyncio
import contextlib
import contextvars
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from celery import Celery, current_task
from celery.exceptions import ImproperlyConfigured
from celery.utils.threads import get_ident

from celery_batches import Batches
from celery_batches.run import aio, lifespan
from celery_batches.testing import fake_worker, make_request, run_batch


@pytest.fixture
def app():
    with Celery(broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        yield app
    lifespan.leave_all()


@pytest.fixture
def batches(app):
    return partial(app.task, base=Batches, shared=False, bind=True, flush_every=1)


def read_state(self, requests):
    return self.lifespan_state


async def running_loop():
    return asyncio.get_running_loop()


def test_overlapping_bodies_and_their_tasks_see_their_own_batch(batches):
    variable = contextvars.ContextVar("variable")
    arrived = []

    @batches()
    async def task(self, requests):
        async def look():
            arrived.append(asyncio.get_running_loop())
            while len(arrived) < 2:
                await asyncio.sleep(0)
            return self.request.id, current_task.request.id, variable.get()

        return await asyncio.create_task(look())

    def call(id):
        variable.set(id)
        return task.apply(task_id=id).result

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, "ab")) == [("a",) * 3, ("b",) * 3]
    assert arrived[0] is arrived[1]


def test_a_body_has_its_request_with_fast_locals():
    script = """if True:
        import asyncio, celery, celery_batches

        @celery.Celery().task(base=celery_batches.Batches, bind=True)
        async def task(self, requests):
            return self.request.id, await asyncio.to_thread(lambda: celery.current_task.request.id)

        print(task.apply(task_id="a").get(), task.apply(task_id="b").get(), task.request.id)
    """
    env = {**os.environ, "USE_FAST_LOCALS": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert output == "('a', 'a') ('b', 'b') None\n"


def test_only_a_failed_body_takes_its_tasks_with_it(app):
    tasks = []

    async def spawn(depth):
        try:
            await asyncio.Event().wait()
        finally:
            if depth:  # even one that is started while its parent is being cancelled
                tasks.append(asyncio.create_task(spawn(depth - 1)))

    async def body(error, depth):
        tasks.append(asyncio.create_task(spawn(depth)))
        await asyncio.sleep(0)
        if error:
            raise error

    aio.run(app, body(None, 0))
    with pytest.raises(KeyError):
        aio.run(app, body(KeyError, 1))
    assert [task.cancelled() for task in tasks] == [False, True, True]
    tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(SystemExit,) * 2, (KeyboardInterrupt,) * 2, (asyncio.CancelledError, RuntimeError)],
)
def test_no_error_ends_the_loop(app, raised, seen):
    async def body():
        raise raised

    loop = aio.run(app, running_loop())
    with pytest.raises(seen):
        aio.run(app, body())
    assert aio.run(app, running_loop()) is loop


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_its_own_loop(app):
    loop = aio.run(app, running_loop())
    if not (pid := os.fork()):
        try:
            os._exit(aio.run(app, running_loop()) is loop)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


def test_the_waiter_runs_what_is_deferred_at_once_and_in_order(app, caplog):
    calls = []
    ran = threading.Event()
    defer = partial(aio.defer, waiter=get_ident())

    def note(number):
        return defer(lambda: calls.append((number, threading.get_ident())))

    async def body():
        assert defer(lambda: 1 / 0)
        assert defer(ran.set)
        assert await asyncio.to_thread(ran.wait, 60)
        assert await asyncio.to_thread(note, 0)
        assert all(map(note, range(1, 1000)))
        raise KeyError

    with pytest.raises(KeyError):
        aio.run(app, body())
    assert not note("late")
    assert calls == [(number, threading.get_ident()) for number in range(1000)]
    assert "ZeroDivisionError" in caplog.text


def test_tasks_share_a_lifespan_which_one_asyncio_task_enters_and_leaves(app, batches):
    holders = []

    @contextlib.asynccontextmanager
    async def model(given):
        holders.append(asyncio.current_task())
        yield given is app, bool(current_task)
        holders.append(asyncio.current_task())

    first = batches(name="first", lifespan=model)(read_state)

    @batches(lifespan=model)
    async def second(self, requests):
        requests[0].succeed(self.lifespan_state)

    with pytest.raises(AttributeError, match="entered no lifespan"):
        first.lifespan_state  # noqa: B018
    assert first.apply().result == run_batch(second, [make_request()])[0].value == (True, False)
    lifespan.leave_all()
    assert holders == [holders[0]] * 2


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_a_lifespan_that_fails_blames_no_request_and_is_tried_again(app, batches, error, caplog):
    started = []

    @contextlib.asynccontextmanager
    async def model():
        if len(started) < 4:
            started.append(asyncio.create_task(asyncio.Event().wait()))
            raise error("no model")
        yield

    @batches(lifespan=model, isolate_failures=True, autoretry_for=(Exception,))
    async def task(self, requests):
        app.backend.mark_as_done(requests[0].id, requests[0].retries)

    with pytest.raises((OSError, RuntimeError), match="no model"):
        task.apply()
    caplog.clear()
    with fake_worker(task) as worker:
        result = task.delay()
        for seconds, tries in (0.5, 2), (0.5, 3), (1.5, 3), (0.5, 4):
            worker.advance(seconds)
            assert (len(started), result.state) == (tries, "PENDING")
        worker.advance(4)
        assert (result.get(), worker.dead_letters) == (0, [])
    assert all(each.cancelled() for each in started)
    assert caplog.text.count("will run later") == 3


def test_no_batch_begins_on_a_lifespan_that_is_ending(batches):
    closing = threading.Event()
    closed = threading.Event()

    @contextlib.asynccontextmanager
    async def client():
        try:
            yield asyncio.current_task()
        finally:
            closing.set()
            await asyncio.to_thread(closed.wait, 60)

    task = batches(name="task", lifespan=client)(read_state)
    holder = task.apply().result
    holder.get_loop().call_soon_threadsafe(holder.cancel)  # as a task group does on an error
    assert closing.wait(60)
    try:
        with pytest.raises(RuntimeError, match="lifespan has ended"):
            task.apply()
    finally:
        closed.set()


def test_the_wait_for_a_lifespan_to_end_is_bounded(batches, monkeypatch, caplog):
    released = threading.Event()

    @contextlib.asynccontextmanager
    async def stuck():
        yield
        released.wait(60)

    batches(name="task", lifespan=stuck)(read_state).apply()
    monkeypatch.setattr(lifespan, "PATIENCE", 0)
    lifespan.leave_all()
    released.set()
    assert "has not ended" in caplog.text


async def undecorated():
    yield


@pytest.mark.parametrize("bad", [undecorated, contextlib.nullcontext(), lambda a, b, c: None])
def test_what_is_no_lifespan_is_refused(batches, bad):
    with pytest.raises(ImproperlyConfigured, match="lifespan must be"):
        batches(name="task", lifespan=bad)(read_state).apply()
