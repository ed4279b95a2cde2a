"""The workers' app. Every run goes in the ledger, and so does every ack once it has been sent."""

import logging
import os
import signal
import threading
import time

from celery import Task
from celery.signals import task_postrun

import celery_batches
from celery_batches.brokers import Connector
from t.harness.settings import from_environment

from . import workload
from .settings import BATCH_TASKS
from .workload import number_of

app, ledger, options = from_environment()
IS_OLD = not hasattr(celery_batches, "PauseKey")

# These write a line for each request.
for name in ("celery.worker.strategy", "celery.app.trace"):
    logging.getLogger(name).setLevel(logging.WARNING)


class Resilient(celery_batches.RescheduleMixin, celery_batches.LeaseMixin, Task):
    pass


def connect_and_note_acks(connector, connect=Connector.connect):
    broker = connect(connector)
    copied = set()
    copier = "requeue_copies" if IS_OLD else "publish"
    stock_copy = getattr(broker, copier)

    def copy(deliveries, *arguments, **keywords):
        copied.update(delivery.serial for delivery in deliveries)
        parked = [number_of(d.id) for d in deliveries if getattr(d, "returns_at", None)]
        crashes = {d.id: getattr(d, "crashes", None) for d in deliveries}
        trials = [number_of(id) for id, each in crashes.items() if getattr(each, "on_trial", 0)]
        numbers = [number_of(d.id) for d in deliveries]
        ledger.write("copy", numbers=numbers, parked=parked, trials=trials)
        stock_copy(deliveries, *arguments, **keywords)

    def settle(action, deliveries, stock=broker.settle):
        # An ack after a copy is a requeue.
        numbers = [number_of(d.id) for d in deliveries if d.started and d.serial not in copied]
        replaced = [number_of(d.id) for d in deliveries if d.serial in copied]
        stock(action, deliveries)
        if action == "ack":
            ledger.write("ack", numbers=numbers, replaced=replaced)

    broker.settle = settle
    setattr(broker, copier, copy)
    return broker


Connector.connect = connect_and_note_acks


def work(numbers, seconds, **notes):
    thread = threading.get_ident()
    ledger.write("start", thread=thread, numbers=numbers, seconds=seconds, notes=notes)
    time.sleep(seconds)


@task_postrun.connect
def note_end(**_):
    """A run lasts until its results are stored, which may be long after its body."""
    ledger.write("end", thread=threading.get_ident())


def is_database_down():
    return (ledger.folder / workload.DATABASE_DOWN).exists()


def has_its_place(request):
    """The manual names an ETA and a replay as what breaks order."""
    return not (request.eta or request.request_dict.get("x-batches-replays"))


def write(requests, is_down, **notes):
    """Do what a body does with its database."""
    work([request.args[0] for request in requests], requests[0].args[1], raised=is_down, **notes)
    if is_down:
        raise ConnectionError("the database is down")
    flaws = {request.args[2] for request in requests}
    if workload.KILLER_REQUEST in flaws:
        ledger.write("fatal", whole=True)
        os.killpg(os.getpgrp(), signal.SIGKILL)  # each worker leads a group of its own
    if workload.FATAL_REQUEST in flaws:
        ledger.write("fatal", whole=False)
        os.kill(os.getpid(), signal.SIGKILL)
    for request in requests:
        number = request.args[0]
        if request.args[2] == workload.FAILS:
            request.fail(ValueError(number))
        else:
            request.succeed(workload.result_of(number))


def batch(self, requests):
    write(requests, is_database_down())


def keyed(self, requests):
    # A request has the place of the oldest that it replaced.
    oldest = [(*request._replaced, request)[0] for request in requests]
    write(
        requests,
        is_database_down(),
        key=workload.key_of(requests[0].args[0]),
        in_order=sorted(r.args[0] for r in oldest if has_its_place(r) and not r.redelivered),
        replaced=[(old.args[0], new.args[0]) for new in requests for old in new._replaced],
    )


def ordered(self, requests):
    is_down = is_database_down()
    try:
        write(
            requests,
            is_down,
            partition_key=workload.key_of(requests[0].args[0]),
            in_order=[request.args[0] for request in requests if has_its_place(request)],
            retried=[r.args[0] for r in requests if is_down and r.retries < self.max_retries],
        )
    except ConnectionError as exc:
        raise self.retry(exc=exc, countdown=0.5) from exc


def served(self, requests):
    work([number_of(request.id) for request in requests], 0.01)
    for request in requests:
        request.succeed(request.args[0] * 2)


for body in (batch, keyed, served) if IS_OLD else (batch, keyed, served, ordered):
    name = body.__name__
    given = BATCH_TASKS[name] | options.get(name, {})
    app.task(name=name, base=celery_batches.Batches, bind=True, **given)(body)


@app.task(name="single", base=Resilient, **options["single"])
def single(number, seconds, flaw, padding):
    work([number], seconds)
    return workload.result_of(number)
