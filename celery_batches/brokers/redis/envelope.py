"""Read the JSON envelope in which kombu keeps a message in Redis.

Celery writes its headers in a fixed order, so a look at the bytes shows a message's task and id,
and whether it is plain. GAIN_ENVELOPE
"""

import binascii
import json
import re

from kombu.compression import decompress
from kombu.utils.json import loads

from ...message import Parts

_HEADERS = re.compile(
    rb'\{"lang": "py", "task": "([^"\\]*)", "id": "([^"\\]*)", ("shadow": null, "eta": null, '
    rb'"expires": null, "group": (?:null|"[^"\\]*"), "group_index": (?:null|\d+), '
    rb'"retries": \d+, "timelimit": \[null, null\])?'
)
_BASE64 = b'"body_encoding": "base64"'


def peek(envelope: bytes) -> tuple[bytes, bytes, bool] | None:
    """Return the task, the id and whether the message is plain, if it is in Celery's form."""
    # The body comes first. Base64 has no "{", and a search for one byte is the fastest.
    found = _HEADERS.match(envelope, envelope.find(b"{", 1))
    if not (found and envelope.rfind(_BASE64, found.end()) > 0):
        return None
    plain = found.lastindex == 3 and envelope.find(b'"stamped_headers": [', found.end()) < 0
    return found[1], found[2], plain


def decode(envelope: bytes, body_only: bool = False) -> Parts:
    # "__type__" is how kombu marks a value that plain JSON cannot carry.
    marked = envelope.find(b'"__type__"', envelope.find(b"{", 1)) > 0
    fields = loads(envelope) if marked else json.loads(envelope.decode())
    headers, properties = fields["headers"], fields["properties"]
    body = binascii.a2b_base64(fields["body"])
    if compression := headers.get("compression"):
        body = decompress(body, compression)
    content = fields.get("content-type"), fields.get("content-encoding"), body
    return Parts(headers, properties, properties.get("delivery_info") or {}, *content)
