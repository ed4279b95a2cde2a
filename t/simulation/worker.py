"""One life of a worker: the real ``Engine``, driven as ``celery_batches.worker`` drives it.

The sections are named for the modules that they mirror. The real worker also ticks four times a
second. This one does so only to fetch, and for a last chance or a shutdown, which have no timers of
their own. Anywhere else, a wake-up that the engine has missed shows as a wedge.
"""

import itertools
import math
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from celery_batches.core import redelivery
from celery_batches.core.clock import Backoff
from celery_batches.core.crashes import Crashes
from celery_batches.core.drain import Drain, JobAction, Phase
from celery_batches.core.engine import Claim, Engine, Place, Record
from celery_batches.core.flush import members
from celery_batches.core.outage import Health
from celery_batches.core.policy import WITHDRAWN, Outcome, Status
from celery_batches.core.registry import IN_POOL, WAITING, BrokerAction, Delivery, State
from celery_batches.core.schedule import UNREAD, Run
from celery_batches.core.settlement import Outbox
from celery_batches.core.task_queue import TaskQueue
from celery_batches.core.versions import Version

from .broker import Receipt, call_of, require

if TYPE_CHECKING:
    from .world import World

TICK = 0.25
LEASE = 3
_MOST_LOOKS_AT_ONCE = 200
FAILED = Outcome(Status.FAILED, "The body raised")
KILLER = Outcome(Status.FAILED, "It has killed its worker")


class Job:
    def __init__(self, queue: TaskQueue, run: Run) -> None:
        self.queue = queue
        self.run = run
        #: It has no slot, and only its outcomes are left to store.
        self.recording = not run.ran
        self.split, self.keep = queue.schedule.leaves_failures_open(run)
        self.alike = [len(run.flush.replaced.get(item, ())) + 1 for item in run.flush.items]
        self.withdrawn: set[int] = set()

    @property
    def live(self) -> list[Delivery]:
        return [each for each in self.run.deliveries if each.state in IN_POOL]


class Worker:
    def __init__(self, world: "World", number: int) -> None:
        scenario = world.scenario
        self.world = world
        self.number = number
        self.broker = world.broker
        self.tasks = {task.name: task for task in scenario.tasks}
        self.engine = engine = Engine(world, lambda each: each.id, scenario.buffer_bytes)
        self.settlement = engine.settlement
        self.history = engine.history
        self.settlement.traits = scenario.kind.traits
        engine.slots = scenario.slots
        for task in scenario.tasks:
            engine.configure(task.name, task.config)
            if scenario.kind.has_notes:
                self.history.shared.add(task.name)
        self.alive = True
        self.connected = True
        self.jobs: list[Job] = []
        self._claims: deque[TaskQueue] = deque()
        self._arrivals: defaultdict[str, list[Delivery]] = defaultdict(list)
        self._backoffs: defaultdict[object, Backoff] = defaultdict(Backoff)
        self._publishing: set[Outbox] = set()
        self._drain: Drain | None = None
        self._stopped_at = math.inf
        self._next_tick = math.inf
        self._last_look = -math.inf
        self._looks = 0
        self.wake()

    # loop.py and runtime.py

    def after(self, seconds: float, function, *args) -> None:
        """Have something posted to the worker, unless that has died by then."""

        def posted() -> None:
            if self.alive:
                function(*args)
                self.wake()

        self.world.at(self.world.now + seconds, posted)

    def wake(self, when: float = -math.inf) -> None:
        when = max(when, self.world.now)
        if when < self._next_tick:
            self._next_tick = when
            self.world.at(when, self._tick)

    def _tick(self) -> None:
        now = self.world.now
        if not self.alive or now < self._next_tick:
            return
        self._next_tick = math.inf
        if self._drain:
            self._go_on_draining(self._drain)
        elif self.connected:
            self._send()
            self._fetch()
            self._sort_out_arrivals()
            self._dispatch()
            self._send()
            self.wake(self.engine.next_look())
            chances = self.engine.last_chances
            if chances.queues or chances.reserved or any(map(self._room, self.broker.queues)):
                self.wake(now + TICK)
        else:
            self._send()

    def lose_connection(self, seconds: float) -> None:
        if not self.connected:
            return
        self.connected = False
        if not self.settlement.traits.keeps_claims:
            self.broker.take_back(self.broker.held_by(self))
        self.engine.disconnect()
        if not self._drain:
            self.settlement.hand_back(self.engine.not_to_run())
            self.after(seconds, self._connect)
        self._clear_claims()

    def _connect(self) -> None:
        self.connected = not self._drain
        self._backoffs.clear()
        for task in self.tasks.values():
            self.engine.configure(task.name, task.config)

    # receive.py

    def _fetch(self) -> None:
        for name in self.broker.queues:
            while room := self._room(name):
                for _ in range(room):
                    self._admit(self.broker.fetch(name, self))

    def _room(self, queue: str) -> int:
        """Count the messages that are there to be fetched now."""
        budget = self.engine.budget
        waiting = len(self.broker.queues[queue])
        room = budget.room(queue) if waiting and budget.queues.get(queue) else 1
        return max(min(room, waiting), 0)

    def _admit(self, receipt: Receipt) -> None:
        message = receipt.message
        call = message.call
        task = call.task
        now = self.world.now
        lease = LEASE if self.settlement.traits.keeps_claims else None
        delivery = Delivery(task.name, str(call.number), receipt, now, claimed=True, size=1)
        delivery.queue = call.queue
        delivery.lease = lease
        delivery.eta = call.eta if call.eta and call.eta > now else None
        delivery.redelivered = bool(message.redelivered or message.crashes)
        if delivery.redelivered and task.config.policy.acks_late:
            delivery.crashes = Crashes.from_header(message.crashes, message.count)
        self._trace("gets", [delivery], message.count, message.crashes)
        self.engine.registry.add(delivery)
        self.engine.budget.queues[call.queue].add(task.name)
        if delivery.redelivered or task.name in self._arrivals:
            self._arrivals[task.name].append(delivery)
        else:
            self._place(delivery)

    def _place(self, delivery: Delivery) -> None:
        call = call_of(delivery)
        task = call.task
        place = Place(call.key if task.keys > 1 else None)
        if task.coalesces:
            has_come_back = delivery.redelivered or delivery.message.message.is_copy
            version = Version(call.value, delivery.serial, has_come_back=has_come_back)
            place = place._replace(version=version)
        crashes = delivery.crashes
        is_last_chance = crashes and crashes.is_last_chance(task.config.rules.max_crashes)
        if is_last_chance and (task.keys > 1 or task.coalesces) and delivery.eta is None:
            place = Place(UNREAD)
        self.engine.place(delivery, place)

    def _sort_out_arrivals(self) -> None:
        while self._arrivals:
            name, arrivals = self._arrivals.popitem()
            queue = self.engine.queues[name]
            ready = [each for each in arrivals if each.state is State.READY]
            counts = {each: each.message.message.count for each in ready if each.crashes}
            self._write_notes()
            killers = redelivery.sort_out(self.engine, queue, counts, self.broker.notes)
            for delivery in killers:
                self.world.blames(call_of(delivery))
                if delivery.crashes.alone == queue.config.rules.max_crashes:
                    self.engine.fail(delivery, KILLER)
                else:
                    call_of(delivery).stored.add(Status.FAILED)
                    redelivery.end_unrun(self.engine, delivery, KILLER.value)
            for delivery in ready:
                if delivery.state is State.READY and delivery not in killers:
                    self._place(delivery)

    # dispatch.py and pool.py

    def _dispatch(self) -> None:
        engine = self.engine
        while True:
            now = self.world.now
            self._looks = self._looks + 1 if now == self._last_look else 0
            self._last_look = now
            require(self._looks < _MOST_LOOKS_AT_ONCE, "nothing spins", now)
            for command in engine.look(self._is_idle):
                if isinstance(command, Claim):
                    self._claims.append(command.queue)
                elif isinstance(command, Record):
                    self._write_notes()
                    for delivery in command.run.deliveries:
                        call_of(delivery).left_its_line = True
                    self.jobs.append(job := Job(command.queue, command.run))
                    self.after(0.02, self._conclude, job, command.outcomes)
                else:
                    (delivery,) = command.run.flush.items
                    call = call_of(delivery)
                    delivery.key = command.run.key = call.key if call.task.keys > 1 else None
                    self.history.remember([delivery])
                    self._launch(command.queue, command.run)
            if not self._claims or len(self.running) >= engine.slots:
                return
            queue = self._claims.popleft()
            if run := engine.take(queue):
                self._launch(queue, run)

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if not job.recording]

    def _is_idle(self) -> bool:
        return not (self.jobs or self._publishing or self.settlement.owed)

    def _clear_claims(self) -> None:
        self._claims.clear()
        self.engine.drop_claims()

    def _launch(self, queue: TaskQueue, run: Run) -> None:
        self._verify([each for each in members(run.flush) if each.lease_ends <= self.world.now])
        if self.engine.submit(queue, run):
            self._write_notes()
            self.jobs.append(job := Job(queue, run))
            self._trace("runs", run.deliveries, run.flush.reason.value)
            self.world.submits(run, [each.run for each in self.running if each.queue is queue])
            self.after(0.005, self._accepted, job)

    def _abort(self, job: Job) -> list[Delivery]:
        live = job.live
        self.jobs.remove(job)
        self.engine.abort(job.queue, job.run)
        return live

    def cancel(self, job: Job) -> None:
        live = self._abort(job)
        self.settlement.hand_back([each for each in live if each.returnable])
        self.settlement.forget([each for each in live if each.state is not State.PUBLISHING])

    # report.py, and the body in its pool process

    def _accepted(self, job: Job) -> None:
        if job not in self.running:
            return
        job.run.accepted = True
        self.engine.start(job.run.deliveries, ack=not job.queue.config.policy.acks_late)
        for item in job.run.flush.items:
            call_of(item).runs += 1
        self.after(self.world.scenario.random.choice((0.01, 0.2, 0.2, 1.5)), self._body_ends, job)

    def _body_ends(self, job: Job) -> None:
        if job not in self.running:
            return
        flaws = {call_of(item).flaw for item in job.run.flush.items}
        if "kills worker" in flaws:
            self._excuse_trials(job)
            self.exit()
        elif "kills process" in flaws:
            self.crash(job)
        else:
            raises = "raises" in flaws or self.world.has("outage")
            job.run.health = Health.FAILED if raises else Health.PASSED
            failure = Outcome(Status.SUSPECTED) if job.split or job.keep else FAILED
            outcomes = [failure] * len(job.alike) if raises else self._answers(job)
            wanted: list[Outcome] = []
            for count, outcome in zip(job.alike, outcomes, strict=True):
                # Where the newest with a value has been withdrawn, those that it replaced must run.
                is_withdrawn = len(wanted) + count - 1 in job.withdrawn
                wanted += [Outcome(Status.SUSPECTED) if is_withdrawn else outcome] * count
            self._conclude(job, wanted, FAILED if raises else None)

    def _answers(self, job: Job) -> list[Outcome]:
        return [Outcome(Status.SUCCEEDED)] * len(job.alike)

    def _excuse_trials(self, killer: Job) -> None:
        """Without notes, a copy on trial is blamed for any death of the worker that has it.

        The engine can help that only by beginning no other run while such a copy waits.
        """
        waiting = [
            each.message
            for each in self.engine.registry.snapshot()
            if each.state is State.READY and each.received < killer.run.began
        ]
        for receipt in self.broker.held_by(self):
            message = receipt.message
            if message.crashes and message.crashes.on_trial and receipt not in waiting:
                message.call.unlucky = True

    def crash(self, job: Job) -> None:
        policy = job.queue.config.policy
        self._trace("loses the process of", job.run.deliveries)
        grace = self.tasks[job.queue.name].grace
        if self._drain and (policy.acks_late or grace is not None):
            self._abort(job)
            return
        wanted = self.engine.died(job.queue, job.run, Status.CRASHED, RuntimeError("Worker lost"))
        newest = [job.run.deliveries[end - 1] for end in itertools.accumulate(job.alike)]
        for delivery, outcome in zip(job.run.deliveries, wanted, strict=True):
            # Those that a killer has replaced share its outcome, as the manual says.
            if outcome.status is Status.FAILED and policy.acks_late and delivery in newest:
                self.world.blames(call_of(delivery))
        job.recording = True
        self.after(0.02, self._conclude, job, wanted)

    def _conclude(self, job: Job, wanted: list[Outcome], error: Outcome | None = None) -> None:
        if job not in self.jobs:
            return
        self.jobs.remove(job)
        outcomes = [
            WITHDRAWN if position in job.withdrawn else self.world.store(call_of(delivery), outcome)
            for position, (delivery, outcome) in enumerate(
                zip(job.run.deliveries, wanted, strict=True)
            )
        ]
        self._trace("ends", job.run.deliveries, [each.status.value for each in outcomes])
        self.engine.end(job.queue, job.run, outcomes, error)

    # control.py

    def terminate(self, job: Job, delivery: Delivery) -> None:
        job.withdrawn.add(job.run.deliveries.index(delivery))
        self.engine.withdraw(job.run, [delivery], Outcome(Status.TERMINATED))
        if not job.live:
            self._abort(job)

    # leases.py

    def lose_leases(self, noticed_after: float) -> None:
        held = [each for each in self.engine.registry.snapshot() if each.claimed and each.lease]
        for delivery in held:
            delivery.lease_ends = min(delivery.lease_ends, self.world.now)
        self.broker.take_back(delivery.message for delivery in held)
        self.after(noticed_after, self._verify, held)

    def copy_what_waits(self) -> None:
        queues = self.engine.queues.values()
        staying = {each for queue in queues for each in (*queue.schedule.kept(), *queue.failed)}
        held = (each for each in self.engine.registry.snapshot() if each not in staying)
        if self.connected and not self._drain:
            self.settlement.copy([each for each in held if each.claimed and each.state in WAITING])

    def _verify(self, overdue: list[Delivery]) -> None:
        if lost := [delivery for delivery in overdue if delivery.claimed]:
            self.settlement.forget(lost)

    # notes.py and settle.py

    def _write_notes(self) -> None:
        while self.connected and self.history.unsent:
            self.broker.notes.update(self.history.unsent.popitem()[1])

    def _send(self) -> None:
        self._write_notes()
        owed = self.settlement.owed
        for action in BrokerAction if owed else ():
            if action not in owed or not self._is_due(action):
                continue
            deliveries = owed.pop(action)
            refused = not self.connected or self.world.has("acks refused")
            if refused and action is not BrokerAction.FORGET:
                self.settlement.put_back(action, deliveries)
                self._back_off(action, longest=1)
            else:
                self._trace(action.value, deliveries)
                self.broker.settle(action, deliveries)
        for outbox in list(self.settlement.to_publish):
            if outbox not in self._publishing and self._is_due(outbox):
                waiting = self.settlement.to_publish.pop(outbox)
                deliveries = [each for each in waiting if each.state is State.PUBLISHING]
                self._publishing.add(outbox)
                self.after(0.01, self._publish, outbox, sorted(deliveries, key=lambda d: d.serial))

    def _is_due(self, lane: BrokerAction | Outbox) -> bool:
        until = self._backoffs[lane].until
        if until > self.world.now:
            self.wake(until)
        return until <= self.world.now

    def _back_off(self, lane, longest: float | None) -> None:
        self._backoffs[lane].record(self.world.now, True, longest)
        self.wake(self._backoffs[lane].until)

    def _publish(self, outbox: Outbox, deliveries: list[Delivery]) -> None:
        refused = self.world.has("letters refused" if outbox.letters else "copies refused")
        if deliveries and (refused or not (outbox.letters or self.connected)):
            self._publishing.remove(outbox)
            for delivery in self.settlement.refused(outbox, deliveries, can_stay=True):
                self._arrivals[delivery.task].append(delivery)
            self._back_off(outbox, None if outbox.letters else 1)
            return
        self._trace("publishes letters" if outbox.letters else "publishes copies", deliveries)
        for delivery in deliveries:
            if outbox.letters:
                require(delivery.failure, "a letter has its error", call_of(delivery))
                call_of(delivery).letters += 1
            else:
                self.broker.publish_copy(delivery)
        self.after(0.005, self._confirmed, outbox, deliveries)

    def _confirmed(self, outbox: Outbox, deliveries: list[Delivery]) -> None:
        self._publishing.remove(outbox)
        self._backoffs.pop(outbox, None)
        self.settlement.published(outbox, deliveries)

    # shutdown.py

    def stop(self, cold: bool) -> None:
        now = self.world.now
        if not self._drain:
            self._drain = Drain(now)
            self._stopped_at = now
            self.engine.flush_only([])
            self._clear_claims()
            self._backoffs.clear()
        if cold:
            self._drain.turn_cold(now, 0)

    def _go_on_draining(self, drain: Drain) -> None:
        now = self.world.now
        engine = self.engine
        if engine.flushing:
            self._sort_out_arrivals()
            self._dispatch()
        flushing = [
            engine.queues[task.name]
            for task in self.tasks.values()
            if task.flush_on_shutdown and self.connected and not drain.is_cold
            if drain.action(now, task.grace) is JobAction.WAIT
        ]
        engine.flush_only(flushing)
        self._send()
        returned = engine.not_to_run(self._stopped_at)
        for job in list(self.jobs):
            action = drain.action(now, None if job.recording else self.tasks[job.queue.name].grace)
            ended = [] if action is JobAction.WAIT else self._abort(job)
            if action is JobAction.END:
                self.settlement.forget([each for each in ended if not each.claimed])
            returned += [each for each in ended if each.state is not State.DONE]
        self.settlement.hand_back(returned)
        self._send()
        to_flush = any(engine.registry.counts[queue.name][State.READY] for queue in flushing)
        owing = self._publishing or self.settlement.owed or self.settlement.to_publish
        if drain.phase(now, bool(to_flush or self.jobs), False, bool(owing)) is not Phase.DONE:
            self.wake(now + TICK)
            return
        self.settlement.hand_back([each for each in engine.registry.snapshot() if each.returnable])
        self.settlement.stop_publishing()
        self._backoffs.clear()
        self._send()
        self._close()
        if not owing and self.connected:
            require(not self.broker.held_by(self), "never stranded", self.broker.held_by(self))
        self.exit()

    def _close(self) -> None:
        """Only a worker with partitions has more to release."""

    def exit(self) -> None:
        """End the process, in whatever state. Another takes its place."""
        self._trace("exits", [])
        self.alive = False
        world = self.world
        held = self.broker.held_by(self)
        wait = LEASE if self.settlement.traits.keeps_claims else 0
        world.at(world.now + wait, lambda: self.broker.take_back(held))
        world.at(world.now + 1, lambda: world.start_worker(self.number))

    def _trace(self, what: str, deliveries: list[Delivery], *details: object) -> None:
        if trace := self.world.trace:
            ids = [delivery.id for delivery in deliveries]
            trace(f"{self.world.now:8.3f} worker {self.number} {what}", *ids, *details)
