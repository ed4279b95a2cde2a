"""Outcomes that take effect while their batch still runs: ``succeed`` and ``fail`` with ``now``.

The pool records them as it would at the end, and tells the main process, which settles their
requests. That word only spares them another run if the batch dies. If it is lost, the run's report
has their outcomes all the same.
"""

import contextlib
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from celery.utils.threads import get_ident

from ..core.chunks import chunks
from ..request import Outcome, SimpleRequest, Status, open_runs
from . import aio, failures
from .errors import Errors
from .protocol import Batch
from .record import Recorder

#: So many outcomes fit in a datagram, with their tracebacks.
_AT_A_TIME = 16
_LONGEST = 1 << 18

#: From all prefork processes to the main one. billiard has no way but a job's one result.
_sockets: tuple[socket.socket, socket.socket] | None = None


def open_sockets() -> None:
    """Call before the pool forks."""
    global _sockets
    if _sockets is None and hasattr(socket, "AF_UNIX"):
        _sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        _sockets[0].setblocking(False)
        _sockets[1].settimeout(0.25)


def listener() -> socket.socket | None:
    return _sockets and _sockets[0]


def send(batch_id: str, outcomes: dict[int, Outcome]) -> None:
    if not _sockets:  # this process was not forked
        return
    with contextlib.suppress(OSError):
        for some in chunks(list(outcomes.items()), _AT_A_TIME):
            _sockets[1].send(pickle.dumps((batch_id, dict(some))))


def receive() -> Iterator[tuple[str, dict[int, Outcome]]]:
    with contextlib.suppress(BlockingIOError):
        while _sockets:
            yield pickle.loads(_sockets[0].recv(_LONGEST))


class Pooled(NamedTuple):
    """A run's ties to the main process."""

    #: Returns the requests whose outcomes are to be dropped.
    withdrawn: Callable[[], set[SimpleRequest]]
    announce: Callable[[dict[SimpleRequest, Outcome], Errors], None]


#: For a run that no worker dispatched.
ALONE = Pooled(set, lambda outcomes, errors: None)


class Early:
    """Records one run's early outcomes. The body may give them from any thread."""

    def __init__(
        self,
        recorder: Recorder,
        batch: Batch,
        requests: Sequence[SimpleRequest],
        pooled: Pooled,
    ) -> None:
        self._recorder = recorder
        self._batch = batch
        self._requests = requests
        self._pooled = pooled
        self._waiting: deque[SimpleRequest] = deque()
        self._lock = threading.RLock()
        self._is_open = True
        self._runner = get_ident()
        self.done: dict[SimpleRequest, Outcome] = {}

    def __enter__(self) -> "Early":
        open_runs.add(self._offer)
        return self

    def __exit__(self, *_: object) -> None:
        open_runs.discard(self._offer)
        with self._lock:
            self._is_open = False

    def rest(self) -> Sequence[SimpleRequest]:
        """Return the requests whose outcomes are left for the end of the run."""
        requests = self._requests
        return [each for each in requests if each not in self.done] if self.done else requests

    @cached_property
    def _own(self) -> set[SimpleRequest]:
        return set(self._requests)

    def _offer(self, request: SimpleRequest) -> None:
        if request in self._own:
            self._waiting.append(request)
            # That keeps the backend's calls off the event loop, whichever of its tasks this is.
            if not aio.defer(self._record, self._runner):
                self._record()

    def _record(self) -> None:
        recorder = self._recorder
        with self._lock:
            requests = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if not (requests and self._is_open):
                return
            withdrawn = self._pooled.withdrawn()
            wanted = [request for request in requests if request not in withdrawn]
            outcomes = recorder.record_early(wanted, withdrawn)
            done: dict[SimpleRequest, Outcome] = {}
            for request in filter(outcomes.__contains__, wanted):
                alike = {each: outcomes[each] for each in (*request._replaced, request)}
                if all(each.status is not Status.UNRECORDED for each in alike.values()):
                    done.update(alike)
            self.done.update(done)
            failures.conclude(recorder.task, self._batch, done, None, recorder.errors)
            self._pooled.announce(done, recorder.errors)
