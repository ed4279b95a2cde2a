"""What kombu's JSON can carry, and a faster way to read it."""

from typing import Any

import msgspec
from kombu import serialization
from kombu.utils import json as kombu_json

_JSON = "application/json"
_decode = msgspec.json.Decoder().decode
_decoders = serialization.registry._decoders

#: How kombu marks a value that plain JSON cannot carry. Only kombu's decoder restores those.
TYPE_MARKER = b"__type__"
#: What msgspec raises for bad JSON, and for the NaN and lone surrogates that kombu accepts.
JSON_REFUSALS = msgspec.DecodeError, ValueError, RecursionError

#: From kombu 5.3.
JSON_CARRIES_BYTES = hasattr(kombu_json, "object_hook")


def has_json_encoder(value: object) -> bool:
    """Say whether ``register_type`` has been told how to send such a value."""
    return isinstance(value, tuple(getattr(kombu_json, "_encoders", ())))


def loads(body: Any, content_type: str, encoding: str | None, accept: Any) -> Any:
    """For a small JSON body, kombu's ``loads`` takes several times as long as msgspec."""
    stock = content_type == _JSON and _decoders.get(_JSON) is kombu_json.loads
    if stock and _JSON in (accept or ()) and type(body) is bytes and body.find(TYPE_MARKER) < 0:
        try:
            return _decode(body)
        except JSON_REFUSALS:
            pass  # kombu reads it, or says what is wrong with it
    return serialization.loads(body, content_type, encoding, accept=accept)
