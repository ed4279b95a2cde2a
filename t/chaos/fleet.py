"""One worker of each pool, each behind a proxy of its own, watched and replaced when it dies."""

import re
import threading
import time
from contextlib import suppress
from datetime import datetime

import psutil

from t.harness import baseline
from t.harness.proxy import Proxy

from . import settings
from .check import NOTICE, PARTINGS
from .history import UNPLANNED, Fault, Incident, Sample
from .schedule import POOLS


class Seat:
    """The place of one worker, and of those that replace it."""

    def __init__(self, pool, proxy):
        self.pool, self.proxy = pool, proxy
        self.turn = threading.Lock()  # held for a fault, so that a worker has one at a time
        self.worker = None
        self.is_old = False  # whether its workers run 1.1
        self.dismissed = None  # the last worker that was told to exit

    def is_ready(self):
        worker = self.worker
        alive = worker is not self.dismissed and worker.container.status == "running"
        return alive and worker.container.is_ready()


class Fleet:
    def __init__(self, cluster, history, conf, wait):
        self.cluster = cluster
        self.history = history
        self.conf = conf
        self.wait = wait
        self.seats = {pool: Seat(pool, Proxy(cluster.broker.port)) for pool in POOLS}

    def start(self, old_pool):
        self.seats[old_pool].is_old = True
        for seat in self.seats.values():
            self._fill(seat)
        for seat in self.seats.values():
            seat.worker.container.ready()

    def watch(self, stop):
        sampled = 0
        while not stop.wait(0.1):
            for seat in self.seats.values():
                if (code := seat.worker.container.popen.poll()) is not None:
                    self._replace(seat, code)
            if time.monotonic() - sampled >= 1:
                sampled = time.monotonic()
                self._sample()

    def blame(self, category, worker, text):
        self.history.incidents.append(Incident(category, worker.name(), time.time(), text))

    def note_unplanned_cuts(self):
        """On a busy machine, Celery or the broker may miss heartbeats and end a connection.

        Or a worker may learn only seconds after a fault that it has cost the connection.
        """
        for worker in self.cluster.workers:
            faults = [f for f in self.history.faults if f.worker in (None, worker.name())]
            for text in re.findall(r"\[(.{23}): .*Connection to broker lost", worker.logs()):
                at = datetime.strptime(text, "%Y-%m-%d %H:%M:%S,%f").timestamp()
                if not any(f.kind in PARTINGS and f.begin <= at <= f.end + NOTICE for f in faults):
                    cut = Fault("cut", at - 1, at, worker.name(), note=UNPLANNED)
                    self.history.faults.append(cut)

    def _fill(self, seat):
        conf = self.conf
        launch = settings.for_tasks(self.wait)
        if is_old := seat.is_old:
            conf = settings.for_old_workers(self.history.broker, conf)
            launch = {"env": baseline.released(baseline.V1_1), **settings.for_old_tasks(self.wait)}
        seat.worker = self.cluster.worker(
            pool=seat.pool,
            concurrency=POOLS[seat.pool],
            module="t.chaos.tasks",
            conf={**conf, "broker_url": seat.proxy.reroute(self.cluster.broker.url)},
            wait=False,
            **launch,
        )
        self.history.pools[seat.worker.name()] = seat.pool
        if is_old:
            self.history.old.add(seat.worker.name())

    def _replace(self, seat, code):
        if seat.worker is not seat.dismissed:
            self.blame("unexpected exits", seat.worker, f"exited with status {code}")
        seat.worker.container.kill()  # its pool may have outlived it
        self._fill(seat)

    def _sample(self):
        for seat in self.seats.values():
            worker = seat.worker
            if worker.name() in self.history.samples or seat.is_ready():
                with suppress(psutil.Error):
                    main = psutil.Process(worker.container.pid)
                    sample = Sample(
                        main.num_threads(), main.num_fds(), main.memory_info().rss / 1e6
                    )
                    self.history.samples.setdefault(worker.name(), []).append(sample)

    def close(self):
        for seat in self.seats.values():
            if seat.worker:
                seat.worker.container.kill()
            seat.proxy.close()
