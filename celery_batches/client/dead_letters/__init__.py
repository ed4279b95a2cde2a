"""Publish failed requests to a queue that no worker consumes, and work with them there."""

from .connection import connect, queue_named
from .letter import DeadLetter, Letter
from .operations import Filter, purge, read, replay
from .publishing import MEASURE_EVERY, expire, measure, publish

__all__ = [
    "MEASURE_EVERY",
    "DeadLetter",
    "Filter",
    "Letter",
    "connect",
    "expire",
    "measure",
    "publish",
    "purge",
    "queue_named",
    "read",
    "replay",
]
