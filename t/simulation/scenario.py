"""What a seed stands for: the tasks' options, the calls that are sent, and the faults."""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from celery_batches.core.buffer import Limits
from celery_batches.core.policy import Policy, Status
from celery_batches.core.schedule import Rules
from celery_batches.core.settlement import Traits
from celery_batches.core.task_queue import Config


class Kind(NamedTuple):
    """A kind of broker. One that keeps claims has leases."""

    traits: Traits
    has_notes: bool = False
    counts_receives: bool = False


BROKERS = {
    "redis": Kind(Traits(keeps_claims=True), has_notes=True),
    "rabbitmq": Kind(Traits(), has_notes=True),
    "sqs": Kind(Traits(keeps_claims=True), counts_receives=True),
    "kafka": Kind(Traits(returns_by_copy=True)),
}

#: These last for a while. All other faults strike once.
SPELLS = "outage", "backend down", "acks refused", "letters refused", "copies refused"
_FAILURES = *SPELLS, "terminate"
_CRASHES = (
    *("crash process", "kill", "lose connection", "lose leases", "stop warm", "stop cold"),
    *("pool drops a job", "consumer timeout nears"),
)

#: The faults that may happen, and what may be wrong with a call.
WEATHERS = {
    "calm": ((), ()),
    "failures": (_FAILURES, ("raises",)),
    "killers": ((), ("raises", "kills process", "kills worker")),
    "crashes": (_CRASHES, ()),
    "everything": ((*_FAILURES, *_CRASHES), ("raises", "kills process", "kills worker")),
}


class Task(NamedTuple):
    name: str
    queue: str
    config: Config
    keys: int
    coalesces: bool
    flush_on_shutdown: bool
    #: How long a warm shutdown lets a run go on. With ``None`` it is never handed back.
    grace: float | None
    partitions: int = 0


@dataclass(eq=False)
class Call:
    """One call of a task, however often it is delivered or copied."""

    number: int
    task: Task = field(repr=False)
    sent: float
    key: tuple[str, int]
    value: int
    eta: float | None
    flaw: str | None
    #: Its partition's queue, if its task has any.
    partition: str | None = None
    #: For a flaw that makes it wait: how often, and for how many seconds.
    times: int = 0
    wait: float = 0

    # What has become of it.
    runs: int = field(default=0, repr=False)
    stored: set[Status] = field(default_factory=set, repr=False)
    letters: int = field(default=0, repr=False)
    #: How many messages the broker has for it, queued or claimed.
    messages: int = field(default=0, repr=False)
    #: A fault struck the worker that had it, which that worker cannot tell from its own doing.
    unlucky: bool = field(default=False, repr=False)
    #: It failed outside a run. If that cannot be stored it is requeued, and holds up nothing.
    left_its_line: bool = field(default=False, repr=False)

    @property
    def queue(self) -> str:
        return self.partition or self.task.queue

    @property
    def is_accounted_for(self) -> bool:
        """Whether it is done, was dropped on purpose, or is a dead letter."""
        is_final = Status.FAILED in self.stored and not self.task.config.policy.has_dead_letters
        return bool(self.stored - {Status.FAILED} or self.letters or is_final)


class Fault(NamedTuple):
    at: float
    name: str
    worker: int
    seconds: float


class Scenario(NamedTuple):
    kind: Kind
    weather: str
    workers: int
    slots: int
    buffer_bytes: float
    tasks: list[Task]
    calls: list[Call]
    faults: list[Fault]
    #: For what is left to chance as it plays out.
    random: random.Random


def draw(broker: str, weather: str, seed: int) -> Scenario:
    rng = random.Random(f"{broker} {weather} {seed}")
    kind = BROKERS[broker]
    names, flaws = WEATHERS[weather]
    if not (kind.has_notes or kind.counts_receives):
        # Nothing outlives the worker there to count its deaths.
        flaws = [flaw for flaw in flaws if flaw != "kills worker"]
    workers = rng.choice((1, 1, 2, 3))
    shares_queue = rng.random() < 0.3
    tasks = [draw_task(rng, name, shares_queue) for name in "abc"[: rng.choice((1, 1, 2, 3))]]
    span = rng.choice((0.1, 2, 6))
    times = sorted(rng.uniform(0, span) for _ in range(rng.randint(1, 20)))
    etas = rng.choice((0, 0, 0.3))
    flawed = rng.choice((0.05, 0.2))
    calls = []
    for number, sent in enumerate(times):
        task = rng.choice(tasks)
        key = task.name, rng.randrange(task.keys)
        eta = sent + rng.uniform(0, 5) if rng.random() < etas else None
        flaw = rng.choice(flaws) if flaws and rng.random() < flawed else None
        calls.append(Call(number, task, sent, key, rng.randrange(3), eta, flaw))
    faults = [
        Fault(
            rng.uniform(0, span + 3),
            rng.choice(names),
            rng.randrange(workers),
            rng.choice((0.1, 1, 4, 20)),
        )
        for _ in range(rng.randint(1, 7) if names else 0)
    ]
    buffer_bytes = rng.choice((math.inf, math.inf, math.inf, 5))
    slots = rng.randint(1, 3)
    return Scenario(kind, weather, workers, slots, buffer_bytes, tasks, calls, sorted(faults), rng)


def draw_task(rng: random.Random, name: str, shares_queue: bool) -> Task:
    """Draw options, and join them as ``worker.tasks.config_of`` does."""
    size = rng.choice((1, 2, 3, 5, 8))
    keys = rng.choice((1, 1, 2, 5))
    coalesces = rng.random() < 0.25
    ordered = rng.random() < 0.35
    isolates = rng.random() < 0.5
    max_crashes = rng.choice((2, 3, 3))
    most = rng.choice((math.inf, math.inf, 1, 2))
    most_for_key = 1 if ordered else math.inf
    room = size * (rng.choice((2, 8)) if keys > 1 or coalesces else 1)
    limits = Limits(size, rng.choice((0.1, 1, 3)), room=room)
    rules = Rules(
        most if keys > 1 else min(most, most_for_key),
        most_for_key,
        keep_order=ordered or coalesces,
        isolate_failures=isolates,
        max_crashes=max_crashes,
        max_outage=rng.choice((None, 10, 60)),
    )
    policy = Policy(
        acks_late=rng.random() < 0.8,
        has_dead_letters=rng.random() < 0.75,
        max_crashes=max_crashes,
        isolate_failures=isolates,
        reruns_in_place=ordered,
    )
    config = Config(limits, rules, policy, shares_queue or keys > 1)
    queue = "shared" if shares_queue else name
    return Task(name, queue, config, keys, coalesces, rng.random() < 0.5, rng.choice((None, 0, 1)))
