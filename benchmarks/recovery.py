"""How soon held work returns when its worker goes, and what holding it costs."""

import math
import time

from t.harness.process import wait_for

from .usage import Usage

HELD = 1000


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
    """Have a worker take requests whose ETA is far off, and then stop it."""
    count = lab.scaled(count)
    with lab.run(contender) as run:
        feed = run.feed(countdown=1800)
        worker = run.worker(flush_every=500, flush_interval=60)
        before = worker.usage.peak_megabytes(main_only=True)
        feed.fill(count)
        run.wait_until_held(count)
        worker.usage.wait_until_idle(timeout=30)
        each = 1000 * (worker.usage.peak_megabytes(main_only=True) - before) / count

        start = time.monotonic()
        worker.process.kill("SIGTERM")
        wait_for(lambda: run.broker.client.llen(run.cluster.queue) == count, "the hand-back")
        return {"count": count, "each": each, "all": time.monotonic() - start}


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
