"""Judge a history against the guarantees. No I/O and no clock."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from .history import Sample
from .schedule import POOLS

ACK = 1.0  # seconds from the end of a run until its ack must have reached the broker
NOTICE = 0.5  # seconds after a fault in which a worker, not yet knowing of it, may start a run

# These can take a message from a worker that lives on, and has its copy still.
PARTINGS = {"sigstop", "cut", "half-open", "black-hole", "broker-restart"}

LONG_LIVED = 30  # samples
GROWTH = Sample(threads=3, descriptors=6, megabytes=15)


@dataclass
class Verdict:
    requests: dict = field(default_factory=dict)  # category -> numbers
    incidents: dict = field(default_factory=dict)  # category -> incidents
    growth: dict = field(default_factory=dict)  # long-lived worker -> (early, late) samples
    leaks: list = field(default_factory=list)  # workers
    duplicates: int = 0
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
    for category, number in (*_misplaced(history, runs), *_unexplained(history.faults, runs)):
        verdict.requests.setdefault(category, []).append(number)
    for incident in history.incidents:
        verdict.incidents.setdefault(incident.category, []).append(incident)
    verdict.duplicates = sum(len(each) - 1 for each in runs.values())
    excusable = sum(any(disturbs(fault, run) for fault in history.faults) for run in history.runs)
    verdict.excusable = excusable / max(1, len(history.runs))
    for worker, samples in history.samples.items():
        if len(samples) >= LONG_LIVED:
            early, late = verdict.growth[worker] = _early_and_late(samples)
            # Each of the pool's slots may come to have a connection to the backend.
            slots = POOLS.get(history.pools.get(worker), 0)
            allowed = GROWTH._replace(descriptors=GROWTH.descriptors + slots)
            if any(b - a > most for a, b, most in zip(early, late, allowed, strict=True)):
                verdict.leaks.append(worker)
    return verdict


def disturbs(fault, run):
    """Tell whether the fault is a reason for the run's requests to be delivered again."""
    if fault.kind == "pool-restart" or fault.worker not in (None, run.worker):
        return False
    if fault.kind == "child-kill" and fault.pid != run.pid:
        return False
    # Neither of these keeps a finished run from its ack.
    acked = run.end + (0 if run.finished and fault.kind in ("sigterm", "backend-outage") else ACK)
    return fault.begin <= acked and run.start <= fault.end + NOTICE


def _explains(fault, first, second):
    """Either the first run was disturbed, or the second used a copy that was already stale."""
    stale = fault.kind in PARTINGS and fault.begin <= first.start and disturbs(fault, second)
    return stale or disturbs(fault, first)


def _unexplained(faults, runs):
    for number, each in sorted(runs.items()):
        if not all(any(_explains(fault, *pair) for fault in faults) for pair in pairwise(each)):
            yield "unexplained", number


def _misplaced(history, runs):
    for number in sorted(history.left):
        yield "left held" if number in history.stored else "stranded", number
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
