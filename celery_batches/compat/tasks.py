"""Requests, the tracer and result backends."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from celery._state import _task_stack
from celery.app import base as celery_base
from celery.app import trace as celery_trace
from celery.exceptions import SoftTimeLimitExceeded
from celery.local import Proxy
from celery.result import EagerResult
from celery.utils.threads import _FastLocalStack, get_ident

from . import VERSION, hooks
from .check import require
from .types import Backend, Task, WorkerRequest

#: All that the Redis backend calls to store a state. Writing in bulk would bypass an override.
REDIS_STORE_METHODS = (
    *("mark_as_done", "mark_as_failure", "store_result", "_store_result", "_get_result_meta"),
    *("_get_task_meta_for", "get", "_set_with_state", "set", "_set"),
)

DJANGO_STORE_METHODS = ("mark_as_done", "mark_as_failure", "store_result", "_store_result")

_actually_ignores = getattr(celery_trace, "get_actual_ignore_result", None)


def payload_of(request: WorkerRequest) -> Any:
    """Return a ``Request``'s args, kwargs and canvas."""
    return request._payload


def acks_on(task: Task, what: str) -> bool:
    """5.7 splits ``acks_on_failure_or_timeout`` into "failure" and "timeout"."""
    return bool(getattr(task, f"acks_on_{what}", task.acks_on_failure_or_timeout))


def ignores_result(task: Task, request: Any) -> bool:
    """In newer versions a message's ``ignore_result=False`` overrides the task's option."""
    if _actually_ignores:
        return bool(_actually_ignores(task, request))
    return bool(request.ignore_result or task.ignore_result)


def success_extras(runtime: float) -> dict[str, Any]:
    """Return what ``task_success`` carries beside the result."""
    return {"runtime": runtime} if VERSION >= (5, 7) else {}


def is_stock(backend: object, module: str, name: str, methods: Iterable[str]) -> bool:
    """Say whether a backend is of this class, and has these methods as that has them."""
    stock = getattr(sys.modules.get(module), name, None)
    # The instance's own ``store_result`` is only our watch on it.
    return stock is not None and all(
        getattr(type(backend), method, None) is getattr(stock, method, False)
        and (method not in vars(backend) or method == hooks.STORE_RESULT.name)
        for method in methods
    )


def rows_for(backend: Any) -> tuple[list[dict[str, Any]], Callable[..., Any]]:
    """Return a list, and django-celery-results' ``_store_result`` made to add its row to that."""
    rows: list[dict[str, Any]] = []
    manager = SimpleNamespace(store_result=lambda using=None, **row: rows.append(row))
    twin = object.__new__(type(backend))
    vars(twin).update(vars(backend), TaskModel=SimpleNamespace(_default_manager=manager))
    return rows, twin._store_result


def meta_builder(backend: Backend) -> Callable[..., dict[str, Any]]:
    """Return a function from request, state, value, traceback and children to what is stored."""
    extended = backend.app.conf.result_extended
    shared: dict[Any, dict[str, Any]] = {}

    def meta_of(
        request: Any, state: str, value: Any, traceback: str | None, children: Any
    ) -> dict[str, Any]:
        # Unless results are extended, this is all that Celery takes from the request.
        kind = state, traceback, request if extended else (request.group, request.parent_id)
        if kind not in shared:
            shared[kind] = backend._get_result_meta(None, state, traceback, request)
        result = backend.encode_result(value, state)
        trail = [child.as_tuple() for child in children]
        return {**shared[kind], "result": result, "children": trail, "task_id": request.id}

    return meta_of


def unproxied(task: Task) -> Any:
    """Return the task behind what a task decorator returns."""
    return task._get_current_object() if isinstance(task, Proxy) else task


def wants_pydantic(task_class: Any) -> bool:
    """From 5.5 the decorator swallows the option, and only its wrapper shows that it was given."""
    wrapped = getattr(task_class.run, "__globals__", None) is vars(celery_base)
    return bool(wrapped or getattr(task_class, "pydantic", False))


@contextlib.contextmanager
def as_current_task(task: Task, context: object) -> Iterator[None]:
    """Set ``current_task`` and ``task.request``, as Celery's tracer does around a run."""
    _task_stack.push(task)
    task.request_stack.push(context)
    try:
        yield
    finally:
        task.request_stack.pop()
        _task_stack.pop()


#: The stacks that an async body has been lent. Each thread that it uses pushes on its own copy.
_lent: ContextVar[dict[object, dict[object, list[Any]]]] = ContextVar("celery_batches_stacks")


class _Lendable:
    """Where one of Celery's stacks is kept: by thread, unless the context has been lent one."""

    def __init__(self, local: Any) -> None:
        self._local = local
        self.__release_local__ = local.__release_local__

    @property
    def stack(self) -> Any:
        copies = _lent.get({}).get(self)
        return self._local.stack if copies is None else copies[get_ident()]

    @stack.setter
    def stack(self, value: list[Any]) -> None:
        self._local.stack = value


class _LendableFastStack(_FastLocalStack):  # type: ignore[misc]
    """The same with ``USE_FAST_LOCALS``, where each thread has a list and two of its methods."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("stack", "push", "pop") and (copies := _lent.get({}).get(self)) is not None:
            stack = copies[get_ident()]
            return {"stack": stack, "push": stack.append, "pop": stack.pop}[name]
        return super().__getattribute__(name)


@contextlib.contextmanager
def lending_current_task() -> Iterator[None]:
    """Have ``current_task`` and its ``request`` go wherever the context goes, for this long."""
    lent: dict[object, dict[object, list[Any]]] = {}
    for stack in _task_stack, *(task.request_stack for task in _task_stack.stack):
        if isinstance(stack, _FastLocalStack):
            local = stack
            hooks.STACK_CLASS.replace(stack, _LendableFastStack)
        else:
            require(stack, "_local")
            # With ``setdefault``, two threads that come at once agree on one.
            local = vars(stack).setdefault("batches_local", _Lendable(stack._local))
            hooks.STACK_LOCAL.replace(stack, local)
        if stack.stack:
            lent[local] = defaultdict(stack.stack.copy().copy)
    token = _lent.set(lent)
    try:
        yield
    finally:
        lent.clear()
        _lent.reset(token)


def close_django_connections() -> None:
    """Celery does that around a task, but never in the main process, where they go stale."""
    if database := sys.modules.get("django.db"):
        with contextlib.suppress(Exception):  # Django may be imported and not set up
            database.connections.close_all()


def raise_soft_limit_in(error: Exception) -> None:
    """Let a soft time limit through a handler, for it comes only once. kombu's codecs wrap it."""
    for cause in (error, error.__context__):
        if isinstance(cause, SoftTimeLimitExceeded):
            raise cause from None


def connection_errors(backend: Backend) -> tuple[type[Exception], ...]:
    """From kombu 5.7 Redis's include ``KeyError``, which is also what a broken signature raises."""
    return tuple(kind for kind in getattr(backend, "connection_errors", ()) if kind is not KeyError)


def eager_result(task: Task, id: str, value: Any, state: str, traceback: str | None) -> Any:
    named = {"name": task.name} if VERSION >= (5, 3) else {}
    return EagerResult(id, value, state, traceback=traceback, **named)


def keeps_its_lock(task_class: type) -> str | None:
    """Name the package whose lock this batch task would never release, if any.

    Both release it in a hook, by the run's arguments, and a batch has none of a call's.
    """
    for package, hook in ("celery_singleton", "on_success"), ("celery_once", "after_return"):
        if getattr(task_class, hook).__module__.startswith(f"{package}."):
            return package.replace("_", "-")
    return None
