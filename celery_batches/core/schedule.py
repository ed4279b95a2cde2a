"""One batch task's waiting requests, and which of them run next.

First come the *reruns*: the parts of batches that failed or died. Then comes the buffer. During an
outage either gives only one request at a time. The worker and the test kit both go by this.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

from .buffer import Buffer, Limits
from .chunks import chunks
from .crashes import Suspect, narrow, smaller
from .flush import Flush, Reason, members, only, part_of
from .isolation import Search
from .outage import Health, Outages
from .policy import Verdict
from .prefetch import Share
from .registry import Delivery, State

#: Seconds for which suspects are gathered before they are divided.
GATHER = 0.2
#: Stands for the key of a suspect whose key has not been asked for.
UNREAD = object()
_RERUNS = Reason.ISOLATION, Reason.PROBE


class Condition(IntEnum):
    """How an outage bears on a key, from least to most."""

    WELL = 0
    KEPT = 1  # some of its requests wait for something to pass
    PAUSED = 2
    TASK_PAUSED = 3


@dataclass(frozen=True)
class Rules:
    max_batches: float = math.inf
    max_batches_per_key: float = math.inf
    #: Nothing overtakes a rerun of its key.
    keep_order: bool = False
    isolate_failures: bool = False
    max_crashes: int | None = None
    max_outage: float | None = None
    #: Seconds from the start of a key's batch to the start of its next.
    key_interval: float = 0
    is_partitioned: bool = False


@dataclass(eq=False)
class Run:
    """A batch that has left the buffer. It waits among the reruns, or it runs."""

    flush: Flush[Delivery]
    key: Hashable = None
    #: The search that it is a part of.
    search: Search[Delivery] | None = None
    not_before: float = -math.inf
    #: It must have the worker to itself. Its key is not known, for ``flush_key`` may be fatal.
    last_chance: bool = False
    probe: bool = False
    began: float = -math.inf
    #: In the order in which the pool has them, each after those that it has replaced.
    deliveries: list[Delivery] = field(default_factory=list)
    #: False for requests that failed before they could run.
    ran: bool = True
    accepted: bool = False
    health: Health = Health.UNKNOWN
    #: If it died: what that means for its requests, and whether they count it as a crash.
    verdict: Verdict | None = None
    crashed: bool = False

    @property
    def is_asked_for(self) -> bool:
        """Whether it is a replay that is to run by itself, and so says nothing of an outage."""
        return any(each.alone for each in self.flush.items[:1])

    @property
    def is_stalled(self) -> bool:
        return self.search is not None and self.search.is_stalled

    @property
    def has_failed_alone(self) -> bool:
        return self.is_stalled or self.not_before > -math.inf


class Schedule:
    def __init__(self, limits: Limits, rules: Rules) -> None:
        self.buffer: Buffer[Delivery] = Buffer(limits)
        self.rules = rules
        self.outages = Outages()
        self.running: set[Run] = set()
        self.reruns: list[Run] = []
        #: Until when the whole task is paused by hand.
        self.not_before = -math.inf
        self._gathered: list[Suspect[Delivery]] = []
        self._gathered_until = math.inf
        self._repeated = False

    # What comes in

    def add_suspect(self, suspect: Suspect[Delivery], now: float) -> None:
        self._gathered.append(suspect)
        # A copy on trial would be blamed for the crash of any batch that began meanwhile.
        wait = 0 if suspect.crashes.on_trial else GATHER
        self._gathered_until = min(self._gathered_until, now + wait)

    def add_alone(self, delivery: Delivery) -> None:
        key = delivery.key
        if self.rules.keep_order and self.buffer.count([key]):
            # Reruns go before the buffer, so the key's earlier requests must be among them.
            self.buffer.force([key], Reason.ISOLATION)
            others = set(self.buffer.waiting_keys()) - {key}
            while flush := self.buffer.take(delivery.received, others):
                self.reruns.append(Run(flush, key))
        self.reruns.append(Run(Flush([delivery], Reason.ISOLATION, 0), key))

    def advance(self, now: float) -> list[Delivery]:
        """Let time pass, and return the requests whose ETA has come."""
        if now >= self._gathered_until:
            self._divide_suspects(now)
        for run in list(self.reruns):
            if not any(map(_waits, members(run.flush))):
                self.reruns.remove(run)
                if run.search is not None:
                    run.search.keep_only(_waits)
                    self._resume(run.search, now)
            elif run.search is not None and now >= run.search.deadline:
                run.search.give_up()
        return self.buffer.advance(now)

    def _divide_suspects(self, now: float) -> None:
        rules = self.rules
        waiting = [each for each in self._gathered if _waits(each.item)]
        self._gathered = []
        self._gathered_until = math.inf
        for flush in narrow(waiting, self.buffer.limits, rules.keep_order):
            crashes = flush.items[0].crashes
            if crashes and crashes.is_last_chance(rules.max_crashes):
                singles = (replace(flush, items=[item]) for item in flush.items)
                self.reruns += [Run(single, last_chance=True) for single in singles]
            else:
                self.reruns.append(_after_crash(flush, now))

    # What goes next

    def next_flush(self) -> float:
        if len(self.running) >= self.rules.max_batches:
            return math.inf
        times = [when for when, run in self._open_reruns() if not run.last_chance]
        if not self._waits_for_last_chance():
            blocked = self.blocked()
            paused = self.outages.paused_keys()
            gate = self.outages.task_not_before()
            times.append(max(gate, self.buffer.next_flush({*blocked, *paused})))
            if (sooner := self.outages.task_not_before(proven=True)) < gate:
                times.append(max(sooner, self.buffer.next_flush({*blocked, *self._unproven()})))
            due = (key for key in paused if key not in blocked and self.buffer.is_due(key))
            times += [max(gate, paused[key]) for key in due]
        return max(min(times, default=math.inf), self.not_before)

    def next_event(self) -> float:
        """Return when ``advance`` next has something to do, apart from a flush."""
        deadlines = (run.search.deadline for run in self.reruns if run.search is not None)
        return min(self.buffer.next_event(), self._gathered_until, *deadlines)

    def last_chance(self, now: float) -> Run | None:
        """Return the run that is to have the worker to itself now, if any."""
        due = [run for run in self._last_chances() if max(run.not_before, self.not_before) <= now]
        return min(due, key=lambda run: not is_on_trial(run.flush.items[0]), default=None)

    def _last_chances(self) -> list[Run]:
        """One whose key has turned out to be held neither runs nor holds up other keys."""
        return [run for run in self.reruns if run.last_chance and run.key not in self.buffer.held]

    def put_back(self, run: Run) -> None:
        """Undo the ``start`` of a last chance. It follows any that were put back before."""
        self.running.remove(run)
        begun = [place for place, each in enumerate(self.reruns, 1) if each.began > -math.inf]
        self.reruns.insert(max(begun, default=0), run)

    def take(self, now: float) -> Run | None:
        """Remove and return the next batch. ``end`` must be called for it."""
        if len(self.running) >= self.rules.max_batches:
            return None
        # What runs again for as long as the backend is down takes turns with the other keys.
        run = self._from_buffer(now) if self._repeated else None
        self._repeated = False
        # A probe should tell of the outage, not of a key's or a request's own fault.
        if self.outages.task_is_paused:
            unproven = self._unproven()
            run = run or self._next(now, unproven, fresh=True)
            run = run or self._next(now, set(filter(self.outages.is_doubtful, unproven)), True)
        if self.outages:
            run = run or self._next(now, fresh=True)
        run = run or self._next(now)
        if run:
            self.start(run, now)
        if run and run.probe:
            first, *rest = run.flush.items
            if rest:
                self.reruns.insert(0, Run(part_of(run.flush, rest), run.key))
            run.flush = replace(part_of(run.flush, [first]), reason=Reason.PROBE)
        return run

    def start(self, run: Run, now: float) -> None:
        if run in self.reruns:
            self.reruns.remove(run)
        run.began = now
        run.probe = run.key in self.outages and self._obeys_pause(run)
        if run.probe:
            self.outages.start_probe(run.key, run)
        self.running.add(run)

    def _next(
        self, now: float, avoid: Collection[Hashable] = (), fresh: bool = False
    ) -> Run | None:
        for when, run in self._open_reruns():
            unfit = run.key in avoid or (fresh and run.has_failed_alone and run.key in self.outages)
            if when <= now and not (run.last_chance or unfit):
                return run
        return self._from_buffer(now, avoid)

    def _from_buffer(self, now: float, avoid: Collection[Hashable] = ()) -> Run | None:
        outages = self.outages
        if now < outages.task_not_before(proven=True) or self._waits_for_last_chance():
            return None
        if now < outages.task_not_before():
            avoid = self._unproven()
        paused = (key for key, when in outages.paused_keys().items() if now < when)
        flush = self.buffer.take(now, {*self.blocked(), *paused, *avoid}, outages.probe_place())
        return Run(flush, flush.items[0].key) if flush else None

    def _waiting_keys(self) -> set[Hashable]:
        return {*self.buffer.waiting_keys(), *(run.key for run in self.reruns)}

    def _unproven(self) -> set[Hashable]:
        return self.outages.unproven(self._waiting_keys())

    def _obeys_pause(self, run: Run) -> bool:
        """A search that is under way goes on until it stalls."""
        return not (run.last_chance or run.is_asked_for) and (run.search is None or run.is_stalled)

    def _waits_for_last_chance(self) -> bool:
        if not self.rules.keep_order:
            return False
        unknown = any(each.key is UNREAD for each in self._gathered)
        return unknown or bool(self._last_chances())

    def _open_reruns(self) -> Iterator[tuple[float, Run]]:
        """Yield the reruns that wait for nothing but their time."""
        if not self.reruns or self._waits_for_last_chance():
            return
        blocked = self._busy_keys()
        for run in self.reruns:
            if run.key in blocked:
                continue
            if self.rules.keep_order:
                blocked.add(run.key)
            when = run.not_before if run.search is None else run.search.not_before
            gate = self.outages.not_before(run.key) if self._obeys_pause(run) else when
            yield max(when, gate, self.buffer.held.get(run.key, when)), run

    def _busy_keys(self) -> set[Hashable]:
        counts = Counter(run.key for run in self.running)
        busy = {key for key, count in counts.items() if count >= self.rules.max_batches_per_key}
        if self.rules.keep_order:
            busy.update(run.key for run in self.running if run.flush.reason in _RERUNS)
        return busy

    def blocked(self) -> Collection[Hashable]:
        """Return the keys whose requests in the buffer must wait for others of theirs."""
        if not self.rules.keep_order:
            return ()
        waiting = [each.key for each in self._gathered] + [run.key for run in self.reruns]
        return {*self._busy_keys(), *waiting}

    def suspects(self) -> list[Delivery]:
        """List the requests that wait outside the buffer and outside any search."""
        waiting = [each.item for each in self._gathered]
        return [*waiting, *(item for run in self.reruns for item in run.flush.items)]

    def kept(self) -> dict[Delivery, Search[Delivery]]:
        """Return the requests that wait for something to pass, each with its search."""
        runs = [
            (run, run.search) for run in self.reruns if run.search is not None and _is_kept(run)
        ]
        return {each: search for run, search in runs for each in (*run.flush.items, *search)}

    def condition(self, key: Hashable) -> Condition:
        if self.outages.task_is_paused:
            return Condition.TASK_PAUSED
        if key in self.outages:
            return Condition.PAUSED
        runs = (run for run in (*self.reruns, *self.running) if run.key == key)
        return Condition.KEPT if any(map(_is_kept, runs)) else Condition.WELL

    @property
    def is_paused(self) -> bool:
        """Whether the whole task is paused, by an outage or by an operator."""
        return self.outages.task_is_paused or self.not_before > -math.inf

    @property
    def has_use_for_more(self) -> bool:
        """Whether it could run what is behind its keys. An outage needs just one to probe with."""
        if self.not_before > -math.inf:
            return False
        keys = self.buffer.waiting_keys() if self.outages.task_is_paused else ()
        return all(self.outages.is_doubtful(key) or key in self.buffer.held for key in keys)

    def waiting_out(self) -> set[Hashable]:
        """Return the keys that wait for an outage to end, or for the task to be resumed."""
        if self.is_paused:
            return self._waiting_keys()
        return {*self.outages.paused_keys(), *(run.key for run in self.reruns if _is_kept(run))}

    def share(self, slots: int, most_paused: int = 0) -> Share:
        """The budget is a batch for every slot and one more. Requests that no free slot could run
        yet, because their key is part-filled or blocked, have room beside that, as have those that
        were replaced, those that a search keeps, and ``most_paused`` that wait out an outage."""
        buffer = self.buffer
        size = buffer.limits.size
        slots = int(min(slots, self.rules.max_batches))
        blocked = self.blocked() if len(self.running) < slots else ()
        halts = self.outages or self.is_paused or (self.reruns and self.rules.keep_order)
        halted = self.waiting_out() if halts else set()
        idle = [run for run in self.reruns if run.key in halted or _is_kept(run)]
        kept = sum(len(run.flush.items) + len(run.search or ()) for run in idle)
        paused = buffer.count(halted)
        stuck = {*blocked, *halted}
        buffer.extra_room = buffer.on_hold + buffer.count(k for k in stuck if k not in buffer.held)
        full = buffer.count_full(stuck)
        window = size * (slots + 1)
        most = size * slots + int(min(buffer.limits.room, 2**31))
        replaced = sum(len(old) for run in self.running for old in run.flush.replaced.values())
        limit = min(window + len(buffer) - paused - full + replaced, most)
        limit += min(paused + kept, most_paused) if halted else kept
        return Share(limit, window, most, backlog=full > 0 or paused > most_paused)

    def count_on_hold(self) -> int:
        held = self.buffer.held
        reruns = (run for run in self.reruns if run.key in held) if held else ()
        return self.buffer.on_hold + sum(len(members(run.flush)) for run in reruns)

    # What has ended

    def leaves_failures_open(self, run: Run) -> tuple[bool, bool]:
        """Say whether a run that fails is split, and whether one of a single request is kept."""
        if not self.rules.isolate_failures or run.is_asked_for:
            return False, False
        search = run.search
        if len(run.flush.items) != 1:
            return search is None or search.may_split, False
        if (crashes := run.flush.items[0].crashes) and crashes.alone:  # max_crashes sees to it
            return False, False
        return False, bool(self.rules.max_outage) if search is None else search.keeps_failures

    def end(
        self,
        run: Run,
        now: float,
        health: Health = Health.UNKNOWN,
        suspects: Collection[Delivery] = (),
    ) -> list[Delivery]:
        """Count a run, and have its ``suspects`` run again in halves.

        Returns the requests that were kept, and have now turned out to be bad.
        """
        self.running.discard(run)
        self.outages.end_probe(run.key, run)
        again = only(run.flush, suspects.__contains__) if suspects else None
        search = run.search
        if again and search is None:
            search = self._new_search(again, now)
        bad: list[Delivery] = []
        failed = health is Health.FAILED and not run.is_asked_for
        if search is not None:
            search.replaced.update(again.replaced if again else {})
            found = search.record(health, again.items if again else [], len(run.flush.items) == 1)
            bad = members(_from_search(search, found))
            # Counted each time, one bad request that is tried again would pause its key.
            failed = self._resume(search, now) and (search.stalls == 1 or run.key in self.outages)
        if health is Health.PASSED:
            self._passed(run)
        elif failed and self.rules.max_outage:
            self.outages.failed(run.key, now, run.probe or search is not None)
        return bad

    def _resume(self, search: Search[Delivery], now: float) -> bool:
        """Queue a search's next part, and say whether it has stalled."""
        # What is kept blocks an ordered key, so only the search can try the requests behind it.
        if self.rules.keep_order and search.needs_more and (more := self._behind(search.key, now)):
            search.replaced.update(more.replaced)
            search.add(more.items)
        stalled = search.stall_if_stuck(now)
        if search:
            self.reruns.insert(0, Run(_from_search(search, search.take()), search.key, search))
        return stalled

    def repeat(self, run: Run, deliveries: Collection[Delivery]) -> None:
        """Have part of a run that has ended go again, before the rest of its key."""
        flush = replace(only(run.flush, deliveries.__contains__), reason=Reason.ISOLATION)
        self.reruns.insert(0, Run(flush, run.key))
        self._repeated = True

    def rerun_crashed(self, run: Run, deliveries: Collection[Delivery], now: float) -> None:
        flush = replace(only(run.flush, deliveries.__contains__), reason=Reason.ISOLATION)
        parts = chunks(flush.items, smaller(len(flush.items)))
        reruns = [_after_crash(part_of(flush, list(part)), now) for part in parts]
        if self.rules.keep_order:
            self.reruns[:0] = reruns
        else:
            self.reruns += reruns

    def _new_search(self, flush: Flush[Delivery], now: float) -> Search[Delivery]:
        rules = self.rules
        return Search(len(flush.items), flush.items[0].key, now, rules.max_outage, rules.keep_order)

    def _behind(self, key: Hashable, now: float) -> Flush[Delivery] | None:
        for run in self.reruns:
            if run.key == key and not run.last_chance:
                if run.search is not None:
                    return None
                self.reruns.remove(run)
                return run.flush
        return self.buffer.take(now, set(self.buffer.waiting_keys()) - {key})

    def _passed(self, run: Run) -> None:
        self.outages.passed(run.key, run.began)
        for other in () if self.rules.keep_order else (*self.reruns, *self.running):
            search = other.search
            if search is not None and search.key == run.key and search.since <= run.began:
                search.on_pass()


def _is_kept(run: Run) -> bool:
    return run.search is not None and run.search.keeps_failures and run.search.stalls > 0


def _after_crash(flush: Flush[Delivery], now: float) -> Run:
    first = flush.items[0]
    wait = first.crashes.backoff if first.crashes else 0
    return Run(flush, first.key, not_before=now + wait if wait else -math.inf)


def _from_search(search: Search[Delivery], items: list[Delivery]) -> Flush[Delivery]:
    replaced = {item: search.replaced.pop(item) for item in items if item in search.replaced}
    return Flush(items, Reason.ISOLATION, 0, replaced)


def is_on_trial(delivery: Delivery) -> bool:
    return bool(delivery.crashes and delivery.crashes.on_trial)


def _waits(delivery: Delivery) -> bool:
    return delivery.state is State.READY
