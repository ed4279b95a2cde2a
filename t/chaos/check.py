"""Judge a history against the guarantees. No I/O and no clock."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from .history import Sample
from .schedule import POOLS
from .workload import fails

IN_TRANSIT = 0.2  # seconds for which an ack that was written to RabbitMQ may not have arrived
NOTICE = 1  # seconds after a parting in which a worker, not yet knowing of it, may start a run
COPYING = 10  # seconds within which a worker has acked the original of a copy, or given up

# These can take a message from a worker that lives on, and has its copy still.
PARTINGS = {"sigstop", "cut", "half-open", "black-hole", "broker-restart"}
# These are no reason for anything to run twice.
HARMLESS = {"pool-restart", "latency", "large", "etas"}

LONG_LIVED = 30  # samples
GROWTH = Sample(threads=3, descriptors=6, megabytes=40)  # large messages alone take about 15


@dataclass
class Verdict:
    requests: dict = field(default_factory=dict)  # category -> numbers
    incidents: dict = field(default_factory=dict)  # category -> incidents
    growth: dict = field(default_factory=dict)  # long-lived worker -> (early, late) samples
    leaks: list = field(default_factory=list)  # workers
    duplicates: int = 0
    copied: int = 0  # requests that ran again because a fault left both a copy and its original
    excusable: float = 0  # the share of all runs that a fault would explain, if repeated
    shortfall: bool = False

    def count(self, category):
        return len(self.requests.get(category, ())) + len(self.incidents.get(category, ()))

    @property
    def violations(self):
        found = {*self.requests, *self.incidents}
        return found | {name for name in ("leaks", "shortfall") if getattr(self, name)}


def check(history):
    verdict, runs = Verdict(shortfall=bool(history.shortfall)), history.runs_by_number()
    for category, number in (
        *_misplaced(history, runs),
        *_unexplained(history, runs),
        *_out_of_order(history),
    ):
        verdict.requests.setdefault(category, []).append(number)
    verdict.copied = len(verdict.requests.pop("copied", ()))
    for incident in history.incidents:
        verdict.incidents.setdefault(incident.category, []).append(incident)
    verdict.duplicates = sum(len(each) - 1 for each in runs.values())
    excusable = sum(
        any(disturbs(history, fault, run, run.numbers[0]) for fault in history.faults)
        for run in history.runs
    )
    verdict.excusable = excusable / max(1, len(history.runs))
    for worker, samples in history.samples.items():
        if len(samples) >= LONG_LIVED:
            early, late = verdict.growth[worker] = _early_and_late(samples)
            # Each of the pool's slots may come to have a thread, and a connection to the backend.
            slots = POOLS.get(history.pools.get(worker), 0)
            allowed = Sample(GROWTH.threads + slots, GROWTH.descriptors + slots, GROWTH.megabytes)
            if any(b - a > most for a, b, most in zip(early, late, allowed, strict=True)):
                verdict.leaks.append(worker)
    return verdict


def disturbs(history, fault, run, number, before=math.inf):
    """Tell whether this request's run was open, or not yet acked, at the fault."""
    if fault.kind in HARMLESS or fault.worker not in (None, run.worker) or fault.begin > before:
        return False
    if fault.kind == "child-kill" and fault.pid != run.pid:
        return False
    parting = fault.kind in PARTINGS
    if run.start > fault.end + NOTICE * parting:
        return False
    acks = [at for at in history.acks.get((run.worker, number), ()) if run.start <= at]
    if fault.kind in ("backend-outage", "full-redis"):  # they act only while outcomes are stored
        return fault.begin <= run.end and min(acks, default=math.inf) >= before
    # Only a fault of the connection makes an ack come to nothing.
    unsure = parting or (fault.kind == "sigkill" and history.broker in ("rabbitmq", "quorum"))
    if unsure:
        return fault.begin <= min(acks, default=math.inf) + IN_TRANSIT
    return min(acks, default=math.inf) >= before


def _explains(history, fault, number, first, second):
    """Either the first run was disturbed, or the second used a copy that was already stale."""
    spans_both = fault.begin <= first.start and second.start <= fault.end + NOTICE
    if fault.kind in PARTINGS and spans_both and disturbs(history, fault, second, number):
        return True
    return disturbs(history, fault, first, number, second.start)


def _interrupted_copies(history, number):
    """Return when each fault came that lay between a copy's publishing and the original's ack."""
    times = []
    for worker, start, ack in history.copies.get(number, ()):
        end = min(ack + IN_TRANSIT, start + COPYING)
        faults = (f for f in history.faults if f.kind in (*PARTINGS, "sigkill"))
        near = (f for f in faults if f.begin <= end and start <= f.end + NOTICE)
        times += [max(start, f.begin) for f in near if f.worker in (None, worker)][:1]
    return sorted(times)


def _unexplained(history, runs):
    for number, each in sorted(runs.items()):
        copies = _interrupted_copies(history, number)  # each leaves one more message
        for first, second in pairwise(each):
            if any(_explains(history, fault, number, first, second) for fault in history.faults):
                continue
            if not (copies and copies.pop(0) <= second.start):
                yield "unexplained", number
                break
            yield "copied", number


def _out_of_order(history):
    """On one worker a key's runs do not overlap, and on a queue that keeps order, keep to it."""
    latest, highest, batch = {}, {}, {}
    for run in sorted((run for run in history.runs if run.key is not None), key=lambda r: r.start):
        place = run.worker, run.key
        if place in latest and latest[place].finished and run.start < latest[place].end:
            yield "out of order", run.numbers[0]
        if set(run.numbers) <= batch.get(place, set()):  # all or part of it is running again
            highest[place] = min([highest.get(place, 0), *run.in_order])
        else:
            batch[place] = set(run.numbers)
        latest[place] = run
        for number in run.in_order if history.broker != "sqs" else ():
            if number < highest.get(place, 0):
                yield "out of order", number
            highest[place] = max(number, highest.get(place, 0))


def _misplaced(history, runs):
    for number in sorted(history.left):
        yield "left held" if number in history.stored else "stranded", number
    if history.dead_letters is not None:
        for number in sorted(set(filter(fails, history.stored)) ^ history.dead_letters):
            yield "dead letter", number
    # An unconfirmed request that ran did reach the broker.
    owed = history.sent.keys() | runs.keys()
    for number in sorted(owed - history.stored - history.left.keys()):
        if any(run.finished for run in runs.get(number, ())):
            yield "no result", number
        else:
            yield "lost", number


def _early_and_late(samples):
    """Return the medians of the second and the last fifth. The first is for warming up."""
    fifth = len(samples) // 5
    parts = samples[fifth : 2 * fifth], samples[-fifth:]
    return [Sample(*map(median, zip(*part, strict=True))) for part in parts]
