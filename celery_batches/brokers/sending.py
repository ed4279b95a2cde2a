"""Give the broker a chunk of messages at once."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from json.encoder import encode_basestring_ascii as json_string
from types import SimpleNamespace
from typing import Any

import amqp
from amqp.exceptions import MessageNacked
from amqp.serialization import dumps as amqp_dumps
from celery import uuid
from kombu.utils.json import dumps

from ..compat import hooks
from ..compat.producer import OWN_HEADERS, Outgoing, Route

__all__ = ["Outgoing", "Route", "send"]

#: What one call to SQS may have: entries, and bytes with some room for their attributes.
_SQS_ENTRIES, _SQS_BYTES = 10, 200_000
_FRAME, _SIZE = struct.Struct(">BHI").pack, struct.Struct(">I").pack


def send(producer: Any, messages: list[Outgoing]) -> None:
    """After an error, the list has those that the broker is not known to have."""

    def attempt() -> None:
        try:
            _send_once(producer, messages)
        except Exception as exc:
            if sum(message.uncertain for message in messages) > 1:  # a retry might repeat them all
                raise RuntimeError(f"The broker did not answer: {exc!r}") from exc
            raise

    if (policy := messages[0].route.retry_policy) is None:
        _send_once(producer, messages)
    else:
        producer.connection.ensure(producer, attempt, **policy)()


def _send_once(producer: Any, messages: list[Outgoing]) -> None:
    for entity in {entity for m in messages if not m.like for entity in m.route.declare}:
        producer.maybe_declare(entity)  # again after a reconnect
    channel = producer.channel
    modules = {cls.__module__ for cls in type(channel).__mro__}
    direct = not any(message.route.exchange for message in messages)
    if any(message.route.flags for message in messages):
        _one_by_one(channel, messages)
    elif isinstance(channel, amqp.Channel):
        _to_amqp(channel.connection, messages)
    elif "kombu.transport.redis" in modules and direct and not getattr(channel, "_expires", ()):
        _to_redis(channel, messages)
    elif "kombu.transport.SQS" in modules:
        _to_sqs(channel, messages)
    else:
        _one_by_one(channel, messages)


def _prepared(channel: Any, message: Outgoing) -> Any:
    content = *message.route[2:5], message.headers, dict(message.properties)
    return channel.prepare_message(message.body, *content)


def _publish(channel: Any, message: Outgoing) -> None:
    route, flags = message.route, dict.fromkeys(message.route.flags, True)
    channel.basic_publish(_prepared(channel, message), route.exchange, route.routing_key, **flags)


def _one_by_one(channel: Any, messages: list[Outgoing]) -> None:
    while messages:
        messages[0].uncertain = True
        _publish(channel, messages[0])
        del messages[0]


def _to_redis(channel: Any, messages: list[Outgoing]) -> None:
    import redis

    lists: dict[str, list[str]] = {}
    prepare = functools.cache(functools.partial(_redis_filler, channel))
    for message in messages:
        if message.like:
            key, fill = prepare(message.like)
            lists.setdefault(key, []).append(fill(message))
        else:
            key, envelope = _envelope(channel, message)
            lists.setdefault(key, []).append(dumps(envelope))
    with channel.conn_or_acquire() as client, client.pipeline(transaction=len(lists) > 1) as pipe:
        client.ping()  # if this fails, it is certain that nothing was sent
        for key, envelopes in lists.items():
            pipe.lpush(key, *envelopes)
        try:
            pipe.execute()
        except (redis.ConnectionError, redis.TimeoutError):
            for message in messages:
                message.uncertain = True
            raise
    messages.clear()


def _envelope(channel: Any, message: Outgoing) -> tuple[str, dict[str, Any]]:
    """Return the list that a message goes to, and what kombu would push there."""
    envelope, queue = _prepared(channel, message), message.route.routing_key
    channel._inplace_augment_message(envelope, "", queue)
    priority = channel._get_message_priority(envelope, reverse=False)
    return channel._q_for_pri(queue, priority), envelope


def _redis_filler(channel: Any, like: Outgoing) -> tuple[str, Callable[[Outgoing], str]]:
    """Return the list of a message's copies, and what fills in its envelope for each."""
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


def _to_sqs(channel: Any, messages: list[Outgoing]) -> None:
    """kombu works out each message's call, and ten of those are made as one."""
    calls: list[tuple[Outgoing, Any, dict[str, Any]]] = []
    for message in messages:

        def client_for(stock: Any, *args: Any, message: Outgoing = message, **kwargs: Any) -> Any:
            client = stock(*args, **kwargs)
            others = {
                name: getattr(client, name)
                for name in ("get_queue_url", "list_queues", "create_queue")
            }
            return SimpleNamespace(
                send_message=lambda **c: calls.append((message, client, c)), **others
            )

        hooks.SQS_CLIENT.wrap(channel, client_for)
        try:
            _publish(channel, message)
        finally:
            hooks.SQS_CLIENT.remove(channel)

    for group in _sqs_groups(calls):
        entries = [{"Id": str(n), **call} for n, (_, _, call) in enumerate(group)]
        url = [entry.pop("QueueUrl") for entry in entries][-1]
        for message, _, _ in group:
            message.uncertain = True
        failed = group[0][1].send_message_batch(QueueUrl=url, Entries=entries).get("Failed", ())
        refused = {group[int(failure["Id"])][0] for failure in failed}
        for message, _, _ in group:
            message.uncertain = False
        sent = {message for message, _, _ in group} - refused
        messages[:] = [message for message in messages if message not in sent]
        if failed:
            raise RuntimeError(f"SQS refused {len(failed)} messages: {failed[0]['Code']}")


def _sqs_groups(calls: list[Any]) -> Iterator[list[Any]]:
    for _, same in itertools.groupby(calls, lambda call: call[2]["QueueUrl"]):
        group: list[Any] = []
        for call in same:
            size = sum(len(each[2]["MessageBody"]) for each in (*group, call))
            if group and (len(group) == _SQS_ENTRIES or size > _SQS_BYTES):
                yield group
                group = []
            group.append(call)
        yield group


def _to_amqp(connection: Any, messages: list[Outgoing]) -> None:
    """Write all frames at once, on a channel whose confirms are ours to count."""
    unanswered, refused = dict(enumerate(messages, 1)), []

    def answered(tag: int, multiple: bool) -> list[Outgoing]:
        tags = [earlier for earlier in unanswered if earlier <= tag] if multiple else [tag]
        return [unanswered.pop(tag) for tag in tags]

    channel = connection.channel()
    channel.events["basic_ack"].add(answered)
    channel.events["basic_nack"].add(lambda *answer: refused.extend(answered(*answer)))
    channel.confirm_select()
    data = b"".join(_frames(channel, messages, connection.frame_max - 8))
    timeout = messages[0].route.timeout
    try:
        with connection.transport.having_timeout(timeout):
            connection.transport.write(data)
        while unanswered:
            connection.drain_events(timeout=timeout)
    except amqp.ChannelError:  # py-amqp has opened it again
        channel.close()
        raise
    finally:
        for message in unanswered.values():
            message.uncertain = True
        messages[:] = [*refused, *unanswered.values()]
    channel.close()
    if refused:
        raise MessageNacked(f"The broker refused {len(refused)} messages")


def _frames(channel: Any, messages: list[Outgoing], most: int) -> Iterator[bytes]:
    number, methods = channel.channel_id, {}
    filler = functools.cache(functools.partial(_amqp_filler, channel))
    for message in messages:
        where = message.route[:2]
        if where not in methods:
            methods[where] = b"\0\x3c\0\x28" + amqp_dumps("Bssbb", (0, *where, False, False))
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


def _amqp_filler(channel: Any, like: Outgoing) -> Callable[[Outgoing], bytes]:
    """Return what serializes a copy's properties, in a sixth of the time that py-amqp takes."""
    shared = {key: value for key, value in like.headers.items() if key not in OWN_HEADERS}
    data = _prepared(
        channel, Outgoing(b"", shared, like.properties, like.route)
    )._serialize_properties()
    at = 3 + data[2]  # the table follows the flags, the content type and the encoding
    at += 1 + data[at]
    end = at + 4 + int.from_bytes(data[at : at + 4], "big")
    before, table, after = data[:at], data[at + 4 : end], data[end:]
    keys = [(key, bytes([len(key)]) + key.encode() + b"S") for key in OWN_HEADERS]
    old_id = like.headers["id"].encode()

    def fill(message: Outgoing) -> bytes:
        texts = [
            (start, message.headers[key].encode("utf-8", "surrogatepass")) for key, start in keys
        ]
        whole = table + b"".join(start + _SIZE(len(text)) + text for start, text in texts)
        return bytes(before + _SIZE(len(whole)) + whole + after.replace(old_id, texts[0][1]))

    return fill
