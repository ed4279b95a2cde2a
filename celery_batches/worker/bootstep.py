"""Where we join the worker. Importing the package is the only set-up."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from celery import bootsteps, signals
from celery.exceptions import WorkerTerminate
from celery.worker import state
from celery.worker.control import control_command, inspect_command
from kombu.exceptions import OperationalError

from .. import brokers
from ..compat import hooks
from ..compat.consumer import add_started_step, refuse_reconnects
from ..compat.types import App, Connection, Consumer, Hub
from ..run import early, stop_signals
from . import control, startup, steering
from .runtime import Runtime


class BatchesStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """A reconnect calls ``stop`` and ``start``; only a shutdown calls ``close``.

    There is a runtime only once the worker has a task of ours.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Consumer, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        self._consumer = consumer
        consumer.batches_step = self
        self.runtime: Runtime | None = None
        self.connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self.started = False
        hooks.CONSUMER_START.wrap(consumer, self._consume)
        hooks.ENSURE_CONNECTED.wrap(consumer, self._connect)

    def start(self, consumer: Consumer) -> None:
        self.started = True
        if self.runtime:
            self.runtime.connect()

    def register_with_event_loop(self, consumer: Consumer, hub: Hub) -> None:
        if self.runtime:
            self.runtime.loop.join_hub(hub)

    def stop(self, consumer: Consumer) -> None:
        self.started = False
        if self.runtime and not self.runtime.loop.stopping:
            self.runtime.disconnect()

    def close(self, consumer: Consumer) -> None:
        if runtime := self.runtime:
            runtime.loop.call(runtime.shutdown.run)
            runtime.shutdown.finished.wait()  # an embedded worker is stopped from another thread

    def shutdown(self, consumer: Consumer) -> None:
        if self.runtime:
            self.runtime.close()

    def _consume(self, start: Callable[[], None]) -> None:
        startup.check_app(self._consumer.app)
        startup.spare_dead_letters(self._consumer)
        if _has_our_tasks(self._consumer.app):
            runtime_of(self._consumer)
        # ``close`` is too late to hand back, for the pool is closed by then, and it is skipped
        # when the shutdown comes during a reconnect.
        cold = False
        try:
            with _refusals_as_shutdown():
                start()
        except WorkerTerminate:
            cold = True
            raise
        finally:
            if self.runtime:
                self.runtime.shutdown.run(cold)

    def _connect(
        self, ensure_connected: Callable[[Connection], Connection], connection: Connection
    ) -> Connection:
        brokers.prepare(connection)
        self.connections.add(connection)
        if self.runtime:
            brokers.limit_calls(connection)
            if self.runtime.shutdown.watchdog.started:
                refuse_reconnects(connection)
        with _refusals_as_shutdown(Exception):
            return ensure_connected(connection)


@contextlib.contextmanager
def _refusals_as_shutdown(kind: type[Exception] = OperationalError) -> Iterator[None]:
    """A shutdown refuses reconnects, and that error must not end the worker as a crash."""
    try:
        yield
    except kind:
        state.maybe_shutdown()
        raise


def runtime_of(consumer: Consumer) -> Runtime:
    """Return a consumer's runtime. Its first task of ours may come while it is running."""
    if not hasattr(consumer, "batches_step"):  # and so may the import of this package
        add_started_step(consumer, BatchesStep(consumer))
        consumer.batches_step.start(consumer)
    step: BatchesStep = consumer.batches_step
    if step.runtime is None:
        step.runtime = Runtime(consumer, step.connections)
        if consumer.strategies:  # those that exist go past our ``on_task_request``
            step.runtime.loop.post(consumer.update_strategies)
        if step.started:
            step.start(consumer)
            if consumer.hub:
                step.register_with_event_loop(consumer, consumer.hub)
    return step.runtime


def _has_our_tasks(app: App) -> bool:
    return any(hasattr(task, "batches_tracked") for task in app.tasks.values())


def _add_step(sender: Any, **_: object) -> None:
    stop_signals.share_memory()
    if _has_our_tasks(sender.app):
        brokers.set_timeouts(sender.app)
        early.open_sockets()
    sender.app.steps["consumer"].add(BatchesStep)


signals.celeryd_init.connect(startup.note_chosen_queues, weak=False)
signals.worker_init.connect(_add_step, weak=False)
inspect_command()(control.inflight)
inspect_command()(control.batches)
for _command in steering.batches_flush, steering.batches_pause, steering.batches_resume:
    control_command(args=[("task", str), ("key", str)], signature="<task> [key]")(_command)
control_command(args=[("task", str)], variadic="options", signature="<task> <name=value>...")(
    steering.batches_set
)
