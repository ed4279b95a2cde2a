"""Once the faults are over: let the workers finish, then find where every request is."""

import json
import re
import time
from contextlib import suppress

from t.harness.brokers import RabbitMQ, Sqs
from t.harness.process import wait_for

from .control import ask
from .publisher import CHUNK
from .workload import PARTITIONS, number_of, result_of, task_id, workload

QUIET = 45  # seconds without a new result, after which the rest is stranded. A back-off is 30.
LIMIT = 180  # seconds in all, however the work goes
#: Each is longer by this many leases, for a deadly request returns only once a lease.
LEASES = 8


def settle(fleet, publisher, clients, backend, history):
    """Wait until all is done, nothing is held, and every worker has shown that it takes work."""
    cluster = fleet.cluster
    calm = progress = replayed = time.time()
    since = {}
    while True:
        busy = {run["worker"] for run in cluster.ledger.read("start") if run["at"] > calm}
        idle = [seat.worker for seat in fleet.seats.values() if seat.worker.name() not in busy]
        if note_results(backend, history):
            progress = time.time()
        if time.time() > min(progress + QUIET, calm + LIMIT) + LEASES * fleet.wait:
            break
        # A fatal request may still end a worker, and the new one gets as long as the others did.
        if any(time.time() < since.setdefault(w.name(), time.time()) + QUIET for w in idle):
            publisher.send(CHUNK)
        elif _is_done(cluster, clients, history):
            break
        if time.time() > replayed + 4:
            clients.replay(bad_ones=False)
            replayed = time.time()
        time.sleep(0.3)
    for worker in idle:
        fleet.blame("wedged", worker, "took no work once the faults were over")


def _is_done(cluster, clients, history):
    has_results = history.stored >= history.sent.keys() and clients.has_answers
    return has_results and _is_empty(cluster) and not clients.replay(bad_ones=False)


def _is_empty(cluster):
    broker = cluster.broker
    if isinstance(broker, RabbitMQ):
        return not _rabbitmq_queues(broker)
    # A message can move either way between the two.
    counts = broker.held, broker.depth, broker.held
    return not any(count(queue) for count in counts for queue in _queues(cluster))


def _queues(cluster):
    if isinstance(cluster.broker, Sqs):
        return [cluster.queue, "ordered.fifo"]
    return [cluster.queue, *(f"ordered.{number}" for number in range(PARTITIONS))]


def _rabbitmq_queues(broker):
    """List the queues that have requests, waiting, parked or held."""
    rows = broker.ctl("list_queues", "--no-table-headers", "name", "messages").splitlines()
    names = (name for name, count in map(str.split, rows) if count != "0")
    return [name for name in names if re.fullmatch(r"q\w{8}|ordered\.\d+|.*\.parked.*", name)]


def note_results(backend, history):
    """Add the results that have come since the last call, and return whether there were any."""
    before = len(history.stored)
    pending = list((history.sent.keys() | history.uncertain) - history.stored)
    for first in range(0, len(pending), 5000):
        numbers = pending[first : first + 5000]
        values = backend.client.mget(f"celery-task-meta-{task_id(n)}" for n in numbers)
        for number, value in zip(numbers, values, strict=True):
            if value and _is_right(number, json.loads(value), number in history.flaws):
                history.stored.add(number)
    return len(history.stored) > before


def _is_right(number, meta, is_bad):
    if is_bad:
        return meta["status"] == "FAILURE"
    result = meta["result"]
    # If the backend returns just after it refused an ordinary task's success, Celery's own tracer
    # stores that error as the task's failure.
    refused = isinstance(result, dict) and result.get("exc_module") == "redis.exceptions"
    return result == result_of(number) or (refused and workload(number)[0] == "single")


def check_registries(fleet):
    """Ask each worker what it believes that it still holds."""
    for seat in fleet.seats.values():
        seat.proxy.heal()  # Celery would wait for commands on a silent connection for ever
    for seat in fleet.seats.values():
        # A duplicate may still be running after the broker has let go of its message.
        deadline = time.monotonic() + 10
        while (held := ask(fleet.cluster, seat.worker, "inflight", 15)) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.3)
        if held is None:
            fleet.blame("wedged", seat.worker, "did not answer `inspect inflight`")
        elif held:
            fleet.blame("left held", seat.worker, f"has {len(held)} in flight: {held!s:.600}")


def search_redis(cluster):
    """Return where each message in the broker is."""
    client, left = cluster.broker.client, {}
    for key in _queues(cluster):
        for raw in client.lrange(key, 0, -1):
            left[number_of(json.loads(raw)["headers"]["id"])] = "in the queue"
    for raw in client.hvals("unacked"):
        left[number_of(json.loads(raw)[0]["headers"]["id"])] = "in the unacked hash"
    return left


def search_rabbitmq(cluster):
    """Return where each message in the broker is. This ends the workers and empties the queue."""
    # RabbitMQ shows what a worker held only by giving it back, and no other may then take it.
    running = [worker for worker in cluster.workers if worker.container.status == "running"]
    for worker in running:
        worker.container.kill("SIGSTOP")
    for worker in running:
        worker.teardown()
    queues = {*_queues(cluster), *_rabbitmq_queues(cluster.broker)}
    return dict.fromkeys(_drain(cluster, queues), "in a queue, or unacked")


search_quorum = search_rabbitmq


def search_sqs(cluster):
    """Return where each message in the broker is. This ends the workers."""
    for worker in cluster.workers:
        worker.teardown()
    left = {}
    for queue in _queues(cluster):
        wait_for(lambda q=queue: not cluster.broker.held(q), "what they held to return", 150)
        left |= dict.fromkeys(take_all(cluster, queue), f"in {queue}")
    return left


def take_all(cluster, queue):
    numbers = set()
    with cluster.broker.connect() as connection:
        channel = connection.default_channel
        for _ in range(cluster.broker.depth(queue)):
            message = channel.message_to_python(
                wait_for(lambda: channel.basic_get(queue, no_ack=True))
            )
            numbers.add(number_of(message.headers["id"]))
    return numbers


def _drain(cluster, queues):
    messages = []
    with cluster.broker.connect() as connection, suppress(TimeoutError):
        channel = connection.default_channel
        for queue in queues:
            channel.basic_consume(queue, no_ack=True, callback=messages.append)
        while True:
            connection.drain_events(timeout=0.7)
    return [number_of(message.headers["id"]) for message in messages]
