"""One request in a batch, and the outcome that the body gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from celery import states
from celery.app.task import Context
from celery.exceptions import Reject

from .compat.tasks import payload_of
from .core.crashes import HEADER
from .core.policy import FAILURES
from .core.policy import Outcome as Outcome
from .core.policy import Status as Status

if TYPE_CHECKING:  # the default lets a bare ``SimpleRequest`` pass a strict check
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")

#: The header of a message that we have published again, and that so has lost its place.
RESENT = "x-batches-resent"
#: The header that counts how often a dead letter has been sent back.
REPLAYS = "x-batches-replays"
#: The headers of a replayed request that is to run in a batch of its own, and of its first arrival.
ALONE = "x-batches-alone"
ARRIVAL = "x-batches-arrival"
#: How ``reply_to`` begins, with any backend, if the request's caller awaits ``task.call``.
AWAITED = "batches-replies-"

# What Celery, kombu and RabbitMQ put in a message's headers, as opposed to its sender.
_RESERVED = frozenset(vars(Context)) | {
    *("lang", "task", "meth", "argsrepr", "kwargsrepr", "compression", "redelivered"),
    *("stamped_headers", "stamps", "x-delivery-count", "x-acquired-count", HEADER, RESENT, REPLAYS),
    *(ALONE, ARRIVAL),
}


#: Those that Celery has a state for.
STATES = {
    Status.SUCCEEDED: states.SUCCESS,
    Status.FAILED: states.FAILURE,
    Status.MARKED_FAILED: states.FAILURE,
    Status.INVALID: states.FAILURE,
    Status.UNRECORDED: states.FAILURE,
    Status.RETRIED: states.RETRY,
    Status.PAUSED: states.RETRY,
    Status.REJECTED: states.REJECTED,
    Status.REQUEUED: states.REJECTED,
    Status.IGNORED: states.IGNORED,
    Status.EXPIRED: states.REVOKED,
    Status.TERMINATED: states.REVOKED,
}
_VERBS = {Status.SUCCEEDED: "succeed", Status.FAILED: "fail", Status.RETRIED: "retry"}

#: The runs of this process. Each is offered the outcomes that are to take effect at once, and takes
#: those of its own requests. A request that knew its run would no longer pickle.
open_runs: set[Callable[[SimpleRequest], None]] = set()


def cause_of(failure: Outcome) -> BaseException:
    error = (failure.options or {}).get("error", failure.value)
    return error if isinstance(error, BaseException) else Exception(error)


def failures_in(outcomes: Mapping[SimpleRequest, Outcome]) -> dict[SimpleRequest, BaseException]:
    failed = tuple(FAILURES)  # hashing an enum is slow
    return {request: cause_of(each) for request, each in outcomes.items() if each.status in failed}


class SimpleRequest(Generic[T]):
    """One call of a batch task.

    The attributes mean what they do on an ordinary task's ``self.request``, and any that is not
    listed here, such as ``origin`` or ``stamps``, is looked up in ``request_dict``.

    The body may give a request one outcome. Outcomes take effect together when the body ends,
    even if it ends by raising. One that is given with ``now=True`` does so at once.
    """

    # 0.11 has these on the class, where ``Mock(spec=SimpleRequest)`` looks for them.
    id = name = ""
    args: Any = ()
    kwargs: dict[str, Any] = {}
    delivery_info: dict[str, Any] = {}
    hostname: str | None = None
    ignore_result = False
    reply_to: str | None = None
    correlation_id: str | None = None
    chord: Any = None
    request_dict: dict[str, Any] = {}
    _outcome: Outcome | None = None
    #: The older requests with the same value, which share this one's outcome.
    _replaced: Sequence[SimpleRequest] = ()
    #: Why its message did not decode, or its payload did not validate.
    _invalid: BaseException | None = None

    #: Whether the work had begun. Set on the requests that the hand-back and lease hooks get.
    started = False

    def __init__(
        self,
        id: str = "",
        name: str = "",
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
        delivery_info: dict[str, Any] | None = None,
        hostname: str | None = None,
        ignore_result: bool = False,
        reply_to: str | None = None,
        correlation_id: str | None = None,
        request_dict: dict[str, Any] | None = None,
        *,
        task: str | None = None,
        retries: int = 0,
        headers: dict[str, Any] | None = None,
        eta: str | None = None,
        expires: str | None = None,
        redelivered: bool = False,
        callbacks: list[Any] | None = None,
        errbacks: list[Any] | None = None,
        chain: list[Any] | None = None,
        chord: Any = None,
        group: str | None = None,
        group_index: int | None = None,
        parent_id: str | None = None,
        root_id: str | None = None,
    ) -> None:
        self.id = id
        self.name = name
        self.args = args
        self.kwargs = {} if kwargs is None else kwargs
        self.delivery_info = {} if delivery_info is None else delivery_info
        self.hostname = hostname
        self.ignore_result = ignore_result
        self.reply_to = reply_to
        self.correlation_id = correlation_id
        self.request_dict = {} if request_dict is None else request_dict
        self.task = task or name
        self.retries = retries
        self.eta = eta
        self.expires = expires
        self.redelivered = redelivered
        self.callbacks = callbacks
        self.errbacks = errbacks
        self.chain = chain
        self.chord = chord
        self.group = group
        self.group_index = group_index
        self.parent_id = parent_id
        self.root_id = root_id
        if headers is not None:
            self.headers = headers

    @classmethod
    def from_request(cls, request: Any) -> SimpleRequest:
        """Copy a ``celery.worker.request.Request`` into a form that pickles."""
        simple = assemble(cls, request.request_dict, payload_of(request), request.ignore_result)
        simple.id = request.id
        simple.name = request.name
        return simple

    @cached_property
    def payload(self) -> T:
        """The call's one argument. With :func:`~celery_batches.batch_task` it is validated."""
        if "payload" in self.request_dict or len(self.args) != 1:
            raise AttributeError("payload")  # so it is looked up as any header is
        return cast("T", self.args[0])

    @cached_property
    def headers(self) -> dict[str, Any]:
        """The sender's own headers."""
        # Protocol 2 mixes them with Celery's. Protocol 1 nests them, and Sentry nests its own.
        nested = self.request_dict.get("headers")
        found = {**self.request_dict, **(nested if isinstance(nested, dict) else {})}
        return {key: value for key, value in found.items() if key not in _RESERVED}

    def succeed(self, value: Any = None, *, now: bool = False) -> None:
        """Store ``value`` as the result, and continue the chain, chord or links.

        With ``now``, that does not wait for the end of the batch, and the request is acked.
        """
        self._decide(Outcome(Status.SUCCEEDED, value), now)

    def fail(self, exc: BaseException, *, now: bool = False) -> None:
        """Store ``exc`` as the failure, and call the errbacks. ``now`` is as for ``succeed``."""
        if not isinstance(exc, BaseException):
            raise TypeError(f"fail() takes an exception instance, not {type(exc).__name__}")
        self._decide(Outcome(Status.FAILED, exc), now)

    def retry(
        self,
        exc: BaseException | None = None,
        countdown: float | None = None,
        eta: datetime | None = None,
    ) -> None:
        """Send the request again, or fail it if it has used up the task's ``max_retries``."""
        self._decide(Outcome(Status.RETRIED, exc, options={"countdown": countdown, "eta": eta}))

    def reject(self, requeue: bool = False) -> None:
        """Drop the request, or with ``requeue`` send it back to its queue at once."""
        status = Status.REQUEUED if requeue else Status.REJECTED
        self._decide(Outcome(status, Reject("rejected by the task", requeue=requeue)))

    def _decide(self, outcome: Outcome, now: bool = False) -> None:
        if self._outcome is not None:
            new, old = (_VERBS.get(each.status, "reject") for each in (outcome, self._outcome))
            raise RuntimeError(
                f"Cannot {new} {self.name}[{self.id}]: it already has the outcome {old!r}"
            )
        self._outcome = outcome
        for offer in list(open_runs) if now else ():
            offer(self)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self.request_dict:
            return self.request_dict[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __repr__(self) -> str:
        shown = (self.request_dict.get(key) for key in ("argsrepr", "kwargsrepr"))
        words = [f"{self.name}[{self.id}]", *map(str, filter(None, shown))]
        return f"<{type(self).__name__}: {' '.join(words)}>"


def assemble(
    cls: type[SimpleRequest], fields: dict[str, Any], payload: Any, ignore_result: bool
) -> SimpleRequest:
    """Make a request of a ``request_dict`` and its args, kwargs and canvas."""
    args, kwargs, embed = payload
    embed = embed or {}
    get = fields.get
    retries = get("retries")
    delivery_info = fields["delivery_info"]
    request = cls(
        fields["id"],
        get("shadow") or fields["task"],
        args,
        dict(kwargs),  # as for an ordinary task, popping a keyword does not change a retry
        delivery_info,
        get("hostname"),
        ignore_result,
        get("reply_to"),
        get("correlation_id"),
        fields,
    )
    # Passing these as keywords would add a third to the time that this function takes.
    request.task = fields["task"]
    request.retries = retries if type(retries) is int else _count(retries)
    request.eta = get("eta")
    request.expires = get("expires")
    request.redelivered = bool(delivery_info.get("redelivered") or get("redelivered"))
    request.callbacks = embed.get("callbacks")
    request.errbacks = embed.get("errbacks")
    request.chain = embed.get("chain")
    request.chord = embed.get("chord")
    request.group = get("group")
    request.group_index = get("group_index")
    request.parent_id = get("parent_id")
    request.root_id = get("root_id")
    return request


def _count(value: Any) -> int:
    """Clients in other languages send "0" or 1.0, and Celery runs a task whatever it is."""
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0


def context_of(request: SimpleRequest, **overrides: Any) -> Any:
    """Build what ``self.request`` would be, were this an ordinary task."""
    own = {key: value for key, value in vars(request).items() if not key.startswith("_")}
    fields = {**request.request_dict, **own, "headers": request.headers, "called_directly": False}
    if ARRIVAL in fields:  # a retry of a replayed request is one too
        replayed = {name: fields.get(name) for name in (ALONE, ARRIVAL)}
        fields["headers"] = {**request.headers, **replayed}
    fields["kwargs"] = request.request_dict.get("kwargs", request.kwargs)
    return Context({**fields, **overrides})
