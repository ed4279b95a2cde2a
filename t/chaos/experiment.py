"""One experiment from start to finish: brokers, workers, requests, faults, and what came of it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from t.harness import baseline as old
from t.harness.brokers import RabbitMQ, Redis, Sqs
from t.harness.cluster import Cluster

from . import aftermath, schedule, settings
from .faults import Injector
from .fleet import Fleet
from .history import History, read_ledger
from .publisher import Publisher

BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ, "quorum": RabbitMQ, "sqs": Sqs}
OVERTIME = 90  # seconds by which faults and publishing may run late before they are given up


def experiment(folder, broker_name, seed, requests, faults, baseline=False):
    """Return the history of a run whose logs go to the folder."""
    began, history = time.monotonic(), History(broker_name)
    with ExitStack() as stack:
        broker = _serve(stack, BROKERS[broker_name], folder / "broker")
        backend = _serve(stack, Redis, folder / "backend")
        cluster = Cluster(broker, folder, quorum=broker_name == "quorum")
        dead = f"dead-{cluster.queue[1:]}"
        stack.callback(cluster.close)
        publisher = Publisher(cluster, history)
        stack.callback(publisher.close)
        fleet = Fleet(
            cluster,
            history,
            settings.for_workers(broker_name, broker.options, backend.url, baseline),
            env=old.environment() if baseline else {},
            **settings.for_tasks(baseline, dead),
        )
        stack.callback(fleet.close)
        fleet.start()

        with ThreadPoolExecutor(1) as threads:
            stop = threading.Event()
            watcher = threads.submit(fleet.watch, stop)
            try:
                _storm(
                    fleet, publisher, backend, schedule.plan(seed, faults, broker_name), requests
                )
                aftermath.settle(fleet, publisher, backend, history)
                if not baseline and broker_name != "sqs":
                    aftermath.check_registries(fleet)
            finally:
                stop.set()
            watcher.result()

        # In the order that a request moves, so that one which is still moving is not missed.
        history.left = getattr(aftermath, f"search_{broker_name}")(cluster)
        aftermath.note_results(backend, history)
        history.dead_letters = None if baseline else aftermath.take_all(cluster, dead)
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


def _storm(fleet, publisher, backend, steps, requests):
    """Publish the requests while each step is carried out, at its time, on a thread of its own."""
    stop, began = threading.Event(), time.monotonic()
    injector = Injector(fleet, publisher, backend, fleet.history, stop)
    seconds = max([requests / 1500] + [step.at + step.seconds + 1 for step in steps])
    with ThreadPoolExecutor(len(steps) + 1) as threads:
        try:
            jobs = [threads.submit(publisher.stream, requests, seconds, stop)]
            for step in steps:
                time.sleep(max(0, began + step.at - time.monotonic()))
                jobs.append(threads.submit(injector.inject, step))
            wait(jobs, began + seconds + OVERTIME - time.monotonic())
        finally:
            stop.set()
    for job in jobs:
        job.result()
    history = fleet.history
    if len(history.sent) < requests or len(history.faults) < len(steps):
        history.shortfall = f"asked for {requests} requests and {len(steps)} faults"
