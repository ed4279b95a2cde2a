"""Our reads and writes in Redis, on a connection of their own.

They keep kombu's books, so that a stock worker can restore what we hold:

``unacked``
    A hash from delivery tag to ``[message, exchange, routing key]``. We give the queue's name
    and no exchange, so that a restore reaches that queue alone.
``unacked_index``
    The tags, scored by time. Any worker restores those older than its visibility timeout.

kombu reuses the publisher's tag for every delivery, so a late ack deletes the next owner's
entry. Ours are ``<connection>.<number>.<lease in milliseconds, or 0>`` and are used once.

``celery-batches:v1:leases:unacked``
    The leased tags, scored by their deadline in milliseconds on Redis's own clock. It has no
    expiry, or a ``volatile`` eviction policy would take it.
``celery-batches:v1:epoch``
    A hash that counts the calls which recorded messages, for each run of the server. If it has
    fewer than a worker has seen, Redis has lost that record, and no other worker has the message.
``celery-batches:v1:crashes:<task>``
    A hash from a request's fingerprint to its note in ``worker.history``, as a JSON list.
"""

import contextlib
import json
import logging
import math
import re
import time
import urllib.parse
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import redis
from kombu.utils.json import dumps

from ...core.chunks import CHUNK, CHUNK_BYTES, bounded, chunks
from ...core.registry import Delivery
from ..base import NOTES_LAST, PATIENCE, open_channel

logger = logging.getLogger(__name__)

NAMESPACE = "celery-batches:v1"

#: The header that counts how often a message's lease has run out. Quorum queues have the same.
RESTORES = "x-delivery-count"

#: A longer gap between two sweeps, in milliseconds, may have been an outage.
_GAP = 1500

_PRELUDE = """
local unacked, index, leases, epoch_key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- At maxmemory, Redis lets a script use more only if its first write is of a kind that frees some.
local function allow_when_full() redis.call('ZREM', leases, '') end

local function epoch()
  redis.call('HSETNX', epoch_key, 'created', clock[1] .. '.' .. clock[2])
  local info = redis.pcall('INFO', 'server')
  local run = redis.call('HGET', epoch_key, 'created')
    .. (type(info) == 'string' and info:match('run_id:%x+') or '')
  return {run, redis.call('HINCRBY', epoch_key, run, 1)}
end

-- Start or extend the claims on tags that have the same lease. kombu's score is set a lease
-- ahead of both clocks, to keep off a stock worker whose clock is fast or whose timeout is short.
local function claim(tags, lease, worker_time)
  local score = lease > 0 and (math.max(worker_time, now / 1000) + lease / 1000) or worker_time
  local function add(key, value)
    local members, text = {}, string.format('%.3f', value)
    for i, tag in ipairs(tags) do members[2 * i - 1], members[2 * i] = text, tag end
    redis.call('ZADD', key, unpack(members))
  end
  if #tags == 0 then return end
  add(index, score)
  if lease > 0 then
    add(leases, now + lease)
    redis.call('PERSIST', leases)
  end
end
"""

# ARGV: worker's time, tag, lease, entry.
_HOLD = """
allow_when_full()
redis.call('HSET', unacked, ARGV[2], ARGV[4])
claim({ARGV[2]}, tonumber(ARGV[3]), tonumber(ARGV[1]))
return epoch()
"""

# Does what one BRPOP over KEYS[5..] would, and records the message in the same step. If that is
# plainly for a batch task, so are the like ones behind it. It looks at no more than the task's
# name, so junk cannot abort it. Returns the list's place, whether more is waiting, the tags,
# the messages and the epoch.
# ARGV: worker's time, tag prefix, byte limit, JSON with our tasks' leases and the batch tasks,
# then for each queue its limit and the end of its entries. The lists go by priority, then queue.
_TAKE = """
local function any_waiting()
  for first = 5, #KEYS, 1000 do  -- unpack takes only so many
    if redis.call('EXISTS', unpack(KEYS, first, math.min(first + 999, #KEYS))) > 0 then return 1 end
  end
  return 0
end
if any_waiting() == 0 then return {0, 0, '', {}, ''} end
local lease_of, is_batch = unpack(cjson.decode(ARGV[4]))
local marker = '"headers": {"lang": "py", "task": "'
-- Fail on a key of the wrong type now, while that loses nothing.
redis.call('HLEN', unacked); redis.call('ZCARD', index); redis.call('ZCARD', leases)
local place = 1
while redis.call('LLEN', KEYS[place + 4]) == 0 do place = place + 1 end
local at = 5 + 2 * (place - 1) % (#ARGV - 4)
local list, limit, ending = KEYS[place + 4], tonumber(ARGV[at]), ARGV[at + 1]
local tags, messages, by_lease, bytes = {}, {}, {}, tonumber(ARGV[3])
while #tags < limit and bytes > 0 do
  local message = redis.call('RPOP', list)
  if not message then break end
  local _, stop = string.find(message, marker, 1, true)
  local task = stop and string.match(message, '^[^"]*', stop + 1) or ''
  if not is_batch[task] then
    if #tags > 0 then
      redis.call('RPUSH', list, message)
      break
    end
    limit = 1
  end
  local lease = lease_of[task] or '0'
  local tag = string.format('%s%03d.%s', ARGV[2], #tags, lease)
  redis.call('HSET', unacked, tag, '[' .. message .. ending)
  tags[#tags + 1], messages[#tags + 1], bytes = tag, message, bytes - #message
  by_lease[lease] = by_lease[lease] or {}
  table.insert(by_lease[lease], tag)
end
for lease, group in pairs(by_lease) do claim(group, tonumber(lease), tonumber(ARGV[1])) end
return {place, any_waiting(), table.concat(tags, ' '), messages, epoch()}
"""

# Returns the tags that are gone. ARGV: worker's time, lease, tags.
_RENEW = """
allow_when_full()
local held, gone = {}, {}
for tag in string.gmatch(ARGV[3], '%S+') do
  table.insert(redis.call('HEXISTS', unacked, tag) == 1 and held or gone, tag)
end
claim(held, tonumber(ARGV[2]), tonumber(ARGV[1]))
return gone
"""

# Moves messages back to their lists if they are still held, and counts them.
# ARGV: the push command, whether only if the lease has expired, then a tag and a message for
# each of KEYS[5..].
_RESTORE = """
allow_when_full()
local moved = 0
for place = 1, #KEYS - 4 do
  local tag, message = ARGV[1 + 2 * place], ARGV[2 + 2 * place]
  if ARGV[2] == '0' or (tonumber(redis.call('ZSCORE', leases, tag)) or now) < now then
    if message ~= '' and redis.call('HEXISTS', unacked, tag) == 1 then
      redis.call(ARGV[1], KEYS[place + 4], message)
      moved = moved + 1
    end
    redis.call('HDEL', unacked, tag)
    redis.call('ZREM', index, tag)
    redis.call('ZREM', leases, tag)
  end
end
return moved
"""

# ARGV: the tags.
_REMOVE = """
local tags = {}
for tag in string.gmatch(ARGV[1], '%S+') do tags[#tags + 1] = tag end
redis.call('HDEL', unacked, unpack(tags))
redis.call('ZREM', index, unpack(tags))
redis.call('ZREM', leases, unpack(tags))
"""

# Changes the hash KEYS[5]. ARGV: its lifetime, then fields and values. An empty value deletes.
_NOTE = """
allow_when_full()
for i = 2, #ARGV, 2 do
  if ARGV[i + 1] == '' then redis.call('HDEL', KEYS[5], ARGV[i])
  else redis.call('HSET', KEYS[5], ARGV[i], ARGV[i + 1]) end
end
redis.call('EXPIRE', KEYS[5], ARGV[1])
"""

# Ends a BRPOP that includes KEYS[5].
_WAKE = """
allow_when_full()
redis.call('LPUSH', KEYS[5], '{}')
redis.call('EXPIRE', KEYS[5], 5)
"""

# Uses each command that the others do, on KEYS[5]. A cluster refuses keys of different slots.
_CHECK = """
allow_when_full()
local key = KEYS[5]
for _, call in ipairs({
  {'HLEN', unacked}, {'ZCARD', index}, {'LPUSH', key, 1}, {'EXPIRE', key, 5}, {'RPUSH', key, 1},
  {'LLEN', key}, {'RPOP', key}, {'RPOP', key}, {'HSET', key, 1, 1}, {'HEXISTS', key, 1},
  {'HMGET', key, 1}, {'HGETALL', key}, {'HDEL', key, 1}, {'ZADD', key, 1, 1}, {'PERSIST', key},
  {'ZSCORE', key, 1}, {'ZRANGEBYSCORE', key, 0, 1}, {'ZREM', key, 1}, {'EXISTS', key},
}) do redis.call(unpack(call)) end
epoch()
"""

_EXPIRED = """
return {now, redis.call('ZRANGEBYSCORE', leases, '-inf', '(' .. now, 'LIMIT', 0, 5000)}
"""


class Taken(NamedTuple):
    queue: str
    tags: list[str]
    envelopes: list[bytes]
    #: Whether any of the queues has more.
    more: bool


def _as_in_envelope(name: str) -> str:
    return json.dumps(name)[1:-1]


def _entry_end(queue: str | None) -> str:
    return f', "", {json.dumps(queue)}]'


def milliseconds(lease: float | None) -> int:
    return math.ceil((lease or 0) * 1000)


def lease_in(tag: str) -> int:
    return int(tag.rpartition(".")[2])


def leases_key(channel: Any) -> str:
    return f"{channel.global_keyprefix}{NAMESPACE}:leases:{channel.unacked_key}"


def wake_key(channel: Any, name: str) -> str:
    return f"{NAMESPACE}:wake:{name}{_hash_tag(channel)}"


def _hash_tag(channel: Any) -> str:
    """In a cluster, all keys of a script need the same."""
    tag = re.search(r"\{[^}]+\}", channel.unacked_key)
    return tag[0] if tag else ""


class RedisStore:
    """Serves one thread. kombu's client prefixes only some keys, so here all are done by hand.

    It takes a connection that is only a pattern for its own, and is never used to consume.
    """

    renews_on_arrival = outlasts_errors = False
    per_call = 2 * CHUNK

    def __init__(self, connection: Any, timeout: float | None = None) -> None:
        given = connection.transport_options
        options: dict[str, Any] = {
            name: timeout or min(given.get(name) or PATIENCE, PATIENCE)
            for name in ("socket_timeout", "socket_connect_timeout")
        }
        if given.get("sentinel_kwargs") is not None:  # otherwise Sentinel inherits the timeouts
            options["sentinel_kwargs"] = {**options, **given["sentinel_kwargs"]}
        # A second take would overwrite the first one's entries, so nothing is retried.
        self._channel = channel = open_channel(connection, retry_on_timeout=False, **options)
        # Each transport opens an epoll descriptor, which nothing here uses and nothing closes.
        for transport in (connection.transport, channel.connection):
            transport.cycle.poller.close()
        channel.pool.connection_kwargs["socket_read_size"] = 1 << 18
        self._client: Any = redis.Redis(connection_pool=channel.pool)
        self._prefix = channel.global_keyprefix
        self._keys = [
            self._prefix + channel.unacked_key,
            self._prefix + channel.unacked_index_key,
            leases_key(channel),
            f"{self._prefix}{NAMESPACE}:epoch{_hash_tag(channel)}",
        ]
        self._hold, self._take, self._renew, self._remove = map(
            self._script, (_HOLD, _TAKE, _RENEW, _REMOVE)
        )
        self._restore, self._wake, self._expired = map(self._script, (_RESTORE, _WAKE, _EXPIRED))
        self._note = self._script(_NOTE)
        #: As of the latest call that recorded a message.
        self.epoch: Any = None
        self._last_sweep = -math.inf
        #: When each of the latest gaps between sweeps ended, and its length.
        self._gaps: deque[tuple[float, float]] = deque(maxlen=100)

    def refusal(self, queues: Iterable[str]) -> str | None:
        """Return why Redis will not run our scripts, if that is for good."""
        own = self._prefix + wake_key(self._channel, uuid.uuid4().hex)
        try:
            self._script(_CHECK)([*self._keys, own, *(self._list(queue, 0) for queue in queues)])
        except redis.ResponseError as exc:
            # In a script, a command that was renamed is an "Unknown Redis command".
            lasting = r"permission|can't run|unknown (\w+ )?command|same slot|CROSSSLOT"
            if re.search(lasting, str(exc), re.I):
                return str(exc)
        return None

    def hold(self, deliveries: Sequence[Delivery]) -> None:
        """Record messages as held."""
        for chunk in chunks(deliveries, CHUNK):
            with self._client.pipeline(transaction=False) as pipe:
                client = pipe if len(chunk) > 1 else None  # a pipeline first asks for the script
                for delivery in chunk:
                    tag, kombu = delivery.message.tag, delivery.message.kombu
                    envelope = dumps(kombu._raw).encode() if kombu else delivery.message.data
                    entry = b"[" + envelope + _entry_end(delivery.queue).encode()
                    reply = self._hold(self._keys, [time.time(), tag, lease_in(tag), entry], client)
                self.epoch = pipe.execute()[-1] if client else reply
            for delivery in chunk:
                delivery.epoch = self.epoch

    def hold_foreign(self, message: Any, tag: str) -> None:
        """Record a message as kombu does."""
        route = message.delivery_info
        entry = dumps([message._raw, route["exchange"], route["routing_key"]])
        self._hold(self._keys, [time.time(), tag, 0, entry])

    def hold_again(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Record those whose record went with Redis's data, and return the others."""
        counts = self._client.hgetall(self._keys[3])
        lost: list[Delivery] = []
        others: list[Delivery] = []
        for delivery in deliveries:
            run, count = delivery.epoch or (None, 0)
            (lost if int(counts.get(run, 0)) < count else others).append(delivery)
        self.hold(lost)
        return others

    def take(
        self,
        limits: Mapping[str, int],
        leases: Mapping[str, int],
        batches: Iterable[str],
        tag_prefix: str,
    ) -> Taken:
        """Take messages from the first queue, by priority and then by order, that has any."""
        lists = [(queue, step) for step in self._channel.priority_steps for queue in limits]
        tasks = [
            {_as_in_envelope(task): str(lease) for task, lease in leases.items()},
            dict.fromkeys(map(_as_in_envelope, batches), True),
        ]
        arguments: list[Any] = [time.time(), tag_prefix, CHUNK_BYTES, json.dumps(tasks)]
        for queue in limits:
            arguments += [min(limits[queue], CHUNK), _entry_end(queue)]
        keys = self._keys + [self._list(queue, step) for queue, step in lists]
        place, more, tags, envelopes, epoch = self._take(keys, arguments)
        self.epoch = epoch or self.epoch
        return Taken(lists[place - 1][0], tags.decode().split(), envelopes, bool(more))

    def remove(self, tags: Sequence[str]) -> None:
        for chunk in chunks(tags, 2 * CHUNK):
            self._remove(self._keys, [" ".join(chunk)])

    def restore(self, tags: Sequence[str], front: bool = True, only_expired: bool = False) -> int:
        """Return held messages to their queues, in this order, and count those that were held."""
        push = "RPUSH" if front else "LPUSH"
        with self._client.pipeline(transaction=False) as pipe:
            for moves in bounded(
                self._moves(tags[::-1] if front else tags, only_expired), lambda m: len(m[2])
            ):
                keys = self._keys + [key for key, _, _ in moves]
                pairs = [part for _, tag, message in moves for part in (tag, message)]
                self._restore(keys, [push, int(only_expired), *pairs], client=pipe)
            return sum(pipe.execute())

    def restore_foreign(self, tag: str) -> None:
        """Return a message that kombu recorded, in kombu's way."""
        self._channel.qos.restore_by_tag(tag)

    def interrupt(self, queue: str) -> None:
        """End a BRPOP that includes this private queue."""
        self._wake([*self._keys, self._prefix + queue])

    def track(self) -> Any:
        """Return a connection that hears when a key which this one has read changes, if allowed."""
        pool = self._client.connection_pool
        connection = pool.connection_class(**pool.connection_kwargs)
        try:
            connection.connect()
            connection.send_command("CLIENT", "ID")
            id = connection.read_response()
            connection.send_command("SUBSCRIBE", "__redis__:invalidate")
            # By hand, for redis-py reads this reply differently in each version and protocol.
            if (reply := connection._sock.recv(1 << 10)).startswith(b"-"):
                raise redis.ResponseError(reply.decode(errors="replace"))
            self._client.execute_command("CLIENT", "TRACKING", "ON", "REDIRECT", id)
        except BaseException as exc:
            connection.disconnect()
            if not isinstance(exc, redis.ResponseError):
                raise
            logger.info("Redis gives no notices, so its queues are polled: %s", exc)
            return None
        return connection

    def read(self, task: str, fingerprints: Collection[str]) -> Mapping[str, Any]:
        values = self._client.hmget(self._notes_key(task), list(fingerprints))
        return {key: json.loads(v) for key, v in zip(fingerprints, values, strict=True) if v}

    def write(self, task: str, notes: Mapping[str, Any]) -> None:
        pairs = [
            part for key, note in notes.items() for part in (key, json.dumps(note) if note else "")
        ]
        for chunk in chunks(pairs, 8 * CHUNK):
            self._note([*self._keys, self._notes_key(task)], [NOTES_LAST, *chunk])

    def period(self, lease: float) -> float:
        return float(min(lease, self._channel.visibility_timeout))

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        by_lease: dict[int, dict[str, Delivery]] = {}
        for delivery in deliveries:
            tag = delivery.message.tag
            by_lease.setdefault(lease_in(tag), {})[tag] = delivery
        lost = []
        for lease, by_tag in by_lease.items():
            for chunk in chunks(list(by_tag), 2 * CHUNK):
                ends = time.monotonic() + lease / 1000
                gone = self._renew(self._keys, [time.time(), lease, " ".join(chunk)])
                lost += [by_tag.pop(tag.decode()) for tag in gone]
                for tag in by_tag.keys() & chunk:
                    by_tag[tag].lease_ends = ends
        return lost

    def sweep(self, own: Callable[[], Iterable[Delivery]], first: bool) -> int:
        now, expired = self._expired(self._keys)
        if first:  # a new worker has seen no outage, but Redis knows when it was last down
            self._gaps.append((now - self._uptime(), math.inf))
            self._last_sweep = now
        gap, self._last_sweep = now - self._last_sweep, now
        if gap < 0:  # this is another server's clock
            self._gaps = deque([(now, math.inf)], self._gaps.maxlen)
        elif gap > _GAP:
            self._gaps.append((now, gap))
        if not expired:
            return 0
        tags = {tag.decode() for tag in expired}
        tags -= {d.message.tag for d in own() if d.claimed and d.lease}  # renewed late
        # An outage runs a lease out if it is long enough. Its owner gets one lease to renew it.
        ended = {
            lease
            for lease in set(map(lease_in, tags))
            if all(gap < lease / 3 or now - end >= lease for end, gap in self._gaps)
        }
        return self.restore(sorted(t for t in tags if lease_in(t) in ended), only_expired=True)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._channel.close()

    def _script(self, text: str) -> Any:
        return self._client.register_script(_PRELUDE + text)

    def _notes_key(self, task: str) -> str:
        # Braces in a task's name would be taken for the hash tag.
        name = urllib.parse.quote(task)
        return f"{self._prefix}{NAMESPACE}:crashes:{name}{_hash_tag(self._channel)}"

    def _uptime(self) -> float:
        """Return for how many milliseconds Redis has been running, if it tells."""
        try:
            return 1000 * float(self._client.info("server")["uptime_in_seconds"])
        except (redis.ResponseError, KeyError):
            return math.inf

    def _list(self, queue: str, priority: int) -> str:
        return f"{self._prefix}{self._channel._q_for_pri(queue, priority)}"

    def _moves(self, tags: Sequence[str], crashed: bool) -> Iterator[tuple[str, str, str]]:
        """Yield each tag with its list and its message, which is empty if there is none."""
        for chunk in chunks(tags, CHUNK):
            for tag, entry in zip(chunk, self._client.hmget(self._keys[0], chunk), strict=True):
                key, message = self._keys[0], ""
                try:
                    if entry:
                        payload, _, queue = json.loads(entry)
                        headers = payload["headers"]
                        headers["redelivered"] = True
                        if crashed:
                            count = headers.get(RESTORES)
                            headers[RESTORES] = count + 1 if isinstance(count, int) else 1
                        payload["properties"]["delivery_info"]["redelivered"] = True
                        key = self._list(queue, self._channel._get_message_priority(payload))
                        message = json.dumps(payload)
                except (ValueError, KeyError, TypeError, RecursionError):
                    message, _, ending = entry[1:-1].rpartition(b', "", ')  # as it came
                    key = self._list(json.loads(ending), 0) if message else key
                yield key, tag, message
