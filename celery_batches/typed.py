"""``batch_task``: typed options, and one typed, validated argument."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypedDict, TypeVar, overload

from celery import shared_task
from kombu.exceptions import EncodeError

from .client import payloads
from .mixins import Duration
from .request import SimpleRequest
from .task import Batches

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class BatchTask(Batches, Generic[T]):
    """What :func:`batch_task` returns: a :class:`Batches` whose calls each have one ``T``."""

    abstract = True
    has_payload = True

    @cached_property
    def payload_adapter(self) -> Any:
        return payloads.adapter_for(self.run, self.name)

    def delay(self, payload: T, /) -> Any:
        return self.apply_async((payload,))

    async def call(self, payload: T, /, *, timeout: float | None = None) -> Any:  # type: ignore[override]
        return await super().call(payload, timeout=timeout)

    async def send(self, payload: T, /) -> Any:
        return await super().send(payload)

    def apply_async(self, args: Any = None, *more: Any, **options: Any) -> Any:
        return super().apply_async(self._dumped(args), *more, **options)

    def apply(self, args: Any = None, *more: Any, **options: Any) -> Any:
        return super().apply(self._dumped(args), *more, **options)

    def signature(self, args: Any = None, *more: Any, **options: Any) -> Any:
        return super().signature(self._dumped(args), *more, **options)

    if TYPE_CHECKING:

        def delay_on_commit(self, payload: T, /) -> None: ...

        def delay_many(self, calls: Iterable[tuple[T]]) -> list[Any]: ...  # type: ignore[override]

    def _dumped(self, args: Any) -> Any:
        if not isinstance(args, (tuple, list)) or len(args) != 1:
            return args
        try:
            return (payloads.dump(self.payload_adapter, args[0]),)
        except EncodeError:
            # A retry sends on what came. Whoever sent that, it is too late to refuse it.
            running = self.request_stack.top
            if running and running.args and running.args[0] is args[0]:
                return args
            raise


class TaskOptions(TypedDict, total=False):
    """The keywords of :func:`batch_task`, so that a type checker catches a misspelt one."""

    flush_every: int
    flush_interval: Duration
    flush_key: Callable[[SimpleRequest[Any]], Hashable] | None
    flush_weight: float | None
    flush_weight_padded: bool
    weigh: Callable[[SimpleRequest[Any]], float] | None
    coalesce: Callable[[SimpleRequest[Any]], Hashable] | None
    debounce: Duration | None
    max_batches: int | None
    max_batches_per_key: int | None
    partitions: int | None
    key_rate_limit: str | float | None
    park_after: Duration | None
    max_crashes: int | None
    max_outage: Duration | None
    isolate_failures: bool
    dead_letter_queue: str | None
    dead_letter_ttl: Duration | None
    flush_on_shutdown: bool
    lifespan: Callable[..., AbstractAsyncContextManager[Any]] | None
    reschedule_on_shutdown: bool
    shutdown_grace: Duration
    lease: Duration | None
    lease_max: Duration | None

    # Celery's own.
    name: str
    base: type[Batches]
    bind: bool
    shared: bool
    lazy: bool
    queue: str
    exchange: str
    routing_key: str
    priority: int
    expires: float
    serializer: str
    compression: str
    backend: Any
    Request: Any
    acks_late: bool
    acks_on_failure_or_timeout: bool
    acks_on_failure: bool
    acks_on_timeout: bool
    reject_on_worker_lost: bool
    retry_on_worker_lost: bool
    autoretry_for: Sequence[type[BaseException]]
    dont_autoretry_for: Sequence[type[BaseException]]
    throws: Sequence[type[BaseException]]
    retry_kwargs: Mapping[str, Any]
    retry_backoff: bool | float
    retry_backoff_max: int
    retry_jitter: bool
    max_retries: int | None
    default_retry_delay: float
    rate_limit: str | float | None
    time_limit: float | None
    soft_time_limit: float | None
    ignore_result: bool
    store_errors_even_if_ignored: bool
    store_eager_result: bool
    track_started: bool
    send_events: bool
    trail: bool
    resultrepr_maxsize: int


class Decorator(Protocol):
    """Takes a body, which with ``bind=True`` has the task as its first argument."""

    @overload
    def __call__(self, body: Callable[[list[SimpleRequest[T]]], Any], /) -> BatchTask[T]: ...

    @overload
    def __call__(self, body: Callable[[Any, list[SimpleRequest[T]]], Any], /) -> BatchTask[T]: ...


@overload
def batch_task(body: Callable[[list[SimpleRequest[T]]], Any], /) -> BatchTask[T]: ...


@overload
def batch_task(*, app: Any = None, **options: Unpack[TaskOptions]) -> Decorator: ...


def batch_task(body: Any = None, /, *, app: Any = None, **options: Any) -> Any:
    """Define a batch task whose calls have one argument, the *payload*.

    It works like ``shared_task``, or like ``app.task`` if given an ``app``. The payload is
    validated as the ``T`` of the body's annotation ``list[SimpleRequest[T]]``.
    """
    base = options.get("base", BatchTask)
    if not issubclass(base, BatchTask):  # the user's own base class gains the payload
        base = BatchTask if base is Batches else type(base.__name__, (BatchTask, base), {})
    decorate = (app.task if app else shared_task)(**{**options, "base": base})
    return decorate(body) if body else decorate
