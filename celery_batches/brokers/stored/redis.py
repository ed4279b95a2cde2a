"""A stored queue on Redis: a list for each priority, with the oldest letter on the right.

Removing from the middle of a list takes time in proportion to its length. So a replay or a purge
first sets all letters aside in a sorted set, in the order of their first arrival, and at its end
puts back those that are left, as they were. If it is killed, the next pass or a worker does that.

A lock keeps passes apart. Each step is one script, so no letter is ever in two places or in none.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import redis
from celery import uuid
from kombu.utils.json import dumps

from ...core.chunks import CHUNK
from ...message import Parts
from ..redis.envelope import decode
from ..sending import Outgoing, _envelope
from .base import UNREADABLE, Fate, Refused, Stored, StoredQueue, failed_at

# A full Redis refuses only a script's first write, and never a removal. So each begins with one.
_LOCK = """
local lock, aside, owner, most = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
if (redis.call('GET', lock) or owner) ~= owner then return false end
redis.call('DEL', lock)
redis.call('SET', lock, owner, 'EX', 30)
"""
# The members all have one score, and so are sorted by how they begin: 18 digits of microseconds,
# 12 of the worker's serial, 12 of the letter's place in the queue, and 2 of its list's in KEYS.
_PREFIX = 44
_SET_ASIDE = """
local function arrival(letter)
    local _, at = string.find(letter, '"x-batches-arrival": "', 1, true)
    if not at then _, at = string.find(letter, '"x-batches-failed-at": "', 1, true) end
    return at and string.sub(letter, at + 1, at + 50) or ''
end
local function microseconds(text)
    local year, month, day, hour, minute, second, sign, zone_hour, zone_minute = string.match(
        text, '^(%d%d%d%d)-(%d%d)-(%d%d)T(%d%d):(%d%d):(%d%d%.?%d*)([+-])(%d%d):(%d%d)')
    if not year then return 0 end
    -- A year that begins in March has its leap day last.
    month = tonumber(month)
    if month < 3 then year, month = year - 1, month + 12 end
    local days = math.floor((year - 1968) * 365.25) + math.floor((153 * month - 457) / 5) + day
    local minutes = (days * 24 + hour) * 60 + minute - (sign .. 1) * (zone_hour * 60 + zone_minute)
    return math.max(minutes * 6e7 + second * 1e6, 0)
end
local place = redis.call('ZCARD', aside)
for list = 3, #KEYS do
    local letters = redis.call('LRANGE', KEYS[list], -most, -1)
    for at = #letters, 1, -1 do
        place = place + 1
        local text = arrival(letters[at])
        local serial = string.match(text, '^[^"]* (%d+)"') or 0
        local prefix = string.format(
            '%018.0f%012.0f%012d%02d', microseconds(text), serial % 1e12, place, list)
        redis.call('ZADD', aside, 0, prefix .. letters[at])
    end
    redis.call('LTRIM', KEYS[list], 0, -#letters - 1)
    if #letters > 0 then return #letters end
end
return 0
"""
# A member is found by its prefix, for ":" follows the digits. The copy is written first, because a
# script that fails is not rolled back. Once a member has a score, they are being put back.
_REMOVE = """
local removed = 0
if redis.call('ZCOUNT', aside, 1, '+inf') > 0 then return 0 end
for at = 1, #KEYS - 2 do
    local list, prefix, copy = KEYS[at + 2], ARGV[2 * at + 1], ARGV[2 * at + 2]
    local from, to = '[' .. prefix, '(' .. string.sub(prefix, 1, -2) .. ':'
    if copy ~= '' and redis.call('ZLEXCOUNT', aside, from, to) > 0 then
        redis.call('LPUSH', list, copy)
    end
    removed = removed + redis.call('ZREMRANGEBYLEX', aside, from, to)
end
return removed
"""
# Each first gets its old place as its score, for expiry needs the oldest failure on the right.
_PUT_BACK = """
local unsorted = redis.call('ZRANGEBYSCORE', aside, 0, 0, 'LIMIT', 0, most)
for _, member in ipairs(unsorted) do
    redis.call('ZADD', aside, string.sub(member, 31, 42), member)
end
if #unsorted > 0 then return #unsorted end
local members = redis.call('ZREVRANGE', aside, 0, most - 1)
for _, member in ipairs(members) do
    redis.call('RPUSH', KEYS[tonumber(string.sub(member, 43, 44))], string.sub(member, 45))
end
redis.call('ZREMRANGEBYRANK', aside, -most, -1)
if #members == 0 then redis.call('DEL', lock) end
return #members
"""
_READ = """
if redis.call('EXISTS', KEYS[1]) == 1 then return false end
return redis.call('LRANGE', KEYS[2], ARGV[1], ARGV[2])
"""


class RedisQueue(StoredQueue):
    def __init__(self, channel: Any, queue: Any) -> None:
        super().__init__(channel, queue)
        self._client: Any = redis.Redis(connection_pool=channel.pool)
        self._prefix = prefix = channel.global_keyprefix
        self._lists = [prefix + channel._q_for_pri(self.name, n) for n in channel.priority_steps]
        self._aside = f"{prefix}celery-batches:v1:dead:{self.name}"
        self._owner = uuid()

    def declare(self, ttl: float | None) -> None:
        """A list needs no declaring, and a full Redis would refuse kombu's."""
        try:
            self._client.llen(self._lists[0])
        except redis.ResponseError as exc:
            if re.search("permission|MOVED", f"{type(exc).__name__} {exc}", re.IGNORECASE):
                raise Refused(str(exc)) from exc
            raise

    def expire(self, is_old: Callable[[Parts], bool]) -> int:
        """An expiry on the list itself would let a ``volatile`` policy evict it."""
        dropped = 0
        self._is_whole()
        for key in self._lists:
            while (letter := self._client.lindex(key, -1)) and is_old(_parts(letter)):
                dropped += self._client.lrem(key, -1, letter)
        return dropped

    def count(self) -> int:
        return sum(map(self._client.llen, self._lists), int(self._client.zcard(self._aside)))

    def oldest(self) -> float | None:
        letters = filter(None, (self._client.lindex(key, -1) for key in self._lists))
        return min((failed_at(_parts(letter)) for letter in letters), default=None)

    def read(self) -> Iterator[Parts]:
        for key in self._lists:
            letters = self._slice(key, 0, CHUNK)
            end = CHUNK
            while letters:
                following: list[bytes] = []
                # These are fetched first, for the caller may remove all that it is given.
                if len(letters) == CHUNK:
                    end, following = self._after(key, set(letters), end)
                self.on_progress(len(letters))
                yield from map(_parts, letters)
                letters = following

    def _after(self, key: str, known: set[bytes], end: int) -> tuple[int, list[bytes]]:
        """Return where the next chunk ends, and its letters. ``known`` was last seen at ``end``.

        Letters keep their order, and only ever move towards the list's old end.
        """
        while end:
            letters = self._slice(key, end - 1, end + CHUNK)
            if letters and letters[0] in known:
                return end + CHUNK, letters[1:]
            start = max(end - CHUNK, 0)
            older = enumerate(self._slice(key, start, end), start + 1)
            end = max((place for place, letter in older if letter in known), default=start)
        if self._slice(key, 0, 1):
            raise Refused(f"Too many letters left {self.name} while it was being read. Try again")
        return 0, []

    def _slice(self, key: str, start: int, end: int) -> list[bytes]:
        """Return letters, oldest first, as they stand between two passes."""
        while (letters := self._client.eval(_READ, 2, self._aside, key, -end, -start - 1)) is None:
            self._wait_for(self._is_whole)
        return list(reversed(letters))

    def _is_whole(self) -> bool:
        """Say whether all letters are in the lists, having put back those of a killed pass."""
        return not self._client.exists(self._aside) or self._repeat(_PUT_BACK)

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Iterator[Stored]]:
        try:
            # The places of a killed pass's letters would be given out a second time.
            self._wait_for(lambda: self._is_whole() and self._repeat(_SET_ASIDE))
            yield self._set_aside()
        finally:
            self._repeat(_PUT_BACK)

    def _set_aside(self) -> Iterator[Stored]:
        member = b""
        while members := self._client.zrangebylex(self._aside, b"(" + member, "+", 0, CHUNK):
            self._run("", ())  # which renews the lock
            self.on_progress(len(members))
            for member in members:
                yield member[:_PREFIX], _parts(member[_PREFIX:])

    def _remove(self, fates: Mapping[Any, Fate]) -> None:
        lists = []
        arguments: list[object] = []
        for tag, fate in fates.items():
            name, copy = _envelope(self._channel, fate) if isinstance(fate, Outgoing) else ("", "")
            lists.append(self._prefix + (name or self.name))
            arguments += tag, copy and dumps(copy)
        if self._run(_REMOVE, lists, *arguments) != len(fates):
            raise Refused(f"This took so long that another process took over {self.name}")

    def _repeat(self, script: str) -> bool:
        """Move all letters, unless another has the lock."""
        while moved := self._run(script, self._lists):
            continue
        return moved is not None

    def _run(self, script: str, lists: Sequence[str], *arguments: object) -> Any:
        keys = f"{self._aside}:lock", self._aside, *lists
        return self._client.eval(_LOCK + script, len(keys), *keys, self._owner, CHUNK, *arguments)


def _parts(letter: bytes) -> Parts:
    try:
        return decode(letter)
    except Exception:
        return UNREADABLE
