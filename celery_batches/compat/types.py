"""What we use of Celery's and kombu's objects, which have no types of their own.

A private name that is listed here is still for ``compat`` and ``brokers`` alone. What only one
transport, pool or result backend has is left out, and so the code for that one takes ``Any``.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import Any, Protocol

from ..core.registry import Delivery

#: Headers, properties, options or an event's fields.
Fields = dict[str, Any]
Errors = tuple[type[Exception], ...]


class Message(Protocol):
    """``kombu.Message``."""

    body: bytes
    headers: Fields
    properties: Fields
    delivery_info: Fields
    delivery_tag: int | str
    content_type: str
    content_encoding: str
    channel: "Channel"
    errors: list[object] | None
    #: Ours: the number of its delivery in the registry.
    batches_serial: int

    @property
    def acknowledged(self) -> bool: ...
    @property
    def payload(self) -> Any: ...
    def decode(self) -> Any: ...
    def ack(self) -> None: ...


class Channel(Protocol):
    """What the channels of all kombu's transports have in common."""

    def prepare_message(self, body: object, *details: object) -> object: ...
    def basic_publish(
        self, message: object, /, exchange: str, routing_key: str, **options: object
    ) -> object: ...
    def close(self) -> None: ...


class AmqpChannel(Channel, Protocol):
    """``amqp.Channel``."""

    channel_id: int
    events: Mapping[str, set[Callable[..., object]]]

    def confirm_select(self) -> None: ...


class VirtualChannel(Channel, Protocol):
    """The channel of one of kombu's virtual transports."""

    body_encoding: str

    def encode_body(self, body: object, encoding: str) -> tuple[str, str]: ...


class TransportClass(Protocol):
    driver_type: str


class Connection(Protocol):
    """``kombu.Connection``."""

    heartbeat: float
    connected: bool
    transport_options: Fields
    transport: Any
    #: The transport's own connection. Reading the first opens it if need be.
    connection: Any
    _connection: Any

    def get_transport_cls(self) -> TransportClass: ...
    def clone(self, **options: object) -> "Connection": ...
    def ensure(
        self, owner: object, call: Callable[..., object], /, **policy: object
    ) -> Callable[..., object]: ...
    def collect(self) -> None: ...
    def close(self) -> None: ...


class Producer(Protocol):
    """``kombu.Producer``."""

    connection: Connection
    channel: Any

    def maybe_declare(self, entity: object) -> object: ...
    def revive(self, channel: object) -> None: ...


class Queue(Protocol):
    """``kombu.Queue``."""

    name: str
    no_ack: bool
    auto_delete: bool
    queue_arguments: Fields | None


class TimerEntry(Protocol):
    def cancel(self) -> None: ...


class Timer(Protocol):
    """``kombu.asynchronous.timer.Timer``."""

    _queue: list[Any]

    @property
    def schedule(self) -> "Timer": ...
    @property
    def queue(self) -> Iterable[Any]: ...


class Hub(Protocol):
    """kombu's event loop."""

    timer: Timer
    readers: Mapping[int, object]
    on_tick: set[Callable[[], object]]

    def add_reader(
        self, source: object, callback: Callable[..., object], /, *args: object
    ) -> None: ...
    def remove(self, source: object, /) -> None: ...
    def call_later(self, delay: float, callback: Callable[[], object]) -> TimerEntry: ...
    def create_loop(self) -> Any: ...
    def reset(self) -> None: ...


class Backend(Protocol):
    """A result backend."""

    app: "App"
    persistent: bool
    is_async: bool
    #: Ours: its stores are being watched.
    batches_watched: bool

    def store_result(
        self, task_id: str, result: object, state: str, **options: object
    ) -> object: ...
    def mark_as_done(
        self, task_id: str, result: object, request: object = ..., store_result: bool = ...
    ) -> None: ...
    def mark_as_failure(
        self,
        task_id: str,
        exc: BaseException,
        traceback: str | None = ...,
        request: object = ...,
        store_result: bool = ...,
        call_errbacks: bool = ...,
    ) -> None: ...
    def mark_as_retry(
        self, task_id: str, exc: BaseException, traceback: str | None = ..., request: object = ...
    ) -> object: ...
    def mark_as_revoked(
        self, task_id: str, reason: str = ..., request: object = ..., store_result: bool = ...
    ) -> None: ...
    def get_task_meta(self, task_id: str, cache: bool = ...) -> Fields: ...
    def forget(self, task_id: str) -> None: ...
    def prepare_expires(self, value: None) -> float | None: ...
    def prepare_value(self, result: object) -> object: ...
    def encode_result(self, result: object, state: str) -> object: ...
    def encode(self, data: object) -> bytes | str: ...
    def decode(self, payload: bytes | str) -> Fields: ...
    def on_task_call(self, producer: Producer, task_id: str) -> object: ...
    def process_cleanup(self) -> None: ...
    def _get_result_meta(
        self, result: object, state: str, traceback: str | None, request: object
    ) -> Fields: ...


class Configuration(Protocol):
    """``app.conf``."""

    accept_content: Collection[str]
    broker_transport_options: Fields
    result_extended: bool
    task_default_queue: str
    task_eager_propagates: bool
    task_inherit_parent_priority: bool
    task_protocol: int
    task_send_sent_event: bool
    timezone: str | None
    worker_cancel_long_running_tasks_on_connection_loss: bool
    worker_deduplicate_successful_tasks: bool
    #: From 5.5.
    worker_soft_shutdown_timeout: float

    def get(self, name: str, default: object = ...) -> Any: ...
    def __setitem__(self, name: str, value: object) -> None: ...


class Loader(Protocol):
    def on_task_init(self, task_id: str, task: "Task") -> None: ...
    def on_process_cleanup(self) -> None: ...


class App(Protocol):
    """``celery.Celery``."""

    producer_pool: object
    conf: Configuration
    namespace: str | None
    timezone: tzinfo
    tasks: Mapping[str, "Task"]
    steps: Mapping[str, set[type]]
    backend: Backend
    loader: Loader
    current_task: "Task | None"
    amqp: Any
    pool: Any
    send_task: Callable[..., object]
    _local: threading.local

    def now(self) -> datetime: ...
    def set_current(self) -> None: ...
    def uses_utc_timezone(self) -> bool: ...
    def connection_for_read(self, **options: object) -> Connection: ...
    def connection_for_write(self, **options: object) -> Connection: ...


class RequestStack(Protocol):
    def push(self, context: object, /) -> None: ...
    def pop(self) -> object: ...


class Task(Protocol):
    """``celery.Task``, with what our task classes add to it."""

    name: str
    app: App
    backend: Backend
    request_stack: RequestStack
    #: The context of the current run, which has an attribute for each header.
    request: Any
    Request: type | str
    #: Only if it was given as an option.
    queue: str
    acks_late: bool
    acks_on_failure_or_timeout: bool
    reject_on_worker_lost: bool | None
    ignore_result: bool
    store_eager_result: bool
    store_errors_even_if_ignored: bool
    track_started: bool
    send_events: bool
    typing: bool
    max_retries: int | None
    default_retry_delay: float
    resultrepr_maxsize: int
    throws: Errors
    lifespan: Callable[..., object] | None
    run: Callable[..., object]
    shadow_name: Callable[..., str | None]
    AsyncResult: Callable[[str], object]
    has_payload: bool
    coalesce: object
    on_request_failure: Callable[..., None]

    @property
    def payload_adapter(self) -> object: ...
    def flush(self, requests: Collection["WorkerRequest"]) -> object: ...
    def __call__(self, *args: object) -> object: ...
    def before_start(self, task_id: str, args: object, kwargs: Fields, /) -> None: ...
    def on_success(self, retval: object, task_id: str, args: object, kwargs: Fields, /) -> None: ...
    def on_retry(
        self, exc: object, task_id: str, args: object, kwargs: Fields, einfo: object, /
    ) -> None: ...
    def on_failure(
        self, exc: object, task_id: str, args: object, kwargs: Fields, einfo: object, /
    ) -> None: ...
    def after_return(
        self,
        status: str,
        retval: object,
        task_id: str,
        args: object,
        kwargs: Fields,
        einfo: object,
        /,
    ) -> None: ...


class TaskPool(Protocol):
    """``celery.concurrency.base.BasePool``."""

    is_green: bool
    uses_semaphore: bool
    num_processes: int
    options: Fields
    #: billiard's, gevent's or eventlet's own.
    _pool: Any

    def apply_async(self, target: Callable[..., object], **options: object) -> object: ...
    def terminate_job(self, pid: int, signal: int = ...) -> object: ...
    def maintain_pool(self) -> None: ...


class WorkerRequest(Protocol):
    """``celery.worker.request.Request``."""

    id: str
    name: str
    task: Task
    message: Message
    eta: datetime | None
    acknowledged: bool
    delivery_info: Fields
    request_dict: Fields
    _payload: tuple[Any, Fields, Fields | None]
    #: Ours.
    batches_delivery: Delivery

    def info(self, safe: bool = ...) -> Fields: ...
    def revoked(self) -> bool: ...
    def execute_using_pool(self, pool: TaskPool) -> object: ...
    def acknowledge(self) -> None: ...
    def reject(self, requeue: bool = ...) -> None: ...


class Clock(Protocol):
    def forward(self) -> int: ...


class EventSender(Protocol):
    """``celery.events.dispatcher.EventDispatcher``."""

    enabled: bool
    hostname: str
    pid: int
    clock: Clock
    groups: Collection[str]
    buffer_group: Collection[str]
    #: ``None`` once it is closed.
    connection: Connection
    mutex: threading.Lock
    on_send_buffered: Callable[[], None]
    _group_buffer: Mapping[str, list[Fields]]

    def send(self, type: str, **fields: object) -> object: ...
    def flush(self) -> None: ...


class Blueprint(Protocol):
    state: int | None
    started: int


class Controller(Protocol):
    """``celery.worker.WorkController``."""

    blueprint: Blueprint
    max_concurrency: int | None
    autoscaler: Any
    semaphore: Any

    def register_with_event_loop(self, hub: Hub) -> None: ...


class Prefetch(Protocol):
    """``kombu.common.QoS``."""

    value: int
    callback: Callable[..., object]

    def decrement_eventually(self) -> int: ...


class TokenBucket(Protocol):
    def can_consume(self, tokens: int) -> bool: ...
    def expected_time(self, tokens: int) -> float: ...


class Consumer(Protocol):
    """``celery.worker.consumer.Consumer``, as it is once it has connected."""

    app: App
    hostname: str
    controller: Controller
    blueprint: Blueprint
    steps: Sequence[Any]
    pool: TaskPool
    hub: Hub | None
    timer: Timer
    connection: Connection
    connection_errors: Errors
    #: ``None`` while the ``Events`` step is not running.
    event_dispatcher: EventSender
    #: kombu's, whose channel differs with the transport.
    task_consumer: Any
    qos: Prefetch
    initial_prefetch_count: int
    prefetch_multiplier: int
    restart_count: int
    disable_rate_limits: bool
    strategies: Mapping[str, Callable[..., object]]
    task_buckets: Mapping[str, TokenBucket | None]
    on_task_message: Any
    #: From 5.3.
    _maximum_prefetch_restored: bool
    #: Our bootstep, whose class this layer may not know.
    batches_step: Any

    def update_strategies(self) -> None: ...
    def _restore_prefetch_count_after_connection_restart(self, promise: object, /) -> None: ...


class Panel(Protocol):
    """What a remote control command is given."""

    consumer: Consumer
