"""What a message costs to consume. Each function makes one run and returns its figures."""

import resource
import statistics
import time

import redis

from t.harness.process import wait_for

from .lab import ORDINARY
from .usage import Usage

SLOW = {"sleep": 0.5, "flush_every": 10, "flush_interval": 0.5}


def backlog(
    lab, contender, count, broker="redis", *, size=500, padding=0, task="work", results=False,
    waiting=0, conf=(), interval=60, cap=None, **options,
):  # fmt: skip
    """Drain a full queue, beside ``waiting`` requests that have a far ETA, or a key each."""
    # Whole batches only, so that the last does not wait for its interval.
    batched = contender != ORDINARY and task == "work" and not cap
    tasks = options.get("tasks", 1)
    count = lab.scaled(count, size * options.get("keys", tasks) if batched else 1)
    with lab.run(contender, broker) as run:
        feed = run.feed(task=task, padding="x" * padding, tasks=tasks, **_routing(options))
        if waiting:
            waiting = lab.scaled(waiting, size)
            run.feed(**{"padding": "own key"} if "keys" in options else {"countdown": 1800}).fill(
                waiting
            )
        backend = run.broker.url.removesuffix("/0") + "/1" if results else None
        worker = run.worker(
            {"result_backend": backend, **dict(conf)},
            flush_every=size,
            flush_interval=interval,
            **options,
        )
        for pid in worker.usage.pids if cap else ():
            resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
        if waiting:
            run.wait_until_held(waiting)
            worker.usage.wait_until_idle(timeout=30)

        # Paused, the worker meets the whole backlog at once, with its start-up behind it.
        worker.process.kill("SIGSTOP")
        feed.fill(count)
        server = Usage(run.broker)
        server.wait_until_idle()
        server.restart()
        worker.usage.restart()
        start = time.monotonic()
        worker.process.kill("SIGCONT")

        figures = _finish(run, worker, server, count, feed.padding, waiting)
        if results:
            with redis.Redis.from_url(backend) as client:
                assert client.dbsize() == count, f"{client.dbsize()} results, of {count}"
        rate = count / (max(worker.tally.times(count)) - start)
        return {**figures, "rate": rate, "script": run.longest_script()}


def trickle(
    lab, contender, count, broker="redis", *, rate=200, interval=0.1, conf=None, beside=False,
    **options,
):  # fmt: skip
    """Publish at a steady rate, far below what the worker can take.

    With ``beside``, the calls are for an ordinary task, on the worker's second queue.
    """
    count = max(2, lab.scaled(count))
    with lab.run(contender, broker) as run:
        second = {"task": "plain", "queue": run.cluster.add_queue("second")} if beside else {}
        feed = run.feed(**second)
        worker = run.worker(conf, flush_every=500, flush_interval=interval, **options)
        server = Usage(run.broker)
        worker.usage.restart()
        start, sent = time.monotonic(), []
        for number in range(count):
            time.sleep(max(0, start + number / rate - time.monotonic()))
            sent.append(time.monotonic())
            feed.send(number)

        figures = _finish(run, worker, server, count)
        waits = [1000 * (b - a) for a, b in zip(sent, worker.tally.times(count), strict=True)]
        percentiles = statistics.quantiles(waits, n=100, method="inclusive")
        return {**figures, "p50": percentiles[49], "p99": percentiles[98]}


def spread(lab, contender, count=300, **options):
    """Give a backlog to three idle workers."""
    with lab.run(contender) as run:
        feed = run.feed()
        workers = [run.worker(**SLOW, **options) for _ in range(3)]
        start = time.monotonic()
        feed.fill(count)
        wait_for(lambda: sum(worker.tally.count for worker in workers) == count, "all to run")
        run.wait_until_held(0)
        busiest = max(worker.tally.count for worker in workers)
        return {"count": count, "busiest": busiest, "all": time.monotonic() - start}


def idle(lab, contender, seconds=5, broker="redis", **options):
    """Watch a worker that has run a request, and gets no more."""
    with lab.run(contender, broker) as run:
        feed = run.feed(**_routing(options))
        worker = run.worker(flush_every=500, flush_interval=0.01, **options)
        feed.send(0)
        worker.wait_until_run(1)
        worker.usage.restart()
        time.sleep(seconds)
        return {"share": 100 * worker.usage.cpu() / seconds}


def _routing(options):
    return {name: options[name] for name in ("keys", "partitions") if name in options}


def _finish(run, worker, server, count, padding="", waiting=0):
    worker.wait_until_run(count)
    worker.usage.wait_until_idle(timeout=30)
    server.wait_until_idle(timeout=60)  # RabbitMQ is slow to take acks that are out of order
    figures = {
        "count": count,
        "cpu": 1e6 * worker.usage.cpu() / count,
        "broker": 1e6 * server.cpu() / count,
        "memory": worker.usage.peak_megabytes(),
        "main": worker.usage.peak_megabytes(main_only=True),
    }

    run.check_acknowledged(worker, waiting)
    worker.tally.check(count, padding)
    return figures
