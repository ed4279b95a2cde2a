"""One batch task's waiting requests, and which of them run next.

First come the halves of batches that failed, then the suspects of a crash, then the buffer. The
worker and the test kit both go by this.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace

from .buffer import Buffer, Flush, Limits, Reason
from .crashes import Suspect, narrow
from .inflight import Delivery, State
from .isolation import Search
from .prefetch import Share

#: Seconds for which suspects are gathered before they are divided.
GATHER = 0.2
#: Seconds for which a copy that is on trial is waited for, before the next is sent.
_TRIAL_WAIT = 1
#: Trials are slow, so while more suspects than this wait, they run without one and most pass.
#: Those that have been through this many crashes get one all the same, for several may be fatal.
_MOST_TRIALS, _MOST_CRASHES = 20, 8


@dataclass(frozen=True)
class Rules:
    max_batches: float = math.inf
    max_batches_per_key: float = math.inf
    #: Suspects stay in their order of arrival.
    keep_order: bool = False
    #: A suspect runs alone only as a copy that is on trial.
    trials: bool = False


class Schedule:
    def __init__(self, limits: Limits, rules: Rules) -> None:
        self.buffer: Buffer[Delivery] = Buffer(limits)
        self.rules = rules
        #: The batches that are in the pool, by any token.
        self.running: dict[object, Flush[Delivery]] = {}
        #: The searches for bad requests that have a part ready to run.
        self.searches: deque[Search[Delivery]] = deque()
        self._gathered: list[Suspect[Delivery]] = []
        self._gathered_until = math.inf
        #: Batches of suspects, each with the time that it waits for.
        self._narrowed: list[tuple[float, Flush[Delivery]]] = []
        self._trial_until = -math.inf
        self._repeated = False
        self.reverse: bool | None = None

    def add_suspect(self, suspect: Suspect[Delivery], now: float) -> None:
        self._gathered.append(suspect)
        self._gathered_until = min(self._gathered_until, now + GATHER)

    def gathered(self, now: float) -> list[Delivery]:
        """List the suspects that ``advance`` is about to divide."""
        return [each.item for each in self._gathered] if now >= self._gathered_until else []

    def advance(self, now: float) -> list[Delivery]:
        """Let time pass, and return the requests whose ETA has come."""
        if now >= self._gathered_until:
            waiting = [each for each in self._gathered if each.item.state is not State.DONE]
            self._gathered, self._gathered_until = [], math.inf
            batches = narrow(waiting, self.buffer.limits, self.rules.keep_order, self.reverse)
            self._narrowed += [(now + wait, flush) for wait, flush in batches]
            self._narrowed.sort(key=lambda pair: not is_on_trial(pair[1].items[0]))
        if self._narrowed:
            self._narrowed = [pair for pair in self._narrowed if any(map(_waits, members(pair[1])))]
        return self.buffer.advance(now)

    def resume(self, search: Search[Delivery] | None) -> None:
        if search:
            self.searches.append(search)

    def split(
        self, suspects: Flush[Delivery], search: Search[Delivery] | None, failed: bool
    ) -> None:
        """Count a run, and have what it left without an outcome run again in halves."""
        if suspects.items and search is None:
            search = Search(len(suspects.items), suspects.items[0].key)
        if search is not None:
            search.replaced.update(suspects.replaced)
            search.record(failed or bool(suspects.items), suspects.items)
            self.resume(search)

    def repeat(self, flush: Flush[Delivery], search: Search[Delivery] | None) -> None:
        """Have part of a run that has ended go again, before the rest of its key."""
        if search is None:
            search = Search(len(flush.items), flush.items[0].key)
        search.replaced.update(flush.replaced)
        search.put_back(flush.items)
        self._repeated = True
        self.resume(search)

    def waiting_trials(self) -> list[Delivery]:
        waiting = [each.item for each in self._gathered]
        waiting += [delivery for _, flush in self._narrowed for delivery in members(flush)]
        return [delivery for delivery in waiting if _waits(delivery) and is_on_trial(delivery)]

    def needs_trial(self, flush: Flush[Delivery]) -> bool:
        first, *others = flush.items
        enough = 1 if len(self._narrowed) <= _MOST_TRIALS else _MOST_CRASHES
        suspected = first.crashes and (first.crashes.held >= enough or first.crashes.alone)
        return bool(self.rules.trials and suspected and not others and not is_on_trial(first))

    def blocked(self) -> Collection[Hashable]:
        """Return the keys whose requests in the buffer must wait."""
        if self.rules.max_batches_per_key == math.inf:
            return ()
        suspected = {each.key for each in self._gathered}
        return {*self._busy_keys(), *suspected, *(f.items[0].key for _, f in self._narrowed)}

    def share(self, slots: int) -> Share:
        """The budget is a batch for every slot and one more. Requests that no free slot could run
        yet, because their key is part-filled or blocked, have room beside that, as have those that
        were replaced."""
        size, room = self.buffer.limits.size, int(self.buffer.limits.room)
        slots = int(min(slots, self.rules.max_batches))
        full = self.buffer.count_full(self.blocked() if len(self.running) < slots else ())
        window, most = size * (slots + 1), size * slots + room
        replaced = sum(len(old) for each in self.running.values() for old in each.replaced.values())
        limit = min(window + len(self.buffer) - full + replaced, most)
        return Share(limit, window, most, backlog=full > 0)

    def next_flush(self) -> float:
        if len(self.running) >= self.rules.max_batches:
            return math.inf
        if self.searches:
            return -math.inf
        suspects = (when for when, _ in self._open_batches())
        return min([self.buffer.next_flush(self.blocked()), *suspects])

    def next_event(self) -> float:
        """Return when ``advance`` next has something to do, apart from a flush."""
        return min(self.buffer.next_eta(), self._gathered_until)

    def take(self, now: float) -> tuple[Flush[Delivery], Search[Delivery] | None] | None:
        """Remove and return the next batch, with the search that it is a part of."""
        if len(self.running) >= self.rules.max_batches:
            return None
        # What runs again for as long as an outage lasts takes turns with the other keys.
        repeated, self._repeated = self._repeated, False
        if repeated and (flush := self.buffer.take(now, self.blocked())):
            return flush, None
        if self.searches:
            search = self.searches.popleft()
            items = search.take(self.rules.max_batches_per_key < math.inf)
            replaced = {
                item: search.replaced.pop(item) for item in items if item in search.replaced
            }
            return Flush(items, Reason.ISOLATION, 0, replaced), search
        for when, part in self._open_batches():
            if when <= now:
                self._narrowed = [pair for pair in self._narrowed if pair[1] is not part]
                self._trial_until = now + _TRIAL_WAIT if self.needs_trial(part) else -math.inf
                return part, None
        flush = self.buffer.take(now, self.blocked())
        return (flush, None) if flush else None

    def _busy_keys(self) -> set[Hashable]:
        keys = [f.items[0].key for f in self.running.values()] + [s.key for s in self.searches]
        return {key for key, n in Counter(keys).items() if n >= self.rules.max_batches_per_key}

    def _open_batches(self) -> Iterable[tuple[float, Flush[Delivery]]]:
        """Yield the batches of suspects that wait for nothing but their time."""
        blocked = self._busy_keys() if self._narrowed else set()
        for when, flush in self._narrowed:
            if (key := flush.items[0].key) in blocked:
                continue
            if self.rules.max_batches_per_key < math.inf:
                blocked.add(key)
            if not self.needs_trial(flush):
                yield when, flush
            elif not any(each.reason is Reason.ISOLATION for each in self.running.values()):
                yield max(when, self._trial_until), flush


def members(flush: Flush[Delivery]) -> list[Delivery]:
    """List a batch's requests, each after those that it has replaced."""
    if not flush.replaced:
        return flush.items
    return [each for item in flush.items for each in (*flush.replaced.get(item, ()), item)]


def only(flush: Flush[Delivery], wanted: Callable[[Delivery], bool]) -> Flush[Delivery]:
    """Keep some of a batch. Where the newest with a value goes, the next newest takes its place."""
    if not flush.replaced:
        return replace(flush, items=list(filter(wanted, flush.items)))
    alike = ([*filter(wanted, (*flush.replaced.get(item, ()), item))] for item in flush.items)
    kept = {each[-1]: each[:-1] for each in alike if each}
    return replace(
        flush, items=list(kept), replaced={item: old for item, old in kept.items() if old}
    )


def is_on_trial(delivery: Delivery) -> bool:
    return bool(delivery.crashes and delivery.crashes.on_trial)


def _waits(delivery: Delivery) -> bool:
    return delivery.state is not State.DONE
