"""Publish numbered requests straight to the broker, and note which it confirmed."""

import time
from contextlib import nullcontext, suppress

import kombu

from .workload import task_id, workload

CHUNK = 50
#: Seconds for which the requests of an "etas" step wait, and the bytes of those of a "large" one.
COUNTDOWN, LARGE = 10, 200_000


class Publisher:
    def __init__(self, cluster, history):
        self.cluster, self.history = cluster, history
        self.transactional = history.broker in ("rabbitmq", "quorum")
        self.producer = None
        #: How many of the next requests get a countdown, and how many are large.
        self.etas = self.large = 0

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
            with self.producer.batch() if self._pipelines else nullcontext():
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
        args, countdown = (
            (number, seconds, "x" * LARGE * (self.large > 0)),
            COUNTDOWN * (self.etas > 0),
        )
        self.etas, self.large = self.etas - 1, self.large - 1
        message = self.cluster.app.amqp.as_task_v2(
            task_id(number), name, args, {}, countdown, argsrepr="", kwargsrepr=""
        )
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
