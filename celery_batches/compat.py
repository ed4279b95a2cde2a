"""The differences between Celery versions, and the private Celery names that we rely on.

kombu's are in ``brokers``. Only instances are patched, never classes or modules.
"""

from __future__ import annotations

import contextlib
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import celery
from amqp.exceptions import NotFound, ResourceLocked
from celery import states
from celery._state import _task_stack
from celery.app import trace as celery_trace
from celery.local import Proxy
from celery.result import EagerResult
from celery.worker import state
from celery.worker.request import Request

VERSION = tuple(celery.version_info[:2])

#: ``Reject(requeue=False)`` stores FAILURE and calls the errbacks.
REJECT_IS_A_FAILURE = VERSION >= (5, 7)
#: A timed-out task that may not be acked is requeued, where before it was rejected.
TIMEOUT_REQUEUES = VERSION >= (5, 5)
HAS_SOFT_SHUTDOWN = VERSION >= (5, 5)

REDIS_BACKEND_STORE_METHODS = (
    "mark_as_done",
    "store_result",
    "_store_result",
    "set",
    "_set",
    "_get_result_meta",
)


def payload(request: Any) -> Any:
    """Return a ``Request``'s args, kwargs and canvas."""
    return request._payload


def announce_terminated(request: Any) -> None:
    request._announce_revoked("terminated", True, signal.SIGKILL, False)


def acks_on(task: Any, what: str) -> bool:
    """5.7 splits ``acks_on_failure_or_timeout`` into "failure" and "timeout"."""
    return bool(getattr(task, f"acks_on_{what}", task.acks_on_failure_or_timeout))


def ignores_result(task: Any, request: Any) -> bool:
    """In newer versions a message's ``ignore_result=False`` overrides the task's option."""
    overrides = hasattr(celery_trace, "get_actual_ignore_result")
    return bool(request.ignore_result or (task.ignore_result and not overrides))


def success_extras(runtime: float) -> dict[str, Any]:
    """Return what ``task_success`` carries beside the result."""
    return {"runtime": runtime} if VERSION >= (5, 7) else {}


def success_meta(backend: Any) -> Callable[[Any, Any], dict[str, Any]]:
    """Return a function from request and value to what a key-value backend stores."""
    extended = backend.app.conf.result_extended
    shared: dict[Any, dict[str, Any]] = {}

    def meta_of(request: Any, value: Any) -> dict[str, Any]:
        # Unless results are extended, this is all that Celery takes from the request.
        kind = request if extended else (request.group, request.parent_id)
        if kind not in shared:
            shared[kind] = backend._get_result_meta(None, states.SUCCESS, None, request)
        result = backend.encode_result(value, states.SUCCESS)
        return {**shared[kind], "result": result, "task_id": request.id}

    return meta_of


def unproxied(task: Any) -> Any:
    """Return the task behind what a task decorator returns."""
    return task._get_current_object() if isinstance(task, Proxy) else task


def wants_pydantic(task_class: type) -> bool:
    """From 5.5 the decorator swallows the option, and only its wrapper shows that it was given."""
    run = vars(task_class).get("run")
    code = getattr(getattr(run, "__func__", run), "__code__", None)
    wrapped = code is not None and "task_fun" in code.co_freevars and "celery" in code.co_filename
    return bool(wrapped or getattr(task_class, "pydantic", False))


@contextlib.contextmanager
def as_current_task(task: Any, context: Any) -> Iterator[None]:
    _task_stack.push(task)
    task.request_stack.push(context)
    try:
        yield
    finally:
        task.request_stack.pop()
        _task_stack.pop()


def stopping() -> bool:
    """Say whether a signal has asked the worker to stop. The flags hold an exit code, maybe 0."""
    return terminating() or (state.should_stop is not None and state.should_stop is not False)


def terminating() -> bool:
    return state.should_terminate is not None and state.should_terminate is not False


def is_cold_handler(handler: object) -> bool:
    return getattr(handler, "__name__", None) == "worker_Cold"


def exception_in(result: Any) -> Any:
    """Unwrap billiard's ``ExceptionInfo``, which from billiard 4 has a second layer."""
    error = getattr(result, "exception", result)
    return error.exc if type(error).__name__ == "ExceptionWithTraceback" else error


def escaped_the_tracer(app: Any, info: Any, return_ok: bool = False, **_: Any) -> bool:
    """Say, given the arguments of ``Request.on_failure``, whether the tracer itself raised.

    Only the fast tracer lets the pool see that. An embedded worker's returns the error.
    """
    return not return_ok or (info.internal and not app.use_fast_trace_task)


def could_not_store_failure(traceback: Any) -> bool:
    """Say whether the backend refused even the failure, which is the last thing Celery tries.

    Backends' errors have no base class in common, so this goes by where one was raised.
    """
    functions = set()
    while traceback:
        functions.add(traceback.tb_frame.f_code.co_name)
        traceback = traceback.tb_next
    return functions >= {"mark_as_failure", "store_result"}


def had_published(request: Any, traceback: str) -> bool:
    """Say whether Celery had sent a request's retry, chain or links when it failed to store.

    It publishes first. Only a traceback's text has the errors that led up to the last.
    """
    frame = r'celery[/\\](?:app|backends|worker)[/\\]\w+\.py", line \d+, in (\w+)'
    in_celery = set(re.findall(frame, traceback))
    if in_celery & {"handle_retry", "_retry_worker_lost"}:
        return True
    canvas = payload(request)[2] or {}
    return "mark_as_done" in in_celery and bool(canvas.get("chain") or canvas.get("callbacks"))


def eager_result(task: Any, id: str, value: Any, state: str, traceback: str | None) -> Any:
    named = {"name": task.name} if VERSION >= (5, 3) else {}
    return EagerResult(id, value, state, traceback=traceback, **named)


def add_started_step(consumer: Any, step: Any) -> None:
    """Put a step into a running consumer, before the last, which is its loop."""
    consumer.steps = [*consumer.steps[:-1], step, consumer.steps[-1]]
    consumer.blueprint.started += 1


def keep_signals_from_raising() -> None:
    """5.2 raises from inside the signal handler, at any line, unless there is a second thread."""
    if VERSION < (5, 3):
        threading.Thread(target=threading.Event().wait, name="batches-idle", daemon=True).start()


def outwait_old_control_queue(node: Any, consumer: Any) -> None:
    """A reconnect would end the worker if the broker has yet to drop the old connection. From 5.7
    that locks the control queue, and before, its end deletes the queue that was just declared."""
    listen = node.listen

    def listen_when_free(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return listen(*args, **kwargs)
            except (ResourceLocked, NotFound):
                if consumer.restart_count < 1:  # another worker has the same name
                    raise
                state.maybe_shutdown()
                time.sleep(0.5)

    node.listen = listen_when_free


def keep_hub_at_shutdown(hub: Any) -> None:
    """Up to 5.5 the event loop forgets the pool's pipes on the way out, even when all is well."""
    hub.reset = lambda: None if isinstance(sys.exc_info()[1], SystemExit) else _reset_hub(hub)


class _SteadySet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())


def let_tick_handlers_leave(hub: Any) -> None:
    """kombu 5.2 removes one while it iterates over them, which would end the worker."""
    if VERSION < (5, 3):
        hub.on_tick = _SteadySet(hub.on_tick)


def keep_time_limits(timer: Any) -> None:
    """Up to 5.6 a reconnect clears the timer, and with it the time limits of running jobs.

    A job that hangs would then keep its slot and its lease for ever.
    """

    def clear() -> None:
        timer._queue[:] = sorted(filter(_is_time_limit, timer._queue))  # a sorted list is a heap

    timer.clear = clear


def hear_pool_before_time_limits(timer: Any) -> None:
    """Timers fire before pipes are read, so a job that ended during an outage would time out."""
    soon = time.monotonic() + 2
    timer._queue[:] = sorted(
        waiting._replace(eta=max(waiting.eta, soon)) if _is_time_limit(waiting) else waiting
        for waiting in timer._queue
    )


def _is_time_limit(waiting: Any) -> bool:
    return getattr(waiting.entry.fun, "__name__", None) in ("_on_soft_timeout", "_on_hard_timeout")


def _reset_hub(hub: Any) -> None:
    type(hub).reset(hub)


def was_reset(hub: Any) -> bool:
    return not hub.readers


def clear_hub(hub: Any) -> None:
    """Make the event loop forget all that a lost connection had registered."""
    with contextlib.suppress(Exception):  # it runs the acks that Celery had queued
        _reset_hub(hub)
    hub.on_tick.clear()


def forget_waiting_tasks(semaphore: Any) -> None:
    semaphore._waiting.clear()


def cancel_etas(consumer: Any, gone: Callable[[Any], bool]) -> None:
    """Cancel Celery's timers for these requests, and take back the prefetch it added for them."""
    for waiting in list(consumer.timer.schedule.queue):
        entry = waiting.entry
        request = entry.args[0] if entry.args else None
        if isinstance(request, Request) and not entry.canceled and gone(request):
            entry.cancel()
            entry.fun, entry.args = lambda: None, ()  # green timers fire cancelled entries
            state.task_ready(request)
            consumer.qos.decrement_eventually()


def pool_size(pool: Any) -> int:
    """Before 5.7 the gevent pool's ``num_processes`` counts the greenlets that are running."""
    return int(pool._pool.size if pool.is_green and pool._pool is not None else pool.num_processes)


def is_tended_by_event_loop(pool: Any) -> bool:
    """Say whether this is a prefork pool with no supervisor thread to reap its processes."""
    return not pool.options.get("threads", True)


def restore_prefetch(consumer: Any) -> None:
    """Give back a step of what a reconnect cut, as Celery's own acks do from 5.3."""
    if not getattr(consumer, "_maximum_prefetch_restored", True):
        consumer._restore_prefetch_count_after_connection_restart(None)


def retrack_processes(pool: Any) -> None:
    """A prefork process that was dying as the connection went is no longer watched, and Celery
    would exit when it next joins the event loop."""
    for process in getattr(pool._pool, "_pool", ()) if pool.uses_semaphore else ():
        if getattr(process, "_sentinel_poll", 0) is None:
            del process._sentinel_poll


def is_billiard_job(handle: Any) -> bool:
    return hasattr(handle, "_cache") and hasattr(handle, "_job")


def is_dropped(handle: Any) -> bool:
    """Say whether the prefork pool has forgotten a job, which then gets no callback."""
    # In this order, for another thread may be finishing it.
    return is_billiard_job(handle) and handle._job not in handle._cache and not handle.ready()


def recover_after_flush(pool: Any, handle: Any) -> bool:
    """Make the prefork pool remember a job that it has begun, and say whether it had.

    A reconnect flushes the pool. That forgets every job on 5.3 to 5.5, and on all versions those
    that a process has been sent but has not yet accepted, which it will still run.
    """
    if not is_billiard_job(handle) or handle.ready() or not pool._pool:
        return True
    if not getattr(pool._pool, "threads", False):
        process = handle._write_to
        if not (process and (handle.accepted() or process._is_alive())):
            handle.discard()
            return False
        if process._is_alive():  # up to 5.6 the next job could be queued behind this one
            pool._pool._busy_workers.add(process.inqW_fd)
    handle._cache[handle._job] = handle
    return True


def kill_job(pool: Any, handle: Any, pid: int | None) -> None:
    """End a job where the pool can, with no chance for it to store anything."""
    if is_billiard_job(handle):
        if handle.ready():
            return
        handle.discard()
        with contextlib.suppress(AttributeError, ValueError):
            pool._pool.outbound_buffer.remove(handle)
        pid = handle._worker_pid or getattr(handle._write_to, "pid", None)
        if pid and not any(other._worker_pid == pid for other in list(handle._cache.values())):
            pool.terminate_job(pid, signal.SIGKILL)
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
