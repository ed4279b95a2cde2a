"""Amazon SQS. A claim is a receipt handle, which any client may use until it is superseded."""

import contextlib
import functools
import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..compat import hooks
from ..compat.types import Connection, Queue
from ..core.chunks import chunks
from ..core.registry import BrokerAction, Delivery
from ..message import Parts
from .base import LOST, PATIENCE, Broker, Host, open_channel
from .sending import Outgoing, is_final_on_sqs

logger = logging.getLogger(__name__)

_BATCH = 10
_COUNT = "ApproximateReceiveCount"
#: Seconds without a message from a FIFO queue after which it is taken to have no more to give.
_FIFO_QUIET = 0.25
#: SQS hides a message for at most 12 hours from its receipt. The minute allows for transit.
_LONGEST = 12 * 3600 - 60
_LONGEST_DELAY = 900


class SqsClient:
    """The batched calls, on a client that gives up soon. Serves one thread."""

    renews_on_arrival = outlasts_errors = True  # a new client would list the queues again
    per_call = _BATCH

    def __init__(self, connection: Connection) -> None:
        config = {
            "connect_timeout": PATIENCE,
            "read_timeout": PATIENCE,
            "retries": {"total_max_attempts": 1},
            **(connection.transport_options.get("client-config") or {}),
        }
        self.channel = open_channel(connection, **{"client-config": config})
        with contextlib.suppress(AttributeError):  # before kombu 5.7 all channels share these
            self.channel._predefined_queue_clients = {}
        self._names = {q["url"]: name for name, q in self.channel.predefined_queues.items()}

    def call(
        self, operation: str, entries: dict[Delivery, dict[str, Any]]
    ) -> Iterator[tuple[Delivery, dict[str, Any] | None]]:
        """Yield each delivery with its failure, if any: a batch call succeeds even if they fail."""
        by_queue: dict[str, list[Delivery]] = {}
        for delivery in entries:
            by_queue.setdefault(delivery.message.parts().delivery_info["sqs_queue"], []).append(
                delivery
            )
        for url, deliveries in by_queue.items():
            send = getattr(self.channel.sqs(queue=self._names.get(url)), operation)
            for chunk in chunks(deliveries, _BATCH):
                batch = [
                    {"Id": str(n), "ReceiptHandle": d.message.tag, **entries[d]}
                    for n, d in enumerate(chunk)
                ]
                reply = send(QueueUrl=url, Entries=batch)
                failures = {failure["Id"]: failure for failure in reply.get("Failed", ())}
                for n, delivery in enumerate(chunk):
                    yield delivery, failures.get(str(n))

    def period(self, lease: float) -> float:
        return lease

    def renew(self, deliveries: Sequence[Delivery]) -> dict[Delivery, float]:
        now = time.monotonic()
        entries = {}
        for delivery in deliveries:
            left = int(delivery.received + _LONGEST - now)
            if (lease := delivery.lease) and left > 0:
                entries[delivery] = {"VisibilityTimeout": min(math.ceil(lease), left)}
        return {
            delivery: LOST if failure else now + entries[delivery]["VisibilityTimeout"]
            for delivery, failure in self.call("change_message_visibility_batch", entries)
            if failure is None or is_final_on_sqs(failure)
        }

    def sweep(self, own: Callable[[], Iterable[Delivery]], first: bool) -> int:
        return 0

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.channel.close()


def _is_fifo(queue: str) -> bool:
    return queue.endswith(".fifo")


def _ask_for_count(request: Any, **_: object) -> None:
    """Ask for the receive count and time sent. kombu's two kinds of poll meet only at signing."""
    if "json" in request.headers.get("Content-Type", ""):
        params = json.loads(request.data)
        newer = "MessageSystemAttributeNames"
        key = newer if newer in params else "AttributeNames"
        params[key] = sorted({_COUNT, "SentTimestamp", *params.get(key, ())})
        text = json.dumps(params)
        request.data = text if isinstance(request.data, str) else text.encode()


def _counting_client(client_for: Callable[..., Any], queue: str | None = None) -> Any:
    client = client_for(queue)
    client.meta.events.register("before-sign.sqs.ReceiveMessage", _ask_for_count, __name__)
    return client


class SqsBroker(Broker):
    keeps_claims = True
    has_partitions = True
    settles_slowly = True
    publishes_slowly = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connection = host.consumer.connection.clone()
        self.open_leases = functools.partial(SqsClient, self._connection)
        self._long_poll = self.channel.wait_time_seconds
        hooks.SQS_COUNT.wrap(self.channel, _counting_client)
        self._visibility_of = functools.cache(self._read_visibility)
        timeouts = (self._visibility_of(queue.name) for queue in self.consumer.queues)
        self.visibility_timeout = min(timeouts, default=float(self.channel.visibility_timeout))
        #: The queue that kombu is about to ask for messages.
        self._asking = ""
        self._stopped = False
        self._polls = 0
        self._polls_end = 0.0
        #: When each task last got a message, if that was from a FIFO queue.
        self._last_fifo: dict[str, float] = {}
        hooks.SQS_GET.wrap(self.channel, self._get)
        hooks.SQS_GET_ASYNC.wrap(self.channel, self._get)
        hooks.SQS_ESTIMATE.wrap(self.channel, self._estimate)
        hooks.SQS_POLL.wrap(self.channel, self._poll)
        hooks.SQS_REPLY.wrap(self.channel, self._on_reply)
        hooks.RESTORE_UNACKED.wrap(self.channel.qos, self._restore_others)

    @functools.cached_property
    def _client(self) -> SqsClient:
        return SqsClient(self._connection)

    def admit(self, delivery: Delivery) -> None:
        message = delivery.message.kombu
        url = message.delivery_info.get("sqs_queue")
        names = (queue.name for queue in self.consumer.queues)
        delivery.queue = next((n for n in names if self.channel._new_queue(n) == url), None)
        delivery.claimed = "sqs_message" in message.delivery_info  # else deleted on receipt
        if delivery.claimed:
            message.is_tracked = True
            if self.redeliveries(delivery.message.parts()):
                message.delivery_info["redelivered"] = True
        fifo = delivery.claimed and _is_fifo(delivery.queue or "")
        self._last_fifo[delivery.task] = delivery.received if fifo else math.inf
        self._make_room(delivery)

    def redeliveries(self, parts: Parts) -> int:
        attributes = parts.delivery_info.get("sqs_message", {}).get("Attributes", {})
        return int(attributes.get(_COUNT, 1)) - 1

    def withholds(self, task: str) -> bool:
        # A FIFO queue gives no more of a group while any of it is unacked.
        return time.monotonic() >= self._last_fifo.get(task, math.inf) + _FIFO_QUIET

    def first_claim(self, lease: float, queue: str | None = None) -> float:
        return self._visibility_of(queue) if queue else self.visibility_timeout

    def settle(self, action: BrokerAction, deliveries: list[Delivery]) -> None:
        if action is BrokerAction.REJECT:
            # kombu leaves the message to the queue's redrive policy, or its own backoff policy.
            super().settle(action, [d for d in deliveries if d.message.channel is self.channel])
            return
        now = time.monotonic()
        todo: dict[Delivery, dict[str, Any]] = {d: {} for d in deliveries if d.lease_ends > now}
        operation = "delete_message_batch"
        if action is not BrokerAction.ACK:  # kombu's requeue waits for as long as a poll
            operation = "change_message_visibility_batch"
            for delivery, entry in todo.items():  # SQS keeps no notes, so it keeps the wait itself
                wait = min(delivery.not_before, delivery.received + _LONGEST) - now
                entry["VisibilityTimeout"] = math.ceil(max(wait, 0))
        try:
            for delivery, failure in self._client.call(operation, dict(todo)):
                if failure is None or is_final_on_sqs(failure):
                    del todo[delivery]
                if failure:
                    logger.warning(
                        "SQS did not %s %s: %s", action.value, delivery.id, failure["Code"]
                    )
        finally:
            deliveries[:] = todo
        if todo:
            raise RuntimeError(f"SQS failed {len(todo)} entries of a batch")

    def verify(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return list(deliveries)

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:  # or kombu would go on counting them against the prefetch
            self.channel.qos._delivered.pop(delivery.message.tag, None)

    def consume(self, queue: Queue, only_if_there: bool) -> None:
        known = self.channel.canonical_queue_name(queue.name) in self.channel._queue_cache
        if known or not only_if_there:
            self.consumer.add_queue(queue)
            self.consumer.consume()

    def limit_wait(self, seconds: float) -> None:
        self.channel.wait_time_seconds = min(self._long_poll, 1) if seconds < 1 else self._long_poll

    def stop_fetching(self) -> None:
        self._stopped = True
        super().stop_fetching()

    def lost(self, held: Sequence[Delivery]) -> None:
        self._stopped = True

    @property
    def fetching(self) -> bool:
        return self._polls > 0 and time.monotonic() < self._polls_end

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    def can_park(self, queue: str | None) -> bool:
        return bool(queue and not _is_fifo(queue))

    def _copy(self, delivery: Delivery) -> Outgoing:
        """Each hop is a new message. A longer visibility would count toward a redrive policy."""
        copy = super()._copy(delivery)
        if delivery.returns_at:
            wait = delivery.returns_at - time.monotonic()
            copy.properties["DelaySeconds"] = int(min(max(wait, 1), _LONGEST_DELAY))
        return copy

    def _channel_for_copies(self, delivery: Delivery) -> Any:
        # Only the consumer's channel knows the bindings.
        return self._client.channel if delivery.queue else self.channel

    def _read_visibility(self, queue: str) -> float:
        """kombu's option applies only to the queues that it creates."""
        try:
            client = self.channel.sqs(queue=self.channel.canonical_queue_name(queue))
            reply = client.get_queue_attributes(
                QueueUrl=self.channel._new_queue(queue), AttributeNames=["VisibilityTimeout"]
            )
            return float(reply["Attributes"]["VisibilityTimeout"])
        except Exception as exc:
            logger.debug("Could not read the visibility timeout of %s: %r", queue, exc)
            return float(self.channel.visibility_timeout)

    def _get(self, get: Callable[..., Any], queue: str, *args: Any, **kwargs: Any) -> Any:
        self._asking = queue
        return get(queue, *args, **kwargs)

    def _estimate(self, estimate: Callable[..., int], *args: Any) -> int:
        """What one call takes of a FIFO group is all that a batch can have of it."""
        fifo = self.host.budget.tasks and _is_fifo(self._asking)
        return _BATCH if fifo and self.host.budget.automatic else estimate(*args)

    def _poll(self, poll: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._polls += 1
        self._polls_end = time.monotonic() + self._long_poll + PATIENCE
        return poll(*args, **kwargs)

    def _on_reply(self, on_reply: Any, url: str, queue: str, reply: dict[str, Any]) -> Any:
        self._polls -= 1
        reply = reply or {}  # after a broken connection kombu has a list here, and would exit
        if not self._stopped:
            return on_reply(url, queue, reply)
        # A long poll cannot be called off, and may catch what we have just handed back.
        if messages := reply.get("Messages"):
            entries = [
                {"Id": str(n), "ReceiptHandle": message["ReceiptHandle"], "VisibilityTimeout": 0}
                for n, message in enumerate(messages)
            ]
            client = self.channel.sqs(queue=self.channel.canonical_queue_name(queue))
            client.change_message_visibility_batch(QueueUrl=url, Entries=entries)
        return 0

    def _restore_others(self, restore: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Ours are the registry's to return, and those that are running stay ours.
        delivered = self.channel.qos._delivered
        for tag, message in list(delivered.items()):
            if getattr(message, "is_tracked", False):
                del delivered[tag]
        return restore(*args, **kwargs)
