"""How long a service's callers wait for inference, batched and not."""

import asyncio
import importlib
import os
import statistics
import sys
import time

from .lab import ORDINARY

MODULE = "benchmarks.serving_tasks"


def serve(lab, contender, count, callers):
    each = max(1, lab.scaled(count) // callers)
    with lab.run(contender) as run:
        os.environ["REDIS_URL"] = run.broker.url
        for name in MODULE, "examples", "examples.serving":  # the last run has closed its pool
            sys.modules.pop(name, None)
        tasks = importlib.import_module(MODULE)
        worker = run.cluster.worker("--loglevel=WARNING", module=MODULE, pool="threads", wait=False)
        task = tasks.score_one if contender == ORDINARY else tasks.serving.score
        waits, seconds = asyncio.run(_call(tasks.serving.results, task, callers, each))
        worker.teardown()
        percentiles = statistics.quantiles(waits, n=100, method="inclusive")
        figures = {"count": len(waits), "rate": len(waits) / seconds}
        return {**figures, "p50": percentiles[49], "p99": percentiles[98]}


async def _call(results, task, callers, each):
    waits = []

    async def caller(length):
        for _ in range(each):
            began = time.monotonic()
            meta = await results.call(task, {"text": "x" * length})
            assert meta["result"] == length, meta
            waits.append(1000 * (time.monotonic() - began))

    async with results.listen():
        await results.call(task, {"text": ""})  # until the worker has started, and has its model
        start = time.monotonic()
        await asyncio.gather(*map(caller, range(callers)))
        return waits, time.monotonic() - start
