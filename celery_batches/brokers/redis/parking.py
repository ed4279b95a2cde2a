"""Park requests on Redis, and keep their revokes.

A parked message stays in ``unacked``, under a tag that begins with ``parked.`` and a lease that
ends when it is to come back. So any worker's sweep returns it, also one of 1.x.
Its score in ``unacked_index`` is such that a stock worker restores it at about its ETA.

``celery-batches:v1:parked:<task>``
    The task's parked tags, scored by ETA in seconds. It is only for counting them.
``celery-batches:v1:revoked:``
    The ids and stamps that have been revoked, scored in milliseconds by when they are forgotten.
"""

import time
from collections.abc import Callable, Sequence

from ...core.chunks import CHUNK, bounded, chunks
from ...core.registry import Delivery
from .store import PARKED, RedisStore

#: Milliseconds for which a revoke outlasts all that is parked.
_REVOKES_LAST = 86_400_000

_PARK = """
local parked, prefix, visibility_timeout = KEYS[7], ARGV[1], tonumber(ARGV[2])
-- For each message: its tag, the milliseconds until it is to come back, and its ETA.
local messages = words(ARGV[3])

allow_when_full()
local tags = {}
for i = 1, #messages, 3 do
  local tag, wait, eta = messages[i], tonumber(messages[i + 1]), messages[i + 2]
  local entry = redis.call('HGET', unacked, tag)
  if entry then
    local new = prefix .. string.match(tag, '([^:]*)%.%d+$') .. '.0'
    redis.call('HSET', unacked, new, entry)
    redis.call('ZADD', index, string.format('%.3f', eta - visibility_timeout), new)
    redis.call('ZADD', leases, string.format('%.0f', now + wait), new)
    redis.call('ZADD', parked, eta, new)
  end
  table.insert(tags, tag)
end
forget(tags)
"""

# Other versions return a message without striking it off. Says whether there may be more of those.
_COUNT = """
local parked = KEYS[7]

local first = redis.call('ZRANGEBYSCORE', parked, '-inf', now / 1000 + 60, 'LIMIT', 0, 1000)
local stale = 0
for _, tag in ipairs(first) do
  if redis.call('HEXISTS', unacked, tag) == 0 then
    stale = stale + redis.call('ZREM', parked, tag)
  end
end
return {stale, redis.call('ZCARD', parked), redis.call('ZRANGE', parked, 0, 0, 'WITHSCORES')[2]}
"""

_REVOKE = """
local revoked, margin, names = KEYS[7], tonumber(ARGV[1]), rest(ARGV, 2)

allow_when_full()
local last = tonumber(redis.call('ZRANGE', leases, -1, -1, 'WITHSCORES')[2] or 0)
add(revoked, names, math.max(now, last) + margin)
local over = redis.call('ZRANGEBYSCORE', revoked, '-inf', now, 'LIMIT', 0, 1000)
if #over > 0 then redis.call('ZREM', revoked, unpack(over)) end
"""

# Returns the places of those that are revoked.
_FIND = """
local revoked, names = KEYS[7], ARGV

local found = {}
for place, name in ipairs(names) do
  if redis.call('ZSCORE', revoked, name) then table.insert(found, place) end
end
return found
"""


def park(store: RedisStore, deliveries: Sequence[Delivery], visibility_timeout: float) -> None:
    """Take one task's."""
    now = time.monotonic()
    offset = time.time() - now
    for some in bounded(deliveries, lambda delivery: delivery.size):
        messages = " ".join(
            f"{d.message.tag} {1000 * ((d.returns_at or 0) - now):.0f} {(d.eta or 0) + offset:.3f}"
            for d in some
        )
        store.run(_PARK, "parked", some[0].task, PARKED, visibility_timeout, messages)


def count(store: RedisStore, task: str) -> tuple[int, float | None]:
    """Return how many are parked, and the first ETA."""
    while True:
        stale, total, *first = store.run(_COUNT, "parked", task)
        if not stale:
            return total, float(first[0]) if first else None


class RedisRevokes:
    def __init__(self, store: Callable[[], RedisStore]) -> None:
        self._store = store

    def add(self, names: Sequence[str]) -> None:
        for some in chunks(names, CHUNK):
            self._store().run(_REVOKE, "revoked", "", _REVOKES_LAST, *map(_encoded, some))

    def find(self, names: Sequence[str]) -> set[str]:
        return {
            some[place - 1]
            for some in chunks(names, 4 * CHUNK)
            for place in self._store().run(_FIND, "revoked", "", *map(_encoded, some))
        }


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")
