"""The ``Batches`` task class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn

from celery import Task
from celery.app.task import Context
from celery.exceptions import ImproperlyConfigured, Retry

from .client import calls as awaited
from .client import dead_letters
from .client.dead_letters import DeadLetter, Filter
from .client.publishing import Call, Dumped, confirmed, publish_each, publish_many
from .client.routing import Router
from .compat.tasks import keeps_its_lock, wants_pydantic
from .mixins import Duration, LeaseMixin, RescheduleMixin
from .options import with_options
from .request import Outcome, SimpleRequest, Status
from .run import aio, eager
from .run import lifespan as lifespans
from .worker.bootstep import runtime_of

_OURS = "celery.", "celery_batches."
#: What ``Task.apply`` takes by position after ``kwargs``.
_APPLY_OPTIONS = (
    "link",
    "link_error",
    "task_id",
    "retries",
    "throw",
    "logfile",
    "loglevel",
    "headers",
)


@with_options
class Batches(RescheduleMixin, LeaseMixin, Task):  # type: ignore[misc]
    """A task whose calls the worker collects, and runs as one list of ``SimpleRequest``."""

    abstract = True
    runs_batches = True

    #: A call's arguments are not those of the body, so Celery must not check them against it.
    typing = False

    # These are for type checkers. The options themselves are declared in ``options.py``.
    flush_every: int
    flush_interval: Duration
    flush_key: Callable[..., Hashable] | None
    flush_weight: float | None
    flush_weight_padded: bool
    weigh: Callable[..., float] | None
    coalesce: Callable[..., Hashable] | None
    debounce: Duration | None
    max_batches: int | None
    max_batches_per_key: int | None
    partitions: int | None
    key_rate_limit: str | float | None
    park_after: Duration | None
    acks_late: bool
    max_outage: Duration | None
    max_crashes: int | None
    isolate_failures: bool
    dead_letter_queue: str | None
    dead_letter_ttl: Duration | None
    flush_on_shutdown: bool
    lifespan: Callable[..., AbstractAsyncContextManager[Any]] | None

    # Celery's autoretry wrapper, which has one retry count for a run, skips a task that has this.
    # ``run.outcomes.outcome_of`` applies the same options to each request.
    _orig_run = None

    #: The worker's way into the pool, once there is a worker.
    _submit: Callable[[Collection[Any]], Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # These names are common, and a mixin that has one may come after ``Batches``.
        for name in "call", "send":
            owners = [each for each in cls.__mro__ if name in vars(each)]
            theirs = [each for each in owners if not each.__module__.startswith(_OURS)]
            if theirs and theirs[0] is not owners[0]:
                setattr(cls, name, vars(theirs[0])[name])
        if wants_pydantic(cls):
            raise ImproperlyConfigured(
                f"Task {cls.name or cls.__name__!r}: pydantic=True cannot be used with Batches, "
                "whose body takes requests. Use celery_batches.batch_task, which validates each "
                "payload, or validate in the body and call request.fail() for the bad ones."
            )

    @classmethod
    def bind(cls, app: Any) -> Any:
        if package := keeps_its_lock(cls):
            raise ImproperlyConfigured(
                f"Task {cls.name or cls.__name__!r}: {package} would never release the lock of a "
                "batch task's call, and later calls would be dropped. Use the base class that the "
                'manual gives under "One waiting call at a time".'
            )
        return super().bind(app)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A batch task must define run(requests)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        # A direct call of an async task returns the coroutine, for its caller to await.
        if inspect.iscoroutine(result) and self.request.get("batch") is not None:
            return aio.run(self.app, result, closes_connections=not self.request.is_eager)
        return result

    @property
    def lifespan_state(self) -> Any:
        """What the task's ``lifespan`` has yielded in this process."""
        return lifespans.state_of(self)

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

    def on_request_failure(self, request: SimpleRequest, exc: BaseException) -> None:
        """Called once for each request that has failed for good, whatever the cause.

        It runs in the pool, or in the main process if the run died or never began. An error in it
        is logged and changes nothing.
        """

    def dead_letters(self, **filters: Any) -> Iterator[DeadLetter]:
        """Yield this task's dead letters, and leave them in their queue.

        A letter must pass all :ref:`filters <dead-letter-filters>` that are given: ``error``,
        ``key``, ``id``, ``since``, ``until`` and ``where``.
        """
        return dead_letters.read(self, Filter(**filters))

    def replay_dead_letters(
        self,
        limit: int | None = None,
        *,
        alone: bool = False,
        transform: Callable[[Any], Any] | None = None,
        **filters: Any,
    ) -> int:
        """Send the letters that pass the filters back to their queues, and count them.

        They go in the order of their first failure. Their retry and crash counts begin anew, and
        they no longer expire. With ``alone``, each runs in a batch of its own. ``transform`` is
        given each call's one argument as it was sent, and returns the payload to send instead.
        """
        rewrite = transform and (lambda payload: self._dumped((transform(payload),)))
        return dead_letters.replay(self, Filter(**filters), limit, alone, rewrite)

    def purge_dead_letters(self, limit: int | None = None, **filters: Any) -> int:
        """Delete the letters that pass the filters, oldest first, and count them."""
        return dead_letters.purge(self, Filter(**filters), limit)

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        """Send a call as Celery does, and wait until the broker has :ref:`confirmed <confirms>` it.

        With ``partitions``, it goes to the queue of its key.
        """
        if route := self._route(args, kwargs, options):
            options.update(route)
            self._router.declare_all_once(options)
        with confirmed(self.app, options):
            return super().apply_async(args, kwargs, *more, **options)

    def _route(self, args: Any, kwargs: Any, options: dict[str, Any]) -> dict[str, Any]:
        if not self.partitions or self.app.conf.task_always_eager:
            return {}
        return self._router.options_for(args, kwargs, options)

    @functools.cached_property
    def _router(self) -> Router:
        return Router(self)

    def apply(
        self,
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """Run a batch of one here and now. With no outcome, its result is the body's."""
        options.update(zip(_APPLY_OPTIONS, more, strict=False))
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

    async def call(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        """Send a call as ``delay`` does, and return its result or raise its error.

        It never blocks the event loop. After ``timeout`` seconds it raises the built-in
        ``TimeoutError``, and the request expires if it has not begun. See :doc:`serving`.
        """
        return await awaited.call(self, self._publish_each, args, kwargs, timeout)

    async def send(self, /, *args: Any, **kwargs: Any) -> Any:
        """Do ``delay`` without blocking the event loop, and return the ``AsyncResult``."""
        return await awaited.send(self, self._publish_each, args, kwargs)

    def delay_many(self, calls: Iterable[Sequence[Any]]) -> list[Any]:
        """Do ``delay(*args)`` for each tuple of arguments, and return the results.

        If a call is bad, those before it have been sent. If the broker fails, a
        :class:`PublishError` says which were.
        """
        return self._publish_many(((_arguments(args), {}) for args in calls), {})

    def apply_many(self, calls: Iterable[Any], **options: Any) -> list[Any]:
        """Do :meth:`delay_many` with options, such as ``queue``, ``countdown`` and ``headers``.

        A call is a tuple of arguments, a dict of keywords, or a pair of the two.
        """
        if "task_id" in options:
            raise TypeError("apply_many takes no task_id, for each call needs its own")
        return self._publish_many(map(_args_and_kwargs, calls), options)

    def delay_many_on_commit(self, calls: Iterable[Sequence[Any]]) -> None:
        """Call ``delay_many`` when Django's current transaction commits."""
        _on_commit(functools.partial(self.delay_many, list(calls)))

    def apply_many_on_commit(self, calls: Iterable[Any], **options: Any) -> None:
        """Call ``apply_many`` when Django's current transaction commits."""
        _on_commit(functools.partial(self.apply_many, list(calls), **options))

    def _publish_many(self, calls: Iterable[tuple[Any, Any]], options: dict[str, Any]) -> list[Any]:
        return publish_many(self, calls, options, self._stock_dumped(), self._route)

    def _publish_each(self, producer: Any, calls: list[Call]) -> list[Any]:
        return publish_each(self, self._stock_dumped(), self._route, producer, calls)

    def _stock_dumped(self) -> Dumped | None:
        # A bulk send goes past ``apply_async``, which it may do only if nobody has overridden that.
        owners = [each for each in (self, *type(self).__mro__) if "apply_async" in vars(each)]
        stock = all(each is not self and each.__module__.startswith(_OURS) for each in owners)
        return self._dumped if stock else None

    def _dumped(self, args: Any) -> Any:
        """Return a call's arguments as they are sent."""
        return args

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call ``delay`` when Django's current transaction commits."""
        _on_commit(functools.partial(self.delay, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """Call ``apply_async`` when Django's current transaction commits."""
        _on_commit(functools.partial(self.apply_async, *args, **kwargs))


def _arguments(args: Any) -> Any:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"delay_many takes tuples of arguments, not {type(args)}")
    return args


def _args_and_kwargs(call: Any) -> tuple[Any, Any]:
    if isinstance(call, Mapping):
        return (), call
    if not isinstance(call, (tuple, list)):
        raise TypeError(f"apply_many takes tuples, dicts or pairs of the two, not {type(call)}")
    pair = len(call) == 2 and isinstance(call[0], (tuple, list)) and isinstance(call[1], Mapping)
    return (call[0], call[1]) if pair else (call, {})


def _on_commit(send: Callable[[], Any]) -> None:
    from django.db import transaction

    transaction.on_commit(send)
