"""What the solo, threads and green pools leave out: a count of their jobs, and errors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo


class TakesErrors(partial):  # type: ignore[type-arg]
    """A job's ``callback`` that is also to get what the job raises. Only prefork reports that."""


class LocalPool:
    """Watches every job of a pool in this process. Celery's counts do not outlast a reconnect."""

    def __init__(self, pool: Any, on_leave: Callable[[], None]) -> None:
        self._jobs: set[object] = set()
        self._on_leave = on_leave
        self._on_apply, pool.on_apply = pool.on_apply, self._apply

    def busy(self) -> int:
        return len(self._jobs)

    def _apply(self, target: Callable[..., Any], *args: Any, **options: Any) -> Any:
        accept = options.get("accept_callback")

        def leave(*_: object) -> None:
            self._jobs.discard(run)
            self._on_leave()

        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return target(*args, **kwargs)
            except Exception:
                if isinstance(options.get("callback"), TakesErrors):
                    return ExceptionInfo()
                raise
            finally:
                leave()

        def accepted(*args: Any) -> None:
            try:
                if accept:
                    accept(*args)
            except BaseException:  # then the pool does not run the target
                leave()
                raise

        self._jobs.add(run)
        handle = self._on_apply(run, *args, **{**options, "accept_callback": accepted})
        if hasattr(handle, "rawlink"):  # a greenlet can be killed before it starts
            handle.rawlink(leave)
        return handle
