"""Where we join the worker. Importing the package is the only set-up."""

from __future__ import annotations

from typing import Any

from celery import bootsteps, signals
from celery.exceptions import WorkerTerminate
from celery.worker.consumer import Events
from celery.worker.control import inspect_command

from .. import brokers, compat
from . import group_signals, inspection
from .runtime import Runtime


class BatchesStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """A reconnect calls ``stop`` and ``start``; only a shutdown calls ``close``."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        super().__init__(consumer, **kwargs)
        self.runtime = runtime = consumer.batches_runtime = Runtime(consumer)
        self._first_start = True
        start, ensure_connected = consumer.start, consumer.ensure_connected

        def start_then_hand_back() -> None:
            # ``close`` is too late, for the pool is closed by then, and it is skipped when the
            # shutdown comes during a reconnect.
            cold = False
            try:
                start()
            except WorkerTerminate:
                cold = True
                raise
            finally:
                runtime.shutdown.run(cold)

        def connect(connection: Any) -> Any:
            brokers.prepare(connection)
            return runtime.shutdown.watchdog.connect(connection, ensure_connected)

        consumer.start, consumer.ensure_connected = start_then_hand_back, connect
        if consumer.hub:
            compat.keep_hub_at_shutdown(consumer.hub)
            compat.let_tick_handlers_leave(consumer.hub)
            compat.keep_time_limits(consumer.hub.timer)

    def start(self, consumer: Any) -> None:
        if self._first_start:
            for step in consumer.steps:
                if hasattr(step, "box"):
                    self.runtime.commands.install(step.box.node)
                    compat.outwait_old_control_queue(step.box.node, consumer)
                if isinstance(step, Events):
                    compat.close_events_between_sends(step)
            self._first_start = False
            if self.runtime.shared.tasks:
                compat.keep_signals_from_raising()
                if consumer.pool.uses_semaphore:
                    compat.keep_busy_processes(consumer.pool)
                    if self.runtime.shared.hands_back:
                        group_signals.protect_jobs(consumer.pool)
                compat.divert_prefetch_restore(consumer, self.runtime.owe_prefetch)
        self.runtime.link.connect()
        self.runtime.shutdown.postpone_cold_signals()

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        self.runtime.shared.loop.join_hub(hub)

    def stop(self, consumer: Any) -> None:
        if not self.runtime.shared.stopping:
            self.runtime.link.disconnect()

    def close(self, consumer: Any) -> None:
        runtime = self.runtime
        runtime.shared.loop.call(runtime.shutdown.run)
        runtime.shutdown.finished.wait()  # an embedded worker may be stopped from another thread

    def shutdown(self, consumer: Any) -> None:
        self.runtime.shutdown.finish()


def runtime_of(consumer: Any) -> Runtime:
    """Return a consumer's runtime, joining a worker that began before this package was imported."""
    if not hasattr(consumer, "batches_runtime"):
        step = BatchesStep(consumer)
        compat.add_started_step(consumer, step)
        step.start(consumer)
        compat.divert_prefetch_restore(consumer, step.runtime.owe_prefetch)
        if consumer.pool.uses_semaphore:
            compat.keep_busy_processes(consumer.pool)
        if consumer.hub:
            step.register_with_event_loop(consumer, consumer.hub)
    runtime: Runtime = consumer.batches_runtime
    return runtime


def _add_step(sender: Any, **_: Any) -> None:
    group_signals.share_memory()
    sender.app.steps["consumer"].add(BatchesStep)


signals.worker_init.connect(_add_step, weak=False)
inspect_command()(inspection.inflight)
inspect_command()(inspection.batches)
