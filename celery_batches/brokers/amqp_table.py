"""Read AMQP header tables by their layout.

Walking a table in Python is the largest cost of a message. But one sender's tables have the same
keys, types and mostly the same lengths, so one walk tells where the values lie in the next.
"""

from __future__ import annotations

import struct
from typing import Any

from amqp import serialization

_NULL, _TEXT = b"VS"
_SIZED = b"SAFx"  # the types whose value begins with its length
MOST_LAYOUTS = 1024


class Layout:
    def __init__(self, table: bytes) -> None:
        #: Each key's type, and where the rest of its value lies.
        self.fields: dict[str, tuple[int, slice]] = {}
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
            self.fields[key] = kind, slice(start, end)
            if kind == _TEXT:
                self._text_keys.append(key)
            elif kind != _NULL:
                self._others.append((key, item))
            fixed += f"{start - at}s{end - start}x"
            texts += f"{start - at}x{end - start}{'s' if kind == _TEXT else 'x'}"
            at = end
        self._fixed, self._texts = struct.Struct(fixed).unpack, struct.Struct(texts).unpack
        self._expected = self._fixed(table)
        self._nulls = dict.fromkeys(self.fields)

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


_layouts: dict[tuple[int, bytes], Layout] = {}


def layout_of(table: bytes) -> Layout:
    # Where RabbitMQ has sorted a table, it begins with the length that varies most.
    likeness = len(table), table[:14]
    layout = _layouts.get(likeness)
    if layout is None or layout._fixed(table) != layout._expected:
        if len(_layouts) >= MOST_LAYOUTS:
            _layouts.clear()
        layout = _layouts[likeness] = Layout(table)
    return layout
