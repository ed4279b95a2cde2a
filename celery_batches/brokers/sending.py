"""Give the broker a chunk of messages at once, and learn what became of each.

A message is sent once the broker has said so, and then it leaves the list. One that stays there is
``uncertain`` if any attempt to send it got no answer, and otherwise the broker does not have it.
"""

import contextlib
import functools
import itertools
import struct
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from json.encoder import encode_basestring_ascii as json_string
from types import SimpleNamespace
from typing import Any, NamedTuple

import amqp
from amqp.exceptions import MessageNacked, RecoverableConnectionError
from amqp.serialization import dumps as amqp_dumps
from celery import uuid
from kombu.exceptions import OperationalError
from kombu.utils.functional import retry_over_time
from kombu.utils.json import dumps

from ..compat import hooks
from ..compat.producer import OWN_HEADERS, Outgoing, Route
from ..compat.types import AmqpChannel, Channel, Producer, VirtualChannel
from ..message import Parts, copy_of

__all__ = ["Outgoing", "Route", "giving_up_after", "send"]

#: What one call to SQS may have: entries, and bytes with some room for their attributes.
_SQS_ENTRIES = 10
_SQS_BYTES = 200_000
#: The keys of a retry policy that say how often to try, and when.
_SCHEDULE = "max_retries", "interval_start", "interval_step", "interval_max"
_FRAME = struct.Struct(">BHI").pack
_SIZE = struct.Struct(">I").pack


def modules_of(instance: object) -> set[str]:
    """Name the modules of a transport's or channel's classes, which tell its kind of broker."""
    return {cls.__module__ for cls in type(instance).__mro__}


def copy_to(
    exchange: str, key: str, parts: Parts, changes: dict[str, Any], timeout: float
) -> Outgoing:
    body, priority, content_type, encoding, headers, properties = copy_of(parts, changes)
    route = Route(exchange, key, priority, content_type, encoding, timeout=timeout)
    return Outgoing(body, headers, properties, route)


def is_final_on_sqs(failure: dict[str, Any]) -> bool:
    """Say whether an entry of a batch call would fail again."""
    return bool(failure["SenderFault"]) and "Throttl" not in failure["Code"]


def send(producer: Producer, messages: list[Outgoing]) -> None:
    """After an error, the list has those that the broker is not known to have."""
    route = messages[0].route

    def attempt() -> None:
        try:
            _send_once(producer, messages)
        except MessageNacked as exc:
            # kombu would reconnect and retry, and each other queue on the route would get it again.
            raise OperationalError(str(exc)) from exc
        except Exception as exc:
            # A retry would outlast the caller's timeout, or might repeat many messages.
            timed_out = route.timeout and isinstance(exc, TimeoutError)
            if timed_out or sum(message.uncertain for message in messages) > 1:
                raise OperationalError(f"The broker did not answer: {exc!r}") from exc
            raise

    if route.retry_policy is None:
        _send_once(producer, messages)
    else:
        producer.connection.ensure(producer, attempt, **route.retry_policy)()


def _send_once(producer: Producer, messages: list[Outgoing]) -> None:
    channel = producer.channel
    if isinstance(channel, amqp.Channel) and channel.connection is None:
        # kombu has reconnected for another user of the connection, such as the rpc backend.
        raise RecoverableConnectionError("The producer's channel is closed")
    with giving_up_after(messages[0].route.timeout, producer):
        for entity in {entity for m in messages if not m.like for entity in m.route.declare}:
            producer.maybe_declare(entity)  # again after a reconnect
        modules = modules_of(channel)
        to_lists = not any(m.route.exchange for m in messages) and not getattr(
            channel, "_expires", ()
        )
        if isinstance(channel, amqp.Channel):
            to_amqp(channel.connection, messages)
        elif "kombu.transport.redis" in modules and to_lists:
            _to_redis(channel, messages)
        elif "kombu.transport.SQS" in modules:
            _to_sqs(channel, messages)
        else:
            _one_by_one(channel, messages)


@contextlib.contextmanager
def giving_up_after(seconds: float | None, producer: Producer) -> Iterator[None]:
    """Limit each wait for RabbitMQ, and drop a connection that has kept one waiting.

    During an alarm RabbitMQ reads nothing more from a connection that has published. So it would
    not answer a declaration or a close either, and py-amqp waits for those without a limit.
    """
    client = producer.connection
    connection = client.connection if seconds and client and client.connected else None
    if not (seconds and isinstance(connection, amqp.Connection)):
        yield
        return

    timeouts: list[TimeoutError] = []
    wait = limited_wait(connection, lambda: seconds, timeouts.append)
    try:
        with hooks.AMQP_WAIT.replaced(connection, wait):
            yield
    except TimeoutError as exc:  # of a write
        timeouts.append(exc)
        raise
    finally:
        if timeouts:  # kombu may have turned it into another error
            client.collect()
            producer.revive(client)  # which connects when it is next used


def limited_wait(
    connection: Any, seconds: Callable[[], float], on_timeout: Callable[[TimeoutError], object]
) -> Callable[..., None]:
    """Return a ``drain_events`` that limits py-amqp's waits for an answer."""
    outer = connection.drain_events

    def wait(timeout: float | None = None) -> None:
        if timeout is not None:  # its caller has a limit, and may only be polling
            outer(timeout)
            return
        # py-amqp would begin the timeout anew at each heartbeat. The limit may shrink meanwhile.
        began = time.monotonic()
        while True:
            left = began + seconds() - time.monotonic()
            try:
                if connection.blocking_read(min(max(left, 0.001), 1)):
                    return
            except TimeoutError as exc:
                if left <= 0:
                    on_timeout(exc)
                    raise

    return wait


def _prepared(channel: Channel, message: Outgoing) -> Any:
    content = *message.route[2:5], message.headers, dict(message.properties)
    return channel.prepare_message(message.body, *content)


def publish_one(channel: Channel, message: Outgoing) -> None:
    route = message.route
    flags = dict.fromkeys(route.flags, True)
    channel.basic_publish(_prepared(channel, message), route.exchange, route.routing_key, **flags)


def _one_by_one(channel: Channel, messages: list[Outgoing]) -> None:
    while messages:
        messages[0].uncertain = True
        publish_one(channel, messages[0])
        del messages[0]


def _to_redis(channel: Any, messages: list[Outgoing]) -> None:
    import redis

    lists: dict[str, dict[Outgoing, str]] = {}
    prepare = functools.cache(functools.partial(_redis_filler, channel))
    for message in messages:
        if message.like:
            key, fill = prepare(message.like)
            lists.setdefault(key, {})[message] = fill(message)
        else:
            key, envelope = _envelope(channel, message)
            lists.setdefault(key, {})[message] = dumps(envelope)
    with channel.conn_or_acquire() as client, client.pipeline(transaction=len(lists) > 1) as pipe:
        client.ping()  # if this fails, it is certain that nothing was sent
        for key, envelopes in lists.items():
            pipe.lpush(key, *envelopes.values())
        try:
            replies = pipe.execute(raise_on_error=False)
        except (redis.ConnectionError, redis.TimeoutError):
            for message in messages:
                message.uncertain = True
            raise
    # A transaction goes on after a command has failed, so the other lists have their messages.
    errors = {
        message: reply
        for envelopes, reply in zip(lists.values(), replies, strict=True)
        if isinstance(reply, Exception)
        for message in envelopes
    }
    messages[:] = [message for message in messages if message in errors]
    if messages:
        raise errors[messages[0]]


def _envelope(channel: Any, message: Outgoing) -> tuple[str, dict[str, Any]]:
    """Return the list that a message goes to, and what kombu would push there."""
    envelope = _prepared(channel, message)
    queue = message.route.routing_key
    channel._inplace_augment_message(envelope, "", queue)
    priority = channel._get_message_priority(envelope, reverse=False)
    return channel._q_for_pri(queue, priority), envelope


def _redis_filler(channel: VirtualChannel, like: Outgoing) -> tuple[str, Callable[[Outgoing], str]]:
    """Return the list of a message's copies, and what fills in its envelope for each.

    That takes a fifth of the time that kombu takes to build and encode one.
    """
    marks = {name: uuid() for name in (*OWN_HEADERS, "body", "tag")}
    headers = {**like.headers, **{name: marks[name] for name in OWN_HEADERS}}
    key, envelope = _envelope(channel, Outgoing(b"", headers, like.properties, like.route))
    envelope["body"] = marks["body"]
    envelope["properties"].update(correlation_id=marks["id"], delivery_tag=marks["tag"])
    template = dumps(envelope).replace("%", "%%")
    for name, mark in marks.items():
        template = template.replace(f'"{mark}"', f"%({name})s")

    def fill(message: Outgoing) -> str:
        texts = {name: json_string(message.headers[name]) for name in OWN_HEADERS}
        texts["body"] = json_string(channel.encode_body(message.body, channel.body_encoding)[0])
        texts["tag"] = texts["id"]  # which is as new as any other random id
        return str(template % texts)

    return key, fill


class _SqsEntry(NamedTuple):
    message: Outgoing
    client: Any
    url: str
    fields: dict[str, Any]


class _SqsFault(RuntimeError):
    """SQS has failed some entries through no fault of theirs."""


#: The entries of the call to SQS that this thread is making.
_sqs_call: ContextVar[tuple[_SqsEntry, ...]] = ContextVar("sqs_call", default=())


def _to_sqs(channel: Channel, messages: list[Outgoing]) -> None:
    """kombu works out each message's call, and ten of those are made as one."""
    # An exchange may give a message to several queues.
    unsent = {message: _sqs_entries(channel, message) for message in messages}
    policy = messages[0].route.retry_policy
    schedule = (
        {"max_retries": 0} if policy is None else {k: policy[k] for k in _SCHEDULE if k in policy}
    )
    refusals: list[str] = []

    def attempt(group: list[_SqsEntry]) -> None:
        failures = _call_sqs(group)
        again = []
        for number, entry in enumerate(group):
            failure = failures.get(number)
            if failure is None:
                unsent[entry.message].remove(entry)
                entry.message.uncertain = True  # until each of its queues has it
            elif is_final_on_sqs(failure):
                refusals.append(failure["Code"])
            else:
                again.append(entry)
        group[:] = again
        if again:
            codes = sorted({failure["Code"] for failure in failures.values()})
            raise _SqsFault(f"SQS refused {len(failures)} messages: {', '.join(codes)}")

    try:
        for group in _sqs_groups([entry for entries in unsent.values() for entry in entries]):
            retry_over_time(attempt, _SqsFault, (group,), **schedule)
            if refusals:
                raise RuntimeError(f"SQS refused {len(refusals)} messages: {refusals[0]}")
    finally:
        messages[:] = [message for message in messages if unsent[message]]


def _sqs_entries(channel: Channel, message: Outgoing) -> list[_SqsEntry]:
    entries = []

    def client_for(stock: Any, *args: Any, **kwargs: Any) -> Any:
        client = stock(*args, **kwargs)

        def keep(QueueUrl: str, **fields: Any) -> None:
            entries.append(_SqsEntry(message, client, QueueUrl, fields))

        others = {
            name: getattr(client, name) for name in ("get_queue_url", "list_queues", "create_queue")
        }
        return SimpleNamespace(send_message=keep, **others)

    hooks.SQS_CLIENT.wrap(channel, client_for)
    try:
        publish_one(channel, message)
    finally:
        hooks.SQS_CLIENT.remove(channel)
    return entries


def _sqs_groups(entries: list[_SqsEntry]) -> Iterator[list[_SqsEntry]]:
    for _, same in itertools.groupby(entries, lambda entry: entry.url):
        group: list[_SqsEntry] = []
        for entry in same:
            size = sum(len(each.fields["MessageBody"]) for each in (*group, entry))
            if group and (len(group) == _SQS_ENTRIES or size > _SQS_BYTES):
                yield group
                group = []
            group.append(entry)
        yield group


def _call_sqs(group: list[_SqsEntry]) -> dict[int, dict[str, Any]]:
    """Return the failures by their entry's place."""
    client = group[0].client
    client.meta.events.register("response-received.sqs.SendMessageBatch", _on_sqs_attempt, __name__)
    entries = [{"Id": str(number), **entry.fields} for number, entry in enumerate(group)]
    token = _sqs_call.set(tuple(group))
    try:
        reply = client.send_message_batch(QueueUrl=group[0].url, Entries=entries)
    finally:
        _sqs_call.reset(token)
    return {int(failure["Id"]): failure for failure in reply.get("Failed", ())}


def _on_sqs_attempt(exception: Exception | None, response_dict: Any, **_: object) -> None:
    """botocore retries by itself and raises only the last error, which says nothing of the rest."""
    from botocore.exceptions import ConnectTimeoutError, EndpointConnectionError

    never_connected = isinstance(exception, (ConnectTimeoutError, EndpointConnectionError))
    answered = response_dict and response_dict["status_code"] < 500
    if not (never_connected or answered):
        for entry in _sqs_call.get():
            entry.message.uncertain = True


def to_amqp(connection: Any, messages: list[Outgoing]) -> None:
    # It is kept only after a send that went well, when no answer is still on its way.
    confirms = vars(connection).pop("batches_confirms", None) or _Confirms(connection)
    try:
        confirms.publish(messages)
    except (amqp.ChannelError, MessageNacked):  # py-amqp reopens a channel that the broker closes
        confirms.close()
        raise
    connection.batches_confirms = confirms


class _Confirms:
    """An AMQP channel whose confirms are ours to count."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._tags = itertools.count(1)
        self._unanswered: dict[int, Outgoing] = {}
        self._refused: dict[Outgoing, Exception] = {}
        self._channel = channel = connection.channel()
        channel.events["basic_ack"].add(self._take)
        channel.events["basic_nack"].add(self._on_nack)
        channel.events["basic_return"].add(self._on_return)
        channel.confirm_select()

    def publish(self, messages: list[Outgoing]) -> None:
        """Write all frames at once, and wait for the answer to each message."""
        connection = self._connection
        if len(messages) > 1:
            # A round trip finds a connection that has died, while it is still safe to try again.
            self._channel.confirm_select()
        data = b"".join(_frames(self._channel, messages, connection.frame_max - 8))
        self._unanswered = {next(self._tags): message for message in messages}
        try:
            with connection.transport.having_timeout(messages[0].route.timeout):
                connection.transport.write(data)
            while self._unanswered:
                connection.drain_events()
        finally:
            unanswered = set(self._unanswered.values()).difference(self._refused)
            for message in unanswered:
                message.uncertain = True
            messages[:] = [m for m in messages if m in unanswered or m in self._refused]
        if messages:
            raise self._refused[messages[0]]

    def close(self) -> None:
        self._channel.close()

    def _take(self, tag: int, multiple: bool) -> list[Outgoing]:
        tags = [earlier for earlier in self._unanswered if earlier <= tag] if multiple else [tag]
        return [self._unanswered.pop(tag) for tag in tags]

    def _on_nack(self, tag: int, multiple: bool) -> None:
        error = MessageNacked("The broker refused the message")
        self._refused.update(dict.fromkeys(self._take(tag, multiple), error))

    def _on_return(self, error: Exception, exchange: str, routing_key: str, returned: Any) -> None:
        """A mandatory message that reached no queue comes back with no tag, and is then acked."""
        wanted = exchange, routing_key, returned.properties.get("correlation_id")
        for message in self._unanswered.values():
            if (*message.route[:2], message.properties.get("correlation_id")) == wanted:
                self._refused[message] = error


def _frames(channel: AmqpChannel, messages: list[Outgoing], most: int) -> Iterator[bytes]:
    number = channel.channel_id
    methods = {}
    filler = functools.cache(functools.partial(_amqp_filler, channel))
    for message in messages:
        flags = message.route.flags
        where = *message.route[:2], "mandatory" in flags, "immediate" in flags
        if where not in methods:
            methods[where] = b"\0\x3c\0\x28" + amqp_dumps("Bssbb", (0, *where))
        if message.like:
            properties = filler(message.like)(message)
        else:
            properties = _prepared(channel, message)._serialize_properties()
        body = message.body
        body = (
            body.encode(message.route.content_encoding or "utf-8")
            if isinstance(body, str)
            else body
        )
        header = struct.pack(">HHQ", 60, 0, len(body)) + properties
        parts = [(1, methods[where]), (2, header)]
        parts += [(3, body[start : start + most]) for start in range(0, len(body), most)]
        for kind, payload in parts:
            yield _FRAME(kind, number, len(payload)) + payload + b"\xce"


def _amqp_filler(channel: AmqpChannel, like: Outgoing) -> Callable[[Outgoing], bytes]:
    """Return what serializes a copy's properties, in a sixth of the time that py-amqp takes."""
    shared = {key: value for key, value in like.headers.items() if key not in OWN_HEADERS}
    data = _prepared(
        channel, Outgoing(b"", shared, like.properties, like.route)
    )._serialize_properties()
    at = 3 + data[2]  # the table follows the flags, the content type and the encoding
    at += 1 + data[at]
    end = at + 4 + int.from_bytes(data[at : at + 4], "big")
    before = data[:at]
    table = data[at + 4 : end]
    after = data[end:]
    keys = [(key, bytes([len(key)]) + key.encode() + b"S") for key in OWN_HEADERS]
    old_id = like.headers["id"].encode()

    def fill(message: Outgoing) -> bytes:
        texts = [
            (start, message.headers[key].encode("utf-8", "surrogatepass")) for key, start in keys
        ]
        whole = table + b"".join(start + _SIZE(len(text)) + text for start, text in texts)
        return bytes(before + _SIZE(len(whole)) + whole + after.replace(old_id, texts[0][1]))

    return fill
