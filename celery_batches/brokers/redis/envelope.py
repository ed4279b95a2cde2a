"""Read the JSON envelope in which kombu keeps a message in Redis.

msgspec takes a fraction of the time that kombu does, and less again if it may skip most fields. It
refuses NaN and lone surrogates, which Celery publishes, so those are left to kombu's decoder.
"""

import base64
import re
from typing import Any

import msgspec
from kombu.utils.json import loads

from ...compat.serialization import JSON_REFUSALS, TYPE_MARKER
from ...message import Parts, inflated
from ...request import ALONE

#: Stands for a header that protocol 2 always has. Without it, the body may have the value.
_ABSENT = "absent"
_NO_LIMITS = [None, None]
#: How Celery begins the headers. The script ``TAKE`` looks for the same.
_NAMES = re.compile(rb'"headers": \{"lang": "py", "task": "([^"\\]*)", "id": "([^"\\]*)"')


class _Headers(msgspec.Struct, gc=False):
    task: str
    id: str
    eta: object = _ABSENT
    expires: object = _ABSENT
    retries: object = _ABSENT
    timelimit: object = _ABSENT
    shadow: object = None
    stamped_headers: object = None
    redelivered: object = None
    alone: object = msgspec.field(default=None, name=ALONE)


class _Route(msgspec.Struct, gc=False):
    redelivered: object = None


class _Properties(msgspec.Struct, gc=False):
    body_encoding: str
    delivery_info: _Route


class _Outline(msgspec.Struct, gc=False):
    headers: _Headers
    properties: _Properties


class _Envelope(msgspec.Struct, gc=False, rename="kebab"):
    #: msgspec reads bytes from base64.
    body: bytes
    headers: dict[str, Any]
    properties: dict[str, Any]
    content_type: str | None = None
    content_encoding: str | None = None


_read_outline = msgspec.json.Decoder(_Outline).decode
_read_envelope = msgspec.json.Decoder(_Envelope).decode


def peek(envelope: bytes) -> tuple[str, str, bool] | None:
    """Return the task, the id and whether the message is plain, if it is in Celery's form."""
    try:
        outline = _read_outline(envelope)
    except JSON_REFUSALS:
        return _peek_at_bytes(envelope)
    headers = outline.headers
    properties = outline.properties
    if properties.body_encoding != "base64":
        return None
    plain = (
        headers.eta is None
        and headers.expires is None
        and type(headers.retries) is int
        and headers.timelimit == _NO_LIMITS
        and not (headers.shadow or headers.stamped_headers or headers.alone)
        and not (headers.redelivered or properties.delivery_info.redelivered)
    )
    return headers.task, headers.id, plain


def _peek_at_bytes(envelope: bytes) -> tuple[str, str, bool] | None:
    """A message that is not even JSON must still be known as a task's, to be its dead letter."""
    found = _NAMES.search(envelope)
    if not (found and b'"body_encoding": "base64"' in envelope):
        return None
    return found[1].decode(errors="replace"), found[2].decode(errors="replace"), False


def decode(envelope: bytes, body_only: bool = False) -> Parts:
    is_marked = envelope.find(TYPE_MARKER) >= 0  # which is faster than ``in``
    try:
        read = _read_as_kombu(envelope) if is_marked else _read_envelope(envelope)
    except JSON_REFUSALS:
        read = _read_as_kombu(envelope)
    route = read.properties.get("delivery_info") or {}
    body = inflated(read.body, read.headers)
    return Parts(
        read.headers, read.properties, route, read.content_type, read.content_encoding, body
    )


def _read_as_kombu(envelope: bytes) -> _Envelope:
    fields = loads(envelope)
    return _Envelope(
        base64.b64decode(fields["body"]),
        fields["headers"],
        fields["properties"],
        fields.get("content-type"),
        fields.get("content-encoding"),
    )
