"""The consumer: its signals, its event loop and its reconnects."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from amqp.exceptions import NotFound, ResourceLocked
from billiard.common import REMAP_SIGTERM
from celery import __version__, signals
from celery.backends.base import BaseBackend
from celery.events import Event
from celery.events.dispatcher import EventDispatcher
from celery.platforms import EX_FAILURE, EX_OK
from celery.utils.time import utcoffset
from celery.worker import state
from celery.worker.consumer import Events
from celery.worker.request import Request
from kombu.common import ignore_errors
from kombu.exceptions import OperationalError

from ..core.chunks import CHUNK
from . import NEWEST_TESTED, VERSION, hooks
from .check import require, warn_once
from .types import App, Connection, Consumer, EventSender, Hub, Queue, Task, WorkerRequest

_SIGTERM_IS_COLD = REMAP_SIGTERM == "SIGQUIT"


def stopping() -> bool:
    """Say whether a signal has asked the worker to stop. The flags hold an exit code, maybe 0."""
    return terminating() or (state.should_stop is not None and state.should_stop is not False)


def terminating() -> bool:
    return state.should_terminate is not None and state.should_terminate is not False


def wrap_cold_signals(wrapper: Callable[..., None]) -> None:
    """Have ``wrapper(handler, number, frame)`` called for each signal that is now a cold one.

    Call it again once a shutdown has begun, for the first Ctrl+C makes the second a cold one.
    """
    _wrap_signal("SIGQUIT", wrapper)
    if _SIGTERM_IS_COLD:
        _wrap_signal("SIGTERM", wrapper)
    if state.should_stop == EX_FAILURE:  # the exit code that Ctrl+C sets
        _wrap_signal("SIGINT", wrapper)


def _wrap_signal(name: str, wrapper: Callable[..., None]) -> None:
    """Wrap a signal's handler if it is Celery's. An embedded worker has installed none."""
    with contextlib.suppress(KeyError, ValueError):  # Windows, or not the main thread
        number = signal.Signals[name]
        handler = signal.getsignal(number)
        if getattr(handler, "__module__", None) == "celery.apps.worker":
            signal.signal(number, partial(wrapper, handler))


def home_queue(task: Task) -> Queue | None:
    """Return the queue to which a task is sent, unless its router needs a call's arguments."""
    amqp = task.app.amqp
    # Routing adds to the queues, and with the app's own, the worker would consume what it adds.
    router = amqp.Router(amqp.Queues(list(amqp.queues.values()), create_missing=True))
    options = {"queue": task.queue} if getattr(task, "queue", None) else {}
    try:
        queue: Queue = router.route(options, task.name, (), {}, task)["queue"]
    except Exception:
        return None
    return queue


def queues_by_task(app: App) -> dict[str, str]:
    """Return the same for each of the user's tasks."""
    own = {name: task for name, task in app.tasks.items() if not name.startswith("celery.")}
    return {name: queue.name for name, task in own.items() if (queue := home_queue(task))}


def control_nodes(consumer: Consumer) -> list[Any]:
    return [step.box.node for step in consumer.steps if hasattr(step, "box")]


def _keep_sigterm(hostname: str, handler: Callable[..., None], *args: object) -> None:
    """Celery's handler first prints, which raises if it has interrupted a line of the log."""
    try:
        handler(*args)
    except RuntimeError:
        signals.worker_shutting_down.send(hostname, sig="SIGTERM", how="Warm", exitcode=EX_OK)
        state.should_stop = EX_OK


def mend(consumer: Consumer, owe_prefetch: Callable[[], None]) -> None:
    """Work around the faults of Celery's that would end the worker or lose our work."""
    if VERSION > NEWEST_TESTED:
        warn_once(f"celery-batches has not been tested with Celery {__version__}")
    # These are first used long after start-up, when it is too late to find one missing.
    require(consumer, "conninfo._establish_connection")
    require(Request, "_payload")
    require(BaseBackend, "_get_result_meta")

    if VERSION < (5, 3):  # it raises from inside a signal handler unless there is a second thread
        threading.Thread(target=threading.Event().wait, name="batches-idle", daemon=True).start()
    else:
        require(consumer, "_maximum_prefetch_restored")
        hooks.RESTORE_PREFETCH.wrap(consumer, lambda *_: owe_prefetch())
    if VERSION < (5, 5) and not _SIGTERM_IS_COLD:
        _wrap_signal("SIGTERM", partial(_keep_sigterm, consumer.hostname))
    for node in control_nodes(consumer):
        hooks.LISTEN.wrap(node, partial(_listen, consumer))
    for step in consumer.steps:
        if isinstance(step, Events):
            hooks.CLOSE_EVENTS.wrap(step, _close_events)
    if hub := consumer.hub:
        hooks.HUB_RESET.wrap(hub, _reset_unless_exiting)
        if VERSION < (5, 3):
            hooks.HUB_TICK.replace(hub, _SetIteratedByCopy(hub.on_tick))


def _reset_unless_exiting(reset: Callable[[], None]) -> None:
    """A shutdown still needs the event loop, to hear from the jobs that are running."""
    if not isinstance(sys.exc_info()[1], SystemExit):
        reset()


def _listen(consumer: Consumer, listen: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """From 5.7 the old connection locks the queue, and before, its end deletes the new one."""
    while True:
        try:
            return listen(*args, **kwargs)
        except (ResourceLocked, NotFound):
            if consumer.restart_count < 1:  # another worker has the same name
                raise
            state.maybe_shutdown()
            time.sleep(0.5)


def _close_events(close: Callable[[Consumer], object], consumer: Consumer) -> object:
    """Close the connection under the dispatcher's lock, so that no heartbeat is reading it."""
    dispatcher = consumer.event_dispatcher
    if dispatcher and dispatcher.connection:
        refuse_reconnects(dispatcher.connection)
        with dispatcher.mutex:
            ignore_errors(consumer, dispatcher.connection.close)
            hooks.EVENT_CONNECTION.replace(dispatcher, None)
    return close(consumer)


def guard_event_connection(dispatcher: EventSender) -> None:
    """From 5.7 a green pool's loop reads the connection for events for 0.1 s in each round. If it
    takes the confirm that a heartbeat waits for, that keeps the dispatcher's lock for ever."""

    def drain(stock: Callable[..., Any], **_: object) -> None:
        if dispatcher.mutex.acquire(blocking=False):
            try:
                stock(timeout=0.001)
            finally:
                dispatcher.mutex.release()

    if dispatcher and dispatcher.connection:
        hooks.DRAIN_EVENTS.wrap(dispatcher.connection, drain)


def send_events(dispatcher: EventSender, events: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Do ``dispatcher.send`` for each, at a third of the cost, and with more in each message."""
    stock = type(dispatcher).send is EventDispatcher.send
    if not (stock and "task" in dispatcher.buffer_group):
        for kind, fields in events:
            dispatcher.send(kind, **fields)
        return
    waiting = dispatcher._group_buffer["task"]
    clock = dispatcher.clock.forward()
    shared = Event(
        "", hostname=dispatcher.hostname, utcoffset=utcoffset(), pid=dispatcher.pid, clock=clock
    )
    if not waiting:
        dispatcher.on_send_buffered()  # has the event loop flush them
    for kind, fields in events:
        waiting.append({**shared, **fields, "type": kind})
        if len(waiting) >= CHUNK:
            dispatcher.flush()


def refuse_reconnects(connection: Connection) -> None:
    """End the retries on a connection, with an error that kombu does not retry."""

    def refuse() -> None:
        raise OperationalError("The connection is no longer in use")

    hooks.ESTABLISH.replace(connection, refuse)


def pooled_connections(app: App) -> list[Connection]:
    """List those of the app's pool that are in use, as for a reply to a command."""
    return list(app.pool._dirty)


def add_started_step(consumer: Consumer, step: object) -> None:
    """Put a step into a running consumer, before the last, which is its loop."""
    hooks.STEPS.replace(consumer, [*consumer.steps[:-1], step, consumer.steps[-1]])
    consumer.blueprint.started += 1


def restore_prefetch(consumer: Consumer) -> None:
    """Give back a step of what a reconnect cut, as Celery's own acks do from 5.3."""
    if VERSION >= (5, 3) and not consumer._maximum_prefetch_restored:
        type(consumer)._restore_prefetch_count_after_connection_restart(consumer, None)


def cancel_etas(consumer: Consumer, gone: Callable[[WorkerRequest], bool]) -> None:
    """Cancel Celery's timers for these requests, and take back the prefetch it added for them."""
    for waiting in list(consumer.timer.schedule.queue):
        entry = waiting.entry
        request = entry.args[0] if entry.args else None
        if isinstance(request, Request) and not entry.canceled and gone(request):
            entry.cancel()
            hooks.ETA_TIMER.replace(entry, lambda: None)
            entry.args = ()
            state.task_ready(request)
            consumer.qos.decrement_eventually()


def was_reset(hub: Hub) -> bool:
    return not hub.readers


def clear_hub(hub: Hub) -> None:
    """Make the event loop forget all that a lost connection had registered."""
    with contextlib.suppress(Exception):  # it runs the acks that Celery had queued
        type(hub).reset(hub)
    hub.on_tick.clear()


class _SetIteratedByCopy(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())
