"""Fill a queue fast, with numbered copies of one message that Celery published."""

import base64
import json
import uuid
from itertools import islice

import amqp


class Feed:
    """Make it before a worker consumes, which would take the original."""

    def __init__(self, cluster, task="work", padding="", tasks=1, **options):
        self.queue = options.get("queue", cluster.queue)
        self.padding = padding
        self.names = [f"{task}{number or ''}" for number in range(tasks)]
        cluster.app.send_task(task, (0, padding), **options)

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
        self.client.lpush(self.queue, self.copy(number))

    def fill(self, count):
        copies = map(self.copy, range(count))
        while chunk := list(islice(copies, min(200, 1 + 2**25 // len(self.body)))):
            self.client.lpush(self.queue, *chunk)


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
        self.channel.basic_publish(self.copy(number), routing_key=self.queue)

    def fill(self, count):
        for number in range(count - 1):
            self.send(number)
        # A channel keeps its order, so one confirmation covers them all.
        self.channel.basic_publish_confirm(self.copy(count - 1), routing_key=self.queue)
