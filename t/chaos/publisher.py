"""Publish numbered requests straight to the broker, and note which it confirmed."""

import random
import time
from contextlib import suppress

import kombu

from .settings import LEASE

CHUNK = 20


def task_id(number):
    return f"chaos-{number}"


def number_of(task_id):
    return int(task_id.removeprefix("chaos-"))


def workload(number):
    """Return the request's task and its seconds. A few outlast the grace, and fewer the lease."""
    if number % 33:
        return "batch", 0.05
    if number % (33 * 150) == 33:
        return "single", LEASE + 2
    return "single", 0.6 if number % (33 * 20) == 0 else random.Random(number).uniform(0, 0.05)


class Publisher:
    def __init__(self, cluster, history):
        self.cluster, self.history = cluster, history
        self.transactional = history.broker == "rabbitmq"
        self.producer = None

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
        try:
            self.producer = self.producer or self._connect()
            for number in range(first, first + count):
                numbers.append(number)
                self._publish(number)
            if self.transactional:
                self.producer.channel.tx_commit()
        except self._errors:
            self.history.uncertain.update(numbers)
            self.close()
            return False
        self.history.sent.update(dict.fromkeys(numbers, at))
        return True

    def _connect(self):
        options = {"read_timeout": 20, "write_timeout": 20, "socket_timeout": 20, "max_retries": 0}
        self.connection = kombu.Connection(self.cluster.broker.url, transport_options=options)
        self._errors = (
            kombu.exceptions.OperationalError,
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
        message = self.cluster.app.amqp.as_task_v2(task_id(number), name, (number, seconds), {})
        self.producer.publish(
            message.body,
            routing_key=self.cluster.queue,
            headers=message.headers,
            delivery_mode=2,
            **message.properties,
        )

    def close(self):
        if self.producer:
            self.producer = None
            with suppress(*self._errors):
                self.connection.collect()
