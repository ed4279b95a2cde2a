"""What kombu's JSON can carry, and a faster way to read it."""

import json
from typing import Any

from kombu import serialization
from kombu.utils import json as kombu_json

_JSON = "application/json"
_decode = json.JSONDecoder(object_hook=getattr(kombu_json, "object_hook", None)).decode
_decoders = getattr(serialization.registry, "_decoders", {})

#: From kombu 5.3.
JSON_CARRIES_BYTES = hasattr(kombu_json, "object_hook")


def has_json_encoder(value: object) -> bool:
    """Say whether ``register_type`` has been told how to send such a value."""
    return isinstance(value, tuple(getattr(kombu_json, "_encoders", ())))


def loads(body: Any, content_type: str, encoding: str | None, accept: Any) -> Any:
    """For a small JSON body, kombu's ``loads`` spends two thirds of its time in setting up."""
    stock = content_type == _JSON and _decoders.get(_JSON) is kombu_json.loads
    if stock and _JSON in (accept or ()):
        try:
            return _decode(body.decode())
        except (AttributeError, ValueError, RecursionError):
            pass  # kombu says what is wrong with it
    return serialization.loads(body, content_type, encoding, accept=accept)
