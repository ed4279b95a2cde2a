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
}
SHARED = ("backend-outage", "broker-restart", "full-redis", "large", "etas")
# moto keeps nothing through a restart, and Celery has neither remote control nor timeouts on SQS.
_NOT_ON = {
    "redis": (),
    "rabbitmq": ("full-redis",),
    "quorum": ("full-redis",),
    "sqs": ("full-redis", "broker-restart", "pool-restart", "half-open", "black-hole"),
}
# Some are shorter than a lease or a heartbeat timeout, and some longer.
SECONDS = {
    "sigstop": (0.5, 7),
    "half-open": (1, 6),
    "black-hole": (1, 7),
    "backend-outage": (0.5, 3),
    "broker-restart": (0.2, 4),
    "full-redis": (0.5, 4),
    "latency": (2, 6),
}


class Step(NamedTuple):
    at: float
    kind: str
    pool: str | None
    seconds: float


def weights(broker):
    return {kind: weight for kind, weight in WEIGHTS.items() if kind not in _NOT_ON[broker]}


def plan(seed, count, broker="redis"):
    """Return steps about 2 s apart: every kind once, if there is room, and the rest by weight."""
    rng, possible = random.Random(seed), weights(broker)
    kinds = rng.sample(list(possible), min(count, len(possible)))
    kinds += rng.choices(list(possible), list(possible.values()), k=count - len(kinds))
    rng.shuffle(kinds)
    # A leak shows only in a worker that lives long, so one is not ended until near the close.
    spared = list(POOLS)[seed % len(POOLS)]
    free_at = dict.fromkeys(POOLS, 0)
    steps, at = [], 0
    for index, kind in enumerate(kinds):
        at += rng.uniform(1.5, 2.3)  # any closer, and the workers would hardly ever be up
        seconds = rng.uniform(*SECONDS.get(kind, (0, 0)))
        if kind in SHARED:
            steps.append(Step(at, kind, None, seconds))
            at += seconds
            continue
        fatal = kind in ("sigterm", "group-sigterm", "sigkill")
        pools = ["prefork"] if kind == "child-kill" else list(POOLS)
        if fatal and index < 0.8 * count:
            pools.remove(spared)
        pool = rng.choice([p for p in pools if free_at[p] <= at] or [min(pools, key=free_at.get)])
        free_at[pool] = max(at, free_at[pool]) + (6 if fatal else seconds + 2)
        steps.append(Step(at, kind, pool, seconds))
    return steps
