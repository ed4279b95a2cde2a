"""The workers' app. ``work`` is the contender's task, and ``plain`` an ordinary one."""

import os
import time

from celery.signals import worker_ready

from t.harness.settings import from_environment

from .tally import Tally

app, ledger, options = from_environment()
tally = Tally(ledger.folder, os.environ["T_WORKER"])
contender = os.environ["BENCHMARK_CONTENDER"]
sleep = options["body"]["sleep"]
stores = bool(app.conf.result_backend)


def record(arguments):
    tally.add(arguments)
    if sleep:
        time.sleep(sleep)


def run_one(number, padding):
    record([(number, padding)])
    return number


def run_batch(requests):
    if stores and contender == "ours":
        for request in requests:
            request.succeed(request.args[0])
    elif stores:
        for request in requests:
            app.backend.mark_as_done(request.id, request.args[0], request=request)
    record([request.args for request in requests])


app.task(name="plain", acks_late=True)(run_one)
if contender == "ordinary":
    app.task(name="work", acks_late=True)(run_one)
else:
    import celery_batches

    is_ours = hasattr(celery_batches, "LeaseMixin")
    assert is_ours == (contender == "ours"), f"{celery_batches} is not {contender}"
    given = dict(options["work"]) if is_ours else {"acks_late": True, **options["work"]}
    if keys := given.pop("keys", None):
        given["flush_key"] = lambda r: ~r.args[0] if r.args[1] else r.args[0] % keys
    for number in range(given.pop("tasks", 1)):
        app.task(name=f"work{number or ''}", base=celery_batches.Batches, **given)(run_batch)


@worker_ready.connect
def announce(**_):
    ledger.write("ready")
