"""See to it that each final failure is seen: its dead letter, its line in the log, its hook."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from kombu.utils.encoding import safe_repr

from .. import dead_letters
from ..core.chunks import abridged, chunks
from ..request import Outcome, SimpleRequest, Status, failures_in
from ..signals import request_failed
from .protocol import Batch

logger = logging.getLogger(__name__)

#: Equal failures get lines with this many ids, and this many lines. At DEBUG all are listed.
_IDS, _LINES = 40, 5
_REJECTED = Status.REJECTED


def conclude(task: Any, batch: Batch, outcomes: dict[SimpleRequest, Outcome], error: Any) -> None:
    """A request whose dead letter the broker does not take is unrecorded, and runs again."""
    failures = failures_in(outcomes) if batch.final else {}
    if failures and batch.dead_letter_queue:
        letters = {r: dead_letters.Letter(*r._source, exc) for r, exc in failures.items()}
        try:
            (batch.send_letters or dead_letters.publish)(task.app, batch.dead_letter_queue, letters)
        except Exception as exc:
            logger.exception("Could not publish to %s", batch.dead_letter_queue)
            for request in letters if task.acks_late else ():
                outcomes[request] = Outcome(Status.UNRECORDED, exc)
                del failures[request]
    rejected = [request.id for request, each in outcomes.items() if each.status is _REJECTED]
    if rejected and error is None:
        logger.warning("%s rejected %d requests: %s", task.name, len(rejected), abridged(rejected))
    if failures:
        _log(task, failures, error)
    for request, cause in failures.items():
        safely(task.on_request_failure, request, cause)
        request_failed.send(sender=task, request=request, exc=cause, exception=cause)


def _log(task: Any, failures: dict[SimpleRequest, BaseException], error: Any) -> None:
    """The body's own ``error`` gets its traceback from the batch's line."""
    equal: dict[str, list[SimpleRequest]] = {}
    for request, exc in failures.items():
        # Celery names the request in MaxRetriesExceededError.
        equal.setdefault(safe_repr(exc).replace(f"[{request.id}]", ""), []).append(request)
    shown = {type(error)}
    for text, requests in equal.items():
        exc = failures[requests[0]]
        expected = isinstance(exc, tuple(task.throws))
        level = logging.INFO if expected else logging.ERROR
        trace = None if expected or type(exc) in shown or not exc.__traceback__ else exc
        shown.add(type(exc))
        for number, part in enumerate(chunks([str(request.id) for request in requests], _IDS)):
            if number == _LINES:
                more = len(requests) - _LINES * _IDS
                logger.log(
                    level, "%d more requests of %s failed with %.1000s", more, task.name, text
                )
            line = "Request of %s failed with %.1000s: %s", task.name, text, ", ".join(part)
            logger.log(level if number < _LINES else logging.DEBUG, *line, exc_info=trace)
            trace = None


def log_batch(task: Any, batch_id: str, error: BaseException, failed: Sequence[str]) -> None:
    expected = isinstance(error, tuple(task.throws))
    logger.log(
        logging.INFO if expected else logging.ERROR if failed else logging.WARNING,
        "Batch %s[%s] raised %r; failed requests: %s",
        *(task.name, batch_id, error, abridged(failed) or "none"),
        exc_info=None if expected else error,
    )


def safely(function: Callable[..., Any], *args: Any) -> None:
    """Call a hook whose error must not change what became of the requests."""
    try:
        function(*args)
    except Exception:
        logger.exception("Error in %s", getattr(function, "__qualname__", function))
