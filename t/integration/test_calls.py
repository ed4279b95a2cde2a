"""``await task.call(...)`` and ``await task.send(...)``, with real workers."""

import asyncio
import contextvars
import gc
import multiprocessing
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import signals
from celery.app.task import Context
from celery.backends.cache import CacheBackend
from celery.exceptions import ImproperlyConfigured, Reject, TaskRevokedError
from kombu.exceptions import EncodeError, OperationalError

from celery_batches import Batches
from celery_batches.client import calls
from celery_batches.compat.tasks import as_current_task
from t.harness.process import PATIENCE, wait_for
from t.harness.proxy import Proxy

AT_ONCE = {"flush_every": 100, "flush_interval": 0}


def our_threads():
    return {t for t in threading.enumerate() if t.name in ("batches-sender", "batches-listener")}


@pytest.fixture
def define(cluster, monkeypatch):
    """Gives the caller's side of the workers' task, and checks that its calls leave nothing."""
    monkeypatch.setattr(calls, "IDLE", 0.5)
    before = our_threads()

    def batch(requests):
        raise AssertionError("Only the workers run it")

    def define(name="batch", **options):
        return cluster.app.task(name=name, base=Batches, shared=False, lazy=False, **options)(batch)

    yield define
    for caller in cluster.app.batches_callers.values():
        assert (caller.waiting, caller.unsent) == ({}, {})
    wait_for(lambda: our_threads() <= before, "the threads to end")


async def until(condition):
    await asyncio.to_thread(wait_for, condition)


def ask(task, number, **options):
    return task.call(number, **{"do": "succeed", "timeout": PATIENCE, **options})


@pytest.mark.parametrize(
    ("broker", "results"),
    [
        pytest.param("redis", "redis", marks=pytest.mark.core),
        pytest.param("rabbitmq", "rpc://", marks=pytest.mark.core),
        ("redis", "db+sqlite:///{}/results.db"),
        ("redis", "file://{}"),
    ],
)
def test_each_caller_gets_its_own_result_or_error_on_any_loop(cluster, define, results):
    cluster.configure(
        result_backend=cluster.broker.url if results == "redis" else results.format(cluster.folder),
        result_backend_transport_options={"global_keyprefix": "[a]*:"},
    )
    task = define()
    cluster.worker(batch=AT_ONCE)

    async def main(first):
        odd = ask(task, 7, do="fail"), ask(task, object())
        return await asyncio.gather(
            *odd, *(ask(task, n) for n in range(first, first + 20)), return_exceptions=True
        )

    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda first: asyncio.run(main(first)), (0, 100)))
    for first, (failed, unsendable, *values) in zip((0, 100), answers, strict=True):
        assert values == [2 * n for n in range(first, first + 20)]
        assert (repr(failed), type(unsendable)) == ("ValueError('bad 7')", EncodeError)
    assert asyncio.run(task.send(21, do="succeed")).get(timeout=PATIENCE) == 42
    gc.collect()  # while the backend is still there


def test_calls_share_a_push_and_a_subscription_and_those_that_timed_out_do_not_run(
    cluster, backend, define
):
    task = define()
    redis = cluster.broker.client
    redis.config_resetstat()
    earlier = set(backend.client.pubsub_channels())  # of other tests' results in this process

    async def main():
        late = [asyncio.ensure_future(ask(task, n, timeout=1)) for n in range(200)]
        await asyncio.sleep(0)
        # This blocks the loop, so none is given up before it has been sent.
        wait_for(lambda: cluster.broker.depth(cluster.queue) == 200, "all to be sent")
        errors = await asyncio.gather(*late, ask(task, 1, timeout=0), return_exceptions=True)
        assert {type(error) for error in errors} == {TimeoutError}
        assert cluster.broker.depth(cluster.queue) == 200
        assert redis.info("commandstats")["cmdstat_lpush"]["calls"] < 50
        kept = asyncio.ensure_future(ask(task, 1000))
        await until(backend.client.pubsub_numpat)
        assert backend.client.pubsub_numpat() == 1
        assert set(backend.client.pubsub_channels()) <= earlier
        await asyncio.to_thread(cluster.worker, batch=AT_ONCE)
        return await kept

    assert asyncio.run(main()) == 2000
    assert cluster.numbers("start") == [1000]
    wait_for(lambda: not backend.client.pubsub_numpat(), "the subscription to end")


def test_a_paused_redis_blocks_no_loop_and_what_was_given_up_meanwhile_is_not_sent(cluster, define):
    cluster.configure(result_backend=cluster.broker.url)
    task = define()
    redis = cluster.broker.container

    async def main():
        await task.send(0)
        (caller,) = cluster.app.batches_callers.values()
        redis.kill("SIGSTOP")
        try:
            stuck = asyncio.ensure_future(task.send(1))
            await until(lambda: caller.waiting and not caller.unsent)
            cancelled = asyncio.ensure_future(ask(task, 2))
            with pytest.raises(TimeoutError):
                await ask(task, 3, timeout=0.1)
            cancelled.cancel()
            await asyncio.wait([cancelled])
            assert (stuck.done(), len(caller.waiting), caller.unsent) == (False, 1, {})
        finally:
            redis.kill("SIGCONT")
        await stuck
        await task.send(4)

    asyncio.run(main())
    cluster.worker(batch=AT_ONCE)
    assert cluster.wait(3) == [0, 1, 4]


@pytest.mark.parametrize(
    ("broker", "fault"), [("redis", "black_hole"), ("redis", "silence"), ("rabbitmq", "black_hole")]
)
def test_a_result_that_is_stored_while_the_connection_is_down_arrives(
    cluster, define, broker, fault, monkeypatch
):
    monkeypatch.setattr("celery_batches.client.replies._SILENT", 1)
    direct = {"broker_url": cluster.broker.url}
    direct["result_backend"] = cluster.broker.url if broker == "redis" else "rpc://"
    with Proxy(cluster.broker.port) as proxy:
        cluster.configure(**{name: proxy.reroute(url) for name, url in direct.items()})
        task = define()
        cluster.worker(conf=direct, batch=AT_ONCE)

        async def main():
            held = asyncio.ensure_future(ask(task, 2, gate="go"))
            await until(lambda: cluster.batches("start"))
            (caller,) = cluster.app.batches_callers.values()
            await until(lambda: caller._listener.is_connected)
            getattr(proxy, fault)()
            cluster.ledger.open_gate("go")
            await until(lambda: cluster.batches() and not cluster.broker.held(cluster.queue))
            if fault == "black_hole":
                proxy.heal()
            return await held

        assert asyncio.run(main()) == 4


def test_a_forked_process_makes_calls_beside_its_parent(cluster, backend, define):
    task = define()
    cluster.worker(batch=AT_ONCE)
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    assert asyncio.run(ask(task, 1)) == 2
    child = context.Process(target=lambda: answers.put(asyncio.run(ask(task, 2))))
    child.start()
    assert asyncio.run(ask(task, 3)) == 6
    child.join()
    assert (child.exitcode, answers.get()) == (0, 4)


def test_a_call_has_its_callers_context_and_parent_and_raises_if_revoked(cluster, backend, define):
    task = define()
    span = contextvars.ContextVar("span")
    seen = {}

    def note(headers, body, **_):
        seen[body[0][0]] = span.get(), headers["parent_id"]
        cluster.app.backend.mark_as_revoked(str(uuid.UUID(headers["id"])), "revoked")

    async def traced(number):
        span.set(number)
        with pytest.raises(TaskRevokedError):
            await ask(task, number)

    async def main():
        await asyncio.gather(*map(traced, range(3)))

    signals.before_task_publish.connect(note)
    try:
        with as_current_task(task, Context(id="parent", called_directly=False)):
            asyncio.run(main())
    finally:
        signals.before_task_publish.disconnect(note)
    assert seen == {n: (n, "parent") for n in range(3)}


def test_a_call_that_could_get_no_answer_is_refused_and_not_sent(cluster, define):
    task = define()
    with pytest.raises(ImproperlyConfigured, match="needs a result backend"):
        asyncio.run(ask(task, 1))
    task.ignore_result = True
    with pytest.raises(ImproperlyConfigured, match="ignore_result"):
        asyncio.run(ask(task, 1))
    assert asyncio.run(task.send(1)).ignored
    assert cluster.broker.depth(cluster.queue) == 1


def test_each_caller_hears_that_the_broker_is_down(cluster, define, proxy):
    cluster.configure(**cluster.behind(proxy), task_publish_retry=False)
    cluster.configure(transport={"max_retries": 0})
    task = define()

    async def main():
        await task.send(0)
        proxy.close()
        return await asyncio.gather(*map(task.send, range(3)), return_exceptions=True)

    assert [type(error) for error in asyncio.run(main())] == [OperationalError] * 3


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_broken_connection_is_replaced_though_publishing_is_not_retried(cluster, define, proxy):
    cluster.configure(**cluster.behind(proxy), task_publish_retry=False)
    task = define()

    async def main():
        await task.send(0)
        proxy.cut()
        with pytest.raises(OperationalError):
            await task.send(1)
        await task.send(2)

    asyncio.run(main())
    assert cluster.broker.depth(cluster.queue) == 2


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.long
def test_a_silent_connection_does_not_stop_later_calls(cluster, define, proxy):
    cluster.configure(**cluster.behind(proxy), task_publish_retry=False)
    task = define()

    async def main():
        await task.send(0)
        proxy.silence()
        with pytest.raises(OperationalError):
            await task.send(1)
        await task.send(2)

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert cluster.broker.depth(cluster.queue) == 2


@pytest.mark.parametrize("broker", ["rabbitmq"])
def test_a_call_that_the_broker_refuses_fails_alone(cluster, define):
    task = define()

    async def main():
        await task.send(0)
        (caller,) = cluster.app.batches_callers.values()
        with caller._changed:  # so that the sender takes them all at once
            sent = [asyncio.ensure_future(task.send(x)) for x in (1, "\ud800", "x" * 2**24, 2)]
            await asyncio.sleep(0)
        return await asyncio.gather(*sent, return_exceptions=True)

    failed = [isinstance(each, Exception) for each in asyncio.run(main())]
    assert failed == [False, False, True, False]
    assert cluster.broker.depth(cluster.queue) == 4


def store_on_publish(task, store):
    """Stand in for a worker that is quicker than the sender."""
    stock = task.apply_async

    def apply_async(args, *more, **options):
        result = stock(args, *more, **options)
        store(result.id, *args)
        return result

    task.apply_async = apply_async


def test_a_malformed_result_fails_alone_and_a_task_may_have_its_own_backend(
    cluster, backend, define
):
    task = define()
    other = define("other", backend=CacheBackend(cluster.app, backend="memory"))

    def store(id, status):
        meta = task.backend.encode({"status": status, "result": 42, "task_id": id})
        task.backend.set(task.backend.get_key_for_task(id), meta)

    store_on_publish(task, store)
    store_on_publish(other, other.backend.mark_as_done)

    async def main():
        asked = ask(task, "FAILURE"), ask(task, "SUCCESS"), ask(other, 7)
        return await asyncio.gather(*asked, return_exceptions=True)

    malformed, *values = asyncio.run(main())
    assert (type(malformed), values) == (TypeError, [42, 7])


def test_send_is_not_given_a_quick_result_and_a_closed_loop_leaves_nothing(cluster, define):
    cluster.configure(result_backend="cache+memory://")
    task = define()
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)

    def store(id, number):
        if number:
            task.backend.mark_as_done(id, number)
            (caller,) = cluster.app.batches_callers.values()
            task.backend.mark_as_done(first := next(iter(caller.waiting)), "heard")
            wait_for(lambda: first not in caller.waiting)

    store_on_publish(task, store)

    async def main():
        waiting = [asyncio.ensure_future(task.call(0)) for _ in range(2)]
        await asyncio.sleep(0)
        return await task.send(5), await waiting[0]

    sent, heard = loop.run_until_complete(main())
    loop.close()  # with the second call still waiting
    assert (sent.get(), heard) == (5, "heard")
    (caller,) = cluster.app.batches_callers.values()
    wait_for(lambda: not caller.waiting, "the call to be forgotten")


@pytest.mark.parametrize(
    ("broker", "results"),
    [pytest.param("redis", "redis", marks=pytest.mark.core), ("rabbitmq", "rpc://")],
)
def test_a_caller_with_no_timeout_hears_of_a_reject(cluster, define, results):
    cluster.configure(result_backend=cluster.broker.url if results == "redis" else results)
    task = define()
    cluster.worker(batch=AT_ONCE)

    async def main():
        for do in "reject", "Reject":
            with pytest.raises(Reject):
                await asyncio.wait_for(task.call(1, do=do), PATIENCE)
        assert [await ask(task, 2, do=do) for do in ("store", "requeue")] == [4, 4]

    asyncio.run(main())
    assert cluster.dead() == 0
    cluster.assert_nothing_left()
