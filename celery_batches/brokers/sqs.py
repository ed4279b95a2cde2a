"""Amazon SQS. A claim is a receipt handle, which any client may use until it is superseded."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..core.chunks import chunks
from ..core.inflight import Delivery, Verdict
from .generic import PATIENCE, Broker, Host, absent, open_channel, publish_copy

logger = logging.getLogger(__name__)

_BATCH = 10
#: SQS hides a message for at most 12 hours from its receipt. The minute allows for transit.
_LONGEST = 12 * 3600 - 60


class SqsClient:
    """The batched calls, on a client that gives up soon. Serves one thread."""

    renews_on_arrival = True
    per_call = _BATCH

    def __init__(self, connection: Any) -> None:
        config = {
            "connect_timeout": PATIENCE,
            "read_timeout": PATIENCE,
            "retries": {"total_max_attempts": 1},
            **(connection.transport_options.get("client-config") or {}),
        }
        self._channel = open_channel(connection, **{"client-config": config})
        with contextlib.suppress(AttributeError):  # before kombu 5.7 all channels share these
            self._channel._predefined_queue_clients = {}
        self._names = {q["url"]: name for name, q in self._channel.predefined_queues.items()}

    def call(
        self, operation: str, entries: dict[Delivery, dict[str, Any]]
    ) -> Iterator[tuple[Delivery, dict[str, Any] | None]]:
        """Yield each delivery with its failure, if any: a batch call succeeds even if they fail."""
        by_queue: dict[str, list[Delivery]] = {}
        for delivery in entries:
            by_queue.setdefault(delivery.message.delivery_info["sqs_queue"], []).append(delivery)
        for url, deliveries in by_queue.items():
            send = getattr(self._channel.sqs(queue=self._names.get(url)), operation)
            for chunk in chunks(deliveries, _BATCH):
                batch = [
                    {"Id": str(n), "ReceiptHandle": d.message.delivery_tag, **entries[d]}
                    for n, d in enumerate(chunk)
                ]
                reply = send(QueueUrl=url, Entries=batch)
                failures = {failure["Id"]: failure for failure in reply.get("Failed", ())}
                for n, delivery in enumerate(chunk):
                    yield delivery, failures.get(str(n))

    def period(self, lease: float) -> float:
        return lease

    def renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        now = time.monotonic()
        # SQS may honour a superseded handle, so one that could be is never used.
        lost = [delivery for delivery in deliveries if delivery.expires <= now]
        entries = {}
        for delivery in deliveries:
            left = int(delivery.received + _LONGEST - now)
            if delivery.expires > now and delivery.lease and left > 0:
                entries[delivery] = {"VisibilityTimeout": min(math.ceil(delivery.lease), left)}
        for delivery, failure in self.call("change_message_visibility_batch", entries):
            if failure is None:
                delivery.expires = now + entries[delivery]["VisibilityTimeout"]
            elif _is_final(failure):
                delivery.lease = None
                lost.append(delivery)
            else:
                delivery.renewed = False
        return lost

    def sweep(self, own: Callable[[], Iterable[Delivery]]) -> int:
        return 0

    def publish_copy(self, delivery: Delivery) -> None:
        publish_copy(self._channel, delivery, delivery.message.source_queue, redelivered=True)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._channel.close()


def _is_final(failure: dict[str, Any]) -> bool:
    return bool(failure["SenderFault"]) and "Throttl" not in failure["Code"]


class SqsBroker(Broker):
    keeps_claims = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._connection = host.consumer.connection.clone()
        self.open_leases = functools.partial(SqsClient, self._connection)
        self._long_poll = self.channel.wait_time_seconds
        self._stopped = False
        self._polls = 0
        self._polls_end = 0.0
        self._patch_channel()

    @functools.cached_property
    def _client(self) -> SqsClient:
        return SqsClient(self._connection)

    @staticmethod
    def missing(consumer: Any) -> list[str]:
        needs = ("_get_async", "_on_messages_ready", "qos._delivered", "predefined_queues")
        return absent(consumer.task_consumer.channel, (*needs, "_new_queue"))

    def admit(self, delivery: Delivery) -> None:
        message = delivery.message
        url = message.delivery_info.get("sqs_queue")
        names = (queue.name for queue in self.consumer.queues)
        message.source_queue = next((n for n in names if self.channel._new_queue(n) == url), None)
        delivery.claimed = "sqs_message" in message.delivery_info  # else deleted on receipt
        if delivery.claimed:
            message.is_tracked = True
            attributes = message.delivery_info["sqs_message"].get("Attributes", {})
            if int(attributes.get("ApproximateReceiveCount", 1)) > 1:
                message.delivery_info["redelivered"] = True
        self._make_room(delivery)

    def first_claim(self, lease: float) -> float:
        return float(self.channel.visibility_timeout)

    def settle(self, verdict: Verdict, deliveries: list[Delivery]) -> None:
        if verdict is Verdict.REPUBLISH:
            super().settle(verdict, deliveries)
            return
        if verdict is Verdict.REJECT:
            # kombu leaves the message to the queue's redrive policy, or its own backoff policy.
            super().settle(verdict, [d for d in deliveries if d.message.channel is self.channel])
            return
        now = time.monotonic()
        if verdict is Verdict.ACK:
            operation, entry = "delete_message_batch", {}
        else:  # kombu's requeue waits for as long as a poll
            operation, entry = "change_message_visibility_batch", {"VisibilityTimeout": 0}
        self.forget(deliveries)
        todo = {delivery: entry for delivery in deliveries if delivery.expires > now}
        try:
            for delivery, failure in self._client.call(operation, dict(todo)):
                if failure is None or _is_final(failure):
                    del todo[delivery]
                if failure:
                    logger.warning(
                        "SQS did not %s %s: %s", verdict.value, delivery.id, failure["Code"]
                    )
        finally:
            deliveries[:] = todo
        if todo:
            raise RuntimeError(f"SQS failed {len(todo)} entries of a batch")

    def verify(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        return list(deliveries)

    def forget(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:  # or kombu would go on counting them against the prefetch
            self.channel.qos._delivered.pop(delivery.message.delivery_tag, None)

    def limit_wait(self, seconds: float) -> None:
        self.channel.wait_time_seconds = min(self._long_poll, 1) if seconds < 1 else self._long_poll

    def stop_fetching(self) -> None:
        self._stopped = True
        super().stop_fetching()

    def lost(self) -> None:
        self._stopped = True

    @property
    def fetching(self) -> bool:
        return self._polls > 0 and time.monotonic() < self._polls_end

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    def _publish_copy(self, delivery: Delivery) -> None:
        if delivery.message.source_queue:
            self._client.publish_copy(delivery)
        else:  # only the consumer's channel knows the bindings
            super()._publish_copy(delivery)

    def _patch_channel(self) -> None:
        channel, qos = self.channel, self.channel.qos
        poll, on_reply = channel._get_async, channel._on_messages_ready
        restore_once = qos.restore_unacked_once

        def _poll(*args: Any, **kwargs: Any) -> Any:
            self._polls += 1
            self._polls_end = time.monotonic() + self._long_poll + 1
            return poll(*args, **kwargs)

        def _on_reply(url: str, queue: str, reply: dict[str, Any]) -> Any:
            self._polls -= 1
            if not self._stopped:
                return on_reply(url, queue, reply)
            # A long poll cannot be called off, and may catch what we have just handed back.
            if messages := reply.get("Messages"):
                entries = [
                    {
                        "Id": str(n),
                        "ReceiptHandle": message["ReceiptHandle"],
                        "VisibilityTimeout": 0,
                    }
                    for n, message in enumerate(messages)
                ]
                client = channel.sqs(queue=channel.canonical_queue_name(queue))
                client.change_message_visibility_batch(QueueUrl=url, Entries=entries)
            return 0

        def _restore_once(*args: Any, **kwargs: Any) -> Any:
            # Ours are the registry's to return, and those that are running stay ours.
            for tag, message in list(qos._delivered.items()):
                if getattr(message, "is_tracked", False):
                    del qos._delivered[tag]
            return restore_once(*args, **kwargs)

        channel._get_async, channel._on_messages_ready = _poll, _on_reply
        qos.restore_unacked_once = _restore_once
