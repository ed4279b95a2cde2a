"""The queue to which a call of a partitioned task goes."""

import hashlib
import zlib
from collections.abc import Hashable
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from kombu import Queue

from ..compat.consumer import home_queue
from ..core.partitions import queue_name
from ..options import Options
from ..request import SimpleRequest
from . import payloads

#: A quorum queue counts each hand-over as a delivery, and by default drops a message after 20.
#: With no limit at all, it would return messages to the back of the queue.
_DELIVERY_LIMIT = 1_000_000


def key_bytes(key: Hashable) -> bytes:
    """Return what is hashed. Equal keys give the same, in any process and any Python."""
    if isinstance(key, Enum):
        return key_bytes(key.value)
    if isinstance(key, tuple):
        return b":".join(map(key_bytes, key))
    if isinstance(key, bytes):
        return key
    if isinstance(key, int):
        return b"%d" % key
    if key is None or isinstance(key, (str, UUID)):
        return str(key or "").encode(errors="surrogatepass")
    raise TypeError(
        "With partitions, flush_key must return text, bytes, an integer, a UUID, an enum, None or "
        f"a tuple of those, not {type(key).__name__}"
    )


class Router:
    """One task's partitions, as its senders and its workers both see them."""

    def __init__(self, task: Any) -> None:
        self._task = task
        options = Options.of(task)
        self._key_of = options.flush_key
        self.count = options.partitions or 0
        self._queues: dict[int, Queue] = {}
        self._has_declared = False

    @cached_property
    def driver(self) -> str:
        return str(self._task.app.connection_for_write().get_transport_cls().driver_type)

    @cached_property
    def home(self) -> Any:
        """The queue to which the task would go without partitions, if that can be told."""
        return home_queue(self._task)

    def queue(self, number: int) -> Queue:
        if number not in self._queues:
            self._queues[number] = self._describe(number)
        return self._queues[number]

    def destination(self, key: Hashable) -> tuple[Queue, dict[str, str]]:
        """Return a key's queue, and the properties that its messages need there."""
        text = key_bytes(key)
        if self.driver == "sqs":  # which gives a group to one worker at a time by itself
            return self.queue(0), {"MessageGroupId": hashlib.sha256(text).hexdigest()}
        return self.queue(zlib.crc32(text) % self.count), {}

    def options_for(self, args: Any, kwargs: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options that send a call to its partition.

        If its key cannot be told here, there are none. It then goes to the task's plain queue, and
        a worker passes it on or fails it, as it would a call from a stock producer.
        """
        task = self._task
        if not (self.count and self._key_of) or self.driver not in ("redis", "amqp", "sqs"):
            return {}
        try:
            queue, properties = self.destination(
                self._key_of(_call_of(task, args, kwargs, options))
            )
        except Exception:
            return {}
        # These would otherwise come from the task's own route.
        route = {"exchange": "", "exchange_type": "direct", "routing_key": queue.name}
        return {"queue": queue, **route, **properties}

    def declare_all_once(self, options: dict[str, Any]) -> None:
        """A worker finds the partitions that it does not expect only if none is missing."""
        if self.driver == "amqp" and not self._has_declared:
            self._has_declared = True
            options.setdefault("declare", [*map(self.queue, range(self.count))])

    def _describe(self, number: int) -> Queue:
        if self.driver == "sqs":
            return Queue(f"{self._task.name}.fifo")
        inherited = (self.home and self.home.queue_arguments) or {}
        arguments = {n: inherited[n] for n in ("x-queue-type", "x-max-priority") if n in inherited}
        arguments["x-single-active-consumer"] = True
        if arguments.get("x-queue-type") == "quorum":
            arguments["x-delivery-limit"] = _DELIVERY_LIMIT
        return Queue(queue_name(self._task.name, number), queue_arguments=arguments)


def _call_of(task: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> SimpleNamespace:
    """Stand in for the request. What only the sending decides is missing, and not ``None``."""
    request = payloads.load(task, SimpleRequest("", task.name, args or (), kwargs))
    if request._invalid:
        raise request._invalid
    headers = options.get("headers") or {}
    known = {"task": task.name, "args": request.args, "kwargs": request.kwargs, "headers": headers}
    if len(request.args) == 1:
        known["payload"] = request.payload
    return SimpleNamespace(**{**headers, **known})
