"""What an operator does with dead letters: choose some, and read, replay or purge them."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from celery.utils.saferepr import saferepr
from celery.utils.time import make_aware
from kombu import serialization
from kombu.utils.encoding import str_to_bytes

from ...brokers.stored import Fate, StoredQueue, outgoing
from ...message import Parts, read_call
from ..routing import Router
from . import connection
from .letter import DeadLetter, key_text, replayed

logger = logging.getLogger(__name__)

CHORDS = (
    "%d of these letters are members of chords. Those chords have failed, "
    "and their callbacks will not run."
)

#: Surrounds a pass through a queue, as to show its progress.
Watch = Callable[[StoredQueue], AbstractContextManager[object]]


@dataclass(frozen=True)
class Filter:
    """A letter must pass all that are given."""

    error: str | None = None
    key: object = None
    id: object = None
    since: datetime | timedelta | None = None
    until: datetime | timedelta | None = None
    where: Callable[[DeadLetter], object] | None = None

    def test_for(self, task: Any) -> Callable[[DeadLetter], bool]:
        if self.error == "":  # as from a variable that is not set
            raise ValueError("error is empty, and would match every letter")
        key = key_text(self.key)
        ids = {str(self.id)}
        if isinstance(self.id, Iterable) and not isinstance(self.id, str):
            ids = set(map(str, self.id))
        since = _moment(task.app, self.since)
        until = _moment(task.app, self.until)
        if since and until and since > until:
            raise ValueError("since is later than until")

        def test(letter: DeadLetter) -> bool:
            # Other tasks may share the queue, and a message that names no source is no letter.
            return bool(
                letter.task == task.name
                and letter.queue
                and (self.id is None or letter.id in ids)
                and (self.error is None or self.error in letter.error)
                and (key is None or letter.key == key)
                and (since is None or letter.failed_at >= since)
                and (until is None or letter.failed_at <= until)
                and (self.where is None or self.where(letter))
            )

        return test


def _moment(app: Any, given: datetime | timedelta | None) -> datetime | None:
    moment = app.now() - given if isinstance(given, timedelta) else given
    return make_aware(moment, app.timezone) if moment and not moment.tzinfo else moment


def read_all(task: Any, watch: Watch = contextlib.nullcontext) -> Iterator[DeadLetter]:
    """Yield all that is in the task's dead-letter queue, whichever task it is of."""
    with connection.open_queue(task) as queue, watch(queue):
        messages = queue.read()
        letters = (DeadLetter(task.app, parts) for parts in messages)
        if not isinstance(messages, list):
            yield from letters
    # The broker has them back by now, so the caller may replay or purge those that it is given.
    yield from letters


def read(task: Any, chosen: Filter, watch: Watch = contextlib.nullcontext) -> Iterator[DeadLetter]:
    test = chosen.test_for(task)
    return (letter for letter in read_all(task, watch) if test(letter))


def purge(
    task: Any, chosen: Filter, limit: int | None, watch: Watch = contextlib.nullcontext
) -> int:
    test = chosen.test_for(task)
    with connection.open_queue(task) as queue, watch(queue):
        return queue.take(lambda parts: test(DeadLetter(task.app, parts)), limit)


def replay(
    task: Any,
    chosen: Filter,
    limit: int | None,
    alone: bool,
    rewrite: Callable[[Any], Any] | None = None,
    watch: Watch = contextlib.nullcontext,
    warn: Callable[[str], object] = logger.warning,
) -> int:
    """``rewrite`` makes a call's new arguments of its one argument."""
    app = task.app
    test = chosen.test_for(task)
    in_chords = 0

    router = Router(task)

    @functools.cache
    def require(name: str, partition: Any) -> None:
        queue.require(name, partition or app.amqp.queues.get(name))

    def decide(parts: Parts) -> Fate:
        nonlocal in_chords
        if not test(letter := DeadLetter(app, parts)):
            return False
        in_chords += letter.is_in_chord
        if rewrite:
            parts = _rewritten(app, parts, rewrite)
        route = _partition_of(router, DeadLetter(app, parts)) if router.count else {}
        if "MessageGroupId" in route:
            parts.properties["MessageGroupId"] = route["MessageGroupId"]
        name = route.get("routing_key", letter.queue)
        require(name, route.get("queue"))
        return outgoing(replayed(parts, alone), name)

    with connection.open_queue(task) as queue, watch(queue):
        count = queue.take(decide, limit)
    if in_chords:
        warn(CHORDS % in_chords)
    return count


def _partition_of(router: Router, letter: DeadLetter) -> dict[str, Any]:
    """Its key, or the number of partitions, may have changed since it failed."""
    try:
        return router.options_for(letter.args, letter.kwargs, {"headers": letter.headers})
    except Exception:  # it cannot be decoded, and will fail wherever it goes
        return {}


def _rewritten(app: Any, parts: Parts, rewrite: Callable[[Any], Any]) -> Parts:
    accept = serialization.prepare_accept_content(app.conf.accept_content)
    headers, (args, kwargs, embed) = read_call(parts, accept)
    if len(args) != 1:
        raise TypeError(f"transform needs one argument, and {headers['id']!r} has {len(args)}")
    # A sender that gave its own argsrepr has something to hide, in the new payload as well.
    show = functools.partial(saferepr, maxlen=app.amqp.argsrepr_maxsize)
    is_shown = headers.get("argsrepr") in (show(tuple(args)), show(args))
    args = rewrite(args[0])
    if is_shown:
        headers = {**headers, "argsrepr": show(args)}
    serializer = serialization.registry.type_to_name[parts.content_type]
    body = serialization.dumps((args, kwargs, embed), serializer)[2]
    return parts._replace(headers=parts.headers | headers, body=str_to_bytes(body))
