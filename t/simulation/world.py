"""The clock, the faults, and the guarantees."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from celery_batches.core.flush import members
from celery_batches.core.policy import Outcome, Status
from celery_batches.core.schedule import Run

from .broker import Broker, Message, call_of, require
from .scenario import SPELLS, Call, Fault, Scenario
from .worker import Worker

#: Seconds after which a schedule that has not come to rest never will.
_END_OF_TIME = 3000
_LATENCY = 0.002


class World:
    """It is also the workers' ``Clock``."""

    def __init__(self, scenario: Scenario, trace: Callable[..., None] | None = None) -> None:
        self.scenario = scenario
        self.trace = trace
        self.now = 0.0
        self.broker = Broker(scenario.kind, self._wake_workers)
        self.workers: dict[int, Worker] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._spells: dict[str, float] = {}
        #: By key, the numbers of the calls in the order in which they were done.
        self._done: defaultdict[object, list[int]] = defaultdict(list)

    @property
    def wall(self) -> float:
        return 1e9 + self.now

    def at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._numbers), event))

    def run(self) -> None:
        """Play the scenario until nothing more happens. Raises ``Violation``."""
        for number in range(self.scenario.workers):
            self.start_worker(number)
        for call in self.scenario.calls:
            self.at(call.sent, partial(self.broker.send, Message(call)))
        for fault in self.scenario.faults:
            self.at(fault.at, partial(self._strike, fault))
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            require(self.now < _END_OF_TIME, "it comes to an end")
            event()
        self._check_nothing_is_left()
        self._check_calls()

    def start_worker(self, number: int) -> None:
        self.workers[number] = Worker(self, number)

    def _wake_workers(self) -> None:
        # Any of them may be the first to hear.
        for worker in self.workers.values():
            worker.wake(self.now + _LATENCY * (1 + self.scenario.random.random()))

    # Faults

    def has(self, spell: str) -> bool:
        return self.now < self._spells.get(spell, -math.inf)

    def _strike(self, fault: Fault) -> None:
        if self.trace:
            self.trace(f"{self.now:8.3f}", fault)
        worker = self.workers[fault.worker]
        if fault.name in SPELLS:
            self._spells[fault.name] = self.now + fault.seconds
        elif worker.alive:
            for delivery in worker.engine.registry.snapshot():
                call_of(delivery).unlucky = True
            self._strike_worker(worker, fault)
            worker.wake()

    def _strike_worker(self, worker: Worker, fault: Fault) -> None:
        choose = self.scenario.random.choice
        jobs = [job for job in worker.running if job.live]
        match fault.name:
            case "kill":
                worker.exit()
            case "lose connection":
                worker.lose_connection(fault.seconds)
            case "lose leases":
                worker.lose_leases(noticed_after=min(fault.seconds, 1))
            case "stop warm" | "stop cold":
                worker.stop(cold=fault.name == "stop cold")
            case "crash process" if jobs:
                worker.crash(choose(jobs))
            case "pool drops a job" if jobs:
                worker.cancel(choose(jobs))
            case "consumer timeout nears":
                worker.copy_what_waits()
            case "terminate" if jobs := [job for job in worker.jobs if job.live]:
                job = choose(jobs)
                worker.terminate(job, choose(job.live))

    def store(self, call: Call, outcome: Outcome) -> Outcome:
        """Be the result backend."""
        if outcome.status in (Status.SUSPECTED, Status.WITHDRAWN) or outcome.wait is not None:
            return outcome
        if self.has("backend down"):
            return Outcome(Status.UNRECORDED)
        call.stored.add(outcome.status)
        if outcome.status is Status.SUCCEEDED:
            self._done[call.key].append(call.number)
        return outcome

    # Guarantees. The broker checks those about acks.

    def submits(self, run: Run, running: list[Run]) -> None:
        """Check a run as it goes to the pool. ``running`` is all that its task has there."""
        calls = [call_of(each) for each in members(run.flush)]
        key = calls[0].key
        config = calls[0].task.config
        require(len(run.flush.items) <= config.limits.size, "no batch exceeds its size", calls)
        require(all(call.key == key for call in calls), "a batch has one key", calls)
        require(all((call.eta or 0) <= self.now for call in calls), "not before its ETA", calls)
        require(len(running) <= config.rules.max_batches, "max_batches", calls)
        of_key = sum(call_of(each.flush.items[0]).key == key for each in running)
        require(of_key <= config.rules.max_batches_per_key, "max_batches_per_key", calls)
        for item, replaced in run.flush.replaced.items():
            new = call_of(item)
            for old in map(call_of, replaced):
                is_older = old.value == new.value and old.number <= new.number
                require(is_older, "only a newer request replaces another", old, new)

    def blames(self, call: Call) -> None:
        is_killer = call.flaw in ("kills process", "kills worker")
        require(is_killer or call.unlucky, "only killers are blamed", call)

    def _check_nothing_is_left(self) -> None:
        queued = [message for queue in self.broker.queues.values() for message in queue]
        for worker in self.workers.values():
            engine = worker.engine
            held = [(each.id, each.state.value) for each in engine.registry.snapshot()]
            require(not held, "never wedged", worker.number, held)
            counts = (n for by_state in engine.registry.counts.values() for n in by_state.values())
            books = [*counts, *engine.registry.ready_bytes.values()]
            books += [engine.budget.unacked(), engine.budget.beyond_prefetch()]
            for queue in engine.queues.values():
                schedule = queue.schedule
                books += [len(queue.buffer), len(schedule.running), len(schedule.reruns)]
                books += [len(queue.failed), queue.recording, queue.claiming]
                require(engine.budget.tasks[queue.name].limit > 0, "it takes work again")
            require(not any(books), "the books end empty", books)
        require(not queued, "never wedged", queued)
        require(not self.broker.claims, "never stranded", list(self.broker.claims))

    def _check_calls(self) -> None:
        scenario = self.scenario
        for call in scenario.calls:
            task = call.task
            if task.config.policy.acks_late:
                require(call.is_accounted_for, "nothing lost", call)
            if scenario.weather == "calm":
                is_done = self._done[call.key].count(call.number) == 1
                ran_once = call.runs == 1 or (task.coalesces and call.runs == 0)
                require(is_done and ran_once, "a body runs once", call, call.runs)
            isolates = task.config.rules.isolate_failures and task.config.policy.acks_late
            if scenario.weather == "killers" and isolates and not (call.flaw or task.coalesces):
                require(call.stored == {Status.SUCCEEDED}, "a bad request fails alone", call)
        if scenario.workers == 1 and scenario.weather in ("calm", "failures"):
            self._check_order()

    def _check_order(self) -> None:
        calls = self.scenario.calls
        for numbers in filter(None, self._done.values()):
            task = calls[numbers[0]].task
            if task.config.rules.max_batches_per_key == 1 and not task.coalesces:
                in_line = [n for n in numbers if not (calls[n].eta or calls[n].left_its_line)]
                require(in_line == sorted(in_line), "a key runs in order", in_line)
