"""Requests, the tracer and result backends."""

from __future__ import annotations

import contextlib
import re
import signal
from collections.abc import Callable, Iterator
from itertools import pairwise
from traceback import walk_tb
from types import TracebackType
from typing import Any

from celery import states
from celery._state import _task_stack
from celery.app import trace as celery_trace
from celery.exceptions import BackendStoreError, SoftTimeLimitExceeded
from celery.local import Proxy
from celery.result import EagerResult
from kombu.exceptions import EncodeError

from .version import VERSION

#: ``Reject(requeue=False)`` stores FAILURE and calls the errbacks.
REJECT_IS_A_FAILURE = VERSION >= (5, 7)
#: A timed-out task that may not be acked is requeued, where before it was rejected.
TIMEOUT_REQUEUES = VERSION >= (5, 5)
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
    if actual := getattr(celery_trace, "get_actual_ignore_result", None):
        return bool(actual(task, request))
    return bool(request.ignore_result or task.ignore_result)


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


def escaped_the_tracer(app: Any, info: Any, return_ok: bool = False, **_: Any) -> bool:
    """Say, given the arguments of ``Request.on_failure``, whether the tracer itself raised.

    Only the fast tracer lets the pool see that. An embedded worker's returns the error.
    """
    return not return_ok or (info.internal and not app.use_fast_trace_task)


def raise_soft_limit_in(error: Exception) -> None:
    """Let a soft time limit through a handler, for it comes only once. kombu's codecs wrap it."""
    for cause in (error, error.__context__):
        if isinstance(cause, SoftTimeLimitExceeded):
            raise cause from None


def is_outage(backend: Any, error: object, traceback: TracebackType | None) -> bool:
    """Say whether the backend refused even the failure, which is the last thing Celery tries.

    Backends' errors have no base class in common, so this goes by where one was raised.
    """
    functions = _functions_in(traceback)
    if "mark_as_failure" not in functions or came_from_errback(traceback):
        return False
    if came_from_chord(traceback):  # which handles users' signatures too, so the class matters
        own = (*connection_errors(backend), *getattr(backend, "channel_errors", ()))
        return isinstance(error, (BackendStoreError, *own))
    its_own_fault = isinstance(error, EncodeError) or met_garbled_state(traceback)
    return "store_result" in functions and not its_own_fault


def connection_errors(backend: Any) -> tuple[type[Exception], ...]:
    """From kombu 5.7 Redis's include ``KeyError``, which is also what a broken signature raises."""
    return tuple(kind for kind in getattr(backend, "connection_errors", ()) if kind is not KeyError)


def came_from_chord(traceback: TracebackType | None) -> bool:
    """Celery counts a chord's member after it stores the state, which it skips over a success."""
    return "on_chord_part_return" in _functions_in(traceback)


def came_from_errback(traceback: TracebackType | None) -> bool:
    """Celery calls most errbacks as it stores the failure, and before 5.7 lets their errors out."""
    return ("_call_task_errbacks", "__call__") in pairwise(_functions_in(traceback))


def met_garbled_state(traceback: TracebackType | None) -> bool:
    """A key-value backend reads the old state first, and a body can store one that it cannot."""
    return "decode_result" in _functions_in(traceback)


def _functions_in(traceback: TracebackType | None) -> list[str]:
    return [frame.f_code.co_name for frame, _ in walk_tb(traceback)]


def had_retried(traceback: str) -> bool:
    """Say whether Celery had sent a request's retry when it failed to store the state.

    It publishes first. Only a traceback's text has the errors that led up to the last.
    """
    frame = r'celery[/\\](?:app|backends|worker)[/\\]\w+\.py", line \d+, in (\w+)'
    return not {"handle_retry", "_retry_worker_lost"}.isdisjoint(re.findall(frame, traceback))


def eager_result(task: Any, id: str, value: Any, state: str, traceback: str | None) -> Any:
    named = {"name": task.name} if VERSION >= (5, 3) else {}
    return EagerResult(id, value, state, traceback=traceback, **named)
