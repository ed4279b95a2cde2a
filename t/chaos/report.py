"""Put a verdict into words. Times are by the clock of the workers' logs."""

from collections import Counter
from datetime import datetime

from .history import FATAL, UNPLANNED, Sample
from .workload import task_id, workload

CATEGORIES = {
    "lost": "confirmed, never finished, and nowhere in the broker",
    "no result": "ran and was acked, but its result is not stored",
    "stranded": "not done, and still in the broker",
    "left held": "done, but still in the broker or in a worker's registry",
    "unexplained": "ran again with no fault to explain it",
    "out of order": "ran beside or after a later batch of its key",
    "dead letter": "failed and is not in the dead-letter queue, or is there and should not be",
    "wrong letter": "became a dead letter with no cause that the manual names",
    "stale": "was the newer version of a coalesced value, and gave way or never ran",
    "early": "ran before its ETA",
    "wrong call": "an awaited call got no answer, an error or another's result",
    "unexpected exits": "a worker exited without being told to",
    "wedged": "a worker did not start, stop, answer or take work",
}


def describe(history, verdict, limit=None):
    """Return the details, at most ``limit`` of each category, and then the summary."""
    lines, runs = [], history.runs_by_number()
    for category, meaning in CATEGORIES.items():
        if verdict.count(category):
            lines.append(f"{category} ({verdict.count(category)}): {meaning}")
        for incident in verdict.incidents.get(category, [])[:limit]:
            lines.append(
                f"  {_clock(incident.at)} {_who(history, incident.worker)} {incident.text}"
            )
            lines += _nearby(history, [incident.at], {incident.worker}, seconds=10)
        for numbers in _alike(history, runs, verdict.requests.get(category, []))[:limit]:
            lines += _requests(history, numbers, runs.get(numbers[0], []))
    for worker in verdict.leaks:
        lines.append(f"leak in {_who(history, worker)}, sampled about every 5 s:")
        for name, *values in zip(Sample._fields, *history.samples[worker][::5], strict=True):
            lines.append(f"  {name} " + " ".join(f"{value:.0f}" for value in values))
    return "\n".join([*lines, *_summary(history, verdict)]) + "\n"


def timeline(history):
    return "".join(f"{_fault(history, fault)}\n" for fault in history.faults)


def _summary(history, verdict):
    done = len(history.stored & history.sent.keys())
    yield f"sent {len(history.sent)}, done {done}, uncertain publishes {len(history.uncertain)}"
    yield ", ".join(f"{category} {verdict.count(category)}" for category in CATEGORIES)
    yield from _coverage(history)
    exposed = f"{verdict.excusable:.1%} of all runs were open or unacked at a fault"
    yield f"duplicates {verdict.duplicates}, {verdict.copied} by an interrupted copy; {exposed}"
    yield f"ordinary tasks that Celery's gevent timer began early {verdict.timed_by_celery}"
    injected = [fault for fault in history.faults if fault.note not in (FATAL, UNPLANNED)]
    calm = max((fault.end for fault in injected), default=0)
    amid = {number for run in history.runs if run.start <= calm for number in run.numbers}
    ever = {number for run in history.runs for number in run.numbers}
    yield f"{len(amid) / max(len(ever), 1):.0%} of the requests ran before the last fault ended"
    kinds = Counter(f.kind + " unanswered" * (f.note == "unanswered") for f in injected)
    counts = ", ".join(f"{kind} {count}" for kind, count in sorted(kinds.items()))
    yield f"faults {len(injected)}: {counts}"
    notes = Counter(fault.note for fault in history.faults)
    yield f"deaths by fatal requests {notes[FATAL]}, other lost connections {notes[UNPLANNED]}"
    for worker, (early, late) in verdict.growth.items():
        changes = zip(early._fields, early, late, strict=True)
        yield (
            f"{'leak' if worker in verdict.leaks else 'flat'}: {_who(history, worker)} over about"
            f" {len(history.samples[worker])} s, "
            + ", ".join(f"{name} {a:.0f} to {b:.0f}" for name, a, b in changes)
        )
    if not verdict.growth:
        yield "no worker lived long enough to show a leak"
    if history.shortfall:
        yield f"shortfall: {history.shortfall}"
    result = f"FAILED ({', '.join(sorted(verdict.violations))})" if verdict.violations else "passed"
    yield f"{result} in {history.seconds:.0f} s"


def _coverage(history):
    """Say how much each check had to look at."""
    in_line = sum(map(len, history.lines.values()))
    coalesced = sum(len(run.replaced) for run in history.runs)
    old = sum(len(run.numbers) for run in history.runs if run.worker in history.old)
    yield (
        f"partitioned {in_line}, coalesced {coalesced}, with an ETA {len(history.etas)},"
        f" parked {len(history.parked)}, run by 1.1 {old}"
    )
    yield f"calls {dict(Counter(call.outcome for call in history.calls))}"
    good = Counter(e.error.split("(")[0] for e in history.letters if e.number not in history.flaws)
    yield (
        f"bad requests {dict(Counter(history.flaws.values()))}, letters of good ones {dict(good)},"
        f" replayed {sum(map(len, history.replays.values()))}"
    )


def _alike(history, runs, numbers):
    """Group the requests that have the same story."""
    groups = {}
    for number in numbers:
        story = tuple(map(id, runs.get(number, ()))) or int(history.sent.get(number, 0))
        groups.setdefault((history.left.get(number), story), []).append(number)
    return list(groups.values())


def _requests(history, numbers, runs):
    first = numbers[0]
    sent = history.sent.get(first)
    others = f" with {' '.join(map(str, numbers[1:9]))}" if numbers[1:] else ""
    others += f" and {len(numbers) - 9} more" if numbers[9:] else ""
    yield (
        f"  {task_id(first)} ({workload(first)[0]}){others}:"
        f" sent {_clock(sent) if sent else 'unconfirmed'},"
        f" now {history.left.get(first, 'nowhere in the broker')}"
    )
    if first in history.etas:
        yield f"    ETA   {_clock(history.etas[first])}"
    for letter in sorted(each for each in history.letters if each.number == first):
        yield f"    letter {_clock(letter.at)} {letter.error}"
    for run in runs:
        end = _clock(run.end) if run.finished else "never finished"
        who = f"{_who(history, run.worker)} pid {run.pid}"
        yield f"    run   {_clock(run.start)} - {end} {who}, of {len(run.numbers)}"
    times = [at for run in runs for at in (run.start, run.end)] or [sent or 0]
    yield from _nearby(history, times, {run.worker for run in runs})


def _nearby(history, times, workers, seconds=5):
    for fault in history.faults:
        close = any(fault.begin - seconds <= at <= fault.end + seconds for at in times)
        if close and (not workers or fault.worker in (None, *workers)):
            yield f"    fault {_fault(history, fault)}"


def _fault(history, fault):
    whom = _who(history, fault.worker) if fault.worker else ""
    return f"{_clock(fault.begin)} - {_clock(fault.end)} {fault.kind} {whom} {fault.note}".rstrip()


def _who(history, worker):
    return f"{worker}/{history.pools.get(worker)}" + "/1.1" * (worker in history.old)


def _clock(at):
    return datetime.fromtimestamp(at).time().isoformat("milliseconds")
