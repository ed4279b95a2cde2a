"""Carry out the steps of a schedule, and note when each really began and ended."""

import os
import random
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from t.harness.brokers import RabbitMQ, Redis, Sqs
from t.harness.process import wait_for

from .control import ask
from .history import Fault
from .schedule import OF_REQUESTS
from .workload import DATABASE_DOWN, FAILS

PATIENCE = 25  # seconds for a worker to start or to exit


class Injector:
    """Has a method for each kind of fault, which returns when the fault is over."""

    def __init__(self, fleet, publisher, clients, backend, history, stop):
        self.clients = clients
        self.publisher = publisher
        self.fleet, self.backend, self.history, self.stop = fleet, backend, history, stop
        self.turn = threading.Lock()  # held for a fault of the broker or the backend
        self.requests_turn = threading.Lock()

    def inject(self, step):
        seat = self.fleet.seats.get(step.pool)
        with self.requests_turn if step.kind in OF_REQUESTS else (seat or self).turn:
            if self.stop.is_set() or (seat and not self._await_worker(seat)):
                return
            now = time.time()
            fault = Fault(step.kind, now, now, seat and seat.worker.name())
            getattr(self, step.kind.replace("-", "_"))(step, seat, fault)
            fault.end = time.time()
            self.history.faults.append(fault)

    def _await_worker(self, seat):
        deadline, worker = time.monotonic() + PATIENCE, seat.worker
        while not seat.is_ready():
            if self.turn.locked() or seat.worker is not worker:
                deadline, worker = time.monotonic() + PATIENCE, seat.worker
            if time.monotonic() > deadline:
                self.fleet.blame("wedged", seat.worker, f"was not ready in {PATIENCE} s")
                return False
            if self.stop.wait(0.1):
                return False
        return True

    def group_sigterm(self, step, seat, fault):
        self.sigterm(step, seat, fault, send=os.killpg)

    def sigterm(self, step, seat, fault, send=os.kill):
        worker = seat.dismissed = seat.worker
        with suppress(ProcessLookupError):  # a fatal request came first
            send(worker.container.pid, signal.SIGTERM)
        try:
            fault.note = f"status {worker.wait(PATIENCE)}"
        except subprocess.TimeoutExpired:
            self.fleet.blame("wedged", worker, f"still ran {PATIENCE} s after SIGTERM")
            worker.container.kill("SIGUSR1")  # Celery logs each thread's stack
            time.sleep(1)
            worker.container.kill()

    def upgrade(self, step, seat, fault):
        seat.is_old = False
        self.sigterm(step, seat, fault)
        self.publisher.upgraded = True

    def sigkill(self, step, seat, fault):
        worker = seat.dismissed = seat.worker
        worker.container.kill()
        worker.wait()

    def sigstop(self, step, seat, fault):
        process = seat.worker.container
        process.kill("SIGSTOP")
        self.stop.wait(step.seconds)
        process.kill("SIGCONT")

    def child_kill(self, step, seat, fault):
        with suppress(psutil.NoSuchProcess, IndexError):
            child = random.Random(step.at).choice(seat.worker.container.children())
            child.kill()
            fault.pid = child.pid
        fault.note = f"pid {fault.pid}"

    def cut(self, step, seat, fault):
        worker, noticed = seat.worker, "Connection to broker lost"
        before = worker.logs().count(noticed)
        seat.proxy.cut()
        # RabbitMQ has taken its messages back, and until the worker knows that, it may run them.
        if isinstance(self.fleet.cluster.broker, RabbitMQ):
            with suppress(AssertionError):  # it had no connection
                wait_for(lambda: worker.logs().count(noticed) > before, timeout=3)

    def half_open(self, step, seat, fault):
        seat.proxy.half_open()
        self.stop.wait(step.seconds)
        seat.proxy.heal()

    def black_hole(self, step, seat, fault):
        seat.proxy.black_hole()
        self.stop.wait(step.seconds)
        seat.proxy.heal()

    def silence(self, step, seat, fault):
        """Nothing ends these connections, so the worker must notice by itself."""
        seat.proxy.silence()
        self.stop.wait(step.seconds)

    def pool_restart(self, step, seat, fault):
        if ask(self.fleet.cluster, seat.worker, "pool_restart", 5) is None:
            fault.note = "unanswered"

    def latency(self, step, seat, fault):
        seat.proxy.delay = 0.05
        self.stop.wait(step.seconds)
        seat.proxy.delay = 0

    def large(self, step, seat, fault):
        self.publisher.large = 50

    def etas(self, step, seat, fault):
        self._delay(min(self.fleet.wait / 2, 10))

    def parked(self, step, seat, fault):
        self._delay(self.fleet.wait + 8)

    def _delay(self, seconds):
        count = min(2000, len(self.history.sent) // 10 + 50)
        self.publisher.countdowns.extend([seconds] * count)

    def undecodable(self, step, seat, fault):
        self.publisher.undecodable = 8

    def fatal_request(self, step, seat, fault):
        self.publisher.flaws.append(step.kind)

    killer_request = fatal_request

    def database_outage(self, step, seat, fault):
        flag = self.fleet.cluster.folder / DATABASE_DOWN
        flag.touch()
        self.stop.wait(step.seconds)
        flag.unlink()

    def replay(self, step, seat, fault):
        fault.note = f"{self.clients.replay(bad_ones=True)} letters"

    def unwritable_letters(self, step, seat, fault):
        with _refusing_letters(self.fleet.cluster.broker):
            self.publisher.flaws.extend([FAILS] * 5)
            self.stop.wait(step.seconds)

    def full_redis(self, step, seat, fault):
        client = self.fleet.cluster.broker.client
        client.config_set("maxmemory", 1)
        self.stop.wait(step.seconds)
        client.config_set("maxmemory", 0)

    def backend_outage(self, step, seat, fault):
        self._crash(self.backend, step.seconds)

    def broker_restart(self, step, seat, fault):
        broker = self.fleet.cluster.broker
        if isinstance(broker, Redis):
            self._crash(broker, step.seconds)
        else:
            # Killed, RabbitMQ would forget recent acks and itself cause duplicates.
            broker.restart()

    def _crash(self, redis, seconds):
        redis.container.kill()
        redis.container.wait()
        self.stop.wait(seconds)
        redis.start()


@contextmanager
def _refusing_letters(broker):
    """Have the dead-letter queue of "batch" take no more, and keep what it has."""
    if isinstance(broker, Redis):
        # A RENAME fails if there is no list, and the rest of the transaction still runs.
        swap = broker.client.pipeline().rename("batch.dead", "aside").set("batch.dead", "no list")
        swap.execute(raise_on_error=False)
        yield
        swap = broker.client.pipeline().delete("batch.dead").rename("aside", "batch.dead")
        swap.execute(raise_on_error=False)
    elif isinstance(broker, Sqs):
        url = broker.client.get_queue_url(QueueName="batch-dead")["QueueUrl"]
        size = "MaximumMessageSize"
        before = broker.client.get_queue_attributes(QueueUrl=url, AttributeNames=[size])
        broker.client.set_queue_attributes(QueueUrl=url, Attributes={size: "1024"})
        yield
        broker.client.set_queue_attributes(QueueUrl=url, Attributes=before["Attributes"])
    else:
        policy = "set_policy", "--apply-to", "queues", "full", r"^batch\.dead$"
        # Given both at once, RabbitMQ applies the length first, and drops what the queue has.
        broker.ctl(*policy, '{"overflow": "reject-publish"}')
        broker.ctl(*policy, '{"overflow": "reject-publish", "max-length": 0}')
        yield
        broker.ctl("clear_policy", "full")
