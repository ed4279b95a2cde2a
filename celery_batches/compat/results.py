"""What a caller that awaits results needs of Celery's result backends."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from celery import states
from celery.backends.base import BaseKeyValueStoreBackend
from celery.result import AsyncResult

from . import hooks


def own_backend(task: Any) -> Any:
    """Return what is equal for tasks with one backend. Asking for the app's would make one."""
    # ``@app.task(backend=...)`` and a class attribute hide Celery's property.
    return task._backend or vars(task).get("backend") or type(task).backend


@contextlib.contextmanager
def not_subscribing(backend: Any) -> Iterator[None]:
    """Keep Celery from subscribing to this thread's results, which nothing would read."""
    thread = threading.current_thread()
    stock = backend.on_task_call

    def on_task_call(*args: Any) -> None:
        # With ``result_backend_thread_safe`` other threads have the same backend.
        if not backend.is_async or threading.current_thread() is not thread:
            stock(*args)

    with hooks.ON_TASK_CALL.replaced(backend, on_task_call):
        yield


class SentResult(AsyncResult):  # type: ignore[misc]
    """A result that is made on one thread for another, and has the backend of its first user."""

    def __init__(self, task: Any, id: str) -> None:
        super().__init__(id, backend=task.backend, app=task.app)
        del self.backend
        self._task = task
        self.ignored = task.ignore_result

    @functools.cached_property
    def backend(self) -> Any:
        return self._task.backend

    def then(self, *args: Any, **kwargs: Any) -> Any:
        promise = super().then(*args, **kwargs)
        self.ready()  # which runs the callbacks, if the result came before the subscription
        return promise

    def __reduce__(self) -> Any:
        return AsyncResult, self.__reduce_args__()

    def __copy__(self) -> "SentResult":
        return SentResult(self._task, self.id)

    def __del__(self) -> None:
        # Celery writes to Redis here, and this may be the thread of an event loop.
        if "backend" in vars(self):
            super().__del__()


def redis_client(backend: Any, timeout: float) -> Any:
    """Return a client like the backend's own, whose waits are short."""
    return backend._create_client(**{**backend.connparams, "socket_timeout": timeout})


def worth_reading(backend: Any, ids: list[str]) -> list[str]:
    """Leave out the ids that have no result, if the backend can tell that in one query."""
    if model := getattr(backend, "TaskModel", None):  # django-celery-results
        rows = model._default_manager.filter(task_id__in=ids, status__in=states.READY_STATES)
        return list(rows.values_list("task_id", flat=True))
    if table := getattr(backend, "task_cls", None):  # SQLAlchemy
        with contextlib.closing(backend.ResultSession()) as session:
            ready = table.task_id.in_(ids), table.status.in_(states.READY_STATES)
            return [id for (id,) in session.query(table.task_id).filter(*ready)]
    if isinstance(backend, BaseKeyValueStoreBackend):
        keys = [backend.get_key_for_task(id) for id in ids]
        with contextlib.suppress(NotImplementedError):
            values = backend.mget(keys)
            if hasattr(values, "items"):  # Memcached gives only those that it has
                return [backend._strip_prefix(key) for key in values]
            return [id for id, value in zip(ids, values, strict=True) if value]
    return ids
