"""Read a delivery from its three AMQP frames.

Walking the table of headers in Python is the largest cost of a message. But one sender's tables
have the same keys, types and mostly the same lengths, so one walk tells where the values lie in
the next. Finding the task and id so takes a tenth of py-amqp's time, and decoding all a third.
"""

import functools
import struct
from typing import Any

from amqp import serialization

from ...message import Parts, inflated
from ...request import ALONE

_NULL, _TEXT = b"VS"
_SIZED = b"SAFx"  # the types whose value begins with its length
_MOST_LAYOUTS = 1024
# The flags of the properties that follow the table, in their order.
_DELIVERY_MODE = 0x10
_PRIORITY = 0x08
_CORRELATION_ID = 0x04
#: The headers that a plain message lacks, or in which it has null.
_UNSET = dict.fromkeys(("stamped_headers", "compression", "redelivered", ALONE), "V")
_PLAIN_TYPES = {**_UNSET, "eta": "V", "expires": "V", "retries": "I", "timelimit": "A"}

#: The method, the content header and the body.
Frames = tuple[bytes, bytes, bytes]


def peek(header: bytes) -> tuple[bytes, bytes, bool] | None:
    """Return the task, the id and whether the message is plain, if it is in Celery's form."""
    if header[12] < 0xE0:  # the flags for content type, content encoding and headers
        return None
    start, end = _find_table(header)
    table = header[start:end]
    try:
        layout = _layout_of(table)
    except Exception:  # py-amqp will say what is wrong with it
        return None
    if layout.task_and_id is None:
        return None
    task, id = layout.task_and_id
    return table[task], table[id], layout.limits is not None and table[layout.limits] == b"VV"


def decode(frames: Frames, body_only: bool = False) -> Parts:
    method, header, body = frames
    if body_only:
        end = 15 + header[14]
        encoding = header[end + 1 : end + 1 + header[end]]
        return Parts({}, {}, {}, header[15:end].decode(), encoding.decode(), body)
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
    properties = _properties_around(header, start, end)
    headers = properties["application_headers"] = _layout_of(table).read(table)
    content_type = properties["content_type"]
    encoding = properties["content_encoding"]
    return Parts(
        headers, properties, delivery_info, content_type, encoding, inflated(body, headers)
    )


def _properties_around(header: bytes, start: int, end: int) -> dict[str, Any]:
    """Read all but the table. One sender's properties differ only in the correlation id."""
    flags = header[12]
    before = header[12 : start - 4] + b"\0\0\0\0"
    if not flags & _CORRELATION_ID:
        return _read_properties(before + header[end:]).copy()
    at = end + bool(flags & _DELIVERY_MODE) + bool(flags & _PRIORITY)
    after = at + 1 + header[at]
    properties = _read_properties(before + header[end:at] + b"\0" + header[after:]).copy()
    properties["correlation_id"] = header[at + 1 : after].decode("utf-8", "surrogatepass")
    return properties


@functools.lru_cache(_MOST_LAYOUTS)
def _read_properties(data: bytes) -> dict[str, Any]:
    properties: dict[str, Any] = serialization.decode_properties_basic(data, 0)[0]
    return properties


def _find_table(header: bytes) -> tuple[int, int]:
    """The table of headers follows the content type and encoding, and its own length."""
    start = 15 + header[14]
    start += 5 + header[start]
    return start, start + int.from_bytes(header[start - 4 : start], "big")


class _Layout:
    def __init__(self, table: bytes) -> None:
        kinds = dict(_UNSET)
        places = {}
        self._text_keys: list[str] = []
        #: The keys of the values that are neither text nor null, and where their items begin.
        self._other_items: dict[str, int] = {}
        fixed = texts = others = ">"
        at = 0
        while at < len(table):
            item = at + 1 + table[at]
            key = table[at + 1 : item].decode()
            kind = table[item]
            start, end = _find_value(table, item)
            kinds[key] = chr(kind)
            places[key] = slice(start, end)
            if kind == _TEXT:
                self._text_keys.append(key)
            elif kind != _NULL:
                self._other_items[key] = item
            fixed += f"{start - at}s{end - start}x"
            texts += f"{start - at}x{end - start}{'s' if kind == _TEXT else 'x'}"
            others += f"{start - at}x{end - start}{'x' if kind in (_TEXT, _NULL) else 's'}"
            at = end
        #: Returns a table's keys, types and lengths, which must be as expected.
        self.fixed = struct.Struct(fixed).unpack
        self.expected = self.fixed(table)
        self._texts = struct.Struct(texts).unpack
        self._others = struct.Struct(others).unpack
        self._nulls = dict.fromkeys(places)
        #: The other values seldom change, so the latest are kept: as bytes, and as they were read.
        self._latest: tuple[object, dict[str, Any], list[str]] = None, {}, []
        named = kinds.get("task") == kinds.get("id") == "S"
        self.task_and_id = (places["task"], places["id"]) if named else None
        #: Where the time limits lie, if the types are those of a plain message.
        self.limits = places["timelimit"] if kinds.items() >= _PLAIN_TYPES.items() else None

    def read(self, table: bytes) -> dict[str, Any]:
        """Return what py-amqp would."""
        values = self._read_others(table)
        for key, text in zip(self._text_keys, self._texts(table), strict=True):
            try:
                values[key] = text.decode()
            except UnicodeDecodeError:
                values[key] = text
        return values

    def _read_others(self, table: bytes) -> dict[str, Any]:
        encoded = self._others(table)
        latest, values, containers = self._latest
        if encoded != latest:
            values = self._nulls.copy()
            for key, item in self._other_items.items():
                values[key] = serialization._read_item(table, item)[0]
            containers = [key for key in self._other_items if _is_container(values[key])]
            if any(_is_nested(values[key]) for key in containers):
                return values  # a shallow copy would let two requests share a part of it
            self._latest = encoded, values, containers
        values = values.copy()
        for key in containers:
            values[key] = values[key].copy()
        return values


def _find_value(table: bytes, item: int) -> tuple[int, int]:
    """An item is a letter for the type, for some types a length, and the value."""
    start = item + 1
    if table[item] in _SIZED:
        return start + 4, start + 4 + int.from_bytes(table[start : start + 4], "big")
    return start, start if table[item] == _NULL else serialization._read_item(table, item)[1]


def _is_container(value: object) -> bool:
    return isinstance(value, (list, dict))


def _is_nested(container: list[object] | dict[str, object]) -> bool:
    return any(map(_is_container, container.values() if isinstance(container, dict) else container))


_layouts: dict[tuple[int, bytes], _Layout] = {}


def _layout_of(table: bytes) -> _Layout:
    # Where RabbitMQ has sorted a table, it begins with the length that varies most.
    likeness = len(table), table[:14]
    layout = _layouts.get(likeness)
    if layout is None or layout.fixed(table) != layout.expected:
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        layout = _layouts[likeness] = _Layout(table)
    return layout
