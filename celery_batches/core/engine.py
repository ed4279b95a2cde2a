"""All of a worker's decisions about batches: events go in, and commands come out.

The engine does no I/O, is given its clock, and knows nothing of Celery. The worker drives it with a
broker and a pool, and the test kit with neither. A driver goes round like this:

1. For each message: add it to the ``registry``, and ``place`` it.
2. Carry out what ``look`` returns. Given a pool slot: ``take``, ``submit``, ``start`` and ``end``.
3. Carry out what ``settlement`` and ``history`` have for the broker.
4. Wait for an event, or until ``next_look``.

Only the tasks to which something has happened are looked at, so idle ones cost nothing.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .clock import Clock
from .crashes import Crashes, Suspect
from .flush import Flush, Reason, members, only, swapped
from .history import History
from .last_chance import LastChances
from .outage import Health
from .policy import WITHDRAWN, Action, Outcome, Status, decide
from .prefetch import PrefetchBudget
from .registry import GONE, IN_POOL, BrokerAction, Delivery, Event, Registry, State
from .schedule import Run
from .settlement import Settlement
from .task_queue import Config, TaskQueue
from .versions import Version

#: Seconds of running after which the connection may have ended unnoticed, as on the solo pool.
_LONG_RUN = 5
#: The share of ``buffer_bytes`` that waiting keys may fill. The rest keeps other tasks going.
_FOR_WAITING = 0.9
#: The share that requests which wait for their ETA may take from those that are ready.
_FOR_ETAS = 0.5
#: Seconds between a key's batches up to which a partition's new owner just waits that long.
#: Beyond that, each wait is noted in the broker.
LONGEST_UNSHARED = 1


#: The outcomes that may come with a wait.
_WAITS = {Status.RETRIED, Status.PAUSED, Status.REQUEUED}


class Place(NamedTuple):
    """What the user's functions say of a request."""

    key: Hashable = None
    weight: float = 0
    version: Version | None = None


class Claim(NamedTuple):
    """Ask for a pool slot, and then call ``take``."""

    queue: TaskQueue


class Record(NamedTuple):
    """Store the outcomes of requests that did not run, and then call ``end``."""

    queue: TaskQueue
    run: Run
    outcomes: list[Outcome]


class RunAlone(NamedTuple):
    """The worker is idle. Start this run, which has been taken already."""

    queue: TaskQueue
    run: Run


class Engine:
    def __init__(
        self,
        clock: Clock,
        fingerprint: Callable[[Delivery], str],
        buffer_bytes: float = math.inf,
        auto_prefetch: bool = True,
    ) -> None:
        self.clock = clock
        self.registry = Registry()
        self.history = History(self.clock, fingerprint)
        self.settlement = Settlement(self.clock, self.registry, self.history, self._discard)
        self.budget = PrefetchBudget(self.registry, auto_prefetch, self._refresh)
        self.last_chances = LastChances(self.clock, self.history, self.settlement)
        self.queues: dict[str, TaskQueue] = {}
        #: The most that the pool may come to have.
        self.slots = 1
        #: Once the worker is stopping: the tasks that may still run what they have.
        self.flushing: Collection[TaskQueue] | None = None
        #: Says whether the broker gives a task no more until what it holds is done.
        self.is_withheld: Callable[[str], bool] = lambda task: False
        #: Of the requests that wait to learn if they are revoked. Nothing else bounds those.
        self.unanswered_bytes = 0
        self._buffer_bytes = buffer_bytes
        #: The bytes in all buffers, and each task's part of that sum.
        self._buffered = 0
        self._counted: dict[str, int] = {}
        #: While the buffers are full, the task that has most in them.
        self._largest: str | None = None
        self._stirred: dict[TaskQueue, None] = {}
        self._timers: list[tuple[float, int, TaskQueue]] = []
        self._numbers = itertools.count()

    def configure(self, name: str, config: Config) -> TaskQueue:
        queue = self.queues.get(name) or TaskQueue(name, config, self.clock, self.history)
        self.queues[name] = queue
        queue.configure(config)
        self.stir(name)
        self._refresh()
        return queue

    def stir(self, *names: str) -> None:
        """Have tasks looked at, though none of their deliveries has changed."""
        self.registry.changed.update(names)

    # Requests come in

    def place(self, delivery: Delivery, place: Place) -> bool:
        """Have a request wait for its batch, and say whether that calls for a ``look`` now."""
        queue = self.queues[delivery.task]
        delivery.key = place.key
        if delivery.queue in self.settlement.leaving:
            self.settlement.hand_back([delivery])
            return False
        if queue.waits.named:
            queue.waits.on_arrival(place.key)
        if delivery.eta is not None:
            self.registry.move([delivery], Event.DEFER)
            queue.buffer.schedule(delivery, delivery.eta, *place)
            return delivery.eta < queue.timer
        # Suspects go first, but in a partition whatever came earlier is older.
        is_behind = queue.config.rules.is_partitioned and queue.buffer.count([place.key])
        if delivery.crashes and delivery.crashes.held and not is_behind:
            suspect = Suspect(delivery, delivery.crashes, place.key, place.weight)
            queue.schedule.add_suspect(suspect, delivery.received)
        elif delivery.alone:
            queue.schedule.add_alone(delivery)
        else:
            return queue.buffer.add(delivery, delivery.received, *place)
        return True

    def park(self, queue: TaskQueue, far: Sequence[Delivery]) -> None:
        """Have the broker keep requests whose ETA is far off. Those left ready are to be placed.

        One with no ``returns_at`` cannot be parked. If there is no room to hold it either, it goes
        to the back of its queue, for the worker must get at the ready work behind it.
        """
        room = _FOR_ETAS * self._buffer_bytes - self.registry.scheduled_bytes
        leaving = []
        for delivery in far:
            room -= 0 if delivery.returns_at else delivery.size
            if delivery.returns_at or room < 0:
                leaving.append(delivery)
        if leaving:
            queue.note_size(leaving[-1].size)
            self.settlement.copy(leaving, parks=True)

    def fail(self, delivery: Delivery, outcome: Outcome) -> None:
        """Give its outcome to a request that is not in the pool, together with any others."""
        if delivery.state is State.HELD:
            self.registry.move([delivery], Event.RERUN)
        self.queues[delivery.task].failed[delivery] = outcome
        self.stir(delivery.task)

    # What is due

    def look(self, is_idle: Callable[[], bool] = lambda: True) -> list[Claim | Record | RunAlone]:
        """``is_idle`` says whether no task at all runs in the pool, ours or not."""
        while self._timers and self._timers[0][0] <= self.clock.now:
            when, _, queue = heapq.heappop(self._timers)
            if when == queue.timer:
                queue.timer = math.inf
                self.stir(queue.name)
        self._refresh()
        for queue in self._stirred:
            self._advance(queue)
        commands: list[Claim | Record | RunAlone] = [*self._see_to_last_chances(is_idle)]
        self._refresh()
        stirred = self._stirred
        self._stirred = {}
        for queue in stirred if self.flushing is None else self.flushing:
            commands += self._due(queue)
        return commands

    def next_look(self) -> float:
        if self._stirred or self.registry.changed:
            return self.clock.now
        return self._timers[0][0] if self._timers else math.inf

    def _advance(self, queue: TaskQueue) -> None:
        schedule = queue.schedule
        self.registry.move(schedule.advance(self.clock.now), Event.DUE)
        if any(run.last_chance for run in schedule.reruns):
            self.last_chances.queues.add(queue)
        else:
            self.last_chances.queues.discard(queue)

    def _see_to_last_chances(self, is_idle: Callable[[], bool]) -> list[RunAlone]:
        chances = self.last_chances
        if self.flushing is None and (chances.queues or chances.reserved):
            taken = chances.advance(is_idle)
            if taken:
                self.registry.move(taken[1].flush.items, Event.TAKE)
                return [RunAlone(*taken)]
            if not chances.reserved:
                self.stir(*self.queues)
        return []

    def _due(self, queue: TaskQueue) -> list[Claim | Record]:
        commands: list[Claim | Record] = []
        if queue.next_record() <= self.clock.now:
            commands += self._take_failed(queue)
        flush_at = math.inf if queue.claiming or self.last_chances.reserved else queue.next_flush()
        if flush_at <= self.clock.now:
            queue.claiming = True
            flush_at = math.inf
            commands.append(Claim(queue))
        when = min(flush_at, queue.next_record(), queue.schedule.next_event())
        if when < queue.timer:
            queue.timer = when
            heapq.heappush(self._timers, (when, next(self._numbers), queue))
        if len(self._timers) > 4 * len(self.queues):  # a far ETA is pushed again after each flush
            current = {each: (at, n, each) for at, n, each in self._timers if at == each.timer}
            self._timers = sorted(current.values())
        return commands

    def _take_failed(self, queue: TaskQueue) -> list[Record]:
        failed = queue.failed
        queue.failed = {}
        deliveries = self.registry.move(self.registry.move(failed, Event.TAKE), Event.DISPATCH)
        if not deliveries:
            return []
        queue.recording = True
        # Even to record its failure decodes a request, which may be what kills the worker.
        most = queue.config.rules.max_crashes or math.inf
        blamed = (each for each in deliveries if each.crashes and each.crashes.alone >= most)
        self.history.write_ahead(blamed, alone=True)
        run = Run(Flush(list(deliveries), Reason.SIZE, 0), deliveries=deliveries, ran=False)
        return [Record(queue, run, [failed[each] for each in deliveries])]

    def _refresh(self) -> None:
        """Bring up to date the budgets of the tasks that have changed."""
        changed = self.registry.changed
        if not changed:
            return
        ready_bytes = self.registry.ready_bytes
        for name in filter(self.queues.__contains__, changed):
            self._buffered += ready_bytes[name] - self._counted.get(name, 0)
            self._counted[name] = ready_bytes[name]
        is_full = self._used_bytes() >= self._buffer_bytes
        largest = max(self.queues, key=ready_bytes.__getitem__) if is_full else None
        if largest != self._largest:
            self._largest = largest
            changed.update(self.queues)
        for queue in filter(None, map(self.queues.get, changed)):
            self._stirred[queue] = None
            self._set_share(queue)
        changed.clear()

    def _used_bytes(self) -> float:
        for_etas = min(self.registry.scheduled_bytes, _FOR_ETAS * self._buffer_bytes)
        return self._buffered + self.unanswered_bytes + for_etas

    def _set_share(self, queue: TaskQueue) -> None:
        name = queue.name
        counts = self.registry.counts[name]
        ready_bytes = self.registry.ready_bytes[name]
        share = queue.share(self.slots, ready_bytes, self._buffer_bytes, counts[State.PUBLISHING])
        used = counts[State.READY] + counts[State.DISPATCHED] + counts[State.RUNNING]
        spare_bytes = _FOR_WAITING * self._buffer_bytes - self._used_bytes()
        share = queue.past_waiting(share, self.slots, used, spare_bytes)
        self.budget.update(name, share._replace(limit=0) if self._largest else share)
        pressures = {
            Reason.SHUTDOWN: self.flushing is not None,
            Reason.MEMORY: name == self._largest,
            Reason.BROKER: self.is_withheld(name),
        }
        queue.buffer.pressure = next((reason for reason, holds in pressures.items() if holds), None)

    # A batch runs

    def take(self, queue: TaskQueue) -> Run | None:
        """Answer a ``Claim``, and form a batch if one is still due. ``submit`` must follow."""
        queue.claiming = False
        self.stir(queue.name)
        if self.last_chances.reserved or queue.next_flush() > self.clock.now:
            return None
        run = queue.schedule.take(self.clock.now)
        if run:
            self.registry.move(members(run.flush), Event.TAKE)
        return run

    def submit(self, queue: TaskQueue, run: Run) -> bool:
        """Note that a run goes to the pool, without the requests that have left since it was taken.

        Says whether any is left. The broker must have the ``history`` before the run begins.
        """
        if leaving := self.settlement.leaving:
            self.settlement.hand_back([d for d in members(run.flush) if d.queue in leaving])
        run.flush = only(run.flush, is_held)
        if run.last_chance and run.flush.items and self._waits_for_key(queue, run):
            return False
        run.deliveries = self.registry.move(members(run.flush), Event.DISPATCH)
        if not run.deliveries:
            self.abort(queue, run)
            return False
        short_of = None if self.last_chances.reserved else queue.config.rules.max_crashes
        self.history.write_ahead(run.deliveries, len(run.flush.items) == 1, short_of)
        self.limit_rate(queue, run)
        return True

    def _waits_for_key(self, queue: TaskQueue, run: Run) -> bool:
        """Put back a last chance whose key, which has been read only now, has to wait."""
        queue.waits.on_arrival(run.key)
        if must_wait := run.key in queue.buffer.held:
            self.registry.move(run.flush.items, Event.RERUN)
            queue.schedule.put_back(run)
        return must_wait

    def limit_rate(self, queue: TaskQueue, run: Run) -> None:
        """Count a key's rate limit from now. Call it again if the run turns out to begin later."""
        rules = queue.config.rules
        if rules.key_interval:
            shared = rules.is_partitioned and rules.key_interval > LONGEST_UNSHARED
            queue.waits.hold(run.key, rules.key_interval, shared)
            self.stir(queue.name)

    def start(self, deliveries: Sequence[Delivery], ack: bool = False) -> list[Delivery]:
        """Note that the pool has accepted a job, and return the deliveries that now run."""
        started = self.registry.move([d for d in deliveries if d.state in IN_POOL], Event.START)
        now = self.clock.now
        for delivery in started:
            delivery.started = now
        if ack:
            self.settlement.ask(started, BrokerAction.ACK)
        return started

    def withdraw(self, run: Run, deliveries: Collection[Delivery], outcome: Outcome) -> None:
        """Take some requests out of a run, and give them this outcome instead."""
        positions = [n for n, delivery in enumerate(run.deliveries) if delivery in deliveries]
        for delivery in self._take_out(run, positions).values():
            self.fail(delivery, outcome)

    def end_early(
        self, queue: TaskQueue, run: Run, outcomes: Mapping[int, Outcome]
    ) -> dict[int, Delivery]:
        """Settle some requests of a run that goes on, by position, and return those."""
        taken = self._take_out(run, outcomes)
        by_action: dict[Action, list[Delivery]] = {}
        for position, delivery in taken.items():
            action = decide(outcomes[position].status, queue.config.policy).action
            by_action.setdefault(action, []).append(delivery)
        part = replace(run, deliveries=list(taken.values()))
        self._settle(queue, part, [outcomes[position] for position in taken], by_action)
        return taken

    def _take_out(self, run: Run, positions: Iterable[int]) -> dict[int, Delivery]:
        """Each leaves a stand-in that is done, so that the others keep their positions."""
        taken = {n: run.deliveries[n] for n in positions if run.deliveries[n].state in IN_POOL}
        for position, delivery in taken.items():
            run.deliveries[position] = replace(delivery, state=State.DONE, claimed=False)
        self.registry.move(taken.values(), Event.END)
        return taken

    def abort(self, queue: TaskQueue, run: Run) -> None:
        """Note that a run has ended with no outcomes. The caller sees to its requests."""
        self._release(queue, run)
        queue.schedule.end(run, self.clock.now)
        if self.flushing is not None and queue.keeps_order and any(map(is_held, run.deliveries)):
            queue.buffer.hold(run.key, math.inf)  # they go back, and the flush would overtake them

    def died(self, queue: TaskQueue, run: Run, status: Status, error: Exception) -> list[Outcome]:
        """Return what to record for a run that crashed, timed out or failed. ``end`` follows."""
        alone = len(run.flush.items) == 1
        if status is not Status.CRASHED and any(queue.schedule.leaves_failures_open(run)):
            status = Status.SUSPECTED
        before = (alone and run.deliveries[-1].crashes) or Crashes()
        run.verdict = verdict = decide(status, queue.config.policy, before.after_crash(alone))
        goes_on = verdict.action in (Action.RERUN, Action.REQUEUE)
        run.crashed = goes_on and status is not verdict.status
        # A request that has died alone before says nothing new about the others.
        run.health = Health.UNKNOWN if before.alone else Health.FAILED
        for delivery in run.deliveries if run.crashed else ():
            delivery.crashes = (delivery.crashes or Crashes()).after_crash(alone)
        outcome = Outcome(verdict.status, error, options={})
        return [WITHDRAWN if each.state in GONE else outcome for each in run.deliveries]

    def end(
        self, queue: TaskQueue, run: Run, outcomes: Sequence[Outcome], error: Outcome | None = None
    ) -> dict[Action, list[Delivery]]:
        """Do with each request what ``policy.decide`` says. ``error`` is what the body raised."""
        self._release(queue, run)
        by_status = group_by_status(run.deliveries, outcomes)
        unrecorded = Status.UNRECORDED in by_status or Status.POSTPONED in by_status
        (queue.backoff if run.ran else queue.failed_backoff).record(self.clock.now, unrecorded)
        policy = queue.config.policy
        if not run.ran or self.flushing is not None:
            policy = replace(policy, reruns_in_place=False)
        by_action: dict[Action, list[Delivery]] = {}
        waiting = self._keep_in_place(queue, run, outcomes) if _WAITS & by_status.keys() else set()
        for status, group in by_status.items():
            verdict = run.verdict if run.verdict and run.verdict.status is status else None
            if status is not Status.WITHDRAWN:
                others = [each for each in group if each not in waiting] if waiting else group
                by_action.setdefault((verdict or decide(status, policy)).action, []).extend(others)
        if waiting:
            by_action.setdefault(Action.RERUN, []).extend(waiting)
        if run.ran:
            whole = bool(waiting) or (unrecorded and policy.reruns_in_place)
            self._rerun(queue, run, by_action.get(Action.RERUN, []), error, whole)
        self._settle(queue, run, outcomes, by_action)
        return by_action

    def _keep_in_place(
        self, queue: TaskQueue, run: Run, outcomes: Sequence[Outcome]
    ) -> set[Delivery]:
        """Count the retries that keep their place, and return all the requests that do."""
        pairs = zip(run.deliveries, outcomes, strict=True)
        waiting = {delivery: outcome for delivery, outcome in pairs if outcome.wait is not None}
        if not waiting:
            return set()
        longest = max(outcome.wait or 0 for outcome in waiting.values())
        if longest and run.health is Health.FAILED:  # it has a pace of its own, and burns nothing
            run.health = Health.UNKNOWN
            queue.schedule.outages.note(run.key, passed=False)
        self.pause_key(queue, run.key, longest)
        for delivery, outcome in waiting.items():
            delivery.not_before = self.clock.now + longest
            delivery.requeued = delivery.requeued or outcome.status is Status.REQUEUED
            if outcome.status is Status.RETRIED and delivery.claimed:
                delivery.retries += 1
                delivery.crashes = delivery.crashes or Crashes()  # so that its note is shared
        self.history.remember(each for each in waiting if each.retries and each.claimed)
        return set(waiting)

    def pause_key(self, queue: TaskQueue, key: Hashable, seconds: float) -> None:
        queue.waits.hold(key, seconds)
        self.stir(queue.name)

    def _release(self, queue: TaskQueue, run: Run) -> None:
        self.stir(queue.name)
        queue.recording = queue.recording and run.ran
        self.registry.move(run.deliveries, Event.END)
        self.history.remember([each for each in run.deliveries if each.crashes])

    def _rerun(
        self, queue: TaskQueue, run: Run, again: list[Delivery], error: Outcome | None, whole: bool
    ) -> None:
        """Tell the schedule how a run went, and give it back what is to run again."""
        schedule = queue.schedule
        staying = set(self.registry.move(again, Event.RERUN))
        if staying:  # some may have been delivered again during the run
            run.flush = swapped(
                run.flush, dict(zip(members(run.flush), run.deliveries, strict=True))
            )
        for delivery in staying:
            delivery.failure = error or delivery.failure
        halved = () if run.crashed or whole else staying
        for bad in schedule.end(run, self.clock.now, run.health, halved):
            if bad.state is State.READY:
                self.fail(
                    bad, bad.failure or Outcome(Status.FAILED, RuntimeError("It failed alone"))
                )
        if staying and run.crashed:
            schedule.rerun_crashed(run, staying, self.clock.now)
        elif staying and whole:
            schedule.repeat(run, staying)

    def _settle(
        self,
        queue: TaskQueue,
        run: Run,
        outcomes: Sequence[Outcome],
        by_action: dict[Action, list[Delivery]],
    ) -> None:
        settlement = self.settlement
        ran_long = run.ran and self.clock.now > run.began + _LONG_RUN
        settlement.finish(by_action.get(Action.ACK, []), BrokerAction.ACK, ran_long)
        settlement.finish(by_action.get(Action.REJECT, []), BrokerAction.REJECT, ran_long)
        if requeued := by_action.get(Action.REQUEUE):
            self.history.remember(each for each in requeued if each.claimed)
            if self.flushing is not None and queue.keeps_order:
                queue.returned_keys.update(each.key for each in requeued)
                settlement.hand_back(requeued)  # to the front, where the rest of its key has gone
            else:
                settlement.requeue(requeued)
        if dead := set(by_action.get(Action.DEAD_LETTER, ())):
            for delivery, outcome in zip(run.deliveries, outcomes, strict=True):
                if delivery in dead:
                    delivery.alone = not run.ran or len(run.flush.items) == 1
                    settlement.dead_letter(delivery, outcome)

    # The connection or the worker ends

    def disconnect(self) -> None:
        """Let go of all that waited on a connection that is lost. Running work goes on."""
        if not self.settlement.traits.keeps_claims:
            self.settlement.lose_claims()
        self.budget.queues.clear()
        self.drop_claims()

    def flush_only(self, queues: Collection[TaskQueue]) -> None:
        """Begin a shutdown, or go on with one: only these tasks still run what they have."""
        self.flushing = queues
        self.last_chances.reserved = False
        self.stir(*(queue.name for queue in queues))

    def drop_claims(self) -> None:
        """Learn that the pool has forgotten who asked for a slot."""
        for queue in self.queues.values():
            queue.claiming = False
        self.stir(*self.queues)

    def not_to_run(self, since: float = math.inf) -> list[Delivery]:
        """List what waits here and is to go back, for the worker stops or has lost its connection.

        The tasks that are ``flushing`` keep what they got before ``since``, unless that would have
        to wait, or would overtake a request that goes back.
        """
        waiting = [d for d in self.registry.snapshot() if d.state not in (*IN_POOL, *GONE)]
        paused = {queue.name: queue.schedule.waiting_out() for queue in self.flushing or ()}

        def stays(delivery: Delivery) -> bool:
            if delivery.task not in paused or delivery.state is State.SCHEDULED:
                return False
            queue = self.queues[delivery.task]
            keys = paused[queue.name], queue.returned_keys, queue.buffer.held
            held_up = any(delivery.key in each for each in keys)
            suspected = delivery.crashes and delivery.crashes.held
            if (
                delivery.state is State.READY
                and delivery.received <= since
                and not (held_up or suspected)
            ):
                return True
            if queue.keeps_order:
                queue.returned_keys.add(delivery.key)
            return False

        return [delivery for delivery in waiting if not stays(delivery)]

    def _discard(self, delivery: Delivery) -> None:
        if queue := self.queues.get(delivery.task):
            queue.discard(delivery)


def is_held(delivery: Delivery) -> bool:
    return delivery.state is State.HELD


def group_by_status(
    deliveries: Sequence[Delivery], outcomes: Sequence[Outcome]
) -> dict[Status, list[Delivery]]:
    groups: dict[Status, list[Delivery]] = {}
    start = 0
    for status, alike in itertools.groupby(outcome.status for outcome in outcomes):
        end = start + len(list(alike))
        groups.setdefault(status, []).extend(deliveries[start:end])
        start = end
    return groups
