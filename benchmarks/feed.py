"""Fill a queue fast, with numbered copies of one message that Celery published."""

import base64
import json
import uuid
import zlib
from collections import defaultdict
from itertools import islice

import amqp


class Feed:
    """Make it before a worker consumes, which would take the original."""

    def __init__(self, cluster, task="work", padding="", tasks=1, keys=0, partitions=0, **options):
        self.partitions = [
            f"{task}.{zlib.crc32(b'%d' % key) % partitions}" for key in range(partitions and keys)
        ]
        self.queue = options.get("queue", cluster.queue)
        self.padding = padding
        self.names = [f"{task}{number or ''}" for number in range(tasks)]
        cluster.app.send_task(task, (0, padding), **options)

    def queue_of(self, number):
        return self.partitions[number % len(self.partitions)] if self.partitions else self.queue

    def stamp(self, number, body, headers, properties):
        """Give the original a new identity, in place, and return its new body."""
        task_id = str(uuid.uuid4())
        headers.update(id=task_id, root_id=task_id, task=self.names[number % len(self.names)])
        properties["correlation_id"] = task_id
        return body.replace(b"[[0,", b"[[%d," % number, 1)


class RedisFeed(Feed):
    def __init__(self, cluster, **message):
        super().__init__(cluster, **message)
        self.client = cluster.broker.client
        self.envelope = json.loads(self.client.rpop(self.queue))
        self.body = base64.b64decode(self.envelope["body"])

    def copy(self, number):
        headers, properties = self.envelope["headers"], self.envelope["properties"]
        body = self.stamp(number, self.body, headers, properties)
        properties["delivery_tag"] = str(uuid.uuid4())
        return json.dumps({**self.envelope, "body": base64.b64encode(body).decode()})

    def send(self, number):
        self.client.lpush(self.queue_of(number), self.copy(number))

    def fill(self, count):
        numbers = iter(range(count))
        while chunk := list(islice(numbers, min(200, 1 + 2**25 // len(self.body)))):
            lists = defaultdict(list)
            for number in chunk:
                lists[self.queue_of(number)].append(self.copy(number))
            for queue, copies in lists.items():
                self.client.lpush(queue, *copies)


class AmqpFeed(Feed):
    def __init__(self, cluster, channel, **message):
        super().__init__(cluster, **message)
        self.channel = channel
        original = channel.basic_get(self.queue, no_ack=True)
        body = original.body
        self.body = body.encode() if isinstance(body, str) else bytes(body)
        self.properties = original.properties
        # A quorum queue adds its own on delivery.
        headers = self.properties["application_headers"]
        for name in [name for name in headers if name.startswith("x-")]:
            del headers[name]

    def copy(self, number):
        headers = self.properties["application_headers"]
        body = self.stamp(number, self.body, headers, self.properties)
        return amqp.Message(body, **self.properties)

    def send(self, number):
        self.channel.basic_publish(self.copy(number), routing_key=self.queue_of(number))

    def fill(self, count):
        for number in range(count - 1):
            self.send(number)
        # A channel keeps its order, so one confirmation covers them all.
        last = count - 1
        self.channel.basic_publish_confirm(self.copy(last), routing_key=self.queue_of(last))
