"""Batch tasks with ``async def`` bodies."""

import asyncio
import contextlib
import logging
import threading

from celery import current_app, current_task

from celery_batches import Batches
from t.harness.settings import from_environment

app, ledger, options = from_environment()

loops = []  # kept alive, so that no id is used twice


async def until_cancelled(event, **fields):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)  # cleaning up may await
        ledger.write(event, **fields)


@contextlib.asynccontextmanager
async def lifespan(app):
    ledger.write("entering")
    if (ledger.folder / "broken.open").exists():
        raise OSError("no model")
    background = asyncio.create_task(asyncio.Event().wait())
    yield background
    await asyncio.to_thread(ledger.write, "left", alive=not background.done())


@app.task(name="batch", base=Batches, bind=True, lifespan=lifespan, **options.get("batch", {}))
async def batch(self, requests):
    loops.append(loop := asyncio.get_running_loop())
    [request] = requests
    numbers = request.args[:1]
    do = request.kwargs.get("do")
    before = self.request.id
    place = {"loop": id(loop), "thread": threading.get_native_id()}
    ledger.write("start", numbers=numbers, id=before, **place)
    logging.getLogger(__name__).info("Running %s", numbers)
    if do in ("hang", "raise"):
        loops.append(asyncio.create_task(until_cancelled("orphan", numbers=numbers)))
    if do == "hang":
        await until_cancelled("interrupted", numbers=numbers)
    if gate := request.kwargs.get("gate"):
        await asyncio.to_thread(ledger.wait_at_gate, gate)
    await loop.getaddrinfo("127.0.0.1", 80)
    assert await asyncio.to_thread(lambda: self.request.id) == before
    assert (self.request.id, current_task.name, current_app.main) == (before, "batch", "t")
    assert self.request.args == (requests,)
    self.update_state(request.id, "PROGRESS")
    if do == "retry" and request.retries < 2:
        raise self.retry(countdown=0)
    if do == "raise":
        raise ValueError("bad")
    if do == "send":
        plain.delay(1)
        await asyncio.to_thread(plain.delay_many, [(2,)])
    request.succeed([request.args[0], request.retries, self.lifespan_state.done()])


@app.task(name="plain", base=Batches, flush_every=1, lifespan=lifespan, **options.get("plain", {}))
def plain(requests):
    plain.lifespan_state.get_loop()
    ledger.write("end", numbers=requests[0].args, retries=requests[0].retries)
