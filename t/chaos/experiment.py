"""One experiment from start to finish: brokers, workers, requests, faults, and what came of it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from t.harness.brokers import RabbitMQ, Redis, Sqs
from t.harness.cluster import Cluster

from . import aftermath, schedule, settings
from .clients import Clients
from .faults import Injector
from .fleet import Fleet
from .history import History, read_ledger
from .publisher import Publisher

BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ, "quorum": RabbitMQ, "sqs": Sqs}
OVERTIME = 90  # seconds by which faults and publishing may run late before they are given up


def experiment(folder, broker_name, seed, requests, faults, quick=False):
    """Return the history of a run whose logs go to the folder."""
    lease = settings.QUICK_WAIT if quick else settings.DEFAULT_WAIT
    began, history = time.monotonic(), History(broker_name)
    with ExitStack() as stack:
        broker = _serve(stack, BROKERS[broker_name], folder / "broker")
        backend = _serve(stack, Redis, folder / "backend")
        cluster = Cluster(broker, folder, quorum=broker_name == "quorum")
        stack.callback(cluster.close)
        publisher = Publisher(cluster, history)
        stack.callback(publisher.close)
        clients = Clients(cluster, backend.url, history)
        stack.callback(clients.close)
        conf = settings.for_workers(broker_name, broker.options, backend.url, lease)
        fleet = Fleet(cluster, history, conf, lease)
        stack.callback(fleet.close)
        fleet.start(schedule.old_pool(seed))

        with ThreadPoolExecutor(1) as threads:
            stop = threading.Event()
            watcher = threads.submit(fleet.watch, stop)
            try:
                steps = schedule.plan(seed, faults, broker_name, lease)
                _storm(fleet, publisher, clients, backend, steps, requests)
                aftermath.settle(fleet, publisher, clients, backend, history)
                if broker_name != "sqs":
                    aftermath.check_registries(fleet)
            finally:
                stop.set()
            watcher.result()

        # In the order that a request moves, so that one which is still moving is not missed.
        history.left = getattr(aftermath, f"search_{broker_name}")(cluster)
        aftermath.note_results(backend, history)
        clients.read_letters()
        read_ledger(cluster.ledger, history)
        fleet.note_unplanned_cuts()
    history.faults.sort(key=lambda fault: fault.begin)
    history.seconds = time.monotonic() - began
    return history


def _serve(stack, kind, folder):
    folder.mkdir()
    server = kind(folder)
    stack.callback(server.teardown)
    return server.start()


def _storm(fleet, publisher, clients, backend, steps, requests):
    """Publish the requests while each step is carried out, at its time, on a thread of its own."""
    stop, began = threading.Event(), time.monotonic()
    injector = Injector(fleet, publisher, clients, backend, fleet.history, stop)
    seconds = max([requests / 1500] + [step.at + step.seconds + 2 for step in steps])
    with ThreadPoolExecutor(len(steps) + 1) as threads:
        try:
            clients.start_calling()
            jobs = [threads.submit(publisher.stream, requests, seconds, stop)]
            for step in steps:
                time.sleep(max(0, began + step.at - time.monotonic()))
                jobs.append(threads.submit(injector.inject, step))
            wait(jobs, began + seconds + OVERTIME - time.monotonic())
        finally:
            stop.set()
            clients.stop_calling()
    for job in jobs:
        job.result()
    history = fleet.history
    if len(history.sent) < requests or len(history.faults) < len(steps):
        history.shortfall = f"asked for {requests} requests and {len(steps)} faults"
