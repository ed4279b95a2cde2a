"""Messages that pass through the main process unparsed.

Parsing a message there and pickling it for the pool is half of its cost. Celery writes its
headers in a fixed form, so a look at the bytes shows a message's task and id, and that it has no
ETA, expiry or time limit. Any message that looks at all different takes the ordinary way.
"""

from __future__ import annotations

import binascii
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from amqp.serialization import decode_properties_basic

from .amqp_table import MOST_LAYOUTS, Layout, layout_of

_ENVELOPE = re.compile(
    rb'\{"lang": "py", "task": "([^"\\]*)", "id": "([^"\\]*)", "shadow": null, "eta": null, '
    rb'"expires": null, "group": (?:null|"[^"\\]*"), "group_index": (?:null|\d+), '
    rb'"retries": \d+, "timelimit": \[null, null\]'
)
_BASE64 = b'"body_encoding": "base64"'
_PLAIN_TYPES = {
    **dict.fromkeys(("eta", "expires", "stamped_headers"), "V"),
    **{"task": "S", "id": "S", "retries": "I", "timelimit": "A"},
}


class Sealed:
    """Stands in for a kombu message, and becomes one if anything asks for more than its tag."""

    __slots__ = ("_message", "_open", "channel", "delivery_tag", "item")

    def __init__(
        self, channel: Any, delivery_tag: Any, item: tuple[Any, ...], open: Callable[[Sealed], Any]
    ) -> None:
        self.channel, self.delivery_tag = channel, delivery_tag
        #: For the pool: a function that returns what ``wire.pack`` would, and its arguments.
        self.item = item
        self._open, self._message = open, None

    def __getattr__(self, name: str) -> Any:
        if self._message is None:
            self._message = self._open(self)
        return getattr(self._message, name)


def peek_envelope(envelope: bytes) -> tuple[bytes, ...] | None:
    """Return the task and id of a plain message from Redis."""
    # The body comes first. Base64 has no "{", and a search for one byte is the fastest.
    found = _ENVELOPE.match(envelope, envelope.find(b"{", 1))
    if not found:
        return None
    rest = envelope[found.end() :]
    # "__type__" is how kombu marks a value that plain JSON cannot carry.
    if b'"stamped_headers": [' in rest or b'"compression"' in rest or b'"__type__"' in rest:
        return None
    return found.groups() if _BASE64 in rest[-100:] else None


def open_envelope(envelope: bytes) -> tuple[Any, ...]:
    fields = json.loads(envelope.decode())
    properties = fields["properties"]
    body = binascii.a2b_base64(fields["body"]), fields["content-type"]
    delivery_info = properties["delivery_info"]
    return fields["headers"], properties, delivery_info, fields["content-encoding"], body


def peek_frames(header: bytes) -> tuple[bytes, ...] | None:
    """Return the task and id of a plain message from AMQP."""
    if header[12] < 0xE0:  # the flags for content type, content encoding and headers
        return None
    start, end = _find_table(header)
    table = header[start:end]
    try:
        places = _plain_fields(layout_of(table))
    except Exception:  # py-amqp will say what is wrong with it
        return None
    if places is None or table[places[2]] != b"VV":
        return None
    return table[places[0]], table[places[1]]


def open_frames(method: bytes, header: bytes, body: bytes) -> tuple[Any, ...]:
    at = 5 + method[4]
    key_at = at + 10 + method[at + 9]
    delivery_info = {
        "consumer_tag": method[5:at].decode(),
        "delivery_tag": int.from_bytes(method[at : at + 8], "big"),
        "redelivered": bool(method[at + 8] & 1),
        "exchange": method[at + 10 : key_at].decode(),
        "routing_key": method[key_at + 1 :].decode(),
    }
    start, end = _find_table(header)
    table = header[start:end]
    properties = decode_properties_basic(header[: start - 4] + bytes(4) + header[end:], 12)[0]
    headers = properties["application_headers"] = layout_of(table).read(table)
    content = body, properties["content_type"]
    return headers, properties, delivery_info, properties["content_encoding"], content


def _find_table(header: bytes) -> tuple[int, int]:
    """The table of headers follows the content type and encoding, and its own length."""
    start = 15 + header[14]
    start += 5 + header[start]
    return start, start + int.from_bytes(header[start - 4 : start], "big")


@functools.lru_cache(MOST_LAYOUTS)
def _plain_fields(layout: Layout) -> tuple[slice, ...] | None:
    """If the types are those of a plain message, say where its task, id and time limits lie."""
    kinds = {"stamped_headers": "V", **{key: chr(kind) for key, (kind, _) in layout.fields.items()}}
    if "compression" in kinds or not kinds.items() >= _PLAIN_TYPES.items():
        return None
    return tuple(layout.fields[key][1] for key in ("task", "id", "timelimit"))
