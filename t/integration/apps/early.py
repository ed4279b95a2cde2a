"""Bodies that answer some requests at once, and then wait at a gate."""

import asyncio
import os
import signal

from celery_batches import Batches
from t.harness.settings import from_environment

app, ledger, options = from_environment()


def answer(requests):
    ledger.write("start", numbers=[request.args[0] for request in requests])
    for request in requests:
        if request.kwargs.get("now") == "succeed":
            request.succeed(2 * request.args[0], now=True)
        elif request.kwargs.get("now") == "fail":
            request.fail(ValueError("bad"), now=True)


def finish(requests):
    for request in requests:
        if request.kwargs.get("then") == "raise":
            raise ConnectionError("down")
        if request.kwargs.get("then") == "die" and len(requests) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
    for request in requests:
        if "now" not in request.kwargs:
            request.succeed(2 * request.args[0])


@app.task(name="batch", base=Batches, **options.get("batch", {}))
def batch(requests):
    answer(requests)
    ledger.wait_at_gate("gate")
    finish(requests)


@app.task(name="other", base=Batches, **options.get("batch", {}))
async def other(requests):
    answer(requests)
    while not (ledger.folder / "gate.open").exists():
        await asyncio.sleep(0.02)
    finish(requests)


@app.task(name="errback")
def errback(request, exc, traceback):
    ledger.write("errback", numbers=request.args[:1])
