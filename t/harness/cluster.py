"""One test's workers, producer and ledger, on queues of their own."""

import functools
import json
import os
import uuid
from pathlib import Path

import kombu.pools
from pytest_celery import CeleryTestWorker

from .brokers import RabbitMQ, Redis, Sqs
from .forking import LAUNCH, ForkedProcess
from .ledger import Ledger
from .process import PATIENCE, LocalProcess, wait_for
from .settings import make_app


class Worker(CeleryTestWorker):
    has_answered = False

    def hostname(self):
        return f"{self.name()}@test"

    def wait_for_log(self, text, count=1):
        wait_for(lambda: self.logs().count(text) >= count, f"{self.name()} to log {text!r}")

    def wait(self, timeout=PATIENCE):
        return self.container.wait(timeout)

    def ask(self, command, **arguments):
        """Send a remote control command and return the reply."""
        if not self.has_answered:  # a worker says that it is ready before it listens
            self.await_control()
        replies = self.app.control.broadcast(
            command, arguments, destination=[self.hostname()], reply=True, timeout=30
        )
        assert replies, f"{self.name()} did not answer {command}"
        return replies[0][self.hostname()]

    def reconnect(self, cause):
        """Call something that breaks the connection, and wait until the worker has a new one."""
        before = self.logs().count("] Connected to")
        cause()
        self.wait_for_log("] Connected to", before + 1)
        self.await_control()

    def await_control(self):
        """Wait until commands are heard. Those sent before that are dropped."""
        wait_for(lambda: self.app.control.ping([self.hostname()], timeout=0.3), "a pong")
        self.has_answered = True

    def runs(self, count):
        """Wait until the main process counts this many as active. A body starts before that."""
        wait_for(lambda: len(self.ask("active")) == count, f"{count} active requests")

    def holds(self, count):
        """Wait until the worker's registry has this many deliveries."""
        wait_for(lambda: len(self.ask("inflight")) == count, f"{count} deliveries in flight")


class Cluster:
    def __init__(self, broker, folder, *, quorum=False, forks=False):
        self.forks = forks
        self.broker = broker
        self.folder = Path(folder)
        self.ledger = Ledger(folder)
        self.workers = []
        self.queue = f"q{uuid.uuid4().hex[:8]}"
        self.queue_arguments = {"x-queue-type": "quorum"} if quorum else {}
        self.queues = {self.queue: dict(self.queue_arguments)}
        self.conf = {
            "broker_url": broker.url,
            "broker_transport_options": dict(broker.options),
            "task_default_queue": self.queue,
            "control_exchange": f"control-{self.queue}",
            "event_exchange": f"events-{self.queue}",
        }
        if "T_FAST_PATH" in os.environ:
            self.conf["batches_fast_path"] = os.environ["T_FAST_PATH"]
        if isinstance(broker, RabbitMQ):
            self.conf["broker_transport_options"]["confirm_publish"] = True
        self._app = None

    def configure(self, transport=None, **conf):
        """Change settings, before the app is first used."""
        self.conf.update(conf)
        self.conf["broker_transport_options"].update(transport or {})

    def use_filesystem(self):
        """Switch to a transport that has only kombu's generic features."""
        (self.folder / "data").mkdir()
        folders = {f"data_folder_{end}": str(self.folder / "data") for end in ("in", "out")}
        control = {"control_folder": str(self.folder / "control")}
        self.configure(broker_url="filesystem://", transport=folders | control)

    def add_queue(self, suffix, **arguments):
        name = f"{suffix}-{self.queue[1:]}"
        self.queues[name] = {**self.queue_arguments, **arguments}
        return name

    def behind(self, proxy, **conf):
        """Return the settings for a worker that reaches the broker through a proxy."""
        return {"broker_url": proxy.reroute(self.broker.url), **conf}

    @property
    def app(self):
        """The producer: stock Celery, which knows no task."""
        if self._app is None:
            self._app = make_app(self.conf, self.queues)
            # A result that is collected later would try to reach a backend that is gone.
            self._app.backend.remove_pending_result = lambda result: result
        return self._app

    def worker(
        self, *arguments, pool="prefork", concurrency=1, module="t.harness.tasks",
        conf=None, env=None, wait=True, **tasks,
    ):  # fmt: skip
        """Start a plain worker. Other keywords name a task of the module and give its options."""
        name = f"w{len(self.workers) + 1}"
        setup = {
            "conf": {**self.conf, **(conf or {})},
            "queues": self.queues,
            "folder": str(self.folder),
            "tasks": tasks,
        }
        command = [*LAUNCH, "-A", module, "worker"]
        command += ["-n", f"{name}@test", "-P", pool, "-c", concurrency, "-l", "INFO"]
        command += arguments
        # gevent and eventlet patch before the imports, and a variable may be read during them.
        if self.forks and not env and pool not in ("gevent", "eventlet"):
            url = setup["conf"]["broker_url"]
            kind = functools.partial(ForkedProcess, broker_url=str(url), nth=len(self.workers))
        else:
            kind = LocalProcess
        env = {"T_SETUP": json.dumps(setup), "T_WORKER": name, "C_FORCE_ROOT": 1, **(env or {})}
        process = kind(name, command, self.folder, env=env, cwd=self.folder)
        process.is_ready = lambda: f"{name}@test ready." in process.logs()
        worker = Worker(process.start(), self.app)
        self.workers.append(worker)
        if wait:
            worker.ready()
            if pool in ("gevent", "eventlet") and not self.broker.url.startswith("sqs"):
                # These pools start to listen for commands in the background.
                worker.await_control()
        return worker

    def send(self, task, numbers, options=None, **kwargs):
        """Publish one request for each number, and return their results."""
        with self.app.producer_or_acquire() as producer:
            return [
                self.app.send_task(task, (n,), kwargs, producer=producer, **(options or {}))
                for n in numbers
            ]

    def batches(self, event="end", **match):
        """Return the numbers in each run that has ended (or, with "start", begun)."""
        return [entry["numbers"] for entry in self.ledger.read(event, **match)]

    def numbers(self, event="end", **match):
        return sorted(n for batch in self.batches(event, **match) for n in batch)

    def wait(self, count, event="end", timeout=PATIENCE, **match):
        """Wait until this many requests have ended, and return their sorted numbers."""
        wait_for(
            lambda: len(self.numbers(event, **match)) >= count,
            f"{count} requests to {event} {match or ''}",
            timeout,
        )
        return self.numbers(event, **match)

    def dead(self, task="batch"):
        """Count the letters in a task's default dead-letter queue."""
        return self.broker.depth(f"{task}-dead" if isinstance(self.broker, Sqs) else f"{task}.dead")

    def letters(self, task="batch"):
        """Take them out of it, as kombu's messages."""
        with self.broker.connect() as connection:
            channel = connection.default_channel
            found = (channel.basic_get(f"{task}.dead", no_ack=True) for _ in range(self.dead(task)))
            return [channel.message_to_python(message) for message in found]

    def assert_nothing_left(self):
        """Check that the broker has no message, waiting or held, once the workers are gone."""
        if isinstance(self.broker, RabbitMQ):
            # Asking RabbitMQ what is held is slow. A closed connection returns it to the queue.
            for worker in self.workers:
                worker.kill("SIGTERM")
            for worker in self.workers:
                worker.wait()
            if self.queue_arguments:
                self._await_quorum_queues()
        else:
            wait_for(self._is_drained, "nothing to wait or be held")
        assert {q: self.broker.depth(q) for q in self.queues} == dict.fromkeys(self.queues, 0)
        if isinstance(self.broker, Redis):
            assert self.broker.client.keys("*celery-batches:v1:leases*") == []

    def _await_quorum_queues(self):
        """They take in a requeue later, but before a message that is published after it."""
        with self.app.connection_for_write() as connection:
            channel = connection.default_channel
            for name in self.queues:
                queue, first = self.app.amqp.queues[name](channel), []
                queue.declare()
                wait_for(lambda q=queue: not q.queue_declare(passive=True).consumer_count)
                channel.basic_publish_confirm(channel.prepare_message(b"last"), routing_key=name)
                tag = channel.basic_consume(name, no_ack=True, callback=first.append)
                while not any(message.body == b"last" for message in first):
                    connection.drain_events(timeout=PATIENCE)
                channel.basic_cancel(tag)
                assert len(first) == 1, f"{len(first) - 1} messages were left in {name}"
                wait_for(lambda n=name: not self.broker.depth(n), "the count to follow")

    def _is_drained(self):
        counts = self.broker.held, self.broker.depth, self.broker.held  # it can move either way
        return not any(count(queue) for count in counts for queue in self.queues)

    def close(self):
        for worker in self.workers:
            worker.teardown()
        if self._app is not None:
            self._app.close()
        kombu.pools.reset()  # or the next test would get connections that a restart has broken
