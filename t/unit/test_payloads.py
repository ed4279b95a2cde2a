"""A payload or result arrives equal to what was sent, or its sender is told which field differs."""

import dataclasses
import enum
import itertools
import json
import math
import subprocess
import sys
import threading
import time
import traceback
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import celery
import pytest
from celery import Celery, chord, group
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kombu.exceptions import EncodeError
from kombu.utils import json as kombu_json
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    SecretBytes,
    SecretStr,
    TypeAdapter,
    computed_field,
    create_model,
    model_validator,
)
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from celery_batches import Batches, InvalidPayload, SimpleRequest, batch_task
from celery_batches.client import payloads
from celery_batches.testing import fake_worker, make_request, run_batch

T = TypeVar("T")
BINARY = b"\xff\x00\xfe"
NOON = datetime(2030, 1, 2, 12)
Cents = Annotated[int, AfterValidator(lambda n: n * 100)]
Revealed = Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")]


def model(config=None, /, **fields):
    return create_model("Model", __config__=config, **fields)


def holding(kind, value, **config):
    return model(ConfigDict(**config), field=(kind, ...))(field=value)


class User(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")


class Row(BaseModel):
    id: int = Field(alias="pk")
    external_id: int = Field(alias="id")


class Price(BaseModel):
    cents: Cents


class Revalidated(Price, revalidate_instances="always"):
    pass


class Taxed(BaseModel):
    cents: int

    @model_validator(mode="after")
    def add_tax(self):
        self.cents *= 2
        return self


class Patch(BaseModel, frozen=True):
    name: str = ""
    email: str | None = None


class LongerPatch(Patch):
    phone: str


class Login(BaseModel):
    password: SecretStr


class Stamped(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    at: datetime = NOON
    email: str | None = None
    tags: list[str] = Field(default_factory=list)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    name: str | None = None


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str | None = None


class Square(BaseModel, extra="forbid"):
    side: int

    @computed_field
    def area(self) -> int:
        return self.side**2

    @cached_property
    def perimeter(self):
        return 4 * self.side


class Camel(BaseModel, alias_generator=to_camel):
    user_id: int


class Page(BaseModel, Generic[T]):
    items: list[T]


class EqualById(BaseModel):
    cents: Cents

    def __eq__(self, other):
        return True


class Session(BaseModel):
    _token: str = PrivateAttr("")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: float
    data: bytes = b""
    id: UUID = dataclasses.field(default_factory=uuid4)


@dataclasses.dataclass
class Doubled:
    x: int

    def __post_init__(self):
        self.x *= 2


class Change(TypedDict):
    day: date
    patch: Patch


def changed(value, change):
    change(value)
    return value


def broken(value):
    raise ValueError(value)


def state(value):
    """What must survive, in a form for which ``==`` is exact and NaN equals itself."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        # A generated value or a tag has to be sent, and so arrives as set.
        optional = [
            name
            for name, field in fields.items()
            if field.default_factory in (None, list) and name != "kind"
        ]
        values = {name: getattr(value, name) for name in fields}
        unset = set(optional) - value.model_fields_set
        return type(value), state(values), state(value.model_extra), unset
    if dataclasses.is_dataclass(value):
        return type(value), state(vars(value))
    if isinstance(value, dict):
        return {key: state(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(state, value))
    if isinstance(value, datetime):
        return datetime, value.isoformat()
    return "NaN" if value != value else value


def new_app(**conf):
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    app.conf.update(conf)
    return app


def receiver(app, kind, retries=0):
    """Return a task that takes a ``kind``, and the list of the payloads that it has seen."""
    seen = []

    def body(requests):
        for request in requests:
            seen.append(request.payload)
            request.retry(countdown=0) if request.retries < retries else request.succeed()

    if kind is not None:
        body.__annotations__["requests"] = list[SimpleRequest[kind]]
    return batch_task(app=app, name="receiver", shared=False, flush_every=1)(body), seen


def returning(app, values, base=None, **options):
    def body(requests):
        for request in requests:
            request.succeed(values[request.args[0]])

    options = {"name": "returning", "shared": False, "flush_every": len(values), **options}
    return (app.task(base=base, **options) if base else batch_task(app=app, **options))(body)


def send(way, kind, value):
    """Return each payload that the body sees, or raise what the sender gets."""
    app = new_app(task_always_eager=way == "eager")
    task, seen = receiver(app, kind, retries=way in ("retry", "eager"))
    first = returning(app, [value])
    if way == "run_batch":
        run_batch(task, [make_request(value)])
    elif way == "eager":
        task.delay(value).get()
    else:
        with fake_worker(task, first):
            if way == "chain":
                (first.s(0) | task.s()).delay().parent.get()
            elif way == "signature":
                app.signature(kombu_json.loads(kombu_json.dumps(task.s(value)))).delay().get()
            elif way == "delay_many":
                task.delay_many([(value,)] * 2)[1].get()
            else:
                task.delay(value).get()
    assert len(seen) == (2 if way in ("retry", "eager", "delay_many") else 1)
    return seen


WAYS = "delay", "delay_many", "signature", "retry", "eager", "run_batch", "chain"

ARRIVE = {
    "serialization alias": User(user_id=7),
    "an alias that is another's name": Row(pk=1, id=999),
    "alias generator": Camel(userId=7),
    "alias path": model(n=(int, Field(0, validation_alias=AliasPath("a", 0))))(a=[7]),
    "alias choices": model(n=(int, Field(0, validation_alias=AliasChoices("a", "b"))))(b=7),
    "unset": Patch(name="x"),
    "set to its default": Patch(email=None),
    "unset at depth": holding(dict[str, list[Patch | int]], {"a": [Patch(name="x"), 1]}),
    "unset in a set": holding(frozenset[Patch], {Patch(name="x")}),
    "unset beside a generated value": Stamped(),
    "generated values at depth": holding(list[Stamped], [Stamped(), Stamped(email="a")]),
    "an unset tag": holding(Annotated[Cat | Dog, Field(discriminator="kind")], Dog()),
    "a union with no discriminator": holding(Cat | Dog, Dog()),
    "inf in Any": holding(dict[str, Any], {"a": math.inf, "b": [-math.inf, math.nan]}),
    "NaN": holding(list[float], [math.nan, -math.inf]),
    "binary": holding(bytes, BINARY),
    "binary in a strict model": holding(
        tuple[bytes, bytes, datetime, set[int], Colour, timedelta, dict[int, Decimal]],
        (BINARY, b"text", NOON, {1}, Colour.RED, timedelta(1), {1: Decimal("1.10")}),
        strict=True,
    ),
    "binary as base64": holding(bytes, BINARY, ser_json_bytes="base64", val_json_bytes="base64"),
    "strict": holding(tuple[datetime, set[int]], (NOON, {1}), strict=True),
    "a repeated hour": holding(
        datetime, datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    ),
    "a secret with a serializer": holding(Revealed, "hunter2"),
    "computed and cached": changed(Square(side=2), lambda square: square.perimeter),
    "extras": model(ConfigDict(extra="allow"))(more=[1, math.inf]),
    "an excluded default": model(n=(int, Field(0, exclude=True)))(),
    "a default of the wrong type": model(n=(int, None))(),
    "Json": holding(Json[list[int]], "[1]"),
    "root model": RootModel[list[Patch]]([Patch(name="x")]),
    "generic": Page[int](items=[1]),
    "dataclass": Point(math.inf, BINARY),
}
ARRIVE_AS = {
    "bytes": (bytes, BINARY),
    "text as bytes": (bytes, b"text"),
    "list": (list[Row], [Row(pk=1, id=999)]),
    "TypedDict": (Change, {"day": date(2030, 1, 2), "patch": Patch(name="x")}),
    "tuple": (tuple[set[int], float], ({1}, -math.inf)),
}
REFUSED = {
    "secret": (Login(password="hunter2"), "password"),
    "secret bytes": (holding(list[SecretBytes], [b"hunter2"]), "field.0"),
    "validator": (Price(cents=4242), "cents"),
    "deep validator": (holding(dict[str, list[Price]], {"a": [{"cents": 4242}]}), "a.0.cents"),
    "overridden ==": (EqualById(cents=4242), "cents"),
    "__post_init__": (Doubled(4242), "x"),
    "excluded": (model(n=(int, Field(0, exclude=True)))(n=4242), "n"),
    "excluded and required": (model(n=(int, Field(exclude=True)))(n=4242), "n"),
    "private": (changed(Session(), lambda s: setattr(s, "_token", "hunter2")), "_token"),
    "subclass": (holding(Patch, LongerPatch(phone="4242")), "field.phone"),
    "a time in Any": (holding(dict[str, Any], {"at": NOON}), "field.at"),
    "a tuple in Any": (holding(Any, (4242,)), "field"),
    "an object in Any": (holding(Any, [object()]), "field.0"),
    "a date that reads as text": (holding(str | date, date(4242, 1, 1)), "field"),
    "kombu's wrapper": (holding(Any, {"__type__": "decimal", "__value__": "4242"}), "field"),
    "a serializer raises": (holding(Annotated[str, PlainSerializer(broken)], "hunter2"), "field"),
    "invalid since": (changed(User(), lambda u: setattr(u, "user_id", "hunter2")), "user_id"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ARRIVE)
def test_a_model_arrives_as_it_was_sent(name, way):
    value = ARRIVE[name]
    before = state(value), set(getattr(value, "model_fields_set", ()))
    for payload in send(way, type(value), value):
        assert state(payload) == state(value)
    assert (state(value), getattr(value, "model_fields_set", set())) == before


@pytest.mark.parametrize("way", WAYS[:-1])
@pytest.mark.parametrize("name", ARRIVE_AS)
def test_a_payload_of_another_type_arrives_as_it_was_sent(name, way):
    kind, value = ARRIVE_AS[name]
    for payload in send(way, kind, value):
        assert state(payload) == state(value)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", REFUSED)
def test_what_would_arrive_different_is_refused_by_field_and_not_by_value(name, way):
    value, field = REFUSED[name]
    with pytest.raises(EncodeError, match=rf"as it was sent: \S*{field}\b") as caught:
        send(way, type(value), value)
    text = "".join(traceback.format_exception(caught.value))
    assert "hunter2" not in text
    assert "4242" not in text


@pytest.mark.parametrize(
    ("kind", "value", "field"),
    [
        (None, Login(password="x"), "password"),
        (None, {"logins": [Login(password="x")]}, "logins.0.password"),
        (None, {"patch": Patch(), "key": SecretStr("x")}, "key"),
        (Patch, LongerPatch(phone="1"), "phone"),
        (Patch, {"name": SecretStr("x")}, "name"),
        (Login, {"password": SecretStr("x")}, "password"),
        (list[Revalidated], [Revalidated(cents=5)], "cents"),
        (Page[Price], {"items": [Price(cents=5)]}, "items.0.cents"),
        (dict[str, Any], {"at": NOON}, "at"),
        (list[Taxed], [Taxed(cents=5)], "cents"),
        (Page[Taxed], {"items": [Taxed(cents=5)]}, "cents"),
        (Page[Revalidated], {"items": [Revalidated(cents=5)]}, "cents"),
    ],
)
def test_a_payload_is_refused_whatever_holds_it(kind, value, field):
    before = state(value)
    with pytest.raises(EncodeError, match=rf"as it was sent: (\S+\.)?{field}\b"):
        send("delay", kind, value)
    assert state(value) == before


def test_a_generated_value_is_sent_even_if_the_next_would_be_the_same():
    today = [1]
    kind = model(day=(int, Field(default_factory=lambda: today[0])))
    task, seen = receiver(new_app(), kind)
    signature = task.s(kind())
    today[0] = 2
    signature.apply()
    assert [payload.day for payload in seen] == [1]


def test_a_default_that_was_changed_in_place_is_sent():
    value = model(a=(list[int], []), b=(list[int], Field(default_factory=list)))()
    value.a.append(1)
    value.b.append(2)
    assert send("delay", type(value), value) == [value]


@pytest.mark.parametrize("way", WAYS[:-1])
def test_a_dict_for_a_model_is_validated_once(way):
    kind = model(cents=(Cents, ...), at=(datetime, ...), id=(UUID, Field(default_factory=uuid4)))
    for payload in send(way, kind, {"cents": 5, "at": NOON}):
        assert (payload.cents, payload.at) == (500, NOON)


def test_dicts_and_models_may_be_mixed():
    sent = [{"email": "a"}, Patch(name="x")]
    assert state(send("delay", list[Patch], sent)) == state([[Patch(email="a"), Patch(name="x")]])


def test_an_invalid_dict_fails_in_the_worker():
    task, _ = receiver(new_app(), Stamped)
    with fake_worker(task):
        result = task.delay({"at": NOON, "email": 1})
        assert type(result.result) is InvalidPayload


@pytest.mark.parametrize(
    ("kind", "argument", "expected"),
    [
        (Row, {"pk": 1, "id": 999}, Row(pk=1, id=999)),
        (Camel, {"userId": 7}, Camel(userId=7)),
        (Camel, {"user_id": 7}, Camel(userId=7)),
        (Price, {"cents": 5}, Price(cents=5)),
        (Login, {"password": "x"}, Login(password="x")),
        (Patch, {"name": "x", "email": None}, Patch(name="x", email=None)),
        (dict[str, Any], {"at": NOON}, {"at": NOON.isoformat()}),
    ],
)
def test_a_dict_from_a_stock_producer_validates_and_is_retried(kind, argument, expected):
    app = new_app()
    task, seen = receiver(app, kind, retries=1)
    with fake_worker(task):
        app.send_task(task.name, (argument,)).get()
    assert state(seen) == state([expected] * 2)


def test_a_model_that_a_stock_producer_pickled_is_taken_as_it_is():
    app = new_app(accept_content=["pickle", "json"])
    task, seen = receiver(app, Login)
    with fake_worker(task):
        app.send_task(task.name, (Login(password="x"),), serializer="pickle")
    assert seen == [Login(password="x")]


@pytest.mark.parametrize("name", [name for name in ARRIVE if "binary" not in name][:-1])
def test_a_message_is_plain_json_that_pydantic_alone_reads(name):
    """This is how a worker of version 1.1 reads it."""
    value = ARRIVE[name]
    task, _ = receiver(new_app(), type(value))
    text = json.dumps(task.s(value).args[0])
    read = TypeAdapter(type(value)).validate_json(text, by_alias=True, by_name=True)
    assert state(read) == state(value)


@pytest.mark.parametrize("base", [None, Batches])
def test_a_refused_result_fails_its_request_alone(base):
    task = returning(new_app(), [Patch(), {"a": [Login(password="x")]}, [Camel(userId=7)]], base)
    with fake_worker(task):
        first, refused, last = task.delay_many([(0,), (1,), (2,)])
        assert (first.get(), last.get()) == ({"name": "", "email": None}, [{"userId": 7}])
        with pytest.raises(EncodeError, match=r"a\.0\.password"):
            refused.get()


def test_a_result_that_nobody_receives_is_not_refused():
    task = returning(new_app(), [Login(password="x")], ignore_result=True)
    assert run_batch(task, [make_request(0)])[0].state == "SUCCESS"


def test_a_results_keys_do_not_depend_on_its_values():
    task = returning(new_app(), [User(), User(user_id=7)])
    results = run_batch(task, [make_request(0), make_request(1)])
    assert [result.value for result in results] == [{"user_id": 0}, {"user_id": 7}]


def test_a_result_keeps_its_computed_fields():
    class Open(Square, extra="ignore"):
        pass

    assert returning(new_app(), [Open(side=2)]).apply((0,)).get() == {"side": 2, "area": 4}


def test_unset_fields_stay_unset_through_a_chord():
    app = new_app()
    patches = [Patch(name="x"), Patch(email=None)]
    header = returning(app, patches)
    task, seen = receiver(app, list[Patch])
    with fake_worker(task, header):
        chord([header.s(0), header.s(1)], task.s(), app=app).delay()
    assert state(seen) == state([patches])


class Out(BaseModel, use_enum_values=True):
    name: str
    status: str = "ok"
    error: str = None
    colour: Colour = Colour.RED
    tags: list[str] = ()


OUT = {"name": "a", "status": "ok", "error": None, "colour": "red", "tags": []}


def passed_on(value, kind, canvas=lambda first, second: first | second):
    """Return the stored result, and the payloads of the task that follows."""
    app = new_app()
    first = returning(app, [value])
    task, seen = receiver(app, kind)
    with fake_worker(first, task):
        canvas(first.s(0).set(task_id="first"), task.s()).delay()
        return app.AsyncResult("first").get(), seen


def for_a_link(value, link, app=None):
    request = make_request(0)
    request.callbacks = [link]
    return payloads.dump_result(returning(app or new_app(), [value]), [request], value)


def test_a_stored_result_has_its_unset_fields():
    assert returning(new_app(), [Out(name="a")]).apply((0,)).get() == OUT


@pytest.mark.parametrize(
    "canvas",
    [
        lambda first, second: first | second,
        lambda first, second: first.set(link=[second]),
        lambda first, second: first | group([second], app=second.type.app),
    ],
)
@pytest.mark.parametrize("kind", [None, dict, model(status=(str, "new"))])
def test_a_next_task_of_another_type_gets_the_defaults(kind, canvas):
    stored, (payload,) = passed_on(Out(name="a"), kind, canvas)
    assert stored == OUT
    assert dict(payload)["status"] == "ok"


def test_a_partial_update_stays_partial_inside_another_model():
    value = model(patch=(Patch, ...), status=(str, "ok"))(patch=Patch(email="a"))
    _, (payload,) = passed_on(value, model(patch=(Patch, ...), status=(str, "new")))
    assert (payload.status, payload.patch.model_fields_set) == ("ok", {"email"})


def test_a_task_that_is_not_known_gets_the_defaults_but_none():
    expected = {name: value for name, value in OUT.items() if value is not None}
    assert for_a_link(Out(name="a"), {"task": "elsewhere"}) == expected


@pytest.mark.parametrize("value", [Price(cents=5), model(cents=(Cents, 5))()])
def test_a_result_is_checked_for_a_task_that_is_not_known(value):
    with pytest.raises(EncodeError, match="cents"):
        for_a_link(value, {"task": "elsewhere"})
    assert for_a_link(value, {"task": "elsewhere", "immutable": True}) == dict(value)


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="Celery has no pydantic option")
def test_a_result_is_checked_for_a_task_that_celery_validates():
    def body(price: Price):
        pass

    app = new_app()
    task = app.task(pydantic=True, autoretry_for=(OSError,), shared=False)(body)
    with pytest.raises(EncodeError, match="cents"):
        for_a_link(Price(cents=5), task.s(), app)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ({"id": 999}, (0, 999)),
        ({"pk": 1}, (1, 0)),
        ({"pk": 1, "id": 999}, (1, 999)),
        ({"id": 1, "external_id": 999}, (1, 999)),  # as version 1.1 queued it
    ],
)
def test_one_key_does_not_fill_two_fields(argument, expected):
    kind = model(id=(int, Field(0, alias="pk")), external_id=(int, Field(0, alias="id")))
    ((row,),) = send("delay", list[kind], [argument])
    assert (row.id, row.external_id) == expected


Day = Annotated[date, PlainSerializer(lambda day: day.strftime("%d/%m/%Y"))]
Loose = dataclasses.make_dataclass("Loose", [("meta", dict), ("x", int, None)])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Price(cents=5), {"cents": 500}),
        (holding(Day, date(2030, 1, 2)), {"field": "02/01/2030"}),
        (Loose({"box": (1, 2)}), {"meta": {"box": [1, 2]}, "x": None}),
        (model(n=(int, Field(0, exclude=True)))(n=1), {}),
        (holding(Any, [math.inf, None]), {"field": [math.inf, None]}),
        (holding(str, "**********"), {"field": "**********"}),
        (holding(Revealed, "x"), {"field": "x"}),
    ],
)
def test_what_nothing_validates_again_is_dumped_as_its_model_says(value, expected):
    assert returning(new_app(), [value]).apply((0,)).get() == expected
    assert passed_on(value, None) == (expected, [expected])
    assert send("delay", None, value) == [expected]


class Locked(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    _lock: Any = PrivateAttr(default_factory=threading.Lock)
    _made: int = PrivateAttr(default_factory=time.monotonic_ns)
    _later: Any = None

    def model_post_init(self, context):
        self._later = threading.Lock()
        self._undeclared = threading.Lock()


# ``run_batch`` copies its arguments, which a lock does not allow.
@pytest.mark.parametrize("way", [way for way in WAYS if way != "run_batch"])
@pytest.mark.parametrize("value", [Locked(), holding(list[Locked], [Locked()])])
def test_private_attributes_that_the_receiver_rebuilds_are_not_compared(value, way):
    for payload in send(way, type(value), value):
        assert state(payload) == state(value)


@pytest.fixture
def np():
    return pytest.importorskip("numpy")


@pytest.mark.parametrize("base", [None, Batches])
def test_numpy_results_are_stored_as_lists_and_numbers(np, base):
    pairs = [
        (np.array([[1.5, np.inf]], dtype="float32"), [[1.5, math.inf]]),
        (np.int64(3), 3),
        ({np.str_("a"): [np.bool_(True), (np.arange(2),)]}, {"a": [True, [[0, 1]]]}),
        (np.array([np.float16(2), "a"], dtype=object), [2, "a"]),
        (holding(dict[str, Any], {"a": np.array([np.inf])}), {"field": {"a": [math.inf]}}),
        (holding(Any, [np.float32(0.5), np.int8(1)]), {"field": [0.5, 1]}),
    ]
    task = returning(new_app(), [value for value, _ in pairs], base)
    with fake_worker(task):
        results = task.delay_many((n,) for n in range(len(pairs)))
        assert [result.get() for result in results] == [stored for _, stored in pairs]


def test_a_dataclass_of_arrays_is_stored(np):
    scored = dataclasses.make_dataclass("Scored", [("scores", np.ndarray)])
    later = dataclasses.make_dataclass("Later", [("scores", "NotImported")])
    loose = dataclasses.make_dataclass("Loose", [("scores", list[float])])
    task = returning(new_app(), [[kind(np.ones(2, "float32")) for kind in (scored, later, loose)]])
    assert task.apply((0,)).get() == [{"scores": [1, 1]}] * 3


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]", "complex64"])
def test_a_numpy_value_that_json_would_change_is_refused(np, dtype):
    task = returning(new_app(), [{"at": np.zeros(1, dtype)}], Batches)
    with pytest.raises(EncodeError, match=r"as it was sent: at$"):
        task.apply((0,)).get()


def test_an_array_is_left_to_a_serializer_that_carries_it(np, monkeypatch):
    array = np.arange(2)
    pickling = returning(new_app(result_serializer="pickle"), [[array]])
    assert pickling.apply((0,)).get()[0] is array
    if not hasattr(kombu_json, "register_type"):  # before kombu 5.3
        return
    monkeypatch.setattr(kombu_json, "_encoders", dict(kombu_json._encoders))
    kombu_json.register_type(np.ndarray, None, np.ndarray.tobytes)
    assert returning(new_app(), [array], Batches).apply((0,)).get() is array


def test_numpy_is_not_imported_to_look_for_arrays():
    script = """
import sys
from celery_batches import batch_task
@batch_task
def task(requests):
    requests[0].succeed({"a": [(1,)]})
print(task.apply(([1],)).state, {"numpy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "SUCCESS set()\n"


# Generated models. A shape is a type, a strategy for its values, and whether it may be refused.

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab"), inner, max_size=2),
    max_leaves=3,
)
LEAF_SHAPES = [
    (int, st.integers(), False),
    (float, st.floats(), False),
    (str, st.text(max_size=3), False),
    (bytes, st.binary(max_size=3), False),
    (datetime, st.datetimes(), False),
    (UUID, st.uuids(), False),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False), False),
    (Colour, st.just(Colour.RED), False),
    (set[int], st.sets(st.integers(), max_size=2), False),
    (Any, JSON_VALUES, False),
    (Any, st.dates() | st.binary(max_size=2) | st.tuples(st.integers()), True),
    (Cents, st.integers(), True),
    (SecretStr, st.text(max_size=3).map(SecretStr), True),
    (str | bytes, st.text(max_size=2) | st.binary(max_size=2), True),
]
NAMES = "one", "two", "three"


@st.composite
def shapes(draw, depth):
    if depth and draw(st.booleans()):
        kind, values, risky = draw(model_shapes(depth - 1))
    else:
        kind, values, risky = draw(st.sampled_from(LEAF_SHAPES))
    wrapped = [
        (kind, values),
        (kind | None, st.none() | values),
        (list[kind], st.lists(values, max_size=2)),
        (tuple[kind, int], st.tuples(values, st.integers())),
        (dict[str, kind], st.dictionaries(st.text("ab"), values, max_size=2)),
    ]
    return *draw(st.sampled_from(wrapped)), risky


@st.composite
def model_shapes(draw, depth):
    fields = {}
    required = {}
    optional = {}
    risky = False
    for name in NAMES[: draw(st.integers(1, len(NAMES)))]:
        kind, values, may_be_refused = draw(shapes(depth))
        harmless = [{}, {"alias": name.upper()}, {"serialization_alias": f"{name}_out"}]
        harmless.append({"validation_alias": AliasChoices(f"{name}_in", name.upper())})
        harmful = [{"exclude": True}, {"alias": NAMES[NAMES.index(name) - 1]}]
        options = draw(st.sampled_from(harmless * 3 + harmful))
        risky = risky or may_be_refused or options in harmful
        default = draw(st.sampled_from(["required", "constant", "generated"]))
        if default == "constant":
            options = {**options, "default": None}
        elif default == "generated":
            kind = int
            values = st.integers()
            options = {**options, "default_factory": itertools.count().__next__}
        fields[name] = kind, Field(**options)
        (required if default == "required" else optional)[name] = values
    extra = draw(st.sampled_from(["ignore", "allow", "forbid"]))
    if extra == "allow":
        optional["more"] = JSON_VALUES
    kind = model(ConfigDict(strict=draw(st.booleans()), extra=extra), **fields)
    inputs = st.fixed_dictionaries(required, optional=optional)
    return kind, inputs.map(lambda i: kind.model_validate(i, by_alias=False, by_name=True)), risky


@settings(
    derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.data(), model_shapes(depth=2), st.sampled_from(WAYS))
def test_a_generated_model_arrives_equal_or_is_refused_by_field(data, shape, way):
    kind, values, may_be_refused = shape
    value = data.draw(values)
    try:
        seen = send(way, kind, value)
    except EncodeError as error:
        assert may_be_refused
        assert str(error).partition("as it was sent: ")[2].lower().startswith((*NAMES, "more", "("))
    else:
        assert state(seen) == state([value] * len(seen))
