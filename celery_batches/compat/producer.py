"""What Celery and kombu do on the way from ``apply_async`` to the broker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import celery
from celery import signals
from celery.app.routes import MapRoute
from celery.backends.base import BaseKeyValueStoreBackend

from . import hooks
from .types import App, Backend, Producer, Task

#: The options that apply alike to every call.
_SHARED = {
    *("queue", "exchange", "routing_key", "priority", "countdown", "eta", "expires", "headers"),
    *("serializer", "compression", "ignore_result", "time_limit", "soft_time_limit", "shadow"),
    *("link", "link_error", "retry", "retry_policy", "delivery_mode", "MessageGroupId"),
    *("mandatory", "timeout", "confirm_timeout"),
}
#: The headers in which one call's message differs from the next.
OWN_HEADERS = "id", "root_id", "argsrepr", "kwargsrepr"


class Route(NamedTuple):
    """Where a message goes and how, which many messages have in common."""

    exchange: str
    routing_key: str
    priority: int | None
    content_type: str
    content_encoding: str
    #: The queues and exchanges that must exist.
    declare: Sequence[Any] = ()
    #: Whichever of ``mandatory`` and ``immediate`` is set.
    flags: Sequence[str] = ()
    retry_policy: dict[str, Any] | None = None
    timeout: float | None = None


@dataclass(slots=True, eq=False)
class Outgoing:
    """A message that kombu has prepared, and that has yet to be sent."""

    body: Any
    headers: dict[str, Any]
    properties: dict[str, Any]
    route: Route
    #: The message from which it differs only in its id and arguments.
    like: "Outgoing | None" = None
    #: What the body was made from.
    payload: Any = None
    serializer: str | None = None
    #: It has been written, and the broker has not answered.
    uncertain: bool = False


@contextlib.contextmanager
def collect(
    producer: Producer, on_message: Callable[[Outgoing], None] | None = None
) -> Iterator[list[Outgoing]]:
    """Have a producer list its messages, and not send them."""
    messages: list[Outgoing] = []
    call: dict[str, Any] = {}

    def publish(stock: Any, body: Any, *args: Any, **options: Any) -> None:
        call.clear()
        call.update(options, payload=body)
        stock(body, *args, **options)
        if on_message:  # only now, or kombu would retry it when it fails
            on_message(messages[-1])

    def keep(body: Any, priority: Any, content_type: str, encoding: str, *rest: Any) -> None:
        # Each version of kombu has added arguments after these.
        headers, properties, routing_key, mandatory, immediate, exchange, declare = rest[:7]
        flags = ["mandatory"] * bool(mandatory) + ["immediate"] * bool(immediate)
        policy = (call.get("retry_policy") or {}) if call.get("retry") else None
        how = declare or (), flags, policy, timeout_in(call)
        route = Route(exchange, routing_key, priority, content_type, encoding, *how)
        if hasattr(properties.get("reply_to"), "name"):
            properties["reply_to"] = properties["reply_to"].name
        messages.append(
            Outgoing(
                body, headers, properties, route, None, call["payload"], call.get("serializer")
            )
        )

    hooks.PUBLISH.wrap(producer, publish)
    hooks.SEND.replace(producer, keep)
    try:
        yield messages
    finally:
        hooks.PUBLISH.remove(producer)
        hooks.SEND.remove(producer)


def timeout_in(options: dict[str, Any]) -> float | None:
    """Return how long a call waits for a confirm, as py-amqp reads its options."""
    return options.get("confirm_timeout") or options.get("timeout")


def result_class_like(result: Any) -> Any:
    """Return the class for the results of calls that the backend has not been told of.

    The Redis backend subscribes to each result before its call is sent, and ``then`` relies on
    that. It would cost more than the sending does, so ours look once for what they have missed.
    """
    if not (result.backend.is_async and isinstance(result.backend, BaseKeyValueStoreBackend)):
        return type(result)

    class AsyncResult(type(result)):  # type: ignore[misc]
        def then(self, *args: Any, **kwargs: Any) -> Any:
            promise = super().then(*args, **kwargs)
            self.ready()  # which runs the callbacks, if it finds the result
            return promise

    return AsyncResult


def is_plain_call(task: Task, options: dict[str, Any]) -> bool:
    """Say whether nothing but its id and arguments would tell one call's message from the next."""
    app = task.app
    conf = app.conf
    publish_signals = signals.before_task_publish, signals.after_task_publish, signals.task_sent
    functions = (
        celery.Task.apply_async,
        task.shadow_name,
        task.AsyncResult,
        app.send_task,
        app.amqp.router.route,
        app.amqp.create_task_message,
        app.amqp.send_task_message,
        app.amqp.Producer.publish,
        app.backend.on_task_call,  # see ``result_class_like``
    )
    return (
        options.keys() <= _SHARED
        and not any(name in (options.get("headers") or ()) for name in OWN_HEADERS)
        and all(map(_is_celerys_own, functions))
        and not any(signal.receivers for signal in publish_signals)
        and all(type(route) is MapRoute for route in app.amqp.router.routes)
        and conf.task_protocol == 2
        and not (conf.task_send_sent_event or task.typing)
    )


def _is_celerys_own(function: Any) -> bool:
    """A tracing library's wrapper copies ``__module__``, and its proxy fools ``isinstance``."""
    if type(function) not in (FunctionType, MethodType):
        return False
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith(("celery.", "kombu."))


def repr_options(app: App) -> tuple[int, int, dict[str, int]]:
    """Return the sizes and the depth to which ``argsrepr`` and ``kwargsrepr`` go."""
    levels = app.conf.get("task_repr_maxlevels", "default")  # from 5.7
    depth = {} if levels == "default" else {"maxlevels": levels}
    return app.amqp.argsrepr_maxsize, app.amqp.kwargsrepr_maxsize, depth


@contextlib.contextmanager
def using_backend(app: App, backend: Backend) -> Iterator[None]:
    """Give the app, in every thread, and each of its tasks another result backend."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.APP_BACKEND.replaced(app, backend))
        stack.enter_context(hooks.THREAD_BACKEND.replaced(app, SimpleNamespace(backend=backend)))
        for task in app.tasks.values():
            stack.enter_context(hooks.TASK_BACKEND.replaced(task, backend))
        yield
