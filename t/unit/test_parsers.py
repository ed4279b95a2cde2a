"""The shortcuts read a message exactly as kombu and py-amqp would, or not at all."""

import math
import uuid
from datetime import datetime

import amqp
import kombu
import pytest
from amqp.serialization import decode_properties_basic, dumps
from celery import Celery
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu import serialization
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.utils import json

from celery_batches.brokers.amqp import frames
from celery_batches.brokers.redis import envelope
from celery_batches.compat.serialization import loads
from celery_batches.message import RawMessage

TEXT = st.text(max_size=20)
SCALARS = st.none() | st.booleans() | st.integers(-(2**40), 2**40) | TEXT
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(TEXT, SCALARS, max_size=3)


def published(**options):
    """Return the envelope that Celery publishes on a virtual transport."""
    with Celery(broker="memory://", set_as_current=False) as app:
        app.send_task("job", (1, "{"), task_id="the-id", queue="parsed", **options)
        with app.connection_for_read() as connection:
            return connection.default_channel._get("parsed")


def content_header(headers, **properties):
    message = amqp.Message(
        application_headers=headers,
        content_type="application/json",
        content_encoding="utf-8",
        reply_to="me",
        **properties,
    )
    return bytes(12) + message._serialize_properties()


def peek(message):
    header = content_header(message["headers"])
    task, id, plain = envelope.peek(json.dumps(message).encode())
    return (task.encode(), id.encode(), plain), frames.peek(header)


def test_a_plain_message_is_recognized_on_both_brokers():
    assert peek(published(headers={"tenant": "é"}, retries=2)) == ((b"job", b"the-id", True),) * 2


@pytest.mark.parametrize(
    "options",
    [
        {"countdown": 5},
        {"expires": 5},
        {"time_limit": 5},
        {"retries": "1"},
        {"headers": {"stamped_headers": ["mine"]}},
        {"countdown": 5, "headers": {"decoy": {"eta": None, "task": "other"}}},
    ],
)
def test_a_message_that_needs_a_closer_look_is_not(options):
    assert peek(published(**options)) == ((b"job", b"the-id", False),) * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "gzip"},
        *({"headers": {"odd": value}} for value in (uuid.uuid4(), "\ud800", math.inf, 10**30)),
    ],
)
def test_an_envelope_opens_as_kombu_opens_it(options):
    text = json.dumps(published(**options))
    with kombu.Connection("memory://") as connection:
        message = connection.default_channel.message_to_python(json.loads(text))
    assert envelope.decode(text.encode()) == RawMessage.from_kombu(message).parts()
    assert envelope.peek(text.encode())[:2] == ("job", "the-id")


@pytest.mark.parametrize("damage", [b"{", b'"\xff"', b"[" * 100_000], ids=len)
def test_an_envelope_that_is_no_json_is_known_by_its_task_and_keeps_its_bytes(damage):
    data = json.dumps(published(headers={"odd": "here"})).encode().replace(b'"here"', damage)
    task, id, _ = envelope.peek(data)
    message = RawMessage(None, "tag", envelope.decode, data, len(data))
    assert (task, id, message.readable_parts(task, id).body) == ("job", "the-id", data)


def unlike(value):
    return (
        value[::-1]
        if isinstance(value, (str, list))
        else value ^ 1
        if type(value) is int
        else value
    )


PROPERTIES = st.fixed_dictionaries(
    {},
    optional={
        "delivery_mode": st.integers(1, 2),
        "priority": st.integers(0, 9),
        "correlation_id": TEXT,
        "timestamp": st.integers(0, 2**40),
    },
)


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(TEXT, VALUES), PROPERTIES, TEXT, TEXT, st.booleans())
def test_frames_open_as_py_amqp_opens_them(headers, others, exchange, key, redelivered):
    # A table of the same shape, but other values, comes first and leaves its layout behind.
    twin = {key: unlike(value) for key, value in headers.items()}
    header = content_header(headers, **others)
    method = bytes(4) + dumps("sLbss", ["tag", 7, redelivered, exchange, key])
    frames.decode((method, content_header(twin, **others), b""))
    _, properties, delivery_info, *_ = frames.decode((method, header, b""))
    assert properties == decode_properties_basic(header, 12)[0]
    assert list(delivery_info.values()) == ["tag", 7, redelivered, exchange, key]


@pytest.mark.parametrize("value", [[1], [[1]], {"a": [1]}])
def test_what_is_changed_in_one_message_does_not_show_in_the_next(value):
    method = bytes(4) + dumps("sLbss", ["tag", 7, False, "", ""])
    delivery = method, content_header({"mine": value}), b""
    first = frames.decode(delivery)
    expected = repr(first)
    mine = first.headers["mine"]
    for each in [*(mine.values() if isinstance(mine, dict) else mine), mine, first.properties]:
        if each != 1:
            each.clear()
    assert repr(frames.decode(delivery)) == expected


@pytest.mark.parametrize(
    "value", [uuid.uuid4(), datetime(2030, 1, 2), "é", "\ud800", math.nan, -math.inf, 10**30, 1.0]
)
def test_a_json_body_is_read_as_kombu_reads_it(value):
    kind, encoding, text = serialization.dumps([[value], {"a": None}, {}], "json")
    expected = serialization.loads(text, kind, encoding)
    assert repr(loads(text.encode(), kind, encoding, {kind})) == repr(expected)


def test_kombu_is_called_only_for_a_body_that_needs_it(monkeypatch):
    kind = "application/json"
    with pytest.raises(DecodeError):
        loads(b"[", kind, "utf-8", {kind})
    with pytest.raises(ContentDisallowed):
        loads(b"[1]", kind, "utf-8", {"application/x-yaml"})
    monkeypatch.setattr(serialization, "loads", None)
    assert loads(b"[1]", kind, "utf-8", {kind}) == [1]
