"""Keep a broker that has stopped answering from holding up a shutdown.

Celery's own calls have no timeout by default, and its heartbeat retries for ever, on the thread
that would have to notice the signal.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Collection

from celery.bootsteps import TERMINATE

from ..brokers import Broker, Connector
from ..compat.consumer import pooled_connections, refuse_reconnects
from ..compat.pool import native
from ..compat.types import Connection
from .loop import Loop

logger = logging.getLogger(__name__)

#: Seconds without a tick after which the broker is asked.
_STUCK = 1
#: Seconds that it then has to answer.
_ANSWER = 3
#: The same while work runs that a cut would keep from being acked.
_LONG_ANSWER = 8


class Watchdog:
    def __init__(
        self,
        loop: Loop,
        connector: Connector,
        waits_for_work: Callable[[], bool],
        has_work: Callable[[], bool],
    ) -> None:
        self._loop = loop
        self._connector = connector
        self._consumer = connector.host.consumer
        self._waits_for_work = waits_for_work
        self._has_work = has_work
        #: Celery's. The adapter's own have timeouts, and go on when these have been cut.
        self.connections: Collection[Connection] = ()
        self.started = False
        self.has_cut = False

    def start(self) -> None:
        """Safe from a signal handler."""
        if not self.started:
            self.started = True
            connections = list(self.connections)
            for connection in connections:
                refuse_reconnects(connection)
            native("_thread", "start_new_thread")(self._run, (connections,))

    def _run(self, connections: list[Connection]) -> None:
        loop = self._loop
        sleep = native("time", "sleep")
        checked = worked = time.monotonic()
        while self._consumer.controller.blueprint.state != TERMINATE:
            sleep(0.1)
            tick = loop.last_tick
            broker = self._connector.latest
            if self._waits_for_work():
                checked = worked = time.monotonic()
            elif broker and time.monotonic() > max(tick, checked) + _STUCK:
                with contextlib.suppress(Exception):  # the consumer's thread is at work on these
                    silent = broker.is_silent(_LONG_ANSWER if self._has_work() else _ANSWER)
                    if silent and loop.last_tick == tick:
                        break
                    # Under an alarm RabbitMQ answers, but not on a connection that has published.
                    if time.monotonic() > max(loop.last_tick, worked) + _LONG_ANSWER:
                        self._cut_publishers(broker)
                checked = time.monotonic()
        else:
            return
        loop.post(logger.warning, "The broker does not answer the shutdown")
        self.has_cut = True
        _cut(broker, connections)

    def _cut_publishers(self, broker: Broker) -> None:
        pooled = pooled_connections(self._consumer.app)
        for connection in pooled:
            refuse_reconnects(connection)  # a reply is retried for ever
        if not self._has_work():  # or they might be a body's
            _cut(broker, pooled)
        _cut(broker, [self._consumer.event_dispatcher.connection])


def _cut(broker: Broker, connections: list[Connection]) -> None:
    for connection in connections:
        with contextlib.suppress(Exception):  # it is being closed, or is not one that can be cut
            broker.cut(connection)
