"""A stored queue on SQS, through boto, for kombu cannot receive from a predefined, dotted name."""

import base64
import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from kombu.utils.json import loads

from ...core.chunks import chunks
from ...message import Parts, RawMessage
from .base import UNREADABLE, Refused, Stored, StoredQueue, in_order

logger = logging.getLogger(__name__)

#: The limits of a queue's retention, and what it is unless it has been set, in seconds.
_SHORTEST = 60
_LONGEST = 14 * 86400
_UNSET = 4 * 86400
_RETENTION = "MessageRetentionPeriod"
#: How the name begins of a FIFO group that has only one message.
_OWN_GROUP = "x-batches-"


class SqsQueue(StoredQueue):
    def declare(self, ttl: float | None) -> None:
        from botocore.exceptions import ClientError
        from kombu.transport.SQS import UndefinedQueueException

        try:
            url = self._url
        except UndefinedQueueException as exc:
            raise Refused(str(exc)) from exc
        except ClientError as exc:
            if re.search("AccessDenied|InvalidParameter", exc.response["Error"]["Code"]):
                raise Refused(str(exc)) from exc
            raise
        wanted = int(min(max(ttl or _LONGEST, _SHORTEST), _LONGEST))
        client = self._client
        try:
            reply = client.get_queue_attributes(QueueUrl=url, AttributeNames=[_RETENTION])
            if int(reply["Attributes"][_RETENTION]) == _UNSET != wanted:
                client.set_queue_attributes(QueueUrl=url, Attributes={_RETENTION: str(wanted)})
        except ClientError as exc:
            text = "SQS may drop the dead letters in %s after 4 days. Set its retention: %s"
            logger.warning(text, self.name, exc)

    def count(self) -> int:
        return int(self._channel._size(self.name))

    @cached_property
    def _url(self) -> str:
        return str(self._channel._new_queue(self.name))

    @property
    def _client(self) -> Any:
        return self._channel.sqs(queue=self._channel.canonical_queue_name(self.name))

    @contextlib.contextmanager
    def _holding(self) -> Iterator[list[Stored]]:
        #: By id, which stays the same if a message is received twice.
        self._received: dict[str, Any] = {}
        most = self._most()
        try:
            # They stay hidden for much longer than a pass takes, which is what killing it costs.
            while len(self._received) < most and self._receive(min(250 + most // 20, 43_000)):
                continue
            # The letters that 1.1 published together have one time, so their order is SQS's.
            messages = sorted(self._received.values(), key=_place)
            yield in_order((each["MessageId"], self._parts(each["Body"])) for each in messages)
        finally:
            show = self._client.change_message_visibility_batch
            self._call(show, list(self._received), VisibilityTimeout=0)

    def _receive(self, seconds: int) -> bool:
        """Say whether there was anything new."""
        reply = self._client.receive_message(
            QueueUrl=self._url,
            MaxNumberOfMessages=10,
            WaitTimeSeconds=1,  # a short poll asks only some of SQS's servers
            VisibilityTimeout=seconds,
            AttributeNames=["All"],
        )
        messages = {each["MessageId"]: each for each in reply.get("Messages", ())}
        new = messages.keys() - self._received
        self._received.update(messages)
        self.on_progress(len(new))
        for id, message in messages.items():
            # A FIFO queue delivers no more of a group while any of it is held. So each message
            # moves to a group of its own. Its body still names the first, for a replay.
            if self.name.endswith(".fifo") and not _place(message)[0].startswith(_OWN_GROUP):
                self._client.send_message(
                    QueueUrl=self._url,
                    MessageBody=message["Body"],
                    MessageGroupId=f"{_OWN_GROUP}{time.time_ns()}-{id}",
                    MessageDeduplicationId=id,
                )
                self._ack([id])
        return bool(new)

    def _parts(self, body: str) -> Parts:
        try:
            envelope = loads(body if body.startswith("{") else base64.b64decode(body))
            return RawMessage.from_kombu(self._channel.message_to_python(envelope)).parts()
        except Exception:
            return UNREADABLE

    def _ack(self, tags: list[Any]) -> None:
        self._call(self._client.delete_message_batch, tags)

    def _call(self, method: Callable[..., Any], ids: list[str], **fields: int) -> None:
        """Delete these messages or show them again, and so let go of them."""
        for some in chunks(ids, 10):
            entries = [
                {"Id": id, "ReceiptHandle": self._received.pop(id)["ReceiptHandle"], **fields}
                for id in some
            ]
            for failure in method(QueueUrl=self._url, Entries=entries).get("Failed", ()):
                logger.warning("A letter will reappear in %s later: %r", self.name, failure)


def _place(message: Any) -> tuple[str, str]:
    attributes = message["Attributes"]
    return attributes.get("MessageGroupId", ""), attributes["SentTimestamp"]
