"""The dead-letter queue of ``fake_worker``."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

from kombu import Queue

from ...brokers.sending import Outgoing
from ...brokers.stored.base import Fate, Stored, StoredQueue, in_order
from .letter import Letter, written


class MemoryQueue(StoredQueue):
    """Works on a list of letters, each with the time of its failure, that all tasks may share."""

    def __init__(
        self, letters: list[tuple[Letter, datetime]], deliver: Callable[[Outgoing], object]
    ) -> None:
        super().__init__(None, Queue("dead"))
        self._letters = letters
        self._deliver = deliver

    @contextlib.contextmanager
    def _holding(self) -> Iterator[list[Stored]]:
        yield in_order((each, written(*each, {})) for each in self._letters)

    def _remove(self, fates: Mapping[Any, Fate]) -> None:
        for each, fate in fates.items():
            self._letters.remove(each)
            if isinstance(fate, Outgoing):
                self._deliver(fate)
