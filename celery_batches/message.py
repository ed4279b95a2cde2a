"""A message as it came, and the one way from that to a ``SimpleRequest``."""

import contextlib
import math
from collections.abc import Callable, Mapping
from datetime import datetime
from operator import length_hint
from types import SimpleNamespace
from typing import Any, NamedTuple

from celery.exceptions import InvalidTaskError
from celery.utils.time import maybe_iso8601, maybe_make_aware
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2
from kombu.compression import compress, decompress
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils.encoding import str_to_bytes

from .client import payloads
from .compat.serialization import loads
from .compat.tasks import payload_of
from .compat.types import Message, Task, WorkerRequest
from .request import RESENT, Outcome, SimpleRequest, Status, assemble

#: The headers in which a quorum queue counts a message's returns: from RabbitMQ 4.3, and before.
RETURNS = "x-acquired-count", "x-delivery-count"
# RabbitMQ routes a message to the queues that the first two name as well.
_NOT_COPIED = {"CC", "BCC", *RETURNS}
# Properties that the transport sets, or that are given separately when a message is published.
_SET_ANEW = {
    *("application_headers", "content_type", "content_encoding", "priority", "body_encoding"),
    *("delivery_info", "delivery_tag", "user_id", "MessageDeduplicationId", "DelaySeconds"),
    "delay_seconds",
}


class NotInflated(bytes):
    """A body as it came, whose header names a compression that does not fit it."""


def inflated(body: bytes, headers: dict[str, Any]) -> bytes:
    if not (compression := headers.get("compression")):
        return body
    try:
        return bytes(decompress(body, compression))
    except Exception:
        return NotInflated(body)


class Parts(NamedTuple):
    """What every transport's message consists of."""

    headers: dict[str, Any]
    properties: dict[str, Any]
    delivery_info: dict[str, Any]
    #: With none, the body is taken to be deserialized.
    content_type: str | None
    content_encoding: str | None
    #: Inflated, if it was compressed.
    body: Any

    def returns(self) -> int:
        """Say how often its queue has taken it back, if that is counted."""
        count = next(filter(None, map(self.headers.get, RETURNS)), 0)
        return count if isinstance(count, int) and self.delivery_info.get("redelivered") else 0


#: What the pool is given for a message: a function that pickles, and its argument.
Item = tuple[Callable[[Any], Parts], Any]


class RawMessage:
    """Keeps what the broker sent, and decodes it each time that it is asked.

    A message is *plain* if its adapter can see that it has no ETA, expiry, time limit or stamps,
    has not been delivered before, and is not to run alone.
    """

    __slots__ = ("channel", "data", "decode", "kombu", "size", "tag", "window")

    def __init__(
        self, channel: Any, tag: Any, decode: Callable[..., Parts], data: Any, size: int
    ) -> None:
        self.channel = channel
        self.tag = tag
        self.decode = decode
        self.data = data
        #: kombu's message, if it came through kombu.
        self.kombu: Any = None
        self.size = size
        #: On AMQP, the prefetch that it counts against.
        self.window: Any = None

    @classmethod
    def from_kombu(cls, m: Message) -> "RawMessage":
        body = NotInflated(str_to_bytes(m.body)) if m.errors else m.body
        parts = m.headers, m.properties, m.delivery_info, m.content_type, m.content_encoding, body
        message = cls(m.channel, m.delivery_tag, as_parts, parts, length_hint(m.body))
        message.kombu = m
        return message

    def parts(self, body_only: bool = False) -> Parts:
        """With ``body_only``, which is for a plain message, the first three may be empty."""
        return self.decode(self.data, body_only)

    def readable_parts(self, task: str, id: str) -> Parts:
        """Never raises. If not even the headers can be read, all the bytes stand as the body."""
        try:
            return self.parts()
        except Exception:
            data = self.data if isinstance(self.data, bytes) else self.data[-1]
            return Parts({"task": task, "id": id}, {}, {}, "application/data", "binary", data)


def as_parts(data: Any, body_only: bool = False) -> Parts:
    return Parts(*data)


def parts_of_request(request: WorkerRequest) -> Parts:
    """Return a Celery ``Request``'s parts, with whatever user code has changed in them."""
    headers = {**request.request_dict, "id": request.id}
    if request.name != (headers.get("shadow") or headers["task"]):
        headers["shadow"] = request.name
    return Parts(
        headers, headers["properties"], request.delivery_info, None, None, payload_of(request)
    )


def read_call(parts: Parts, accept: Any) -> tuple[dict[str, Any], Any]:
    """Return the headers, and the args, kwargs and canvas, as protocol 2 has them."""
    headers, _, _, content_type, content_encoding, payload = parts
    if type(payload) is NotInflated:
        raise DecodeError("the body is not compressed as its header says")
    if content_type:
        payload = loads(payload, content_type, content_encoding, accept)
    if isinstance(payload, dict):
        payload, headers, _, _ = to_protocol_2(SimpleNamespace(headers=headers), payload)
    if not isinstance(payload, (list, tuple)) or len(payload) != 3:
        raise InvalidTaskError("the body is not [args, kwargs, embed]")
    args, kwargs, embed = payload
    if not isinstance(args, (list, tuple)):
        raise InvalidTaskError(f"args must be a list, not {type(args).__name__}")
    if not isinstance(kwargs, (dict, Mapping)):
        raise InvalidTaskError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    if embed and not isinstance(embed, dict):
        raise InvalidTaskError(f"embed must be a mapping, not {type(embed).__name__}")
    return headers, payload


def time_limits_in(headers: dict[str, Any]) -> tuple[float | None, ...]:
    """Return the hard and soft limit as numbers, for a bad one would harm the whole batch."""
    limits = headers.get("timelimit")
    if not limits or limits == [None, None]:
        return ()
    try:
        hard, soft = ((n if type(n) is int else float(n)) if n else None for n in limits)
        if isinstance(limits, (list, tuple)) and math.isfinite((hard or 0) + (soft or 0)):
            return hard, soft
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidTaskError(f"invalid time limits {limits!r}")


def time_in(headers: dict[str, Any], name: str, zone: Any = None) -> datetime | None:
    """Return the ETA or the expiry, as Celery reads it."""
    if (text := headers.get(name)) is None:
        return None
    try:
        moment: datetime = maybe_make_aware(maybe_iso8601(text), zone)
    except (AttributeError, ValueError, TypeError) as exc:
        raise InvalidTaskError(f"invalid {name} value {text!r}: {exc}") from None
    return moment


def published_at(parts: Parts) -> float | None:
    """Return when a message was sent or became due, if its sender or its broker has noted that."""
    headers = parts.headers
    sqs = parts.delivery_info.get("sqs_message") or {}
    milliseconds = headers.get("timestamp_in_ms") or sqs.get("Attributes", {}).get("SentTimestamp")
    seconds = headers.get("sentry-task-enqueued-time") or parts.properties.get("timestamp")
    times = [float(milliseconds) / 1000] if milliseconds else [float(seconds)] if seconds else []
    if eta := time_in(headers, "eta"):
        times.append(eta.timestamp())
    return max(times, default=None)


def copy_of(parts: Parts, changes: dict[str, Any]) -> tuple[Any, ...]:
    """Return the arguments for ``prepare_message``, with some headers added or changed."""
    headers = {key: value for key, value in parts.headers.items() if key not in _NOT_COPIED}
    properties = {key: value for key, value in parts.properties.items() if key not in _SET_ANEW}
    body = parts.body
    if headers.get("compression") and type(body) is not NotInflated:
        body = compress(body, headers["compression"])[0]
    content = parts.properties.get("priority"), parts.content_type, parts.content_encoding
    return body, *content, {**headers, **changes, RESENT: 1}, properties


def to_protocol_2(message: Message, body: dict[str, Any]) -> Any:
    return (hybrid_to_proto2 if "args" in body else proto1_to_proto2)(message, body)


def build_request(parts: Parts, task: Task, hostname: str, accept: Any) -> SimpleRequest:
    """Build a message's request, with the ``request_dict`` that Celery would give it."""
    headers, payload = read_call(parts, accept)
    if not isinstance(headers["id"], (str, int, float, type(None))):
        raise InvalidTaskError("the task id must be a string")
    properties = parts.properties
    route = parts.delivery_info
    # A copy that is then added to is faster than a literal that unpacks the headers.
    fields = headers.copy()
    fields["args"] = payload[0]
    fields["kwargs"] = payload[1]
    fields["hostname"] = hostname
    fields["properties"] = properties
    fields["reply_to"] = properties.get("reply_to")
    fields["correlation_id"] = properties.get("correlation_id")
    fields["delivery_info"] = {
        "exchange": route.get("exchange"),
        "routing_key": route.get("routing_key"),
        "priority": properties.get("priority"),
        "redelivered": route.get("redelivered", False),
    }
    ignore = headers.get("ignore_result")
    ignore = task.ignore_result if ignore is None else ignore
    return payloads.load(task, assemble(SimpleRequest, fields, payload, ignore))


def malformed(error: Exception) -> Exception:
    """Say why a message cannot be read. The repr of a decoder's error would quote the body."""
    kind = type(error) if isinstance(error, (ContentDisallowed, DecodeError)) else InvalidTaskError
    cause = error.args[0] if error.args and isinstance(error.args[0], Exception) else error
    named = "" if type(cause) is kind else f"{type(cause).__name__}: "
    result: Exception = kind(f"{named}{cause}")
    return result


def unreadable_request(item: Item, id: str, task: Task, hostname: str, error: Exception) -> Any:
    """Build a request that has failed already, from as much of the headers as can be read."""
    request = SimpleRequest(id, task.name, hostname=hostname, ignore_result=task.ignore_result)
    with contextlib.suppress(Exception):
        parts = item[0](item[1])._replace(content_type=None, body=((), {}, None))
        parts = parts._replace(headers={**parts.headers, "task": task.name, "id": id})
        request = build_request(parts, task, hostname, None)
    request._invalid = malformed(error)
    request._outcome = Outcome(Status.INVALID, request._invalid)
    return request
