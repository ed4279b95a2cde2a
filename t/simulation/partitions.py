"""A task with partitions: the real ``Ownership`` over a broker's locks, and keys that wait.

A run whose worker has lost its lock is *cut off*. It goes on in its pool process, and nothing that
it asks for can bind the next owner.
"""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial

from celery_batches.core.engine import LONGEST_UNSHARED
from celery_batches.core.history import waits_in
from celery_batches.core.partitions import Ownership, Partition, Roll, queue_name
from celery_batches.core.policy import Outcome, Status
from celery_batches.core.registry import BrokerAction, Delivery, State
from celery_batches.core.waits import ALL, name_of

from .broker import Broker, call_of, require
from .scenario import BROKERS, Call, Fault, Scenario, draw_task
from .worker import LEASE, TICK, Job, Worker
from .world import World

_WAITS = "retries", "pauses its key", "requeues"
_DEPLOYS = "join", "leave", "stop warm", "pause a key", "pause the task"
_CRASHES = "kill", "freeze", "freeze", "lose connection", "lose leases", "stop cold"
_REST = (
    *("crash process", "pool drops a job", "consumer timeout nears", "terminate"),
    *("backend down", "acks refused", "letters refused"),
)
WEATHERS = {
    "waits": (("pause a key",), _WAITS),
    "deploys": (_DEPLOYS, _WAITS),
    "takeovers": ((*_DEPLOYS, *_CRASHES), _WAITS),
    "storms": (
        (*_DEPLOYS, *_CRASHES, *_REST),
        (*_WAITS, "raises", "kills process", "kills worker"),
    ),
}
#: In these no worker loses a lock, and no run is ended early.
_GENTLE = "waits", "deploys"
#: Seconds within which the partitions are shared out after the last change.
_SETTLES = LEASE + 4
#: The wall clock is large, so a time that has been through it is not exact.
_SLACK = 1e-4


def draw(broker: str, weather: str, seed: int) -> Scenario:
    rng = random.Random(f"{broker} {weather} {seed}")
    names, flaws = WEATHERS[weather]
    task = draw_task(rng, "a", shares_queue=True)
    config = task.config
    rules = replace(
        config.rules,
        max_batches_per_key=1,
        keep_order=True,
        is_partitioned=True,
        key_interval=rng.choice((0, 0, 0, 0.1, 0.8, 2)),
    )
    policy = replace(config.policy, acks_late=True, reruns_in_place=True, retries_in_place=True)
    task = task._replace(
        config=replace(config, rules=rules, policy=policy),
        keys=rng.choice((2, 3, 6)),
        partitions=rng.choice((1, 2, 4)),
        coalesces=False,
        grace=None if weather in _GENTLE else task.grace,
    )
    span = rng.choice((0.1, 2, 6))
    flawed = rng.choice((0.1, 0.3))
    calls = []
    for number, sent in enumerate(sorted(rng.uniform(0, span) for _ in range(rng.randint(2, 24)))):
        key = rng.choice((0, rng.randrange(task.keys)))
        flaw = rng.choice(flaws) if rng.random() < flawed else None
        call = Call(number, task, sent, ("a", key), 0, None, flaw)
        call.partition = queue_name("a", key % task.partitions)
        call.times = rng.randint(1, 2)
        call.wait = 0.05 if flaw == "requeues" else rng.choice((0.05, 0.2, 1, 1, 3, 8))
        calls.append(call)
    faults = [
        Fault(rng.uniform(0, span + 5), rng.choice(names), rng.randrange(6), rng.choice((1, 4, 8)))
        for _ in range(rng.randint(1, 6))
    ]
    buffer_bytes = rng.choice((math.inf, math.inf, math.inf, 5))
    workers = rng.randint(1, 3)
    slots = rng.randint(1, 3)
    kind = BROKERS[broker]
    return Scenario(kind, weather, workers, slots, buffer_bytes, [task], calls, sorted(faults), rng)


class LockingBroker(Broker):
    """A partition's messages go back only when its lock ends."""

    def __init__(self, *args) -> None:
        super().__init__(*args)
        self.holders: dict[str, FakeLocks] = {}
        #: Until when each worker is counted.
        self.present: dict[FakeLocks, float] = {}

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        if action in (BrokerAction.ACK, BrokerAction.REJECT):
            super().settle(action, deliveries)

    def end_lock(self, name: str, crashed: bool) -> None:
        holder = self.holders.pop(name)
        holder.consumed.pop(name, None)
        if crashed:
            holder.on_loss(name)
        for receipt in reversed([each for each in self.claims if each.message.call.queue == name]):
            self._restore(receipt, crashed, front=True)


class FakeLocks:
    """Redis's, which have a lease, or RabbitMQ's, which last until ``drop``."""

    def __init__(self, broker: LockingBroker, clock, on_loss=lambda name: None) -> None:
        self._broker = broker
        self._clock = clock
        self.on_loss = on_loss
        self._lease = LEASE if broker.kind.traits.keeps_claims else math.inf
        #: The locks that the worker thinks it has, each with the end of its lease.
        self.held: dict[str, float] = {}
        self.consumed: dict[str, None] = {}

    def has(self, name: str) -> bool:
        return self._broker.holders.get(name) is self

    def attend(self, is_serving: bool) -> Roll:
        now = self._clock.now
        present = self._broker.present
        self.held = dict.fromkeys(self.held, now + self._lease)
        present[self] = now + self._lease if is_serving else now
        lost = [name for name in self.held if not self.has(name)]
        return Roll(sum(until > now for until in present.values()), lost)

    def lock(self, name: str) -> bool:
        broker = self._broker
        if (holder := broker.holders.get(name)) and holder.held[name] < self._clock.now:
            broker.end_lock(name, crashed=True)
        if broker.holders.setdefault(name, self) is self:
            self.held[name] = self._clock.now + self._lease
        return self.has(name)

    def unlock(self, name: str) -> None:
        del self.held[name]
        if self.has(name):
            self._broker.end_lock(name, crashed=False)

    def consume(self, partition: Partition) -> None:
        if self.has(partition.queue):
            self.consumed[partition.queue] = None

    def cancel(self, partition: Partition) -> None:
        if self._lease < math.inf:  # RabbitMQ goes on delivering until the channel is closed
            self.consumed.pop(partition.queue, None)

    def drop(self) -> None:
        self._broker.present.pop(self, None)
        for name in list(filter(self.has, self.held)):
            self._broker.end_lock(name, crashed=True)


class Owner(Worker):
    """A worker that also does what ``celery_batches.worker.partitions`` does."""

    def __init__(self, world: "PartitionedWorld", number: int) -> None:
        super().__init__(world, number)
        (self.task,) = self.tasks.values()
        self.queue = self.engine.queues[self.task.name]
        self.locks = FakeLocks(self.broker, world, self._on_loss)
        self.ownership = Ownership(self.task.name, world, self.engine.registry, self.settlement)
        self.ownership.count = self.ownership.existing = self.task.partitions
        interval = self.task.config.rules.key_interval
        self.ownership.delay = interval if interval <= LONGEST_UNSHARED else 0
        self.cut_off: set[Job] = set()
        self.frozen_until = -math.inf
        self._has_leases = self.settlement.traits.keeps_claims
        self._is_dropped = False
        self._ticks = Counter()
        self._read_waits()

    @property
    def is_listening(self) -> bool:
        is_awake = self.frozen_until < self.world.now
        return self.connected and is_awake and not (self._drain or self._is_dropped)

    def after(self, seconds: float, function, *args) -> None:
        def unless_frozen() -> None:
            if self.world.now < self.frozen_until:
                self.after(self.frozen_until - self.world.now + _SLACK, function, *args)
            else:
                function(*args)

        super().after(seconds, unless_frozen)

    def _tick(self) -> None:
        now = self.world.now
        if not self.alive or now < self._next_tick:
            return
        self._ticks[now] += 1
        require(self._ticks[now] < 100, "nothing spins", now)
        if now < self.frozen_until:
            self._next_tick = math.inf
            self.wake(self.frozen_until)
            return
        if self._is_dropped:
            self._is_dropped = False
            self.lose_connection(0.1)
        if self.connected and self.ownership.next_round() <= now:
            self._send()
            self._go_round()
        super()._tick()
        if self.connected:
            self.wake(self.ownership.next_round())

    def _go_round(self) -> None:
        name = self.task.name
        has_ready = self.engine.registry.counts[name][State.READY] > 0
        keeps = bool(self._drain) and self.task.flush_on_shutdown and has_ready
        before = list(self.ownership.owned)
        if self.ownership.go_round(self.locks, not self._drain, keeps):
            self._read_waits()
        if before != list(self.ownership.owned):
            self._trace("owns", [], *self.ownership.owned)
        self.queue.waits.review()
        for queue in self.ownership.owned:
            self.engine.budget.queues[queue].add(name)

    def _read_waits(self) -> None:
        self._write_notes()
        self.queue.waits.learn(waits_in(self.broker.notes))
        self.engine.stir(self.task.name)

    def _room(self, queue: str) -> int:
        return super()._room(queue) if queue in self.locks.consumed else 0

    def _on_loss(self, name: str) -> None:
        for delivery in self.engine.registry.snapshot():
            if delivery.queue == name and delivery.lease:
                delivery.lease_ends = min(delivery.lease_ends, self.world.now)
        self.cut_off.update(job for job in self.jobs if job.run.deliveries[0].queue == name)

    # Faults

    def freeze(self, seconds: float) -> None:
        self.frozen_until = max(self.frozen_until, self.world.now + seconds)
        if seconds > LEASE and not self._has_leases:
            self.world.at(self.world.now + LEASE, self._miss_heartbeats)

    def _miss_heartbeats(self) -> None:
        self._is_dropped = self.connected
        self.locks.drop()

    def lose_connection(self, seconds: float) -> None:
        if not self.connected:
            return
        self.locks.consumed.clear()
        if not self._has_leases:
            self.locks.drop()
            self.locks = FakeLocks(self.broker, self.world, self._on_loss)
        super().lose_connection(seconds)
        self.ownership.disconnect(self._has_leases)

    def _connect(self) -> None:
        super()._connect()
        self._read_waits()

    def lose_leases(self, noticed_after: float) -> None:
        if self._has_leases:
            self.locks.drop()

    def copy_what_waits(self) -> None:
        if self.is_listening:
            held = self.engine.registry.snapshot()
            self.settlement.hand_back([each for each in held if each.state is State.READY])

    def _close(self) -> None:
        if self._has_leases and self.connected:
            self.ownership.close(self.locks)
        elif not self._has_leases:
            self.locks.drop()

    def exit(self) -> None:
        if not self._has_leases:
            self.locks.drop()
        self._trace("exits", [])
        self.alive = False
        self.world.replace(self)

    # The body

    def _launch(self, queue, run) -> None:
        super()._launch(queue, run)
        if self.jobs and self.jobs[-1].run is run:
            self.world.begins(self, self.jobs[-1])

    def _accepted(self, job: Job) -> None:
        if job in self.running:
            self.engine.limit_rate(job.queue, job.run)
            if self._binds(job):
                self.world.limits_rate(call_of(job.run.deliveries[0]))
        super()._accepted(job)

    def _binds(self, job: Job) -> bool:
        return self.connected and job not in self.cut_off

    def _answers(self, job: Job) -> list[Outcome]:
        asked = self.world.asked
        outcomes = []
        for delivery in job.run.flush.items:
            call = call_of(delivery)
            so_far = delivery.retries if call.flaw == "retries" else asked[call]
            if call.flaw not in _WAITS or so_far >= call.times:
                outcomes.append(Outcome(Status.SUCCEEDED))
                continue
            asked[call] += 1
            if call.flaw == "pauses its key":
                left = len(job.alike) - len(outcomes)
                return outcomes + [Outcome(Status.PAUSED, wait=call.wait)] * left
            status = Status.RETRIED if call.flaw == "retries" else Status.REQUEUED
            outcomes.append(Outcome(status, wait=call.wait))
        return outcomes

    def _conclude(self, job: Job, wanted: list[Outcome], error: Outcome | None = None) -> None:
        if job in self.jobs and self._binds(job):
            for position, delivery in enumerate(job.run.deliveries):
                if position not in job.withdrawn:
                    self.world.concludes(delivery, wanted[position])
        super()._conclude(job, wanted, error)
        self._write_notes()  # a worker that dies in between has noted nothing, and owes nothing


@dataclass
class Key:
    """What the world knows of one."""

    waits_until: float = -math.inf
    limited_until: float = -math.inf
    #: When a run of it last ended, or it was resumed.
    last_stirred: float = 0


class PartitionedWorld(World):
    def __init__(self, scenario: Scenario, trace=None) -> None:
        super().__init__(scenario, trace)
        self.broker = LockingBroker(scenario.kind, self._wake_workers)
        (self._task,) = scenario.tasks
        #: How often each call has asked to wait, and the retries that any worker must know of.
        self.asked: Counter[Call] = Counter()
        self._retries: Counter[Call] = Counter()
        self._keys: defaultdict[object, Key] = defaultdict(Key)
        self._paused: set[object] = set()
        self._commands = 0
        self._leavers: set[Owner] = set()
        self._last_change = max(fault.at + fault.seconds for fault in scenario.faults)
        self.at(1, self._watch)

    def start_worker(self, number: int) -> None:
        self.workers[number] = Owner(self, number)

    def replace(self, worker: Owner) -> None:
        self._last_change = max(self._last_change, self.now + 1)
        if worker in self._leavers and len(self.workers) > 1:
            del self.workers[worker.number]
        else:
            self.at(self.now + 1, partial(self.start_worker, worker.number))

    # Faults

    def _strike(self, fault: Fault) -> None:
        numbers = list(self.workers)
        if fault.name.startswith("pause"):
            key = ("a", fault.worker % self._task.keys) if fault.name == "pause a key" else ALL
            self._commands += 1
            self._command(key, fault.seconds)
        elif fault.name == "join":
            self.start_worker(max(numbers) + 1)
        else:
            number = numbers[fault.worker % len(numbers)]
            if fault.name == "kill" or self.workers[number].frozen_until < self.now:
                super()._strike(fault._replace(worker=number))

    def _strike_worker(self, worker: Owner, fault: Fault) -> None:
        if fault.name == "freeze":
            worker.freeze(fault.seconds)
        elif fault.name == "leave":
            self._leavers.add(worker)
            worker.stop(cold=False)
        else:
            super()._strike_worker(worker, fault)

    def _command(self, key: object, pause_for: float | None) -> None:
        """Pause or resume. A broadcast is not kept, so the operator waits until all can hear it."""
        workers = [worker for worker in self.workers.values() if worker.alive]
        if not (workers and all(worker.is_listening for worker in workers)):
            self.at(self.now + TICK, partial(self._command, key, pause_for))
            return
        if self.trace:
            self.trace(f"{self.now:8.3f}", "pause" if pause_for else "resume", key)
        for worker in workers:
            waits = worker.queue.waits
            (waits.pause if pause_for else waits.resume)(ALL if key == ALL else name_of(key))
            worker.engine.stir(self._task.name)
            worker.wake()
        if pause_for:
            self._paused.add(key)
            self.at(self.now + pause_for, partial(self._command, key, None))
            return
        self._commands -= 1
        for each in {*self._paused, *self._keys} if key == ALL else {key}:
            self._paused.discard(each)
            self._keys[each] = Key(last_stirred=self.now)

    # Guarantees

    def begins(self, worker: Owner, job: Job) -> None:
        calls = [call_of(each) for each in job.run.deliveries]
        first = calls[0]
        is_owner = all(each.message in self.broker.claims for each in job.run.deliveries)
        require(is_owner and worker.locks.has(first.queue), "only the owner begins a run", calls)
        for other in self.workers.values():
            for each in other.running if other.alive and other is not worker else ():
                is_beside = each.run.deliveries[0].queue == first.queue
                require(each in other.cut_off or not is_beside, "one owner at a time", calls)

        numbers = [call.number for call in calls]
        require(numbers == sorted(numbers), "a key runs in order", numbers)
        failing = set(map(call_of, worker.queue.failed))
        for call in self.scenario.calls[: numbers[-1]]:
            # A search runs what is behind a request that fails, to tell that from an outage.
            is_past = call.stored or call.left_its_line or call in failing or call.flaw == "raises"
            is_overtaken = call.key == first.key and not (is_past or call in calls)
            require(not is_overtaken, "a key runs in order", numbers, call)

        key = self._keys[first.key]
        require(self._paused.isdisjoint((ALL, first.key)), "no run while paused", calls)
        require(self.now + _SLACK >= key.waits_until, "no run inside a wait", calls, key)
        require(self.now + _SLACK >= key.limited_until, "the rate limit holds", calls, key)
        for delivery, call in zip(job.run.deliveries, calls, strict=True):
            is_right = call.stored or self._retries[call] <= delivery.retries <= self.asked[call]
            require(is_right, "retries are counted", call, delivery.retries)

    def limits_rate(self, call: Call) -> None:
        self._keys[call.key].limited_until = self.now + self._task.config.rules.key_interval

    def concludes(self, delivery: Delivery, outcome: Outcome) -> None:
        call = call_of(delivery)
        key = self._keys[call.key]
        key.last_stirred = self.now
        if outcome.wait:
            key.waits_until = max(key.waits_until, self.now + outcome.wait)
        if outcome.status is Status.RETRIED:
            self._retries[call] = delivery.retries + 1

    def _watch(self) -> None:
        """Rounds never end, so this says when the scenario has."""
        scenario = self.scenario
        left = [call for call in scenario.calls if call.messages or call.sent >= self.now]
        workers = self.workers.values()
        is_idle = not any(worker.jobs for worker in workers)
        if scenario.weather == "waits" and scenario.buffer_bytes == math.inf and is_idle:
            self._check_nothing_is_held_up(left)
        is_busy = any(len(worker.engine.registry) or not worker.is_listening for worker in workers)
        if left or is_busy or self._commands or self.now < self._last_change + _SETTLES:
            require(self.now < 1000, "never wedged", left)
            self.at(self.now + 1, self._watch)
            return
        self._events.clear()
        owned = [list(worker.locks.consumed) for worker in workers]
        counts = list(map(len, owned))
        is_even = sum(counts) == self._task.partitions and max(counts) - min(counts) <= 1
        require(is_even, "the partitions are shared evenly", owned)

    def _check_nothing_is_held_up(self, left: list[Call]) -> None:
        # Until a slot is idle, a request may stay in the broker, where its interval does not run.
        idle_since = max([2, *(key.last_stirred for key in self._keys.values())])
        for call in left:
            key = self._keys[call.key]
            since = max(call.sent, key.waits_until, key.limited_until, idle_since)
            is_late = self.now > since + self._task.config.limits.interval + 1
            require(call.key in self._paused or not is_late, "a wait holds up no other key", call)

    def _check_calls(self) -> None:
        for call in self.scenario.calls:
            require(call.is_accounted_for, "nothing lost", call)
            if self.scenario.weather in _GENTLE:
                require(self._done[call.key].count(call.number) == 1, "a body runs once", call)
