"""The pools and their jobs."""

import contextlib
import selectors
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from billiard import einfo
from billiard.pool import ApplyResult
from celery.concurrency.asynpool import AsynPool

from . import hooks
from .check import require
from .types import Consumer, TaskPool, Timer

_WRAPPED_ERROR = getattr(einfo, "ExceptionWithTraceback", ())


def exception_in(result: Any) -> Any:
    """Unwrap billiard's ``ExceptionInfo``, which from billiard 4 has a second layer."""
    error = getattr(result, "exception", result)
    return error.exc if isinstance(error, _WRAPPED_ERROR) else error


def pool_size(pool: TaskPool) -> int:
    """Before 5.7 the gevent pool's ``num_processes`` counts the greenlets that are running."""
    return int(pool._pool.size if pool.is_green and pool._pool is not None else pool.num_processes)


def is_tended_by_event_loop(pool: TaskPool) -> bool:
    """Say whether this is a prefork pool with no supervisor thread to reap its processes."""
    return not pool.options.get("threads", True)


def forget_waiting_tasks(semaphore: Any) -> None:
    semaphore._waiting.clear()


def widen_pipes(pool: TaskPool) -> None:
    """Linux passes 64 kB at a time to a prefork process, and billiard allocates for each."""
    with contextlib.suppress(AttributeError, ImportError, OSError):
        import fcntl

        for process in pool._pool._pool:
            fcntl.fcntl(process.inqW_fd, fcntl.F_SETPIPE_SZ, 1 << 19)


def retrack_processes(pool: TaskPool) -> None:
    """A prefork process that was dying as the connection went is no longer watched, and Celery
    would exit when it next joins the event loop."""
    for process in getattr(pool._pool, "_pool", ()) if pool.uses_semaphore else ():
        if getattr(process, "_sentinel_poll", 0) is None:
            hooks.PROCESS_SENTINEL.remove(process)


def let_idle_processes_exit(pool: TaskPool) -> None:
    """A prefork process waits 30 s for its results to be read, also those of a dropped job."""
    with contextlib.suppress(AttributeError):
        busy = {job._worker_pid or job._write_to.pid for job in list(pool._pool._cache.values())}
        for pid, counter in pool._pool._on_ready_counters.items():
            if pid not in busy:
                # This goes past the counter's lock, which a process that was killed may have.
                hooks.RESULTS_READ.replace(counter.get_obj(), 1 << 30)


def mend(consumer: Consumer) -> None:
    """Keep a reconnect from taking a running job's time limits, or its process."""
    pool = consumer.pool
    timer = consumer.timer

    def clear() -> None:
        timer._queue[:] = sorted(filter(_is_time_limit, timer._queue))  # a sorted list is a heap

    def flush(stock: Callable[[], None]) -> None:
        finish_writes(pool)
        inner = pool._pool
        busy = [process for process in inner._pool if process.inqW_fd in inner._busy_workers]
        stock()
        inner._busy_workers.update(p.inqW_fd for p in busy if p in inner._pool and p._is_alive())

    def on_process_down(stock: Callable[[Any, int], None], handle: Any, pid: int) -> None:
        stock(handle, pid)
        if not handle.accepted():
            # The pool would name the next process with that descriptor, though it has not sent it.
            handle._write_to = None
            if getattr(handle, "batches_flushed", False):  # or it would run, however much later
                _drop(pool, handle)

    if pool.uses_semaphore and consumer.hub:  # which is prefork, on a broker with an event loop
        # These are first used at a reconnect or a shutdown, too late to find one missing.
        require(consumer, "timer._queue", "controller.semaphore._waiting")
        require(pool._pool, "_pool", "_active_writers", "_busy_workers", "_putlock")
        require(AsynPool, "_on_soft_timeout", "_on_hard_timeout", "on_partial_read")
        require(ApplyResult({}, None), "_cache", "_job", "_write_to", "_worker_pid")
        hooks.TIMER_CLEAR.replace(timer, clear)
        hooks.POOL_FLUSH.wrap(pool, flush)
        hooks.PROCESS_DOWN.wrap(pool._pool, on_process_down)


def finish_writes(pool: TaskPool) -> None:
    """Leave no job half way to a prefork process when the event loop has dropped its writers.

    A live process would wait for the rest for ever. A dead one's successor would read what it left.
    """
    inner = getattr(pool, "_pool", None)
    if not isinstance(inner, AsynPool):
        return
    for handle in list(inner._cache.values()):
        process = handle._write_to
        writer = process and handle._writer()
        if writer not in inner._active_writers:
            continue
        # It gives up on a process that takes nothing 100 times, before 5.7 with a RuntimeError.
        with selectors.DefaultSelector() as pipe, contextlib.suppress(OSError, RuntimeError):
            pipe.register(process.inqW_fd, selectors.EVENT_WRITE)
            while process._is_alive() and next(writer, "sent") != "sent":
                pipe.select(0.1)
        inner._active_writers.discard(writer)
    inner.maintain_pool()  # which replaces a dead process's pipes only while it knows of its job


def hear_pool_before_time_limits(timer: Timer) -> None:
    """Timers fire before pipes are read, so a job that ended during an outage would time out."""
    soon = time.monotonic() + 2
    timer._queue[:] = sorted(
        waiting._replace(eta=max(waiting.eta, soon)) if _is_time_limit(waiting) else waiting
        for waiting in timer._queue
    )


def _is_time_limit(waiting: Any) -> bool:
    method = getattr(waiting.entry.fun, "__func__", None)
    return method in (AsynPool._on_soft_timeout, AsynPool._on_hard_timeout)


def is_dropped(handle: Any) -> bool:
    """Say whether the prefork pool has forgotten a job, which then gets no callback."""
    # In this order, for another thread may be finishing it.
    return (
        isinstance(handle, ApplyResult) and handle._job not in handle._cache and not handle.ready()
    )


def recover_after_flush(pool: TaskPool, handle: Any) -> bool:
    """Make the prefork pool remember a job that it has begun, and say whether it had.

    A reconnect flushes the pool. That forgets every job on 5.3 to 5.5, and on all versions those
    that a process has been sent but has not yet accepted, which it will still run.
    """
    if not isinstance(handle, ApplyResult) or handle.ready() or not pool._pool:
        return True
    if not getattr(pool._pool, "threads", False):
        process = handle._write_to
        if not (process and (handle.accepted() or process._is_alive())):
            handle.discard()
            return False
    handle._cache[handle._job] = handle
    handle.batches_flushed = True
    return True


def _drop(pool: TaskPool, handle: Any) -> None:
    handle.discard()
    with contextlib.suppress(AttributeError, ValueError):
        pool._pool.outbound_buffer.remove(handle)


def _replace_pipes(pool: TaskPool, handle: Any) -> None:
    """Keep from a killed process's successor what that had not yet read of a dropped job."""
    process = handle._write_to
    process.join(1)
    if not process._is_alive():
        pool._pool.on_partial_read(handle, process)
        _drop(pool, handle)  # which that has queued again


def kill_job(pool: TaskPool, handle: Any, pid: int | None) -> None:
    """End a job where the pool can, with no chance for it to store anything."""
    if isinstance(handle, ApplyResult):
        if handle.ready():
            return
        _drop(pool, handle)
        pid = handle._worker_pid or getattr(handle._write_to, "pid", None)
        if pid and not any(other._worker_pid == pid for other in list(handle._cache.values())):
            pool.terminate_job(pid, signal.SIGKILL)
            if isinstance(pool._pool, AsynPool) and not handle.accepted():
                _replace_pipes(pool, handle)
        elif pool._pool._putlock:  # otherwise released when the process is replaced
            pool._pool._putlock.release()
    elif hasattr(handle, "kill"):  # a greenlet; gevent's pool has terminate_job only from 5.5
        handle.kill(block=False)
    elif pid and pool.is_green:
        pool.terminate_job(pid)


def native(module: str, name: str) -> Any:
    """Return a standard library function as it was before gevent or eventlet patched it."""
    if "gevent.monkey" in sys.modules:
        return sys.modules["gevent.monkey"].get_original(module, name)
    if "eventlet.patcher" in sys.modules:
        return getattr(sys.modules["eventlet.patcher"].original(module), name)
    return getattr(sys.modules[module], name)
