"""How long a service's callers wait for their results, batched and not."""

import asyncio
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from t.harness.settings import make_app

from . import serving_tasks
from .lab import ORDINARY

WORDS = "how do I reset the password of my account when an order was shipped late to a new city"
SIZE = 50


def texts(count):
    """Mostly queries, and some passages: from 2 to 100 words, with a median of 7."""
    chance = random.Random(0)
    lengths = (min(100, 2 + int(chance.lognormvariate(1.7, 0.8))) for _ in range(count))
    return [" ".join(chance.choices(WORDS.split(), k=length)) for length in lengths]


@contextmanager
def _calling(lab, contender, body, concurrency=1):
    """Start a worker, and give the coroutine function that calls it."""
    with lab.run(contender) as run:
        cluster = run.cluster
        cluster.configure(result_backend=run.broker.url)
        worker = cluster.worker(
            "--loglevel=WARNING",
            module=serving_tasks.__name__,
            pool="threads",
            concurrency=concurrency,
            wait=False,
            ordinary=contender == ORDINARY,
        )
        app = serving_tasks.define(make_app(cluster.conf, cluster.queues))
        task = app.tasks[body]  # The callers are the same, whichever task the worker has.
        yield lambda text: task.call(text, timeout=120)
        worker.teardown()


def serve(lab, contender, count, callers, body="embed"):
    with _calling(lab, contender, body) as call:
        return asyncio.run(_measure(call, texts(lab.scaled(count, callers)), callers))


def in_process(lab, contender, count, callers):
    """The limit: the same batches, with no broker, no serializer and no other process."""

    async def main():
        queue = asyncio.Queue()
        loop = asyncio.get_running_loop()

        async def call(text):
            queue.put_nowait((text, future := loop.create_future()))
            return await future

        async def work(thread):
            while True:
                batch = [await queue.get()]
                batch += [queue.get_nowait() for _ in range(min(SIZE - 1, queue.qsize()))]
                given = [text for text, _ in batch]
                results = await loop.run_in_executor(thread, serving_tasks.embed, given)
                for (_, future), result in zip(batch, results, strict=True):
                    future.set_result(result)

        serving_tasks.model()  # An error here would otherwise leave the callers waiting.
        with ThreadPoolExecutor(1) as thread:
            worker = asyncio.create_task(work(thread))
            try:
                return await _measure(call, texts(lab.scaled(count, callers)), callers)
            finally:
                worker.cancel()

    return asyncio.run(main())


def one_slow(lab, contender, count, callers):
    """One caller makes calls of 3 s beside the others, whose figures these are."""

    async def main(call):
        async def slowly():
            while True:
                await call("slow")

        await call("")
        slow = asyncio.create_task(slowly())
        try:
            return await _measure(call, texts(lab.scaled(count, callers)), callers, warm=False)
        finally:
            slow.cancel()

    with _calling(lab, contender, "remote", concurrency=8) as call:
        return asyncio.run(main(call))


async def _measure(call, texts, callers, warm=True):
    waits = []

    async def caller(own):
        for text in own:
            began = time.monotonic()
            answered, _ = await call(text)
            waits.append(1000 * (time.monotonic() - began))
            assert answered == text

    if warm:
        await call("")  # until the worker has started, and has its model
    start = time.monotonic()
    await asyncio.gather(*(caller(texts[n::callers]) for n in range(callers)))
    figures = {"count": len(waits), "rate": len(waits) / (time.monotonic() - start)}
    percentiles = statistics.quantiles(waits * 2, n=100, method="inclusive")  # It needs two.
    return {**figures, "p50": percentiles[49], "p99": percentiles[98]}
