"""What a message costs to publish."""

import base64
import json
import time

from .tally import checksum
from .usage import Usage


def work(requests):
    """No worker runs it."""


def publish(lab, contender, count, broker="redis", *, many, results=False):
    """Publish from this process, by ``delay_many`` or by a loop of ``delay``."""
    # Imported late, so that the other contenders can run without the package.
    from celery_batches import Batches

    arguments = [(number, "") for number in range(lab.scaled(count))]
    count = len(arguments)
    with lab.run(contender, broker) as run:
        if run.channel is not None:
            # The loop is then stock Celery's. delay_many waits for confirms all the same.
            run.cluster.configure({"confirm_publish": False})
        if results:
            run.cluster.configure(result_backend=lab.broker("Redis").url.removesuffix("0") + "1")
        task = run.cluster.app.task(name="work", base=Batches, shared=False)(work)
        task.delay(-1)  # Connects, and declares the queue.

        server = Usage(run.broker)
        start, zero = time.monotonic(), time.process_time()
        sent = task.delay_many(arguments) if many else [task.delay(*a) for a in arguments]
        figures = {
            "count": count,
            "producer": 1e6 * (time.process_time() - zero) / count,
            "broker": 1e6 * server.cpu() / count,
            "rate": count / (time.monotonic() - start),
        }

        _, *bodies = _take(run, count + 1)
        assert len(bodies) == len(sent) == count, f"{len(bodies)} were published, of {count}"
        assert checksum(json.loads(b)[0] for b in bodies) == checksum(arguments), "wrong checksum"
        return figures


def _take(run, count):
    if run.channel is None:
        envelopes = run.broker.client.lrange(run.cluster.queue, 0, -1)
        return [base64.b64decode(json.loads(raw)["body"]) for raw in reversed(envelopes)]
    messages = []
    run.channel.basic_consume(run.cluster.queue, no_ack=True, callback=messages.append)
    while len(messages) < count:
        run.channel.connection.drain_events(timeout=30)
    return [message.body for message in messages]
