"""A letter's format: the request's own message, with headers that say how it failed.

1.1 wrote only the error, the time and the queue, so a reader does without each of the others.
"""

import contextlib
from collections.abc import Hashable
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any, NamedTuple

from kombu.serialization import prepare_accept_content

from ...brokers.stored import FAILED_AT, failed_at
from ...brokers.stored.amqp import EXPIRES_AT
from ...core.crashes import HEADER as CRASHES
from ...message import Parts, RawMessage, build_request, read_call
from ...options import Options
from ...request import ALONE, ARRIVAL, REPLAYS, SimpleRequest
from ...run.errors import shorten, without_inputs

ERROR = "x-batches-error"
SOURCE = "x-batches-queue"
KEY = "x-batches-key"
TRACEBACK = "x-batches-traceback"
FAILED_ALONE = "x-batches-failed-alone"
#: The letter's ETA is ours, and not its sender's.
PUT_OFF = "x-batches-parked"
_NOTES = ERROR, FAILED_AT, SOURCE, KEY, TRACEBACK, FAILED_ALONE, PUT_OFF, EXPIRES_AT
#: Characters that a letter has of the error or the key, and of the traceback.
MOST_TEXT = 1000
_MOST_TRACEBACK = 4000
#: How long a worker that consumes the dead-letter queue leaves a letter that has failed again.
_PUT_OFF_FOR = timedelta(minutes=10)


class Letter(NamedTuple):
    """A failed request, as the worker hands it in."""

    task: str
    id: str
    #: The queue that the message came from, where the transport tells.
    queue: str | None
    message: RawMessage
    error: str
    key: Hashable = None
    traceback: str | None = None
    #: Whether the run that failed had no other request.
    alone: bool = False
    #: When the worker received it, and its serial, which orders those of one fetch.
    arrival: str | None = None


def key_text(key: object) -> str | None:
    return None if key is None else str(key)[:MOST_TEXT]


def written(letter: Letter, now: datetime, properties: dict[str, Any]) -> Parts:
    """Return the message that stands for a request in the dead-letter queue."""
    parts = letter.message.readable_parts(letter.task, letter.id)
    notes = {
        ERROR: without_inputs(letter.error)[:MOST_TEXT],
        FAILED_AT: now.isoformat(),
        SOURCE: parts.headers.get(SOURCE) or letter.queue or parts.delivery_info.get("routing_key"),
        KEY: key_text(letter.key),
        TRACEBACK: letter.traceback and shorten(without_inputs(letter.traceback), _MOST_TRACEBACK),
        FAILED_ALONE: letter.alone,
    }
    if FAILED_AT in parts.headers:
        # A worker consumes the dead-letter queue, and would take this letter straight back.
        notes.update({PUT_OFF: True, "eta": (now + _PUT_OFF_FOR).isoformat(), "expires": None})
    elif ARRIVAL not in parts.headers:
        notes[ARRIVAL] = letter.arrival or now.isoformat()
    return _afresh(parts, notes, properties)


def replayed(parts: Parts, alone: bool) -> Parts:
    """Return the request that a letter stands for."""
    headers = parts.headers
    # Sent back in company once more, it would fail with the same others for ever.
    has_failed_again = any(name in headers for name in (REPLAYS, ALONE, PUT_OFF))
    changes = {
        "retries": 0,
        "expires": None,
        REPLAYS: headers.get(REPLAYS, 0) + 1,
        ALONE: alone or headers.get(ALONE) or (has_failed_again and not headers.get(FAILED_ALONE)),
    }
    if PUT_OFF in headers:
        changes["eta"] = None
    return _afresh(parts, changes, {})


def _afresh(parts: Parts, changes: dict[str, Any], more: dict[str, Any]) -> Parts:
    """Leave out what an earlier failure or a delivery has added, but the first arrival."""
    headers = dict(parts.headers)
    properties = dict(parts.properties)
    if FAILED_AT in headers:
        headers.setdefault(ARRIVAL, headers[FAILED_AT])
    for name in *_NOTES, CRASHES, "redelivered", "expiration":
        headers.pop(name, None)
        properties.pop(name, None)
    return parts._replace(headers=headers | changes, properties=properties | more)


class DeadLetter:
    """A request that has failed for good. Its body is decoded only if you ask for its arguments."""

    def __init__(self, app: Any, parts: Parts) -> None:
        self._app = app
        self._parts = parts
        headers = parts.headers
        if "task" not in headers:  # protocol 1 has them in the body
            with contextlib.suppress(Exception):
                headers = {**read_call(parts, self._accept)[0], **headers}
        if ERROR in headers:  # 1.1 stored pydantic's inputs
            headers = {**headers, ERROR: without_inputs(str(headers[ERROR]))}
        #: All of the message's headers.
        self.headers: dict[str, Any] = headers
        #: The task's name.
        self.task = str(headers.get("task"))
        #: The request's id.
        self.id = str(headers.get("id"))
        #: The ``repr`` of the exception.
        self.error = str(headers.get(ERROR))
        #: The traceback, if there was one to keep.
        self.traceback: str | None = headers.get(TRACEBACK)
        #: The queue that it came from, and that a replay sends it to.
        self.queue: str = headers.get(SOURCE) or ""

    @property
    def failed_at(self) -> datetime:
        """When it last failed, in UTC."""
        return datetime.fromtimestamp(failed_at(self._parts), timezone.utc)

    @property
    def key(self) -> str | None:
        """The ``str`` of its ``flush_key``, if it has one."""
        if KEY in self.headers:
            return key_text(self.headers[KEY])
        try:
            key_of = Options.of(self._app.tasks[self.task]).flush_key
            return key_text(key_of and key_of(self._request))
        except Exception:  # which may be just what the request failed of
            return None

    @property
    def args(self) -> Any:
        """The call's arguments, as they were sent. Raises if the body cannot be decoded."""
        return self._request.args

    @property
    def kwargs(self) -> dict[str, Any]:
        """The call's keywords, likewise."""
        return self._request.kwargs

    @property
    def payload(self) -> Any:
        """The call's one argument, as the body gets it, or as it was sent if it is not valid."""
        return self._request.payload

    @property
    def is_in_chord(self) -> bool:
        """Whether a chord's callback was waiting for it. A replay does not make that run."""
        with contextlib.suppress(Exception):
            return bool(self.headers.get("group") and self._request.chord)
        return False

    @cached_property
    def _request(self) -> SimpleRequest:
        return build_request(self._parts, self._app.tasks[self.task], "", self._accept)

    @property
    def _accept(self) -> Any:
        return prepare_accept_content(self._app.conf.accept_content)
