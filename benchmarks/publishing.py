"""What a message costs to publish."""

import base64
import json
import time

from .tally import checksum
from .usage import Usage


def work(requests):
    """No worker runs it."""


def publish(lab, contender, count, *, many):
    """Publish from this process, by ``delay_many`` or by a loop of ``delay``."""
    # Imported late, so that the other contenders can run without the package.
    from celery_batches import Batches

    arguments = [(number, "") for number in range(lab.scaled(count))]
    count = len(arguments)
    with lab.run(contender) as run:
        client, queue = run.broker.client, run.cluster.queue
        task = run.cluster.app.task(name="work", base=Batches, shared=False)(work)
        task.delay()  # Connects, and declares the queue.
        client.delete(queue)

        server = Usage(run.broker)
        start, zero = time.monotonic(), time.process_time()
        results = list(task.delay_many(arguments)) if many else [task.delay(*a) for a in arguments]
        figures = {
            "count": count,
            "producer": 1e6 * (time.process_time() - zero) / count,
            "broker": 1e6 * server.cpu() / count,
            "rate": count / (time.monotonic() - start),
        }

        bodies = [base64.b64decode(json.loads(raw)["body"]) for raw in client.lrange(queue, 0, -1)]
        assert len(bodies) == len(results) == count, f"{len(bodies)} were published, of {count}"
        assert checksum(json.loads(b)[0] for b in bodies) == checksum(arguments), "wrong checksum"
        return figures
