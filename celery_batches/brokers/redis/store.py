"""Our reads and writes in Redis, on a connection of their own. ``scripts`` describes the keys."""

import contextlib
import functools
import itertools
import json
import logging
import math
import re
import time
import urllib.parse
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import redis
from kombu.utils.json import dumps

from ...compat.types import Connection
from ...core.chunks import CHUNK, CHUNK_BYTES, bounded, chunks
from ...core.history import WAIT
from ...core.registry import Delivery
from ...request import RESENT
from ..base import LOST, NOTES_LAST, PATIENCE, open_channel
from . import scripts
from .envelope import peek

logger = logging.getLogger(__name__)

NAMESPACE = "celery-batches:v1"

#: The header that counts how often a message's lease has run out. Quorum queues have the same.
RESTORES = "x-delivery-count"

#: How the tag of a parked message begins.
PARKED = "parked."
#: How many expired tags a sweep looks at in one go, and for how many seconds it goes on.
_PAGE = 5000
_LONGEST_SWEEP = 0.3

#: A longer gap between two sweeps, in milliseconds, may have been an outage.
_GAP = 1500
#: A token is this many random digits, and then its lease in milliseconds.
_TOKEN_DIGITS = 16


class Taken(NamedTuple):
    #: None if all the queues are empty.
    queue: str | None
    tags: list[str]
    envelopes: list[bytes]
    #: Whether any of the queues has more.
    more: bool

    @property
    def is_refused(self) -> bool:
        """Whether the queue is a partition that is no longer ours."""
        return self.queue is not None and not self.tags


@functools.cache
def _entry_end(queue: str | None) -> str:
    return f', "", {json.dumps(queue)}]'


def _entry(tag: str, envelope: bytes, queue: str | None, old_tag: str = "") -> list[Any]:
    """Return the arguments of ``scripts.HOLD``."""
    return [time.time(), tag, lease_in(tag), b"[" + envelope + _entry_end(queue).encode(), old_tag]


def milliseconds(lease: float | None) -> int:
    return math.ceil((lease or 0) * 1000)


def lease_in(tag: str) -> int:
    return int(tag.rpartition(".")[2])


def new_token(lease: int) -> str:
    return f"{uuid.uuid4().hex[:_TOKEN_DIGITS]}{lease}"


def token_in(tag: str) -> str:
    """Return the token of a partition's message, or else nothing."""
    return tag.rpartition(":")[0]


def leases_key(channel: Any) -> str:
    return f"{channel.global_keyprefix}{NAMESPACE}:leases:{channel.unacked_key}"


def _hash_tag(channel: Any) -> str:
    """In a cluster, all keys of a script need the same."""
    tag = re.search(r"\{[^}]+\}", channel.unacked_key)
    return tag[0] if tag else ""


class RedisStore:
    """Serves one thread. kombu's client prefixes only some keys, so here all are done by hand.

    It takes a connection that is only a pattern for its own, and is never used to consume.
    """

    renews_on_arrival = outlasts_errors = drops_notes = False
    per_call = 2 * CHUNK

    def __init__(self, connection: Connection, timeout: float | None = None) -> None:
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
            f"{self._prefix}{NAMESPACE}:tokens{_hash_tag(channel)}",
            f"{self._prefix}{NAMESPACE}:partition-tags{_hash_tag(channel)}",
        ]
        self._script = functools.cache(self._load)
        self._list = functools.cache(self._list_key)
        #: Our tasks as the script takes them, and what that was made from.
        self._tasks = b""
        self._leases: Mapping[str, float | None] = {}
        self._batches: Set[str] = set()
        #: As of the latest call that recorded a message.
        self.epoch: Any = None
        self._last_sweep = -math.inf
        #: When each of the latest gaps between sweeps ended, and its length.
        self._gaps: deque[tuple[float, float]] = deque(maxlen=100)

    def refusal(self, queues: Iterable[str]) -> str | None:
        """Return why Redis will not run our scripts, if that is for good."""
        own = f"{self._prefix}{NAMESPACE}:check:{uuid.uuid4().hex}{_hash_tag(self._channel)}"
        try:
            self._script(scripts.CHECK)(
                [*self._keys, own, *(self._list(queue, 0) for queue in queues)]
            )
        except redis.ResponseError as exc:
            # In a script, a command that was renamed is an "Unknown Redis command".
            lasting = r"permission|can't run|unknown (\w+ )?command|same slot|CROSSSLOT"
            if re.search(lasting, str(exc), re.I):
                return str(exc)
        return None

    def hold(self, deliveries: Sequence[Delivery]) -> None:
        """Record messages as held."""
        hold = self._script(scripts.HOLD)
        for chunk in chunks(deliveries, CHUNK):
            with self._client.pipeline(transaction=False) as pipe:
                client = pipe if len(chunk) > 1 else None  # a pipeline first asks for the script
                for delivery in chunk:
                    tag = delivery.message.tag
                    kombu = delivery.message.kombu
                    envelope = dumps(kombu._raw).encode() if kombu else delivery.message.data
                    reply = hold(self._keys, _entry(tag, envelope, delivery.queue), client)
                self.epoch = pipe.execute()[-1] if client else reply
            for delivery in chunk:
                delivery.epoch = self.epoch

    def hold_envelope(self, tag: str, envelope: bytes, queue: str, old_tag: str) -> None:
        """Record one message as held, and in the same step drop its record under an old tag."""
        self.epoch = self._script(scripts.HOLD)(self._keys, _entry(tag, envelope, queue, old_tag))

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
        leases: Mapping[str, float | None],
        batches: Set[str],
        tag_prefix: str,
        tokens: Mapping[str, str],
    ) -> Taken:
        """Take messages from the first queue, by priority and then by order, that has any."""
        lists = [(queue, step) for step in self._channel.priority_steps for queue in limits]
        tasks = self._describe(leases, batches)
        arguments: list[Any] = [time.time(), tag_prefix, CHUNK_BYTES, tasks]
        for queue in limits:
            arguments += [min(limits[queue], CHUNK), _entry_end(queue), tokens.get(queue, "")]
        keys = self._keys + [self._list(queue, step) for queue, step in lists]
        place, more, tags, sizes, joined, epoch = self._script(scripts.TAKE)(keys, arguments)
        if not place:
            return Taken(None, [], [], more=False)
        self.epoch = epoch or self.epoch
        bounds = itertools.accumulate(map(int, sizes.split()), initial=0)
        envelopes = [joined[start:end] for start, end in itertools.pairwise(bounds)]
        return Taken(lists[place - 1][0], tags.decode().split(), envelopes, bool(more))

    def remove(self, tags: Sequence[str]) -> None:
        for chunk in chunks(tags, 2 * CHUNK):
            self._script(scripts.REMOVE)(self._keys, [" ".join(chunk)])

    def restore(self, tags: Sequence[str], front: bool = True, only_expired: bool = False) -> int:
        """Return held messages to their queues, in this order, and count those that were held."""
        moves = self._moves(tags[::-1] if front else tags, crashed=only_expired)
        return self._move(moves, "RPUSH" if front else "LPUSH", only_expired)

    def restore_under(self, token: str, crashed: bool) -> int:
        """End a partition's token, and return all that is held under it, in order.

        The newest goes first, and each goes only if it is still held. So the order is kept even if
        several workers do this at once, or one of them dies in the middle.
        """
        self._script(scripts.REVOKE)(self._keys, [0, token])
        count = 0
        bounds = f"({token};", f"[{token}:"
        while tags := self._client.zrevrangebylex(self._keys[5], *bounds, 0, 4 * CHUNK):
            count += self._move(self._moves([tag.decode() for tag in tags], crashed), "RPUSH")
        return count

    def pass_on(self, queues: Mapping[str, str]) -> None:
        """Move held messages, by tag, to the back of other queues."""
        self._move(self._moves(list(queues), crashed=False, to=queues), "LPUSH")

    def run(self, script: str, kind: str, task: str, *arguments: Any) -> Any:
        """Run a script whose seventh key is one of a task's."""
        return self._script(script)([*self._keys, self._task_key(kind, task)], arguments)

    def _move(
        self, moves: Iterable[tuple[str, str, str]], push: str, only_expired: bool = False
    ) -> int:
        with self._client.pipeline(transaction=False) as pipe:
            for some in bounded(moves, lambda move: len(move[2])):
                keys = self._keys + [key for key, _, _ in some]
                pairs = [part for _, tag, message in some for part in (tag, message)]
                self._script(scripts.RESTORE)(keys, [push, int(only_expired), *pairs], client=pipe)
            return sum(pipe.execute())

    def restore_foreign(self, tag: str) -> None:
        """Return a message that kombu recorded, in kombu's way."""
        self._channel.qos.restore_by_tag(tag)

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
        key = self._task_key("crashes", task)
        values = self._client.hmget(key, list(fingerprints)) if fingerprints else []
        notes = {key: json.loads(v) for key, v in zip(fingerprints, values, strict=True) if v}
        key = self._task_key("waits", task)
        waits = self._client.zrangebyscore(key, time.time(), "+inf", withscores=True)
        return notes | {name.decode(): end for name, end in waits}

    def write(self, task: str, notes: Mapping[str, Any]) -> None:
        crashes: list[str] = []
        waits: list[str] = []
        for key, note in notes.items():
            if key.startswith(WAIT):
                waits += key, repr(note) if note else ""
            else:
                crashes += key, json.dumps(note) if note else ""
        for chunk in chunks(crashes, 8 * CHUNK):
            self.run(scripts.NOTE, "crashes", task, NOTES_LAST, *chunk)
        for chunk in chunks(waits, 8 * CHUNK):
            self.run(scripts.WAIT, "waits", task, *chunk)

    def period(self, lease: float) -> float:
        return float(min(lease, self._channel.visibility_timeout))

    def renew(self, deliveries: Sequence[Delivery]) -> dict[Delivery, float]:
        renew = self._script(scripts.RENEW)
        by_lease: dict[int, dict[str, Delivery]] = {}
        for delivery in deliveries:
            tag = delivery.message.tag
            by_lease.setdefault(lease_in(tag), {})[tag] = delivery
        ends: dict[Delivery, float] = {}
        for lease, by_tag in by_lease.items():
            for chunk in chunks(list(by_tag), 2 * CHUNK):
                ends |= dict.fromkeys(
                    map(by_tag.__getitem__, chunk), time.monotonic() + lease / 1000
                )
                gone = renew(self._keys, [time.time(), lease, " ".join(chunk)])
                ends |= {by_tag[tag.decode()]: LOST for tag in gone}
        return ends

    def sweep(self, own: Callable[[], Iterable[Delivery]], first: bool) -> int:
        deadline = time.monotonic() + _LONGEST_SWEEP
        while True:
            now, expired, expired_tokens = self._script(scripts.EXPIRED)(self._keys, [_PAGE])
            parked = [tag.decode() for tag in expired if tag.startswith(PARKED.encode())]
            self._return_parked(parked)
            if len(parked) < _PAGE or time.monotonic() > deadline:
                break
        expired = set(expired).difference(tag.encode() for tag in parked)
        if first:  # a new worker has seen no outage, but Redis knows when it was last down
            self._gaps.append((now - self._uptime(), math.inf))
            self._last_sweep = now
        gap = now - self._last_sweep
        self._last_sweep = now
        if gap < 0:  # this is another server's clock
            self._gaps = deque([(now, math.inf)], self._gaps.maxlen)
        elif gap > _GAP:
            self._gaps.append((now, gap))
        if not (expired or expired_tokens):
            return 0

        @functools.cache
        def has_ended(lease: int) -> bool:
            """An outage runs a lease out if it is long enough. Its owner gets one to renew it."""
            return all(gap < lease / 3 or now - end >= lease for end, gap in self._gaps)

        tags = {tag.decode() for tag in expired} - {d.message.tag for d in own()}  # renewed late
        tags = {tag for tag in tags if has_ended(lease_in(tag))}
        count = self.restore(sorted(tag for tag in tags if not token_in(tag)), only_expired=True)
        # A partition's messages go back all together, once its owner has lost it.
        holding = set(map(token_in, tags)) - {""}
        tokens = holding | {token.decode() for token in expired_tokens}
        ended = " ".join(token for token in tokens if has_ended(int(token[_TOKEN_DIGITS:])))
        for token in self._script(scripts.REVOKE)(self._keys, [1, ended]) if ended else ():
            if token.decode() in holding:
                count += self.restore_under(token.decode(), crashed=True)
        return count

    def _return_parked(self, tags: list[str]) -> None:
        """They go to the front of their queues, the first to be due last and so foremost."""
        by_task: dict[str, list[str]] = {}
        moves = list(self._moves(tags[::-1], crashed=False))
        for _, tag, message in moves:
            if isinstance(message, str) and (found := peek(message.encode())):
                by_task.setdefault(found[0], []).append(tag)
        if moves:
            self._move(moves, "RPUSH")
        for task, returned in by_task.items():
            self._client.zrem(self._task_key("parked", task), *returned)

    def last_list(self, queues: Sequence[str]) -> int:
        """Return how many of these queues there are up to the last that has a message."""
        with self._client.pipeline(transaction=False) as pipe:
            for queue in queues:
                pipe.exists(*(self._list(queue, step) for step in self._channel.priority_steps))
            return max((n for n, found in enumerate(pipe.execute(), 1) if found), default=0)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._channel.close()

    def _describe(self, leases: Mapping[str, float | None], batches: Set[str]) -> bytes:
        """Return our tasks as the script takes them. They seldom change, and may be hundreds."""
        if leases != self._leases or batches != self._batches:
            self._leases = dict(leases)
            self._batches = set(batches)
            self._tasks = ",".join(
                f"{json.dumps(task)}:{milliseconds(lease)}:{int(task in batches)}"
                for task, lease in leases.items()
            ).encode()
        return self._tasks

    def _load(self, text: str) -> Any:
        """redis-py would load it on an error, whose traceback keeps the caller's batch alive."""
        self._client.script_load(scripts.PRELUDE + text)
        return self._client.register_script(scripts.PRELUDE + text)

    def _task_key(self, kind: str, task: str) -> str:
        # Braces in a task's name would be taken for the hash tag.
        name = urllib.parse.quote(task)
        return f"{self._prefix}{NAMESPACE}:{kind}:{name}{_hash_tag(self._channel)}"

    def _uptime(self) -> float:
        """Return for how many milliseconds Redis has been running, if it tells."""
        try:
            return 1000 * float(self._client.info("server")["uptime_in_seconds"])
        except (redis.ResponseError, KeyError):
            return math.inf

    def _list_key(self, queue: str, priority: int) -> str:
        return f"{self._prefix}{self._channel._q_for_pri(queue, priority)}"

    def _moves(
        self, tags: Sequence[str], crashed: bool, to: Mapping[str, str] | None = None
    ) -> Iterator[tuple[str, str, str]]:
        """Yield each tag with its list and its message, which is empty if there is none."""
        for chunk in chunks(tags, CHUNK):
            for tag, entry in zip(chunk, self._client.hmget(self._keys[0], chunk), strict=True):
                key = self._keys[0]
                message = ""
                try:
                    if entry:
                        payload, _, queue = json.loads(entry)
                        if to or tag.startswith(PARKED):
                            queue = to[tag] if to else queue
                            payload["headers"][RESENT] = 1
                        else:
                            _mark_restored(payload, crashed)
                        key = self._list(queue, self._channel._get_message_priority(payload))
                        message = json.dumps(payload)
                except (ValueError, KeyError, TypeError, RecursionError):
                    message, _, ending = entry[1:-1].rpartition(b', "", ')  # as it came
                    key = self._list(to[tag] if to else json.loads(ending), 0) if message else key
                yield key, tag, message


def _mark_restored(payload: Any, crashed: bool) -> None:
    headers = payload["headers"]
    headers["redelivered"] = True
    if crashed:
        count = headers.get(RESTORES)
        headers[RESTORES] = count + 1 if isinstance(count, int) else 1
    payload["properties"]["delivery_info"]["redelivered"] = True
