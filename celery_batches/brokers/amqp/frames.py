"""Read a delivery from its three AMQP frames.

Walking the table of headers in Python is the largest cost of a message. But one sender's tables
have the same keys, types and mostly the same lengths, so one walk tells where the values lie in
the next. Finding the task and id so takes a ninth of py-amqp's time, and decoding all two thirds.
"""

import struct
from typing import Any

from amqp import serialization

from ...message import Parts, inflated

_NULL, _TEXT = b"VS"
_SIZED = b"SAFx"  # the types whose value begins with its length
_MOST_LAYOUTS = 1024
_PLAIN_TYPES = {
    **dict.fromkeys(("eta", "expires", "stamped_headers", "compression", "redelivered"), "V"),
    **{"retries": "I", "timelimit": "A"},
}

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
    table, others = header[start:end], header[: start - 4] + bytes(4) + header[end:]
    properties = serialization.decode_properties_basic(others, 12)[0]
    headers = properties["application_headers"] = _layout_of(table).read(table)
    content = properties["content_type"], properties["content_encoding"], inflated(body, headers)
    return Parts(headers, properties, delivery_info, *content)


def _find_table(header: bytes) -> tuple[int, int]:
    """The table of headers follows the content type and encoding, and its own length."""
    start = 15 + header[14]
    start += 5 + header[start]
    return start, start + int.from_bytes(header[start - 4 : start], "big")


class _Layout:
    def __init__(self, table: bytes) -> None:
        kinds, places = dict.fromkeys(("stamped_headers", "compression", "redelivered"), "V"), {}
        self._others: list[tuple[str, int]] = []
        self._text_keys: list[str] = []
        fixed = texts = ">"
        at = 0
        while at < len(table):
            item = at + 1 + table[at]
            key, kind, start = table[at + 1 : item].decode(), table[item], item + 1
            if kind in _SIZED:
                start, end = start + 4, start + 4 + int.from_bytes(table[start : start + 4], "big")
            else:
                end = start if kind == _NULL else serialization._read_item(table, item)[1]
            kinds[key], places[key] = chr(kind), slice(start, end)
            if kind == _TEXT:
                self._text_keys.append(key)
            elif kind != _NULL:
                self._others.append((key, item))
            fixed += f"{start - at}s{end - start}x"
            texts += f"{start - at}x{end - start}{'s' if kind == _TEXT else 'x'}"
            at = end
        #: Returns a table's keys, types and lengths, which must be as expected.
        self.fixed, self._texts = struct.Struct(fixed).unpack, struct.Struct(texts).unpack
        self.expected = self.fixed(table)
        self._nulls = dict.fromkeys(places)
        named = kinds.get("task") == kinds.get("id") == "S"
        self.task_and_id = (places["task"], places["id"]) if named else None
        #: Where the time limits lie, if the types are those of a plain message.
        self.limits = places["timelimit"] if kinds.items() >= _PLAIN_TYPES.items() else None

    def read(self, table: bytes) -> dict[str, Any]:
        """Return what py-amqp would."""
        values = self._nulls.copy()
        for key, text in zip(self._text_keys, self._texts(table), strict=True):
            try:
                values[key] = text.decode()
            except UnicodeDecodeError:
                values[key] = text
        for key, item in self._others:
            values[key] = serialization._read_item(table, item)[0]
        return values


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
