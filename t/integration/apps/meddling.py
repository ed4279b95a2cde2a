"""Commands that put the worker in states that races reach only now and then."""

import threading

from celery.signals import worker_process_init
from celery.worker.control import control_command

from celery_batches.core import polling
from t.harness.tasks import app, ledger

__all__ = ["app"]


@worker_process_init.connect
def start_slowly(**_):
    if (ledger.folder / "slow start.open").exists():
        ledger.write("starting")
        ledger.wait_at_gate("start")


@control_command()
def drop_jobs(state):
    state.consumer.pool._pool._cache.clear()
    return {"ok": "dropped"}


@control_command()
def miss_a_death(state):
    """Do what the pool does when a process has closed its pipes but cannot yet be reaped."""
    pool = state.consumer.pool._pool
    pool._untrack_child_process(pool._pool[0], state.consumer.hub)
    return {"ok": "missed"}


@control_command()
def stumble(state):
    """Lose the next connection too, before the consumer has started on it."""
    consumer = state.consumer

    def lose_it():
        del consumer.update_strategies
        raise ConnectionResetError

    consumer.update_strategies = lose_it
    return {"ok": "will stumble"}


@control_command()
def replace_socket(state, task):
    """Do what redis-py does when a subscription's health check fails, as a message comes."""
    consumer = state.consumer
    channels = consumer.connection.transport.channels
    connection = next(each._in_listen for each in channels if each._in_listen)

    def replace():
        connection.disconnect()
        connection.connect()
        app.send_task(task, [0])

    consumer.hub.call_later(0, replace)  # once kombu has finished reading this command
    return {"ok": "will replace"}


@control_command()
def subscribe_at_gate(state):
    """Have the consumer make a call to the broker, as a tick does for a new prefetch."""

    def call():
        ledger.write("at gate")
        ledger.wait_at_gate("call")
        state.consumer.connection.channel()

    state.consumer.batches_step.runtime.loop.post(call)
    return {"ok": "will call"}


@control_command()
def hang(state):
    threading.Event().wait()


@control_command()
def stop_polling(state):
    """Leave the worker with nothing but Redis's notices."""
    polling.TRACKED_PAUSE = polling.SHORTEST_PAUSE * 1e6
    polling.PollPolicy._pause = lambda *_: polling.TRACKED_PAUSE
    return {"ok": "stopped"}
