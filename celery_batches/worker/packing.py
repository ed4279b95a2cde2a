"""What the pool is given for a batch's deliveries: their items, and the time limits."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from .. import wire
from ..brokers import Sealed
from ..core.inflight import Delivery
from ..request import SimpleRequest


def item_of(delivery: Delivery, decode: bool) -> Any:
    """Return what ``wire.unpack`` makes a request of, parsing no more than has been."""
    if isinstance(delivery.message, Sealed):
        return delivery.message.item
    if delivery.request:
        return SimpleRequest.from_request(delivery.request)
    return wire.pack(delivery.message, decode)


def pickled(
    deliveries: list[Delivery], items: list[Any], refuse: Callable[[Delivery, Exception], None]
) -> tuple[list[Delivery], bytes]:
    """Pickle the items that can be. Left to the pool, it could not tell which one is to blame."""
    try:
        return deliveries, pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
    except Exception:
        good = {}
        for delivery, item in zip(deliveries, items, strict=True):
            try:
                pickle.dumps([[item]], pickle.HIGHEST_PROTOCOL)
                good[delivery] = item
            except Exception as exc:
                refuse(delivery, exc)
        return list(good), pickle.dumps(list(good.values()), pickle.HIGHEST_PROTOCOL)


def time_limits(task: Any, deliveries: Sequence[Delivery]) -> list[float | None]:
    """Return the hard and soft limit: of each, the most generous that any request has."""
    given = set(map(_own_limits, deliveries))
    limits = []
    for place, default in enumerate((task.time_limit, task.soft_time_limit)):
        each = [(pair and pair[place]) or default for pair in given]
        limits.append(max(each) if all(each) else None)
    return limits


def _own_limits(delivery: Delivery) -> tuple[float | None, ...]:
    if isinstance(delivery.message, Sealed):  # one with limits is never left sealed
        return ()
    headers = delivery.request.request_dict if delivery.request else delivery.message.headers
    return tuple(headers.get("timelimit") or ())
