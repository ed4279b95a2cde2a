"""All that was seen in one experiment, as plain data. Times are those of ``time.time``."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

FATAL, UNPLANNED = "by a fatal request", "not injected"


@dataclass
class Fault:
    kind: str
    begin: float
    end: float
    worker: str | None = None  # None for one that all workers feel
    pid: int | None = None  # of a killed child
    note: str = ""


@dataclass
class Run:
    numbers: list
    worker: str
    pid: int
    start: float
    end: float  # of a run that never finished, when it should have
    finished: bool = True
    key: int | None = None
    in_order: list = field(default_factory=list)  # those that have not lost their place
    partition_key: int | None = None
    raised: bool = False  # because the database was down
    retried: list = field(default_factory=list)
    replaced: list = field(default_factory=list)  # each coalesced request, and the one that ran


@dataclass
class Call:
    argument: int
    began: float
    ended: float = math.inf
    outcome: str = ""  # "returned", "raised" or "unsent", and empty while the caller waits
    value: object = None


class Letter(NamedTuple):
    number: int
    error: str
    at: float


class Incident(NamedTuple):
    """Something that a worker did wrong."""

    category: str
    worker: str
    at: float
    text: str


class Sample(NamedTuple):
    threads: int
    descriptors: int
    megabytes: float


@dataclass
class History:
    broker: str
    seconds: float = 0
    shortfall: str = ""  # set if time ran out before all was published and injected
    sent: dict = field(default_factory=dict)  # number -> when its confirmed publish began
    uncertain: set = field(default_factory=set)  # published, but never confirmed
    stored: set = field(default_factory=set)  # with the right result in the backend
    left: dict = field(default_factory=dict)  # number -> where in the broker it was at the end
    flaws: dict = field(default_factory=dict)  # number -> what is wrong with a bad request
    etas: dict = field(default_factory=dict)  # number -> the time before which it must not run
    parked: set = field(default_factory=set)
    lines: dict = field(default_factory=dict)  # partition key -> confirmed numbers with no ETA
    calls: list = field(default_factory=list)
    letters: set = field(default_factory=set)  # every dead letter that was ever seen
    dead_letters: set = field(default_factory=set)  # the numbers of those left at the end
    replays: dict = field(default_factory=dict)  # number -> when each of its letters was replayed
    acks: dict = field(default_factory=dict)  # (worker, number) -> when it had sent each
    copies: dict = field(default_factory=dict)  # number -> each one's worker, start and ack
    trials: dict = field(default_factory=dict)  # number -> when it was copied for a last chance
    runs: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    incidents: list = field(default_factory=list)
    samples: dict = field(default_factory=dict)  # worker -> one of its main process each second
    pools: dict = field(default_factory=dict)  # worker -> its pool
    old: set = field(default_factory=set)  # the workers that ran 1.1

    def runs_by_number(self):
        found = defaultdict(list)
        for run in sorted(self.runs, key=lambda run: run.start):
            for number in run.numbers:
                found[number].append(run)
        return dict(found)


def read_runs(ledger):
    """Pair the ledger's starts with their ends, by thread."""
    runs, latest = [], {}
    for entry in sorted(ledger.read("start") + ledger.read("end"), key=lambda entry: entry["at"]):
        worker, pid, at = entry["worker"], entry["pid"], entry["at"]
        thread = worker, pid, entry["thread"]
        if entry["event"] == "start":
            end = at + entry["seconds"]
            runs.append(Run(entry["numbers"], worker, pid, at, end, False, **entry["notes"]))
            latest[thread] = runs[-1]
        elif run := latest.pop(thread, None):
            run.end, run.finished = at, True
    return runs


def read_ledger(ledger, history):
    """Add the runs and the acks, and as faults, the deaths that fatal requests caused."""
    history.runs = read_runs(ledger)
    repeated = {number for number, runs in history.runs_by_number().items() if len(runs) > 1}
    firsts = {run.numbers[0] for run in history.runs}
    for entry in ledger.read("ack"):
        for number in repeated.intersection(entry["numbers"]) | (firsts & {*entry["numbers"]}):
            history.acks.setdefault((entry["worker"], number), []).append(entry["at"])
    _read_copies(ledger, history, repeated)
    _read_deaths(ledger, history)


def _read_copies(ledger, history, repeated):
    for entry in ledger.read("copy"):
        history.parked.update(entry["parked"])
        for number in entry["trials"]:
            history.trials.setdefault(number, []).append(entry["at"])
        # Redis parks a request in one script, which cannot leave two messages.
        atomic = entry["parked"] if history.broker == "redis" else ()
        for number in repeated.intersection(entry["numbers"]).difference(atomic):
            history.copies.setdefault(number, []).append([entry["worker"], entry["at"], math.inf])
    for entry in ledger.read("ack"):
        for number in history.copies.keys() & entry["replaced"]:
            for copy in history.copies[number]:
                if copy[0] == entry["worker"] and copy[1] <= entry["at"]:
                    copy[2] = min(copy[2], entry["at"])


def _read_deaths(ledger, history):
    killed = set()
    for entry in ledger.read("fatal"):
        worker, at = entry["worker"], entry["at"]
        if history.pools[worker] == "prefork" and not entry["whole"]:
            history.faults.append(Fault("child-kill", at, at, worker, entry["pid"], FATAL))
        else:
            history.faults.append(Fault("sigkill", at, at + 0.1, worker, note=FATAL))
            killed.add((worker, "exited with status -9"))
    history.incidents = [i for i in history.incidents if (i.worker, i.text) not in killed]
