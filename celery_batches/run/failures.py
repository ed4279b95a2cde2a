"""See to it that each failure is seen: its line in the log, and if it is final, its hook."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ..compat.types import Task
from ..core.chunks import abridged, chunks
from ..request import Outcome, SimpleRequest, Status, failures_in
from ..signals import request_failed
from .errors import Errors
from .protocol import Batch

logger = logging.getLogger(__name__)

#: Equal failures get lines with this many ids, and this many lines. At DEBUG all are listed.
_IDS = 40
_LINES = 5


def conclude(
    task: Task,
    batch: Batch,
    outcomes: dict[SimpleRequest, Outcome],
    error: Exception | None,
    errors: Errors,
) -> None:
    """Log what did not succeed, and offer each final failure to the hook and the signal."""
    statuses = {outcome.status for outcome in outcomes.values()}
    if Status.REJECTED in statuses and error is None:
        ids = [request.id for request, each in outcomes.items() if each.status is Status.REJECTED]
        logger.warning("%s rejected %d requests: %s", task.name, len(ids), abridged(ids))
    if Status.RETRIED in statuses:
        _log_retries(task, outcomes, errors)
    failures = failures_in(outcomes) if batch.final else {}
    _log_failures(task, failures, error, errors)
    for request, cause in failures.items():
        safely(task.on_request_failure, request, cause)
        request_failed.send(sender=task, request=request, exc=cause, exception=cause)


def _log_retries(task: Task, outcomes: dict[SimpleRequest, Outcome], errors: Errors) -> None:
    equal: dict[tuple[str, bool], list[str]] = {}
    for request, outcome in outcomes.items():
        if outcome.status is Status.RETRIED:
            cause = (outcome.options or {}).get("error")
            expected = cause is None or isinstance(cause, tuple(task.throws))
            text = "the body asked for it" if cause is None else errors[cause].text
            equal.setdefault((text, expected), []).append(request.id)
    for number, ((text, expected), ids) in enumerate(equal.items()):
        level = logging.DEBUG if number >= _LINES else logging.INFO if expected else logging.WARNING
        line = "Retrying %d requests of %s after %.1000s: %s"
        logger.log(level, line, len(ids), task.name, text, abridged(ids))


def _log_failures(
    task: Task,
    failures: dict[SimpleRequest, BaseException],
    error: Exception | None,
    errors: Errors,
) -> None:
    """The body's own ``error`` gets its traceback from the batch's line."""
    equal: dict[str, list[SimpleRequest]] = {}
    for request, exc in failures.items():
        # Celery names the request in MaxRetriesExceededError.
        equal.setdefault(errors[exc].text.replace(f"[{request.id}]", ""), []).append(request)
    shown: set[type] = {type(error)}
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
            _log(level if number < _LINES else logging.DEBUG, line, trace, errors)
            trace = None


def log_batch(
    task: Task, batch_id: str, error: BaseException, failed: Sequence[str], errors: Errors
) -> None:
    expected = isinstance(error, tuple(task.throws))
    level = logging.INFO if expected else logging.ERROR if failed else logging.WARNING
    words = task.name, batch_id, errors[error].text, abridged(failed) or "none"
    line = "Batch %s[%s] raised %s; failed requests: %s", *words
    _log(level, line, None if expected else error, errors)


def _log(level: int, line: tuple[Any, ...], error: BaseException | None, errors: Errors) -> None:
    """``logging`` would print all of a long error."""
    if error is not None:
        errors.logged.add(errors[error].traceback)
    if error is not None and errors[error].is_cut:
        logger.log(level, f"{line[0]}\n%s", *line[1:], errors[error].traceback)
    else:
        logger.log(level, *line, exc_info=error)


def safely(function: Callable[..., Any], *args: Any) -> None:
    """Call a hook whose error must not change what became of the requests."""
    try:
        function(*args)
    except Exception:
        logger.exception("Error in %s", getattr(function, "__qualname__", function))
