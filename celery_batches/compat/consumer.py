"""The consumer: its signals, its event loop and its reconnects."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from amqp.exceptions import NotFound, ResourceLocked
from celery.worker import state
from celery.worker.request import Request
from kombu.common import ignore_errors
from kombu.exceptions import OperationalError

from .version import VERSION

HAS_SOFT_SHUTDOWN = VERSION >= (5, 5)


def stopping() -> bool:
    """Say whether a signal has asked the worker to stop. The flags hold an exit code, maybe 0."""
    return terminating() or (state.should_stop is not None and state.should_stop is not False)


def terminating() -> bool:
    return state.should_terminate is not None and state.should_terminate is not False


def is_cold_handler(handler: object) -> bool:
    return getattr(handler, "__name__", None) == "worker_Cold"


def keep_signals_from_raising() -> None:
    """5.2 raises from inside the signal handler, at any line, unless there is a second thread."""
    if VERSION < (5, 3):
        threading.Thread(target=threading.Event().wait, name="batches-idle", daemon=True).start()


def add_started_step(consumer: Any, step: Any) -> None:
    """Put a step into a running consumer, before the last, which is its loop."""
    consumer.steps = [*consumer.steps[:-1], step, consumer.steps[-1]]
    consumer.blueprint.started += 1


def outwait_old_control_queue(node: Any, consumer: Any) -> None:
    """A reconnect would end the worker if the broker has yet to drop the old connection. From 5.7
    that locks the control queue, and before, its end deletes the queue that was just declared."""
    listen = node.listen

    def listen_when_free(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return listen(*args, **kwargs)
            except (ResourceLocked, NotFound):
                if consumer.restart_count < 1:  # another worker has the same name
                    raise
                state.maybe_shutdown()
                time.sleep(0.5)

    node.listen = listen_when_free


def close_events_between_sends(step: Any) -> None:
    """A green pool's heartbeat outlives a reconnect, and may be reading its connection when Celery
    closes that. The second reader would end the worker."""
    close = step._close

    def close_in_turn(consumer: Any) -> Any:
        dispatcher = consumer.event_dispatcher
        if dispatcher and dispatcher.connection:
            refuse_reconnects(dispatcher.connection)
            with dispatcher.mutex:
                ignore_errors(consumer, dispatcher.connection.close)
                dispatcher.connection = None
        return close(consumer)

    step._close = close_in_turn


def refuse_reconnects(connection: Any) -> None:
    """End the retries on a connection, with an error that kombu does not retry."""

    def refuse() -> None:
        raise OperationalError("The connection is no longer in use")

    connection._establish_connection = refuse


def restore_prefetch(consumer: Any) -> None:
    """Give back a step of what a reconnect cut, as Celery's own acks do from 5.3."""
    if not getattr(consumer, "_maximum_prefetch_restored", True):
        type(consumer)._restore_prefetch_count_after_connection_restart(consumer, None)


def divert_prefetch_restore(consumer: Any, instead: Callable[[], None]) -> None:
    """An ack does that on the pool's thread, which then reads the consumer's connection."""
    consumer._restore_prefetch_count_after_connection_restart = lambda *_: instead()


def cancel_etas(consumer: Any, gone: Callable[[Any], bool]) -> None:
    """Cancel Celery's timers for these requests, and take back the prefetch it added for them."""
    for waiting in list(consumer.timer.schedule.queue):
        entry = waiting.entry
        request = entry.args[0] if entry.args else None
        if isinstance(request, Request) and not entry.canceled and gone(request):
            entry.cancel()
            entry.fun, entry.args = lambda: None, ()  # green timers fire cancelled entries
            state.task_ready(request)
            consumer.qos.decrement_eventually()


def keep_hub_at_shutdown(hub: Any) -> None:
    """Up to 5.5 the event loop forgets the pool's pipes on the way out, even when all is well."""
    hub.reset = lambda: None if isinstance(sys.exc_info()[1], SystemExit) else _reset_hub(hub)


def was_reset(hub: Any) -> bool:
    return not hub.readers


def clear_hub(hub: Any) -> None:
    """Make the event loop forget all that a lost connection had registered."""
    with contextlib.suppress(Exception):  # it runs the acks that Celery had queued
        _reset_hub(hub)
    hub.on_tick.clear()


def _reset_hub(hub: Any) -> None:
    type(hub).reset(hub)


def let_tick_handlers_leave(hub: Any) -> None:
    """kombu 5.2 removes one while it iterates over them, which would end the worker."""
    if VERSION < (5, 3):
        hub.on_tick = _SteadySet(hub.on_tick)


class _SteadySet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())
