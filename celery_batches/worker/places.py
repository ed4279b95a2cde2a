"""A request's key, weight and version, as the user's functions give them."""

import math
from collections.abc import Hashable
from numbers import Real
from operator import length_hint

from ..client.routing import key_bytes
from ..core.engine import Place
from ..core.registry import Delivery
from ..core.versions import Version
from ..message import Parts
from ..options import Options
from ..request import RESENT, SimpleRequest


def reads_requests(options: Options) -> bool:
    """Say whether ``place_of`` needs the request."""
    return bool(options.flush_key or options.coalesce or (options.flush_weight and options.weigh))


def place_of(
    options: Options, request: SimpleRequest | None, delivery: Delivery, parts: Parts
) -> Place:
    if request is None:
        return Place(weight=length_hint(parts.body) if options.flush_weight else 0)
    if request._invalid:
        raise request._invalid
    key = options.flush_key(request) if options.flush_key else None
    if options.partitions:
        key_bytes(key)  # one that could not be routed is to fail, whichever queue it came from
    version = None
    if options.coalesce:
        # In a partition, what has been returned more often is older, whenever it arrives.
        position = delivery.serial - (parts.returns() << 40 if options.partitions else 0)
        version = _version(options.coalesce(request), position, request, delivery, parts)
    hash((key, version))  # one that has none is to fail here, and alone
    if not options.flush_weight:
        return Place(key, 0, version)
    weight = options.weigh(request) if options.weigh else length_hint(parts.body)
    if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
        raise ValueError(f"weigh must return a number, 0 or more, not {weight!r}")
    return Place(key, float(weight), version)


def _version(
    value: Hashable, position: float, request: SimpleRequest, delivery: Delivery, parts: Parts
) -> Version:
    has_come_back = request.retries or request.redelivered or RESENT in parts.headers
    # RabbitMQ's delayed delivery leaves this header.
    delayed = "x-death" in parts.headers or (request.eta and delivery.eta is None)
    lane = delivery.queue, str(request.delivery_info.get("priority") or 0)
    sqs = parts.delivery_info.get("sqs_message", {}).get("Attributes", {})
    if "SentTimestamp" in sqs and not (delivery.queue or "").endswith(".fifo"):  # it keeps no order
        position = float(sqs["SentTimestamp"])
    return Version(value, position, lane, bool(has_come_back), request.retries, bool(delayed))
