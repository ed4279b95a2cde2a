"""Send many calls, each as the message that ``apply_async`` would send.

Celery builds the first message of each chunk. If nothing of the user's could tell the difference,
the others are copies of it with their own id and arguments. If something could, such as a signal's
receiver or a router, Celery builds each. Either way the broker gets a chunk at once. Only where
the user's code would take a call for sent, in an override or ``after_task_publish``, does each
go by itself, and then that code goes on once the broker has confirmed it.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextvars import Context
from typing import Any, NamedTuple

from amqp.exceptions import ChannelError, MessageNacked
from celery import signals, uuid
from celery.utils.saferepr import saferepr
from kombu.compression import compress
from kombu.exceptions import OperationalError
from kombu.serialization import dumps

from ..brokers.sending import Outgoing, giving_up_after, send
from ..compat import confirms, hooks
from ..compat.producer import collect, is_plain_call, repr_options, result_class_like, timeout_in
from ..compat.results import not_subscribing
from ..core.chunks import CHUNK, CHUNK_BYTES

Dumped = Callable[[Any], Any]
Router = Callable[[Any, Any, dict[str, Any]], dict[str, Any]]


class PublishError(OperationalError):  # type: ignore[misc]
    """The broker failed part-way. A call that is in neither of these was not sent."""

    def __init__(self, text: str, sent: Any = None, uncertain: Any = None) -> None:
        super().__init__(text)
        #: The results of the calls that the broker has, by their position among the calls.
        self.sent: dict[int, Any] = sent or {}
        #: The same for those that it may have. A call whose ``apply_async`` raised has ``None``.
        self.uncertain: dict[int, Any] = uncertain or {}


def confirmed(app: Any, options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Have one ``apply_async`` wait for RabbitMQ's confirm, unless the user has chosen."""
    if app.conf.task_always_eager:
        return contextlib.nullcontext()
    seconds = timeout_in(options) or confirms.TIMEOUT

    @contextlib.contextmanager
    def acquire(stock: Callable[[Any], Any], given: Any) -> Iterator[Any]:
        def send_now(message: Outgoing) -> None:
            message.route = message.route._replace(timeout=seconds)
            send(producer, [message])

        connection = given.connection if given else app.pool.connection
        is_unset = "confirm_publish" not in connection.transport_options
        is_collected = given and hooks.SEND.is_set(given)  # by a bulk send, which sees to it
        if is_collected or not (is_unset and connection.transport.driver_type == "amqp"):
            with stock(given) as producer:
                yield producer
            return
        with (
            stock(given) if given else confirms.separate_producer(app, stock) as producer,
            collect(producer, send_now),
            giving_up_after(seconds, producer),
        ):
            yield producer

    return confirms.acquiring_with(app, acquire)


def publish_many(
    task: Any,
    calls: Iterable[tuple[Any, Any]],
    options: dict[str, Any],
    dumped: Dumped | None,
    route: Router,
) -> list[Any]:
    """``dumped`` and ``route`` do to a call's arguments and options all that the task's
    ``apply_async`` does, unless that is not known."""
    app = task.app
    if app.conf.task_always_eager:
        return [task.apply_async(args, kwargs, **options) for args, kwargs in calls]
    given = options.pop("producer", None)
    if connection := options.pop("connection", None):  # Celery would pass our producer over for it
        given = app.amqp.Producer(connection, auto_declare=False)
    with app.producer_or_acquire(given) as producer:
        publisher = _Publisher(task, producer, dumped, route, is_plain_call(task, options))
        try:
            for args, kwargs in calls:
                publisher.add(args, kwargs, options)
                if len(publisher.waiting) >= CHUNK or publisher.size > CHUNK_BYTES:
                    publisher.flush()
        finally:  # the calls before a bad one are sent
            publisher.flush()
    return publisher.results


class Call(NamedTuple):
    """One of several calls that have different callers."""

    id: str
    args: Any
    kwargs: Any
    #: The caller's context variables, in which tracing libraries find the parent span.
    context: Context
    #: Calls can be copies of one message only if they have this same dict.
    options: dict[str, Any]


def publish_each(
    task: Any, dumped: Dumped | None, route: Router, producer: Any, calls: list[Call]
) -> list[Any]:
    """Return each call's result, or its error. A bad call does not stop those after it."""
    outcomes: list[Any] = []
    while rest := calls[len(outcomes) :]:
        outcomes += _publish_until_refused(task, dumped, route, producer, rest)
    return outcomes


def _publish_until_refused(
    task: Any, dumped: Dumped | None, route: Router, producer: Any, calls: list[Call]
) -> list[Any]:
    publisher = _Publisher(task, producer, dumped, route, is_plain_call(task, {}))
    outcomes: list[Any] = []
    #: For each of the publisher's positions, the call's place among ``outcomes``.
    places = []
    tried = 0
    try:
        with not_subscribing(task.app.backend):
            for id, args, kwargs, context, options in calls:
                tried += 1
                try:
                    context.run(publisher.add, args, kwargs, options, id)
                except PublishError:
                    raise
                except Exception as exc:
                    outcomes.append(exc)
                    continue
                places.append(len(outcomes))
                outcomes.append(publisher.results[-1])
                if publisher.size > CHUNK_BYTES:
                    publisher.flush()
        publisher.flush()
    except PublishError as error:
        failure = OperationalError(f"{task.name} may not have been sent: {error.__cause__!r}")
        failure.__cause__ = error.__cause__
        for position, place in enumerate(places):
            outcomes[place] = error.sent.get(position, failure)
        # A broker that has refused one message may take the others. One that is down will not.
        causes = error.__cause__, error.__cause__ and error.__cause__.__cause__
        is_refusal = any(isinstance(each, (ChannelError, MessageNacked)) for each in causes)
        outcomes += [failure] * ((tried if is_refusal else len(calls)) - len(outcomes))
    return outcomes


class _Publisher:
    def __init__(
        self, task: Any, producer: Any, dumped: Dumped | None, route: Router, is_plain: bool
    ) -> None:
        self._singly = dumped is None or bool(signals.after_task_publish.receivers)
        self._task = task
        self._producer = producer
        #: This is ``None`` if no call may be a copy of another.
        self._dumped = dumped if is_plain else None
        self._route = route if task.partitions else None
        self.results: list[Any] = []
        #: The messages that have yet to be sent, each with its call's position.
        self.waiting: list[tuple[int, Outgoing]] = []
        self.size = 0
        #: A message that Celery has built, for each partition and set of options in the chunk.
        self.templates: dict[Hashable, Outgoing] = {}
        self._result_class: Any = None
        self._backend, self._parent = task.backend, task.app.current_worker_task
        args, kwargs, levels = repr_options(task.app)
        self._args_repr = functools.partial(saferepr, maxlen=args, **levels)
        self._kwargs_repr = functools.partial(saferepr, maxlen=kwargs, **levels)

    def add(self, args: Any, kwargs: Any, options: dict[str, Any], task_id: str = "") -> None:
        place = None
        if self._dumped:
            args = self._dumped(args)
            route = self._route(args, kwargs, options) if self._route else {}
            place = id(options), route.get("routing_key"), route.get("MessageGroupId")
            if like := self.templates.get(place):
                self.add_copy(args, kwargs, like, task_id or uuid())
                return
        self._build(args, kwargs, {**options, "task_id": task_id} if task_id else options, place)

    def _build(self, args: Any, kwargs: Any, options: dict[str, Any], place: Hashable) -> None:
        producer = self._producer
        position = len(self.results)
        failed: list[Outgoing] = []

        def send_now(message: Outgoing) -> None:
            failed.append(message)
            send(producer, [message])
            failed.pop()

        try:
            with (
                collect(producer, send_now if self._singly else None) as built,
                giving_up_after(timeout_in(options), producer),
            ):
                result = self._task.apply_async(args, kwargs, producer=producer, **options)
        except Exception as exc:
            if not (failed or isinstance(exc, (OperationalError, MessageNacked))):
                raise
            self.flush()
            self.results.append(None)
            # With no message at all, an override may have used a producer of its own.
            maybe = self._singly and (not built or _may_have_gone(built, failed))
            raise self._error(exc, {position}, {position} if maybe else set()) from exc
        if not self._singly:
            self.waiting += [(position, message) for message in built]
            self.size += sum(len(message.body) for message in built)
            if len(built) == 1:
                self.templates[place] = built[0]
        self.results.append(result)

    def add_copy(self, args: Any, kwargs: Any, like: Outgoing, id: str) -> None:
        first = self.results[-1]
        body = dumps((args, kwargs or {}, like.payload[2]), like.serializer)[2]
        if compression := like.headers.get("compression"):
            body = compress(body, compression)[0]
        headers = {**like.headers, "id": id, "argsrepr": self._args_repr(args or ())}
        headers["kwargsrepr"] = self._kwargs_repr(kwargs) if kwargs else "{}"
        if like.headers["root_id"] == like.headers["id"]:
            headers["root_id"] = id
        properties = {**like.properties, "correlation_id": id}
        message = Outgoing(body, headers, properties, like.route, like)
        self._result_class = self._result_class or result_class_like(first)
        result = self._result_class(id, backend=self._backend, app=first.app)
        result.ignored = first.ignored
        if self._parent:
            self._parent.add_trail(result)
        self.waiting.append((len(self.results), message))
        self.size += len(body)
        self.results.append(result)

    def flush(self) -> None:
        waiting = self.waiting
        self.waiting = []
        self.size = 0
        self.templates = {}
        left = [message for _, message in waiting]
        # For a message that is too large RabbitMQ closes the channel, and confirms no others.
        large = [left.pop()] if left and len(left[-1].body) > CHUNK_BYTES else []
        try:
            for part in filter(None, (left, large)):
                send(self._producer, part)
        except Exception as exc:
            unsent = {*left, *large}
            positions = {n for n, message in waiting if message in unsent}
            maybe = {n for n, message in waiting if _may_have_gone([message], unsent)}
            raise self._error(exc, positions, maybe & positions) from exc

    def _error(self, cause: Exception, unsent: set[int], maybe: set[int]) -> PublishError:
        sent = {n: result for n, result in enumerate(self.results) if n not in unsent}
        text = (
            f"{len(sent)} calls of {self._task.name} were sent, and {len(maybe)} more may have been"
        )
        reason = f"{type(cause).__name__}: {cause}"  # redis-py's repr leaves the message out
        return PublishError(f"{text}: {reason}", sent, {n: self.results[n] for n in sorted(maybe)})


def _may_have_gone(messages: list[Outgoing], unsent: Container[Outgoing]) -> bool:
    """A call can have several messages, such as a ``task-sent`` event, and fail after the first."""
    return any(message.uncertain or message not in unsent for message in messages)
