"""A thread for slow calls, so that the consumer does not wait for them."""

import logging
import os
import queue
import threading
from collections.abc import Callable

from celery.platforms import EX_FAILURE, EX_OK
from celery.worker import state

from ..compat.tasks import close_django_connections
from ..compat.types import App

logger = logging.getLogger(__name__)

#: Seconds for which a fork waits, as when the backend is down.
_FORK_WAIT = 0.5


class Background:
    def __init__(self, app: App, name: str) -> None:
        self._app = app
        self._name = name
        #: To be held while the thread works. The pool replaces a dead process just then, and one
        #: that is forked while a library holds a lock of its own would hang on it.
        self.lock = threading.Lock()
        self._calls: queue.Queue[Callable[[], None]] = queue.Queue()
        self._started = False
        self._forking = False

    def call(self, function: Callable[[], None]) -> None:
        self._calls.put(function)
        if not self._started:
            self._started = True
            if hasattr(os, "register_at_fork"):
                after = self._after_fork
                os.register_at_fork(
                    before=self._before_fork, after_in_parent=after, after_in_child=after
                )
            threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        self._app.set_current()
        while True:
            try:
                self._calls.get()()
            except Exception:
                logger.exception("Error in the batch worker")
            except BaseException as exc:  # a hook wants the worker to end
                logger.warning("Shutting down for %r", exc)
                state.should_stop = EX_FAILURE if getattr(exc, "code", None) else EX_OK
            close_django_connections()

    def _before_fork(self) -> None:
        in_main = threading.current_thread().name != self._name
        self._forking = in_main and self._started and self.lock.acquire(timeout=_FORK_WAIT)

    def _after_fork(self) -> None:
        if self._forking:
            self._forking = False
            self.lock.release()
