"""Publish numbered requests straight to the broker, and note which it confirmed."""

import hashlib
import time
import zlib
from collections import deque
from contextlib import nullcontext, suppress
from datetime import datetime, timezone

import kombu

from .workload import FAILS, PARTITIONS, UNDECODABLE, key_of, task_id, workload

CHUNK = 50
LARGE = 200_000  # bytes


class Publisher:
    def __init__(self, cluster, history):
        self.cluster, self.history = cluster, history
        self.transactional = history.broker in ("rabbitmq", "quorum")
        self.producer = None
        #: The countdowns of the next requests, and the flaws of the next that can have one.
        self.countdowns = deque()
        self.flaws = deque()
        #: How many of the next requests are large, and how many cannot be decoded.
        self.large = 0
        self.undecodable = 0
        #: Whether no worker of 1.1 is left. That has no partitions, and drops undecodables.
        self.upgraded = False

    def stream(self, count, seconds, stop):
        """Spread this many confirmed requests over the time, catching up after an outage."""
        began, sent = time.monotonic(), self.history.sent
        while len(sent) < count:
            if stop.wait(began + seconds * len(sent) / count - time.monotonic()):
                return
            if not self.send(min(CHUNK, count - len(sent))):
                stop.wait(0.2)

    def send(self, count):
        """Publish new numbers. None is ever sent again, so no duplicate is the publisher's."""
        first, at = len(self.history.sent) + len(self.history.uncertain), time.time()
        numbers = []
        in_line = []
        try:
            self.producer = self.producer or self._connect()
            with self.producer.batch() if self._pipelines else nullcontext():
                for number in range(first, first + count):
                    numbers.append(number)
                    if self._publish(number) == "ordered":
                        in_line.append(number)
            if self.transactional:
                self.producer.channel.tx_commit()
        except self._errors:
            self.history.uncertain.update(numbers)
            self.close()
            return False
        self.history.sent.update(dict.fromkeys(numbers, at))
        for number in in_line:
            if number not in self.history.etas and number not in self.history.flaws:
                self.history.lines.setdefault(key_of(number), []).append(number)
        return True

    def _connect(self):
        options = {"read_timeout": 20, "write_timeout": 20, "socket_timeout": 20, "max_retries": 0}
        options |= self.cluster.broker.options
        self._pipelines = self.history.broker == "redis" and hasattr(kombu.Producer, "batch")
        self.connection = kombu.Connection(self.cluster.broker.url, transport_options=options)
        self._errors = (
            kombu.exceptions.KombuError,
            *self.connection.connection_errors,
            *self.connection.channel_errors,
        )
        channel = self.connection.default_channel
        self.cluster.app.amqp.queues[self.cluster.queue](channel).declare()
        if self.transactional:
            # py-amqp waits for each confirm in turn. A commit confirms a chunk with one disk write.
            channel.tx_select()
        return kombu.Producer(channel)

    def _publish(self, number):
        name, seconds = workload(number)
        if name == "ordered" and not self.upgraded:
            name = "batch"
        flaw = self._flaw(name, number)
        eta = None
        if flaw:
            self.history.flaws[number] = flaw
        elif self.countdowns:
            due = self.history.etas[number] = time.time() + self.countdowns.popleft()
            eta = datetime.fromtimestamp(due, timezone.utc)
        args = number, seconds, flaw, "x" * LARGE * (self.large > 0)
        self.large -= 1
        message = self.cluster.app.amqp.as_task_v2(
            task_id(number), name, args, {}, eta=eta, argsrepr="", kwargsrepr=""
        )
        content = {"body": message.body}
        if flaw == UNDECODABLE:
            content = {"body": "[[{", "content_type": "application/json"}
        self.producer.publish(
            **content,
            **self._route(name, number),
            headers=message.headers,
            delivery_mode=2,
            **message.properties,
        )
        return name

    def _flaw(self, name, number):
        if self.undecodable > 0 and self.upgraded and name != "single":
            self.undecodable -= 1
            return UNDECODABLE
        if name == "batch" and self.flaws:
            return self.flaws.popleft()
        return FAILS if number % 1000 == 6 else None

    def _route(self, name, number):
        """Find a partition as the manual tells a sender that lacks this package to."""
        if name != "ordered":
            return {"routing_key": self.cluster.queue}
        key = b"%d" % key_of(number)
        if self.history.broker == "sqs":
            group = hashlib.sha256(key).hexdigest()
            return {"routing_key": "ordered.fifo", "MessageGroupId": group}
        return {"routing_key": f"ordered.{zlib.crc32(key) % PARTITIONS}"}

    def close(self):
        if self.producer:
            self.producer = None
            with suppress(*self._errors):
                self.connection.collect()
