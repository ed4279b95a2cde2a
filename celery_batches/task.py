"""The ``Batches`` task class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NoReturn

from celery import Task
from celery.app.task import Context
from celery.exceptions import ImproperlyConfigured, Retry

from .compat.tasks import wants_pydantic
from .mixins import Duration, LeaseMixin, RescheduleMixin
from .options import app_default
from .publishing import in_bulk
from .request import Outcome, Status
from .run import aio, eager
from .worker.bootstep import runtime_of


class Batches(RescheduleMixin, LeaseMixin, Task):  # type: ignore[misc]
    """A task whose calls the worker collects, and runs as one list of ``SimpleRequest``."""

    abstract = True

    #: A call's arguments are not those of the body, so Celery must not check them against it.
    typing = False

    flush_every: int = app_default()
    flush_interval: Duration = app_default()
    flush_key: Callable[..., Hashable] | None = app_default()
    flush_weight: float | None = app_default()
    weigh: Callable[..., float] | None = app_default()
    coalesce: Callable[..., Hashable] | None = app_default()
    debounce: Duration | None = app_default()
    max_batches: int | None = app_default()
    max_batches_per_key: int | None = app_default()
    max_crashes: int | None = app_default()
    isolate_failures: bool = app_default()

    # Celery's autoretry wrapper, which has one retry count for a run, skips a task that has this.
    # ``run.record.outcome_of`` applies the same options to each request.
    _orig_run = None

    #: The worker's way into the pool, once there is a worker.
    _submit: Callable[[Collection[Any]], Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if wants_pydantic(cls):
            raise ImproperlyConfigured(
                f"Task {cls.name or cls.__name__!r}: pydantic=True cannot be used with Batches, "
                "whose body takes requests. Validate each request's arguments in the body, "
                "and call request.fail() for the bad ones."
            )

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A batch task must define run(requests)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if inspect.iscoroutine(result) and self.request.get("batch") is not None:
            return aio.run(result)
        return result

    def Strategy(self, task: Batches, app: Any, consumer: Any) -> Callable[..., None]:
        """Return the worker's handler for this task's messages."""
        own_flush = getattr(self.flush, "__func__", None) is not Batches.flush
        handler, self._submit = runtime_of(consumer).add_batch_task(task, own_flush)
        return handler

    def flush(self, requests: Collection[Any]) -> Any:
        """Give a batch of ``celery.worker.request.Request`` to the pool.

        An override runs in the main process. It must pass each request on to this method, or
        call its ``acknowledge()`` or ``reject()``; until then the worker keeps the message.
        """
        if self._submit is None:
            raise RuntimeError(f"{self.name}.flush() needs a running worker")
        return self._submit(requests)

    def apply(
        self,
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """Run a batch of one here and now. With no outcome, its result is the body's."""
        names = ("link", "link_error", "task_id", "retries", "throw", "logfile", "loglevel")
        options.update(zip((*names, "headers"), more, strict=False))
        return eager.apply(self.app.tasks[self.name], args or (), kwargs or {}, options)

    def retry(
        self,
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: Any = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Any:
        """Retry each request of the running batch that has no outcome, by its own count."""
        options.update(
            args=args, kwargs=kwargs, eta=eta, countdown=countdown, max_retries=max_retries
        )
        requests = self.request.get("batch")
        if requests is None:
            return super().retry(exc=exc, throw=throw, **options)
        for request in requests:
            if request._outcome is None:
                request._decide(Outcome(Status.RETRIED, exc, options=options))
        retry = Retry(exc=exc, when=eta or countdown)
        if throw:
            raise retry
        return retry

    def replace(self, sig: Any) -> NoReturn:
        raise NotImplementedError("A batch cannot be replaced: each request has its own canvas")

    def update_state(
        self, task_id: str | None = None, state: str | None = None, meta: Any = None, **kwargs: Any
    ) -> None:
        """Store a state for one request by its id, or else for the batch."""
        requests = self.request.get("batch")
        if requests is None:
            super().update_state(task_id, state, meta, **kwargs)
            return
        task_id = task_id or self.request.id
        # The batch's own arguments are requests, which no backend can store.
        batch = Context(vars(self.request), args=(), batch=None)
        request = next((request for request in requests if request.id == task_id), batch)
        self.backend.store_result(task_id, meta, state, request=request, **kwargs)

    def delay_many(self, calls: Iterable[Sequence[Any]]) -> list[Any]:
        """Do ``delay(*args)`` for each tuple of arguments, through one producer.

        Returns the results. If this raises, the calls before the bad one have been sent, unless
        the broker was the cause.
        """
        results = []
        with in_bulk(self.app) as options:
            for args in calls:
                if not isinstance(args, (tuple, list)):
                    raise TypeError(f"delay_many takes tuples of arguments, not {type(args)}")
                results.append(self.apply_async(args, **options))
        return results

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call ``delay`` when Django's current transaction commits."""
        _on_commit(functools.partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call ``apply_async`` when Django's current transaction commits."""
        _on_commit(functools.partial(self.apply_async, *args, **kwargs))


def _on_commit(send: Callable[[], Any]) -> None:
    from django.db import transaction

    transaction.on_commit(send)
