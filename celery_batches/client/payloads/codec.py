"""Turn a typed value into JSON and back.

pydantic does not promise that what it dumps validates to the same value: aliases, validators,
serializers and ``Any`` can each change it. So the sender reads back what it is about to send, just
as a worker will, and compares. There are a few ways to dump a value. The first that comes back
equal is sent, and if none does, the value is refused. The worker need not know which it was.

What nothing will validate again, such as a result that only its caller reads, need not come back
equal. It is dumped as its model says, and refused only if that masks a secret.
"""

import base64
import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kombu.exceptions import EncodeError

from ...compat.serialization import JSON_CARRIES_BYTES
from ...compat.tasks import raise_soft_limit_in
from .values import (
    COLLECTIONS,
    NUMBERS,
    SCALARS,
    Path,
    copied,
    differences,
    fields_of,
    from_numpy,
    is_record,
    is_secret,
    masks_in,
    models_in,
    origin,
    records_in,
    sent_though_unset,
    walk,
)

#: pydantic's "json" mode makes None of ``inf`` in an ``Any``, and raises on binary data. Its
#: "python" mode keeps both, but skips the serializers that are only for JSON.
_MODES = "json", "python"


class _Form(NamedTuple):
    """One way to dump a value."""

    mode: str
    #: With no computed fields, which a model may take for extras.
    round_trip: bool
    by_alias: bool


class _Unsendable(Exception):
    """Its arguments are the paths to what would not arrive."""


@contextlib.contextmanager
def suppressed() -> Iterator[None]:
    """A user's validator or serializer may raise anything, but a time limit must get through."""
    try:
        yield
    except Exception as exc:
        raise_soft_limit_in(exc)


class Codec:
    """Sends and reads the values of one type."""

    def __init__(self, kind: Any) -> None:
        import pydantic

        self._kind = kind
        self._adapter = pydantic.TypeAdapter(kind)

    @cached_property
    def _schemas(self) -> list[dict[str, Any]]:
        # ``dict`` builds a schema that was deferred, or raises if it names what is not defined.
        return [part for _, part in walk(dict(self._adapter.core_schema)) if type(part) is dict]

    @cached_property
    def models(self) -> set[object]:
        """The classes that the type declares, at any depth."""
        return {origin(each["cls"]) for each in self._schemas if "cls" in each}

    @cached_property
    def _aliases_agree(self) -> bool:
        return all(s.get("validation_alias") == s.get("serialization_alias") for s in self._schemas)

    @cached_property
    def _is_ambiguous(self) -> bool:
        """Say whether one field's alias is another's name, so that one key could fill both."""
        for schema in self._schemas:
            if schema.get("type") not in ("model-fields", "typed-dict", "dataclass-args"):
                continue
            fields = schema["fields"]
            if isinstance(fields, list):
                fields = {field["name"]: field for field in fields}
            aliases = {name: field.get("validation_alias", name) for name, field in fields.items()}
            renamed = [name for name, alias in aliases.items() if alias != name]
            if any(key in renamed and key != path[0] for path, key in walk(aliases)):
                return True
        return False

    def decode(self, argument: Any) -> Any:
        if type(argument) is self._kind and is_record(argument):  # it came pickled
            return argument
        text = None
        with suppressed():
            text = sys.modules["pydantic_core"].to_json(argument)
        if text is None or b'"__value__"' in text:
            binary: list[bytes] = []
            unwrapped = _unwrapped(argument, binary)
            if text is None or binary:  # which JSON text cannot hold
                return self._validate(self._from_objects, unwrapped)
        # As JSON, for that is how it came, and so a strict model takes its dates.
        return self._validate(self._adapter.validate_json, text)

    def _from_objects(self, value: Any, **keys: bool) -> Any:
        # A copy, for a validator may change its input.
        return self._adapter.validate_python(copied(value), strict=False, **keys)

    def _validate(self, read: Callable[..., Any], data: Any) -> Any:
        if not self._is_ambiguous:
            return read(data, by_alias=True, by_name=True)
        # Other producers write aliases, and version 1.1 wrote names. The reading that fills more
        # fields is the one that was meant, and in a tie it is pydantic's own.
        readings = []
        errors = []
        for keys in {}, {"by_alias": False, "by_name": True}:
            try:
                readings.append(read(data, **keys))
            except ValueError as exc:
                errors.append(exc)
        if not readings:
            raise errors[0]
        return max(readings, key=_count_set_fields)

    def encode(self, payload: Any) -> Any:
        # A worker of version 1.1 would misread the names of an ambiguous type.
        by_alias = self._is_ambiguous, not self._is_ambiguous
        forms = itertools.product(_MODES, [True], by_alias)
        return self._first(payload, (), forms, self._checked)

    def encode_result(self, value: Any, path: Path, readers: "Readers") -> Any:
        """Dump a value for the tasks that follow, if any, and for a caller who reads a dict."""
        # Decided by the type and not by trial, or a caller's keys would depend on the values.
        by_alias = self._aliases_agree, not self._aliases_agree
        if not readers.validate:
            forms = itertools.product(_MODES, [False], by_alias[:1])
            return self._first(value, path, forms, self._whole)

        def dump(value: Any, form: _Form) -> Any:
            self._checked(value, form)
            plain = _unmasked(self._dump(value, form, readers.need), value)
            if readers.unknown:  # it may have this model, and so would validate the defaults too
                self._checked(self.decode(plain), form)
            return plain

        return self._first(value, path, itertools.product(_MODES, (False, True), by_alias), dump)

    def _first(self, value: Any, path: Path, forms: Iterable[Any], dump: Callable[..., Any]) -> Any:
        """Return the value in the first form that carries it."""
        failures = []
        for form in forms:
            try:
                return dump(value, _Form(*form))
            except EncodeError:
                raise
            except Exception as exc:  # not passed on, for its text may hold a value
                raise_soft_limit_in(exc)
                failures.append(_paths_in(exc))
        # The form that came closest blames no field that another form would have carried.
        closest = min(filter(None, failures), key=len, default=None) or self._undumpable(value)
        raise refusal(type(value).__name__, [(*path, *each) for each in closest], value)

    def _dump(self, value: Any, form: _Form, need: "Need | None" = None, **options: Any) -> Any:
        """Dump every field, or with ``need`` only those that it names and those that are set."""
        if need and any(map(need, models_in(value))):
            value = copied(value)
            for model in models_in(value):
                model.model_fields_set.update(need(model))
        plain = self._adapter.dump_python(
            value,
            exclude_unset=bool(need),
            warnings=False,
            fallback=from_numpy if form.mode == "json" else None,
            **form._asdict(),
            **options,
        )
        return plain if form.mode == "json" else _jsonable(plain, ())

    def _whole(self, value: Any, form: _Form) -> Any:
        plain = self._dump(value, form)
        # A None may have been ``inf``, which the other mode would keep.
        if form.mode == "json" and any(part is None for _, part in walk(plain, NUMBERS)):
            with suppressed():  # as for a set of models, which only JSON can dump
                exact = self._dump(value, form._replace(mode="python"))
                plain = max(plain, exact, key=_count_not_finite)
        return _unmasked(plain, value)

    def _checked(self, value: Any, form: _Form) -> Any:
        plain = self._dump(value, form, sent_though_unset)
        if changed := self._changes(value, plain):
            raise _Unsendable(*changed)
        return plain

    def _changes(self, value: Any, plain: Any) -> list[Path]:
        try:
            got = self.decode(plain)
        except Exception as exc:
            raise_soft_limit_in(exc)
            if records_in(value) or self._meaning_of(value):
                raise
            return masks_in(plain, value)  # the worker judges it, as it does any plain dict
        changed = list(differences(value, got))
        if not changed or is_record(value):
            return changed
        # It may be input for the type and not yet of it, as a dict is for a model.
        meant = self._meaning_of(value)
        if not meant:
            return changed if records_in(value) else masks_in(plain, value)
        # What differs from one validation to the next, such as a new id, was never sent.
        generated = set(differences(meant, self._meaning_of(value)))
        changed = [each[1:] for each in differences(meant, [got]) if each not in generated]
        # A model in it has been validated already, so a second validation must not change it.
        for model in () if changed else models_in(value):
            kind: type = type(model)
            codec_for(kind).encode(model)
        return changed

    def _meaning_of(self, value: Any) -> list[Any]:
        """Return a list of what the value validates to, which is empty if it is invalid."""
        with suppressed():
            return [self._validate(self._from_objects, value)]
        return []

    def _undumpable(self, value: Any) -> list[Path]:
        """pydantic does not say whose serializer raised, so each field is dumped alone."""
        for name in fields_of(value) if is_record(value) else ():
            with suppressed():
                self._dump(value, _Form("json", True, False), include={name})
                continue
            return [(name,)]
        return [()]


#: Names the unset fields of a model that have to be sent.
Need = Callable[[Any], set[str]]


class Readers(NamedTuple):
    """The tasks that a result goes on to."""

    #: The codec of each that this process knows, or None for one that validates nothing.
    codecs: Sequence[Codec | None] = ()
    #: There is one whose type cannot be seen from here.
    unknown: bool = False

    @property
    def validate(self) -> bool:
        return self.unknown or any(self.codecs)

    def need(self, model: Any) -> set[str]:
        """A task with the same model has the defaults, and must not take them for set fields."""
        same = [codec and origin(type(model)) in codec.models for codec in self.codecs]
        if all(same) and not self.unknown:
            return sent_though_unset(model)
        unset: set[str] = fields_of(model).keys() - model.model_fields_set
        if any(same) or self.unknown:  # None is what would clear a column in a partial update
            return {name for name in unset if vars(model).get(name) is not None}
        return unset


@lru_cache(maxsize=256)
def codec_for(kind: type) -> Codec:
    return Codec(kind)


def refusal(title: str, paths: Iterable[Path], value: Any = None) -> EncodeError:
    names = list(dict.fromkeys(".".join(map(str, path)) or "the whole value" for path in paths))
    text = f"{title} would not arrive as it was sent: {', '.join(names[:10])}"
    if any(is_secret(part) for _, part in walk(value)):
        text += ". pydantic masks a secret as it dumps it, unless its field has a serializer"
    return EncodeError(text)


def is_encoded(value: Any) -> bool:
    """Say whether a value consists only of what ``Codec.encode`` returns."""
    kind = type(value)
    if kind is dict:
        return all(type(key) is str and is_encoded(each) for key, each in value.items())
    if kind is list:
        return all(map(is_encoded, value))
    return kind in SCALARS or (kind is bytes and JSON_CARRIES_BYTES and _text(value) is None)


def _unmasked(plain: Any, value: Any) -> Any:
    if masks := masks_in(plain, value):
        raise _Unsendable(*masks)
    return plain


def _count_set_fields(value: Any) -> int:
    return sum(len(model.model_fields_set & vars(model).keys()) for model in models_in(value))


def _count_not_finite(value: Any) -> int:
    return sum(isinstance(part, float) and not math.isfinite(part) for _, part in walk(value))


def _jsonable(value: Any, path: Path) -> Any:
    """Finish what "python" mode began, but keep ``inf``, NaN and binary data."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, (bytes, bytearray)):
        if (text := _text(value)) is not None:
            return text
        if JSON_CARRIES_BYTES:
            return bytes(value)
        return {"__type__": "base64", "__value__": base64.b64encode(value).decode()}
    if isinstance(value, COLLECTIONS):
        return [_jsonable(each, (*path, n)) for n, each in enumerate(value)]
    convert = sys.modules["pydantic_core"].to_jsonable_python
    items = None
    with suppressed():
        if not isinstance(value, Mapping):
            return convert(value, fallback=from_numpy)
        items = dict(zip(convert(dict.fromkeys(value)), value.values(), strict=True))
    if items is None:
        raise _Unsendable(path)
    return {key: _jsonable(each, (*path, key)) for key, each in items.items()}


def _unwrapped(value: Any, binary: list[bytes]) -> Any:
    """Unwrap bytes as kombu 5.3 does, and add them to ``binary``."""
    if type(value) is list:
        return [_unwrapped(each, binary) for each in value]
    if type(value) is not dict:
        return value
    if value.keys() == {"__type__", "__value__"} and value["__type__"] == "base64":
        binary.append(base64.b64decode(value["__value__"]))
        return binary[-1]
    return {key: _unwrapped(each, binary) for key, each in value.items()}


def _text(data: bytes | bytearray) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _paths_in(error: Exception) -> list[Path]:
    if isinstance(error, sys.modules["pydantic_core"].ValidationError):
        return [each["loc"] for each in error.errors()]
    return list(error.args) if isinstance(error, _Unsendable) else []
