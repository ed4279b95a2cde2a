"""Batch tasks with ``async def`` bodies."""

import asyncio
import threading

from celery import current_task

from celery_batches import Batches
from t.harness.settings import from_environment

app, ledger, options = from_environment()

loops = []  # kept alive, so that no id is used twice


@app.task(name="batch", base=Batches, bind=True, **options.get("batch", {}))
async def batch(self, requests):
    loops.append(loop := asyncio.get_running_loop())
    [request] = requests
    numbers, do, before = request.args[:1], request.kwargs.get("do"), self.request.id
    place = {"loop": id(loop), "thread": threading.get_native_id()}
    ledger.write("start", numbers=numbers, id=before, **place)
    try:
        await asyncio.sleep(3600 if do == "hang" else 0.02)
        if gate := request.kwargs.get("gate"):
            while not (ledger.folder / f"{gate}.open").exists():
                await asyncio.sleep(0.02)
    except BaseException as exc:
        await asyncio.sleep(0)  # cleaning up may await
        ledger.write("interrupted", numbers=numbers, error=type(exc).__name__)
        raise
    assert (self.request.id, current_task.name) == (before, "batch")
    assert self.request.args == (requests,)
    if do == "retry" and request.retries < 2:
        raise self.retry(countdown=0)
    if do == "raise":
        raise ValueError("bad")
    if do == "nest":
        request.succeed(repr(batch.apply((0,)).result))
    else:
        request.succeed([request.args[0], request.retries, len(asyncio.all_tasks())])
