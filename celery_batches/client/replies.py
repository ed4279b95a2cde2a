"""Hear the results of a process's awaited calls, on one thread.

Redis and ``rpc://`` push them, and any other backend is polled. An error here fails no call: the
listener connects again and finds what it has missed, and meanwhile each caller keeps its own time.
"""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from celery import states, uuid
from celery.backends.rpc import RPCBackend
from celery.exceptions import SecurityError
from kombu import Queue
from kombu.exceptions import SerializationError, SerializerNotInstalled

from ..brokers import with_timeouts
from ..brokers.sending import modules_of
from ..compat.results import redis_client, worth_reading
from ..compat.tasks import close_django_connections
from ..core.chunks import CHUNK
from ..request import AWAITED

logger = logging.getLogger(__name__)

#: A call's id, with its value or its error.
Reply = tuple[str, Any, BaseException | None]

#: Seconds between polls, and between attempts to connect.
_POLL = 0.05
_RETRY = 0.25
#: Seconds of silence after which the server is asked for a sign of life, and is given up.
_QUIET = 2
_SILENT = 5
#: Seconds for which a reply queue outlasts its consumer.
_QUEUE_EXPIRES = 3600
#: A poll reads and decodes in one step. These errors come from the result, not from an outage.
_MALFORMED = (
    SerializationError,
    SerializerNotInstalled,
    SecurityError,
    ValueError,
    TypeError,
    KeyError,
)


def connection_with_timeouts(app: Any, **options: Any) -> Any:
    timeouts = with_timeouts(app.connection_for_write())
    return app.connection_for_write(transport_options=timeouts, **options)


class Listener:
    """Gives ``deliver`` the replies to the ids in ``waiting`` that begin with ``prefix``."""

    def __init__(
        self,
        task: Any,
        prefix: str,
        waiting: Collection[str],
        deliver: Callable[[list[Reply]], None],
    ) -> None:
        self._task = task
        self._app = task.app
        self._prefix = prefix
        self._waiting = waiting
        self._deliver = deliver
        self._closed = threading.Event()
        #: Where ``rpc://`` sends the replies. Celery's own queue would go with its connection.
        self.queue = Queue(AWAITED + uuid(), expires=_QUEUE_EXPIRES)
        self.is_connected = False
        threading.Thread(target=self._run, name="batches-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        pause = 0.0
        has_warned = False
        while not self._closed.wait(pause):
            pause = _POLL
            try:
                if self._waiting:
                    self._listen(self._task.backend)
                    has_warned = False
            except Exception as exc:
                has_warned = has_warned and not self.is_connected  # An outage is logged once.
                if self._waiting and not has_warned:
                    text = "Cannot hear the results of calls, and will try again. %s: %s"
                    logger.warning(text, type(exc).__name__, exc)
                    has_warned = True
                self.is_connected = False
                pause = _RETRY
                close_django_connections()
        close_django_connections()

    def _listen(self, backend: Any) -> None:
        if isinstance(backend, RPCBackend):
            self._consume(backend)
        elif "celery.backends.redis" in modules_of(backend):  # which needs the redis package
            client = redis_client(backend, _SILENT)
            try:
                self._subscribe(backend, client)
            finally:
                client.connection_pool.disconnect()
        else:
            for ids in self._chunks():
                stored = [(id, id) for id in worth_reading(backend, ids)]
                self._deliver(_replies(backend.get_task_meta, stored, _MALFORMED))

    def _chunks(self) -> list[list[str]]:
        # A ``send`` waits there too, and must not be given the task's result.
        ids = [id for id in list(self._waiting) if id.startswith(self._prefix)]
        return [ids[start : start + CHUNK] for start in range(0, len(ids), CHUNK)]

    def _subscribe(self, backend: Any, client: Any) -> None:
        """The Redis backend publishes each state on its key, so one pattern hears all of ours."""
        start = backend.get_key_for_task(self._prefix)
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", start) + b"*"
        id_at = len(start) - len(self._prefix)
        pubsub = client.pubsub()
        while not self._closed.is_set():
            # Subscribing again changes nothing, and its answer shows that the connection lives.
            pubsub.psubscribe(pattern)
            if not (message := pubsub.get_message(timeout=_SILENT)):
                raise TimeoutError("Redis does not answer")
            self.is_connected = True
            stored = []
            while message:
                if message["type"] == "pmessage":
                    stored.append((message["channel"][id_at:].decode(), message["data"]))
                else:  # What was stored before this subscription began has not been heard.
                    for ids in self._chunks():
                        values = client.mget([backend.get_key_for_task(id) for id in ids])
                        stored += [pair for pair in zip(ids, values, strict=True) if pair[1]]
                message = len(stored) < CHUNK and pubsub.get_message()
                if not message:
                    self._deliver(_replies(backend.decode_result, stored))
                    stored = []
                    message = pubsub.get_message(timeout=_QUIET)

    def _consume(self, backend: Any) -> None:
        def decode(message: Any) -> Any:
            return backend.meta_from_decoded(message.decode())

        def on_message(message: Any) -> None:
            self._deliver(_replies(decode, [(message.properties.get("correlation_id"), message)]))
            message.ack()  # or a reply that was sent to a dead connection would be lost

        connection = connection_with_timeouts(self._app, heartbeat=_SILENT)
        try:
            connection.ensure_connection(max_retries=1, interval_start=0)  # which may fail over
            consumer = connection.Consumer(self.queue, on_message=on_message, accept=backend.accept)
            consumer.consume()
            self.is_connected = True
            check_at = 0.0
            while not self._closed.is_set():
                with contextlib.suppress(TimeoutError):
                    connection.drain_events(timeout=1)
                if time.monotonic() > check_at:
                    check_at = time.monotonic() + 1
                    connection.heartbeat_check()
            consumer.cancel()
            consumer.queues[0].delete()
            connection.release()
        finally:
            connection.collect()  # A polite close would wait for a broker that may be silent.


def _replies(
    read: Callable[[Any], Any],
    stored: list[tuple[str, Any]],
    errors: tuple[type[Exception], ...] = (Exception,),
) -> list[Reply]:
    """Keep the final states. One that cannot be decoded is an error only for its own caller."""
    replies: list[Reply] = []
    for id, data in stored:
        try:
            meta = read(data)
            if meta["status"] == states.SUCCESS:
                replies.append((id, meta["result"], None))
            elif meta["status"] in states.PROPAGATE_STATES:
                replies.append((id, None, meta["result"] or RuntimeError(meta["status"])))
        except errors as exc:
            replies.append((id, None, exc))
    return replies
