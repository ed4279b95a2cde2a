"""Which fault comes when. The same seed gives the same plan, whatever the package."""

import random
from typing import NamedTuple

POOLS = {"prefork": 2, "threads": 4, "gevent": 8}  # with their concurrency
WEIGHTS = {
    "sigterm": 7,
    "group-sigterm": 7,
    "sigkill": 12,
    "sigstop": 10,
    "child-kill": 12,
    "cut": 16,
    "half-open": 9,
    "black-hole": 7,
    "pool-restart": 12,
    "backend-outage": 5,
    "broker-restart": 3,
    "full-redis": 4,
    "latency": 8,
    "large": 4,
    "etas": 4,
    "parked": 4,
    "silence": 7,
    "database-outage": 5,
    "unwritable-letters": 3,
    "undecodable": 4,
    "replay": 6,
    "fatal-request": 1,
    "killer-request": 1,
    "upgrade": 0,  # each run has one
}
DEADLY = ("fatal-request", "killer-request")
# These take turns, for each needs the broker or the backend to be up.
OF_SERVERS = ("backend-outage", "broker-restart", "full-redis", "unwritable-letters", "replay")
OF_REQUESTS = ("large", "etas", "parked", "undecodable", "database-outage", *DEADLY)
# moto keeps nothing through a restart, and Celery has neither remote control nor timeouts on SQS.
_NOT_ON = {
    "redis": (),
    "rabbitmq": ("full-redis",),
    "quorum": ("full-redis",),
    "sqs": ("full-redis", "broker-restart", "pool-restart", "half-open", "black-hole", "silence"),
}
# Some are shorter than a quick run's lease or a heartbeat timeout, and some longer.
SECONDS = {
    "sigstop": (0.5, 7),
    "half-open": (1, 6),
    "black-hole": (1, 7),
    "backend-outage": (0.5, 3),
    "broker-restart": (0.2, 4),
    "full-redis": (0.5, 4),
    "latency": (2, 6),
    "silence": (11, 12),
    "database-outage": (1, 6),
    "unwritable-letters": (2, 5),
}


class Step(NamedTuple):
    at: float
    kind: str
    pool: str | None
    seconds: float


def weights(broker):
    return {kind: weight for kind, weight in WEIGHTS.items() if kind not in _NOT_ON[broker]}


def old_pool(seed):
    """Return the pool whose workers run 1.1 until the upgrade."""
    return list(POOLS)[(seed + 1) % len(POOLS)]


def plan(seed, count, broker="redis", lease=60):
    """Return steps under 2 s apart: every kind once, if there is room, and the rest by weight."""
    rng = random.Random(seed)
    # A leak shows only in a worker that lives long, so one is not ended until near the close.
    spared = list(POOLS)[seed % len(POOLS)]
    free_at = dict.fromkeys(POOLS, 0)
    steps = []
    at = 0
    for index, kind in enumerate(_kinds(rng, count, broker, lease)):
        at += rng.uniform(1.2, 2)  # any closer, and the workers would hardly ever be up
        seconds = rng.uniform(*SECONDS.get(kind, (0, 0)))
        if kind in OF_SERVERS + OF_REQUESTS:
            steps.append(Step(at, kind, None, seconds))
            at += seconds * (kind in OF_SERVERS)
            continue
        fatal = kind in ("sigterm", "group-sigterm", "sigkill", "upgrade")
        pools = {"child-kill": ["prefork"], "upgrade": [old_pool(seed)]}.get(kind, list(POOLS))
        if fatal and index < 0.8 * count:
            pools = [pool for pool in pools if pool != spared]
        pool = rng.choice([p for p in pools if free_at[p] <= at] or [min(pools, key=free_at.get)])
        free_at[pool] = max(at, free_at[pool]) + (6 if fatal else seconds + 2)
        steps.append(Step(at, kind, pool, seconds))
    return steps


def _kinds(rng, count, broker, lease):
    possible = weights(broker)
    kinds = [kind for kind in possible if kind not in (*DEADLY, "upgrade")]
    rng.shuffle(kinds)
    extra = max(count - len(possible), 0)
    # A deadly request kills some six workers, each a lease after the last unless on RabbitMQ. So
    # they come early, and the other faults fill that time.
    late = 4 * (4 if broker in ("rabbitmq", "quorum") else lease)
    for left in range(extra, 0, -1):
        choices = [kind for kind in possible if left > late or kind not in DEADLY]
        kinds += rng.choices(choices, [possible[kind] for kind in choices])
    kinds = [*DEADLY, *kinds]
    kinds.insert(count // 4, "upgrade")
    return kinds[:count]
