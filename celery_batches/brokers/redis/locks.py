"""The locks of a task's partitions on Redis. Each is held under a *token*, which has a lease.

``celery-batches:v1:tokens``
    The tokens, scored by their deadline in milliseconds on Redis's own clock. The sweep removes
    those that have run out, and then nothing can be fetched or renewed under them.
``celery-batches:v1:locks:<task>``
    A hash from a lock's name to its token. The field ``partitions`` has the most that there have
    been.
``celery-batches:v1:workers:<task>``
    A token for each worker that serves the task.
``celery-batches:v1:partition-tags``
    The tags of all the messages that are held from partitions, in the order of their text.

The tag of a partition's message begins with the token and a colon. By that, all that an owner
holds can be found and restored in order, whether it has released the lock or died.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...core.partitions import Partition, Roll, queue_name
from .fetch import Fetcher
from .store import RedisStore, milliseconds, new_token

#: How many partitions a worker looks into as it connects.
_LOOKED_AT = 1024

# Returns the number of workers, and the places of the tokens that are gone.
_ATTEND = """
local workers = KEYS[7]
local worker, is_serving, lease, held = ARGV[1], ARGV[2] == '1', tonumber(ARGV[3]), words(ARGV[4])

allow_when_full()
local gone = {}
for place, token in ipairs(held) do
  if not extend(token, lease) then table.insert(gone, place) end
end
if is_serving then
  redis.call('ZADD', tokens, now + lease, worker)
  redis.call('ZADD', workers, 0, worker)
else
  redis.call('ZREM', tokens, worker)
end
for _, each in ipairs(redis.call('ZRANGEBYSCORE', workers, 0, 0)) do
  if not redis.call('ZSCORE', tokens, each) then redis.call('ZREM', workers, each) end
end
return {redis.call('ZCARD', workers), gone}
"""

# Returns the token that has the lock, and whether that is gone and has yet to be cleared up.
_LOCK = """
local locks = KEYS[7]
local name, token, lease, cleared = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]

allow_when_full()
local holder = redis.call('HGET', locks, name)
if holder and holder ~= cleared then
  return {holder, redis.call('ZSCORE', tokens, holder) and 0 or 1}
end
redis.call('HSET', locks, name, token)
redis.call('ZADD', tokens, now + lease, token)
return {token, 0}
"""

_UNLOCK = """
local locks, name, token = KEYS[7], ARGV[1], ARGV[2]

if redis.call('HGET', locks, name) == token then redis.call('HDEL', locks, name) end
"""

_PREPARE = """
local locks, count = KEYS[7], tonumber(ARGV[1])

allow_when_full()
local most = tonumber(redis.call('HGET', locks, 'partitions') or 0)
if count > most then redis.call('HSET', locks, 'partitions', count) end
return math.max(count, most)
"""


@dataclass
class Tokens:
    """One task's, which outlast a connection."""

    worker: str = ""
    #: By the lock's name.
    held: dict[str, str] = field(default_factory=dict)
    #: Those of attempts that got no answer, and so may have the lock.
    tried: dict[str, str] = field(default_factory=dict)


class RedisLocks:
    def __init__(
        self,
        task: str,
        lease: float,
        tokens: Tokens,
        store: Callable[[], RedisStore],
        fetcher: Fetcher,
    ) -> None:
        self._task = task
        self._lease = milliseconds(lease)
        self._tokens = tokens
        tokens.worker = tokens.worker or new_token(self._lease)
        self._store = store
        self._fetcher = fetcher

    def prepare(self, count: int) -> int:
        store = self._store()
        if count:  # a producer may have had more than any worker
            looked_at = range(max(4 * count, _LOOKED_AT))
            count = max(count, store.last_list([queue_name(self._task, n) for n in looked_at]))
        return int(store.run(_PREPARE, "locks", self._task, count))

    def attend(self, is_serving: bool) -> Roll:
        held = self._tokens.held
        arguments = self._tokens.worker, int(is_serving), self._lease, " ".join(held.values())
        workers, gone = self._store().run(_ATTEND, "workers", self._task, *arguments)
        names = list(held)
        return Roll(workers, {names[place - 1] for place in gone})

    def lock(self, name: str) -> bool:
        store = self._store()
        token = self._tokens.tried.setdefault(name, new_token(self._lease))
        holder, is_dead = store.run(_LOCK, "locks", self._task, name, token, self._lease, "")
        if is_dead:
            store.restore_under(holder.decode(), crashed=True)
            token = self._tokens.tried[name] = new_token(
                self._lease
            )  # the dead one may have been this
            holder, _ = store.run(_LOCK, "locks", self._task, name, token, self._lease, holder)
        del self._tokens.tried[name]
        if holder.decode() == token:
            self._tokens.held[name] = token
        return name in self._tokens.held

    def unlock(self, name: str) -> None:
        store = self._store()
        token = self._tokens.held[name]
        self._fetcher.remove_partition(name)
        store.restore_under(token, crashed=False)
        store.run(_UNLOCK, "locks", self._task, name, token)
        del self._tokens.held[name]

    def consume(self, partition: Partition) -> None:
        token = self._tokens.held[partition.queue]
        self._fetcher.add_partition(partition.queue, partition.task, token)

    def cancel(self, partition: Partition) -> None:
        self._fetcher.remove_partition(partition.queue)
