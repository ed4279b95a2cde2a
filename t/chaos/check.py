"""Judge a history against the guarantees. No I/O and no clock."""

import math
from bisect import bisect
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from .history import Incident, Sample
from .schedule import OF_REQUESTS, POOLS
from .settings import MAX_CRASHES
from .workload import ERRORS, document, key_of, workload

IN_TRANSIT = 0.2  # seconds for which an ack that was written to RabbitMQ may not have arrived
NOTICE = 1  # seconds after a parting in which a worker, not yet knowing of it, may start a run
CLOCKS = 0.001  # seconds by which a worker may err as it moves an ETA to its monotonic clock
#: Celery times an ordinary task's ETA. On gevent it counts from when the loop last read the clock,
#: and so can be early by as long as that has been busy. Such runs are counted apart.
STALE_LOOP = 0.5
COPYING = 10  # seconds within which a worker has acked the original of a copy, or given up
LONG_POLL = 1  # seconds, as the harness sets it

ENDINGS = {"sigkill", "sigterm", "group-sigterm", "upgrade"}
# These can take a message from a worker that lives on, and has its copy still.
PARTINGS = {"sigstop", "cut", "half-open", "black-hole", "silence", "broker-restart"}
# These are no reason for anything to run twice.
HARMLESS = {"pool-restart", "latency", "replay", "unwritable-letters", *OF_REQUESTS}

LONG_LIVED = 30  # samples
GROWTH = Sample(threads=3, descriptors=6, megabytes=40)  # large messages alone take about 15
SQS_CLIENTS = 80  # megabytes more on SQS, where each of up to ten threads gets a boto3 client


@dataclass
class Verdict:
    requests: dict = field(default_factory=dict)  # category -> numbers
    incidents: dict = field(default_factory=dict)  # category -> incidents
    growth: dict = field(default_factory=dict)  # long-lived worker -> (early, late) samples
    leaks: list = field(default_factory=list)  # workers
    duplicates: int = 0
    copied: int = 0  # requests that ran again because a fault left both a copy and its original
    timed_by_celery: int = 0  # ordinary tasks that Celery's timer for gevent began early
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
        *_out_of_line(history),
        *_wrong_letters(history, runs),
        *_stale(history, runs),
        *_early(history),
    ):
        verdict.requests.setdefault(category, []).append(number)
    verdict.copied = len(verdict.requests.pop("copied", ()))
    verdict.timed_by_celery = len(verdict.requests.pop("celery's timer", ()))
    for incident in (*history.incidents, *_wrong_calls(history)):
        verdict.incidents.setdefault(incident.category, []).append(incident)
    # A run that follows a replay or a retry was asked for.
    for number, each in runs.items():
        asked = len(history.replays.get(number, ())) + sum(number in run.retried for run in each)
        verdict.duplicates += max(len(each) - 1 - asked, 0)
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
            megabytes = GROWTH.megabytes + SQS_CLIENTS * (history.broker == "sqs")
            allowed = Sample(GROWTH.threads + slots, GROWTH.descriptors + slots, megabytes)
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
    if fault.kind == "unwritable-letters":  # 1.1 runs a request again if its letter is refused
        is_old = first.worker in history.old and (first.raised or number in history.flaws)
        return is_old and fault.begin <= second.start and first.start <= fault.end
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
        replays = list(history.replays.get(number, ()))
        latest = each[:1]  # the last run of each of the request's messages
        for run in each[1:]:
            if causes := [old for old in latest if _leads_to(history, number, old, run)]:
                latest.remove(causes[0])
            elif replays and replays[0] <= run.start:
                replays.pop(0)
                latest.pop()
            elif copies and copies.pop(0) <= run.start:
                yield "copied", number
            else:
                yield "unexplained", number
                break
            latest.append(run)


def _leads_to(history, number, first, second):
    explained = (_explains(history, fault, number, first, second) for fault in history.faults)
    return number in first.retried or any(explained)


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


def _out_of_line(history):
    """On all workers, a partitioned request starts only when its key's earlier ones are over."""
    by_key = {}
    for run in sorted(history.runs, key=lambda run: run.start):
        if run.partition_key is not None:
            by_key.setdefault(run.partition_key, []).append(run)
    for key, runs in by_key.items():
        for first, second in pairwise(runs):
            if first.finished and second.start < first.end and not _parted(history, first, second):
                yield "out of order", second.numbers[0]
        yield from _overtakers(history, history.lines.get(key, []), runs)


def _parted(history, *runs):
    """A batch goes on though its worker, frozen or cut off, has lost the partition."""
    partings = [fault for fault in history.faults if fault.kind in PARTINGS]
    return any(disturbs(history, fault, run, run.numbers[0]) for fault in partings for run in runs)


def _overtakers(history, line, runs):
    # One that is blamed for crashes ends with no run. Whether that was right is checked elsewhere.
    over = {each.number: each.at for each in history.letters if "WorkerLost" in each.error}
    for run in (run for run in runs if run.finished):
        for number in set(run.numbers).difference(run.retried):
            over[number] = min(over.get(number, math.inf), run.end)
    # A process can be killed once it has stored its results, and those requests do not run again.
    for run in reversed(runs):
        for number in history.stored.intersection(run.numbers):
            over.setdefault(number, run.end)
    confirmed = set(line)
    front = 0
    for run in runs:
        while front < len(line) and over.get(line[front], math.inf) <= run.start:
            front += 1
        numbers = [number for number in run.in_order if number in confirmed]
        if not numbers:
            continue
        ahead = line[front : bisect(line, max(numbers))]
        passed = (n for n in ahead if n not in numbers and over.get(n, math.inf) > run.start)
        if numbers != sorted(numbers) or any(True for _ in passed):
            yield "out of order", max(numbers)


def _wrong_letters(history, runs):
    """A letter must name its request's own flaw, or a cause from the manual that it met."""
    raised = {}
    for run in history.runs:
        for number in _served_by(run) if run.raised else ():
            if number not in run.retried:
                raised[number] = min(raised.get(number, math.inf), run.start)
    for number, error, at in sorted(history.letters):
        if number in history.flaws and ERRORS[history.flaws[number]] in error:
            continue
        if "the database is down" in error and raised.get(number, math.inf) <= at:
            continue
        alone = [run for run in runs.get(number, ()) if len(run.numbers) == 1 and run.start <= at]
        if "WorkerLostError" in error and sum(not run.finished for run in alone) >= MAX_CRASHES:
            continue
        if "WorkerLostError" in error and _lost_its_trial(history, number, alone, at):
            continue
        yield "wrong letter", number


def _lost_its_trial(history, number, alone, at):
    """On SQS, a request's last chance is also used up by a fault that takes its copy away."""
    sent = max((start for start in history.trials.get(number, ()) if start <= at), default=None)
    if history.broker != "sqs" or sent is None:
        return False
    runs = [run for run in alone if sent <= run.start and run.finished]
    if runs:
        return any(disturbs(history, fault, runs[0], number, at) for fault in history.faults)
    # The poll of a worker that has just gone may still be open.
    faults = (f for f in history.faults if f.kind in (*PARTINGS, *ENDINGS))
    return any(sent - LONG_POLL <= fault.end and fault.begin <= at for fault in faults)


def _served_by(run):
    return [*run.numbers, *(old for old, _ in run.replaced)]


def _stale(history, runs):
    """No request gives way to an older one, and the newest of each value reaches the body."""
    excused = set()  # 1.1 made no such promise
    for run in history.runs:
        for old, new in run.replaced:
            if old > new and run.worker in history.old:
                excused.add(old)
            elif old > new:
                yield "stale", old
    newest = {}
    for number in sorted(history.stored - history.flaws.keys()):
        if workload(number)[0] == "keyed":
            newest[key_of(number), document(number)] = number
    for number in sorted(set(newest.values()) - excused):
        if all(run.raised for run in runs.get(number, ())):
            yield "stale", number


def _early(history):
    for run in history.runs:
        for number in _served_by(run):
            by = history.etas.get(number, 0) - run.start
            is_celerys = (
                workload(number)[0] == "single" and history.pools.get(run.worker) == "gevent"
            )
            if by > CLOCKS:
                yield "celery's timer" if is_celerys and by < STALE_LOOP else "early", number


def _wrong_calls(history):
    """A call returns its own result, unless it could not be sent because of the broker."""
    outages = [f for f in history.faults if f.kind in ("broker-restart", "full-redis")]
    for call in history.calls:
        if call.outcome == "returned" and call.value == call.argument * 2:
            continue
        # The first call after a restart is the one to find that its connection is dead.
        near = (f for f in outages if f.begin <= call.ended and call.began <= f.end + NOTICE)
        if not (call.outcome == "unsent" and any(near)):
            text = f"call({call.argument}) {call.outcome or 'got no answer'}: {call.value}"
            yield Incident("wrong call", "the caller", call.began, text)


def _misplaced(history, runs):
    for number in sorted(history.left):
        yield "left held" if number in history.stored else "stranded", number
    for number in sorted((history.flaws.keys() & history.stored) ^ history.dead_letters):
        yield "dead letter", number
    # An unconfirmed request that ran did reach the broker. A call's result goes to its caller.
    owed = history.sent.keys() | {number for number in runs if number >= 0}
    for number in sorted(owed - history.stored - history.left.keys()):
        if any(run.finished for run in runs.get(number, ())):
            yield "no result", number
        else:
            yield "lost", number


def _early_and_late(samples):
    """Return the higher median of the first two fifths, and the median of the last.

    The first may be low for warming up, and the second for a reconnect that closed idle sockets.
    """
    fifth = len(samples) // 5
    parts = samples[:fifth], samples[fifth : 2 * fifth], samples[-fifth:]
    first, second, last = (Sample(*map(median, zip(*part, strict=True))) for part in parts)
    return Sample(*map(max, first, second)), last
