"""What crosses between the main process and the pool: a batch one way, a report the other."""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

from celery import states
from celery.exceptions import InvalidTaskError
from celery.worker.strategy import hybrid_to_proto2
from kombu.serialization import loads

from .request import SimpleRequest


class Fate(str, Enum):
    """How a request's run ended."""

    ACKED = "acked"  # the body gave it no outcome
    UNANSWERED = "unanswered"  # the same, though a chain, chord or link waits for one
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    MARKED_FAILED = "marked failed"  # by the body, through the backend; acked like a success
    RETRIED = "retried"
    REJECTED = "rejected"
    REQUEUED = "requeued"
    IGNORED = "ignored"
    INVALID = "invalid"  # its body could not be decoded
    UNRECORDED = "unrecorded"  # the backend or the broker would not take its outcome
    SUSPECTED = "suspected"  # its batch failed, and is to be split
    WITHDRAWN = "withdrawn"  # the main process took it away


#: The fates that Celery has a state for.
STATES = {
    Fate.SUCCEEDED: states.SUCCESS,
    Fate.FAILED: states.FAILURE,
    Fate.MARKED_FAILED: states.FAILURE,
    Fate.UNRECORDED: states.FAILURE,
    Fate.RETRIED: states.RETRY,
    Fate.REJECTED: states.REJECTED,
    Fate.REQUEUED: states.REJECTED,
    Fate.IGNORED: states.IGNORED,
}


def body_failed(fates: Set[Fate]) -> bool:
    """Say whether isolation counts a run whose requests had these fates as a failure."""
    return Fate.SUSPECTED in fates or fates == {Fate.FAILED}


class Ending(NamedTuple):
    fate: Fate
    #: The result or the exception; in a report, its repr.
    value: Any = None
    traceback: str | None = None


#: Is told how a run went: what the body raised, if anything, and the endings.
Observer = Callable[[Exception | None, Sequence[Ending]], None]


class Report(NamedTuple):
    """One ending for each of the batch's items."""

    endings: list[Ending]
    runtime: float


class Withdrawals:
    """The requests, by position, whose outcome the pool must drop.

    A busy pool process reads no pipe, so it learns of them from a file, which only the rare
    batch that loses a request ever has.
    """

    def __init__(self, batch_id: str, shared_memory: bool) -> None:
        self._positions: set[int] = set()
        self._name = None if shared_memory else f"celery-batches-{batch_id}"

    def _path(self) -> str:
        return os.path.join(tempfile.gettempdir(), self._name or "")

    def add(self, positions: Iterable[int]) -> None:
        self._positions.update(positions)
        if self._name:
            with open(self._path(), "a") as file:
                file.writelines(f"{position}\n" for position in self._positions)

    def read(self) -> set[int]:
        if self._name:
            with contextlib.suppress(OSError), open(self._path()) as file:
                return {int(line) for line in file if line.endswith("\n")}
        return set(self._positions)

    def close(self) -> None:
        if self._name and self._positions:
            with contextlib.suppress(OSError):
                os.unlink(self._path())


@dataclass
class Batch:
    id: str
    hostname: str
    #: Each a ``SimpleRequest``, what ``pack`` returns, or a sealed message's item.
    items: list[Any] | bytes = field(repr=False)
    withdrawals: Withdrawals = field(repr=False)
    reason: str = ""
    wait: float = 0
    #: If the body raises, leave the requests open, for the batch to be split.
    split: bool = False
    #: Events are on, so the report needs the reprs of results.
    events: bool = False
    fast_path: bool = False

    def open(self) -> list[Any]:
        items: list[Any] = pickle.loads(self.items) if isinstance(self.items, bytes) else self.items
        return items


def pack(message: Any, decode: bool) -> tuple[Any, ...]:
    """Take from a protocol 2 message what ``unpack`` needs."""
    body = (message.payload, None) if decode else (message.body, message.content_type)
    return (
        message.headers,
        message.properties,
        message.delivery_info,
        message.content_encoding,
        body,
    )


def unpack(item: Any, task: Any, hostname: str, accept: Any) -> SimpleRequest:
    """Build the request that ``SimpleRequest.from_request`` would, without a ``Request``."""
    if isinstance(item, SimpleRequest):
        return item
    if callable(item[0]):  # see brokers.sealed
        item = item[0](*item[1:])
    headers, properties, delivery_info, encoding, (payload, content_type) = item
    if content_type:
        payload = loads(payload, content_type, encoding, accept=accept)
    if isinstance(payload, dict) and "args" in payload:
        payload, headers, _, _ = hybrid_to_proto2(SimpleNamespace(headers=headers), payload)
    check_payload(payload)
    fields = {
        **headers,
        "args": payload[0],
        "kwargs": payload[1],
        "hostname": hostname,
        "properties": properties,
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "delivery_info": {
            "exchange": delivery_info.get("exchange"),
            "routing_key": delivery_info.get("routing_key"),
            "priority": properties.get("priority"),
            "redelivered": delivery_info.get("redelivered", False),
        },
    }
    ignore_result = headers.get("ignore_result")
    if ignore_result is None:
        ignore_result = task.ignore_result
    return SimpleRequest._from_dict(fields, payload, ignore_result)


def check_payload(payload: Any) -> None:
    if not isinstance(payload, (list, tuple)) or len(payload) != 3:
        raise InvalidTaskError("the body is not [args, kwargs, embed]")
    args, kwargs, embed = payload
    if not isinstance(args, (list, tuple)):
        raise InvalidTaskError(f"args must be a list, not {type(args).__name__}")
    if not isinstance(kwargs, (dict, Mapping)):
        raise InvalidTaskError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    if embed is not None and not isinstance(embed, dict):
        raise InvalidTaskError(f"embed must be a mapping, not {type(embed).__name__}")
