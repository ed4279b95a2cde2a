"""How soon held work returns when its worker goes, and what holding it costs."""

import math
import time

from t.harness.process import wait_for

from .usage import Usage

HELD = 1000
PARKED = "celery-batches:v1:parked:work"


def takeover(lab, contender, signal, deadline, **options):
    """Signal a worker that runs one batch and holds another, beside an idle second worker."""
    options.update(flush_every=HELD // 2)
    conf = {"worker_prefetch_multiplier": HELD}
    with lab.run(contender) as run:
        run.cluster.configure(transport={"visibility_timeout": 3600})
        run.feed().fill(HELD)
        first = run.worker(conf, sleep=3600, flush_interval=60, **options)
        first.wait_until_run(HELD // 2)
        run.wait_until_held(HELD)
        second = run.worker(conf, flush_interval=0.1, **options)

        start = time.monotonic()
        first.process.kill(signal)
        while second.tally.count < HELD and time.monotonic() < start + deadline:
            time.sleep(0.03)

        waits = [at - start if at else math.inf for at in second.tally.times(HELD)]
        figures = {"returned": sum(map(math.isfinite, waits)), "first": min(waits)}
        if figures["returned"] == HELD:
            run.check_acknowledged(second)
            second.tally.check(HELD)
        leases = max(waits) / options["lease"] if "lease" in options else None
        return {**figures, "all": max(waits), "leases": leases, "script": run.longest_script()}


def many_etas(lab, contender, count):
    """Have a worker park requests whose ETA is far off, watch it idle, and then stop it."""
    count = count and lab.scaled(count)
    with lab.run(contender) as run:
        feed = run.feed(countdown=86400)
        worker = run.worker(flush_every=500, flush_interval=60)
        before = worker.usage.peak_megabytes(main_only=True)
        worker.process.kill("SIGSTOP")
        feed.fill(count)
        worker.usage.restart()
        start = time.monotonic()
        worker.process.kill("SIGCONT")
        wait_for(lambda: run.broker.client.zcard(PARKED) == count, "the parking", timeout=600)
        figures = {"count": count}
        if count:
            figures["rate"] = count / (time.monotonic() - start)
            figures["cpu"] = 1e6 * worker.usage.cpu() / count
        worker.usage.wait_until_idle(timeout=30)
        figures["growth"] = worker.usage.peak_megabytes(main_only=True) - before

        worker.usage.restart()
        time.sleep(5)
        figures["share"] = 100 * worker.usage.cpu() / 5
        start = time.monotonic()
        worker.process.kill("SIGTERM")
        worker.process.wait()
        return {**figures, "stop": time.monotonic() - start}


def due_together(lab, contender, count):
    """Have parked requests fall due in the same second, and time them from their ETA."""
    count = lab.scaled(count, 500)
    with lab.run(contender) as run:
        wait = 25 + count / 5000
        feed = run.feed(countdown=wait)
        due = time.monotonic() + wait
        feed.fill(count)
        worker = run.worker(flush_every=500, flush_interval=0.1, park_after=20)
        wait_for(lambda: run.broker.client.zcard(PARKED) == count, "the parking")
        worker.wait_until_run(count)
        run.check_acknowledged(worker)
        worker.tally.check(count)
        waits = [at - due for at in worker.tally.times(count)]
        figures = {"count": count, "first": min(waits), "all": max(waits)}
        return {**figures, "script": run.longest_script()}


def renewal(lab, contender, count, lease):
    """Watch a worker for one lease while it holds a batch that is one request short."""
    count = lab.scaled(count)
    with lab.run(contender) as run:
        feed = run.feed()
        feed.fill(count)
        conf = {"worker_prefetch_multiplier": count + 1}
        worker = run.worker(conf, flush_every=count + 1, flush_interval=600, lease=lease)
        run.wait_until_held(count)
        worker.usage.wait_until_idle()

        server = Usage(run.broker)
        worker.usage.restart()
        time.sleep(lease)
        figures = {
            "count": count,
            "share": 100 * worker.usage.cpu() / lease,
            "broker_share": 100 * server.cpu() / lease,
            "script": run.longest_script(),
        }

        feed.send(count)
        worker.wait_until_run(count + 1)
        run.check_acknowledged(worker)
        worker.tally.check(count + 1)
        return figures
