"""A message as it came, and the one way from that to a ``SimpleRequest``."""

from collections.abc import Callable, Mapping
from datetime import datetime
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

from celery.exceptions import InvalidTaskError
from celery.utils.time import maybe_iso8601, maybe_make_aware
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2
from kombu.serialization import loads

from .compat.tasks import payload_of
from .request import SimpleRequest, assemble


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


#: What the pool is given for a message: a function that pickles, and its argument.
Item = tuple[Callable[[Any], Parts], Any]


class RawMessage:
    """Keeps what the broker sent, and decodes it each time that it is asked.

    A message is *plain* if its adapter can see that it has no ETA, expiry, time limit or stamps.
    """

    __slots__ = ("channel", "data", "decode", "kombu", "tag")

    def __init__(self, channel: Any, tag: Any, decode: Callable[..., Parts], data: Any) -> None:
        self.channel, self.tag, self.decode, self.data = channel, tag, decode, data
        #: kombu's message, if it came through kombu.
        self.kombu: Any = None

    @classmethod
    def from_kombu(cls, m: Any) -> "RawMessage":
        parts = m.headers, m.properties, m.delivery_info, m.content_type, m.content_encoding, m.body
        message = cls(m.channel, m.delivery_tag, as_parts, parts)
        message.kombu = m
        return message

    def parts(self, body_only: bool = False) -> Parts:
        """With ``body_only``, which is for a plain message, the first three may be empty."""
        return self.decode(self.data, body_only)


def as_parts(data: Any, body_only: bool = False) -> Parts:
    return Parts(*data)


def parts_of_request(request: Any) -> Parts:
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
    if content_type:
        payload = loads(payload, content_type, content_encoding, accept=accept)
    if isinstance(payload, dict):
        payload, headers, _, _ = to_protocol_2(SimpleNamespace(headers=headers), payload)
    if not isinstance(payload, (list, tuple)) or len(payload) != 3:
        raise InvalidTaskError("the body is not [args, kwargs, embed]")
    args, kwargs, embed = payload
    if not isinstance(args, (list, tuple)):
        raise InvalidTaskError(f"args must be a list, not {type(args).__name__}")
    if not isinstance(kwargs, (dict, Mapping)):
        raise InvalidTaskError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    if embed is not None and not isinstance(embed, dict):
        raise InvalidTaskError(f"embed must be a mapping, not {type(embed).__name__}")
    return headers, payload


def check_headers(headers: dict[str, Any]) -> tuple[float | None, ...]:
    """Check those that could otherwise harm other requests, and return the time limits."""
    if not isinstance(retries := headers.get("retries") or 0, int):
        raise InvalidTaskError(f"invalid retry count {retries!r}")
    limits = headers.get("timelimit")
    if not limits or limits == [None, None]:
        return ()
    pair = isinstance(limits, (list, tuple)) and len(limits) == 2
    if not (pair and all(limit is None or isinstance(limit, Real) for limit in limits)):
        raise InvalidTaskError(f"invalid time limits {limits!r}")
    return tuple(limits)


def time_in(headers: dict[str, Any], name: str, zone: Any = None) -> datetime | None:
    """Return the ETA or the expiry, as Celery reads it."""
    if (text := headers.get(name)) is None:
        return None
    try:
        moment: datetime = maybe_make_aware(maybe_iso8601(text), zone)
    except (AttributeError, ValueError, TypeError) as exc:
        raise InvalidTaskError(f"invalid {name} value {text!r}: {exc}") from None
    return moment


def to_protocol_2(message: Any, body: dict[str, Any]) -> Any:
    return (hybrid_to_proto2 if "args" in body else proto1_to_proto2)(message, body)


def build_request(parts: Parts, task: Any, hostname: str, accept: Any) -> SimpleRequest:
    """Build a message's request, with the ``request_dict`` that Celery would give it."""
    headers, payload = read_call(parts, accept)
    properties, route = parts.properties, parts.delivery_info
    fields = {
        **headers,
        "args": payload[0],
        "kwargs": payload[1],
        "hostname": hostname,
        "properties": properties,
        "reply_to": properties.get("reply_to"),
        "correlation_id": properties.get("correlation_id"),
        "delivery_info": {
            "exchange": route.get("exchange"),
            "routing_key": route.get("routing_key"),
            "priority": properties.get("priority"),
            "redelivered": route.get("redelivered", False),
        },
    }
    ignore = headers.get("ignore_result")
    return assemble(
        SimpleRequest, fields, payload, task.ignore_result if ignore is None else ignore
    )
