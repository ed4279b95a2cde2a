"""Every case, and the table in which it is reported."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .dead_letters import dead_letters
from .django_results import django_results
from .lab import BASELINE, CONTENDERS, ORDINARY, OURS
from .publishing import publish
from .recovery import due_together, many_etas, renewal, takeover
from .serving import in_process, one_slow, serve
from .throughput import backlog, idle, spread, trickle


@dataclass(frozen=True)
class Trial:
    """One row of a table."""

    label: str
    contender: str
    measure: Callable  # (lab, contender) -> figures


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    trials: list
    once: bool = False  # It mostly waits, and a second round would show nothing new.


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: tuple
    cases: list
    gain: str | None = None  # The figure by which to divide 0.11's.
    growth: tuple = ()  # The figures to divide by those of the case's first row.


def ours(label, measure, **arguments):
    return Trial(label, OURS, partial(measure, **arguments))


def beside(measure, counts, **arguments):
    """Take a count for each contender. Slower ones get fewer, so that runs last about as long."""
    return [
        Trial(contender, contender, partial(measure, count=count, **arguments))
        for contender, count in zip(CONTENDERS, counts, strict=False)
    ]


def pair(measure, **arguments):
    return [Trial(c, c, partial(measure, **arguments)) for c in (OURS, BASELINE)]


def serving(callers, count):
    load = {"count": count, "callers": callers}
    served = [Trial(c, c, partial(serve, **load)) for c in (OURS, ORDINARY)]
    return [*served, ours("in process", in_process, **load)]


REDIS = (20_000, 2_500, 1_000)
AMQP = (15_000, 6_000, 1_500)

BACKLOG = Table(
    "A backlog",
    "Batches of 500 from a full queue. The last two cases send only ordinary tasks, to a worker "
    "that also has a batch task.",
    ("count", "cpu", "broker", "rate", "memory"),
    gain="cpu",
    cases=[
        Case("redis", "Redis", beside(backlog, REDIS)),
        Case("classic", "RabbitMQ classic", beside(backlog, AMQP, broker="classic")),
        Case("quorum", "RabbitMQ quorum", beside(backlog, AMQP, broker="quorum")),
        Case("results", "Redis, results", beside(backlog, (10_000, 1_500, 750), results=True)),
        Case("large-redis", "Redis, 10 kB", beside(backlog, (5_000, 1_500, 750), padding=10_000)),
        Case(
            "large-classic",
            "RabbitMQ, 10 kB",
            beside(backlog, (5_000, 3_000, 1_000), broker="classic", padding=10_000),
        ),
        Case("plain-redis", "Redis, other tasks", beside(backlog, (1_000,) * 3, task="plain")),
        Case(
            "plain-classic",
            "RabbitMQ, other tasks",
            beside(backlog, (1_500,) * 3, broker="classic", task="plain"),
        ),
    ],
)

EVENTS = {"worker_send_task_events": True}

OPTIONS = Table(
    "Options",
    "The same backlog with one option changed. 0.11 ignores keys, and sends no task events.",
    ("count", "cpu", "broker", "rate"),
    gain="cpu",
    cases=[
        Case(
            f"{name}-{broker}",
            f"{title}, {label}",
            beside(backlog, counts[:2], broker=broker, **options),
        )
        for broker, title, counts in [("redis", "Redis", REDIS), ("classic", "RabbitMQ", AMQP)]
        for name, label, options in [
            ("early", "early ack", {"acks_late": False}),
            ("keys", "4 keys", {"keys": 4}),
            ("events", "``-E``", {"conf": EVENTS}),
        ]
    ],
)

TRICKLE = Table(
    "A trickle",
    "200 messages a second, with ``flush_interval=0.1``. Latency runs from the publish to the "
    "start of the body. The broker's CPU includes taking the publish.",
    ("count", "cpu", "broker", "p50", "p99", "memory"),
    gain="cpu",
    cases=[
        Case("trickle-redis", "Redis", beside(trickle, (400,) * 3)),
        Case("trickle-classic", "RabbitMQ classic", beside(trickle, (400,) * 3, broker="classic")),
    ],
)

SPARSE = {"count": 16, "rate": 2.1, "interval": 0.01}

QUIET = Table(
    "Sparse traffic on Redis",
    "About two calls a second with ``flush_interval=0.01``, and then none at all.",
    ("count", "p50", "share"),
    cases=[
        Case(
            "sparse",
            "Two a second",
            [
                ours("default", trickle, **SPARSE),
            ],
            once=True,
        ),
        Case(
            "second-queue",
            "An ordinary task on a second queue",
            [Trial(c, c, partial(trickle, beside=True, **SPARSE)) for c in (OURS, ORDINARY)],
            once=True,
        ),
        Case("idle", "Idle", [Trial(c, c, idle) for c in (OURS, ORDINARY)], once=True),
    ],
)

CAPPED = {"size": 1000, "padding": 10_000_000, "interval": 3, "cap": 3 << 29}

MEMORY = Table(
    "Memory",
    "On Redis: messages of 1 MB in batches of 10, and of 10 MB with ``flush_every=1000``, "
    "where each process's data is capped at 1.5 GiB.",
    ("count", "main"),
    cases=[
        Case("huge", "1 MB", pair(backlog, count=600, size=10, padding=1_000_000), once=True),
        Case(
            "buffer-bytes",
            "10 MB",
            [ours(f"{n}x backlog", backlog, count=30 * n, **CAPPED) for n in (1, 10)],
            once=True,
        ),
    ],
)

PARKING = Table(
    "Parking",
    "A worker on Redis takes requests that are due in a day, is idle for five seconds, and gets "
    "SIGTERM. Growth is that of the main process's peak memory.",
    ("count", "cpu", "rate", "growth", "share", "stop"),
    cases=[
        Case(
            "many-etas",
            "Parked",
            [ours(f"{n:,}", many_etas, count=n) for n in (0, 1_000_000)],
            once=True,
        )
    ],
)

FALLING_DUE = Table(
    "Falling due",
    "Parked requests on Redis that all have the same ETA, with ``park_after=20``. Times run from "
    "the ETA until one worker starts them.",
    ("count", "first", "all", "script"),
    cases=[
        Case(
            "due",
            "Same ETA",
            [ours(f"{n:,}", due_together, count=n) for n in (500, 100_000)],
            once=True,
        )
    ],
)

GROWTH = Table(
    "Growth",
    "This package on Redis. The ratios are to the first row of each case.",
    ("count", "cpu", "broker", "memory"),
    growth=("cpu", "memory"),
    cases=[
        Case("memory", "Backlog", [ours(f"{n}x", backlog, count=n * 5_000) for n in (1, 10)]),
        Case(
            "eta",
            "Parked requests",
            [ours(f"{n:,}", backlog, count=10_000, waiting=n) for n in (1_000, 100_000)],
        ),
        Case(
            "many-keys",
            "Keys held",
            [
                ours("4", backlog, count=10_000, keys=4),
                ours("10,000", backlog, count=10_000, keys=4, waiting=10_000),
            ],
        ),
        Case(
            "many-tasks",
            "Tasks, in batches of 100",
            [ours(f"{n}", backlog, count=20_000, size=100, tasks=n) for n in (1, 20, 200)],
        ),
        Case(
            "batch-size",
            "Batch size",
            [ours(f"{n:,}", backlog, count=20_000, size=n) for n in (500, 10_000)],
        ),
    ],
)

KEYED = {"count": 19_200, "size": 100, "keys": 32, "interval": 2}

PARTITIONS = Table(
    "Partitions",
    "A backlog of 32 keys in batches of 100, without partitions and in 32 of them. The ratio is "
    "to the keys alone.",
    ("count", "cpu", "broker", "rate"),
    growth=("cpu",),
    cases=[
        Case(
            f"partitions-{broker}",
            title,
            [
                ours("keys alone", backlog, broker=broker, **KEYED),
                ours("32 partitions", backlog, broker=broker, partitions=32, **KEYED),
            ],
        )
        for broker, title in [("redis", "Redis"), ("classic", "RabbitMQ")]
    ],
)

IDLE_OWNER = Table(
    "An idle owner",
    "A worker that owns 32 partitions, and has nothing to do.",
    ("share",),
    cases=[
        Case(
            "idle-partitions",
            "32 partitions",
            [
                ours(title, idle, broker=broker, keys=32, partitions=32)
                for broker, title in [("redis", "Redis"), ("classic", "RabbitMQ")]
            ],
            once=True,
        )
    ],
)

SPREAD = Table(
    "Sharing a backlog",
    "Three workers on Redis, with ``flush_every=10``, ``flush_interval=0.5`` and a body of 0.5 s.",
    ("count", "busiest", "all"),
    cases=[
        Case("spread", "3 workers", [ours("no key", spread), ours("3 keys", spread, keys=3)], True)
    ],
)

SCRIPTS = Table(
    "Redis scripts",
    "The longest that one script blocked Redis while a backlog drained, from ``SLOWLOG``. That is "
    "wall time, so it grows on a busy machine.",
    ("count", "script"),
    cases=[
        Case(
            "scripts",
            "Redis",
            [
                ours("small", backlog, count=10_000),
                ours("100 kB", backlog, count=1_000, padding=100_000),
            ],
        )
    ],
)

PUBLISHING = Table(
    "Publishing",
    'One producer with default settings. "Results" adds a Redis result backend. The ratio is to '
    "the loop.",
    ("count", "producer", "broker", "rate"),
    growth=("producer",),
    cases=[
        Case(
            f"delay-many-{broker}{'-results' * results}",
            title + ", results" * results,
            [
                ours(label, publish, count=count, broker=broker, many=many, results=results)
                for label, count, many in [("delay() loop", 1_500, 0), ("delay_many()", 10_000, 1)]
            ],
        )
        for broker, title in [("redis", "Redis"), ("classic", "RabbitMQ")]
        for results in (False, True)
    ],
)

SERVING = Table(
    "Serving",
    "Coroutines in one process, each of which awaits ``call()`` again when it has its result, with "
    "Redis as broker and backend. The model is all-MiniLM-L6-v2, in ONNX on one core and ``-P "
    "threads -c 1``, with batches of up to 50 and texts of 2 to 100 words. The ordinary task has "
    'the same callers, and "in process" is the same batching with no Celery. In the last case an '
    "async body on ``-P threads -c 8`` waits 200 ms for each request and 3 s for one more "
    "caller's, which is left out of the figures.",
    ("count", "p50", "p99", "rate"),
    cases=[
        Case("serving-1", "Model, 1 caller", serving(1, 300)),
        Case("serving-100", "Model, 100 callers", serving(100, 1_500)),
        Case(
            "serving-trivial",
            "No model, 500 callers",
            [ours(OURS, serve, count=20_000, callers=500, body="echo")],
        ),
        Case(
            "serving-slow",
            "One slow call, 49 callers",
            [ours(OURS, one_slow, count=980, callers=49)],
        ),
    ],
)

DJANGO = Table(
    "Results in PostgreSQL",
    "Batches of 500 with django-celery-results, on a server that does not wait for its disk.",
    ("count", "cpu", "rate"),
    growth=("cpu",),
    cases=[
        Case(
            "django",
            "django-db",
            [
                ours("fast path off", django_results, count=1_500, fast_path=False),
                ours("default", django_results, count=5_000, fast_path=True),
            ],
        )
    ],
)

TAKEOVER = Table(
    "Hand-back and crash recovery",
    "A worker on Redis holds 1,000 requests, half of them running, at ``visibility_timeout=3600``. "
    "Times run from the signal until a second worker starts them. The wait ends 5 s after SIGTERM "
    "or 12 s after SIGKILL, and a run that reaches that limit is not repeated.",
    ("returned", "first", "all", "leases", "script"),
    cases=[
        Case(
            "hand-back",
            "SIGTERM",
            pair(takeover, signal="SIGTERM", deadline=5, reschedule_on_shutdown=True),
        ),
        Case("crash", "SIGKILL, lease=4", pair(takeover, signal="SIGKILL", deadline=12, lease=4)),
    ],
)

RENEWAL = Table(
    "Lease renewal",
    "All the CPU of a worker that only holds messages, over one lease, in one run.",
    ("count", "share", "broker_share", "script"),
    cases=[
        Case("renewal", "Redis, lease=30", [ours(OURS, renewal, count=10_000, lease=30)], once=True)
    ],
)

DEAD_LETTERS = Table(
    "Dead letters",
    "``celery batches dead``, and then ``replay``, on Redis, each with its start-up. On the shared "
    "queue every second letter is another task's, and stays.",
    ("count", "summary", "replay", "memory"),
    cases=[
        Case(
            f"dead-letters{'-shared' * (tasks > 1)}",
            title,
            [ours(f"{n:,}", dead_letters, count=n, tasks=tasks) for n in (10_000, 100_000)],
        )
        for title, tasks in [("Own queue", 1), ("Shared queue", 2)]
    ],
)

TABLES = (
    *(BACKLOG, OPTIONS, TRICKLE, QUIET, SERVING, DJANGO, PUBLISHING),
    *(
        MEMORY,
        PARKING,
        FALLING_DUE,
        GROWTH,
        PARTITIONS,
        IDLE_OWNER,
        SPREAD,
        SCRIPTS,
        TAKEOVER,
        RENEWAL,
        DEAD_LETTERS,
    ),
)
CASES = {case.name: case for table in TABLES for case in table.cases}
