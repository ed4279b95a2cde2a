"""Turn a typed value into JSON and back.

pydantic does not promise that what it dumps validates to the same value: aliases, validators,
serializers and ``Any`` can each change it. So the sender reads back what it is about to send, just
as a worker will, and compares. There are a few ways to dump a value. The first that comes back
equal is sent, and if none does, the value is refused. The worker need not know which it was.
"""

import base64
import copy
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kombu.exceptions import EncodeError

from ...compat.serialization import JSON_CARRIES_BYTES
from ...compat.tasks import raise_soft_limit_in
from .values import (
    COLLECTIONS,
    SCALARS,
    Path,
    differences,
    fields_of,
    from_numpy,
    is_model,
    is_record,
    records_in,
    sent_though_unset,
)

_MASK = "**********"
_FIELD_SCHEMAS = "model-field", "dataclass-field", "typed-dict-field"


class _Form(NamedTuple):
    """One way to dump a value."""

    #: With the unset fields too.
    whole: bool
    #: pydantic's "json" mode makes None of ``inf`` in an ``Any``, and raises on binary data. Its
    #: "python" mode keeps both, but skips the serializers that are only for JSON.
    mode: str
    #: With no computed fields, which a model may take for extras.
    round_trip: bool
    by_alias: bool


class _Unsendable(Exception):
    """Its argument is the path to what has no JSON form."""


class Codec:
    """Sends and reads the values of one type."""

    def __init__(self, kind: Any) -> None:
        import pydantic

        self._kind = kind
        self._adapter = pydantic.TypeAdapter(kind)
        self._to_json = sys.modules["pydantic_core"].to_json

    @cached_property
    def aliases(self) -> list[tuple[object, object]]:
        """The validation and the serialization alias of each field that has either."""
        return list(_aliases_in(self._adapter.core_schema))

    @cached_property
    def _payload_forms(self) -> list[_Form]:
        by_alias = (False, True) if self.aliases else (False,)
        return [_Form(False, mode, True, each) for mode in ("json", "python") for each in by_alias]

    @cached_property
    def _result_forms(self) -> dict[bool, list[_Form]]:
        # Decided by the type and not by trial, or a caller's keys would depend on the values.
        readable = all(read == written for read, written in self.aliases)
        by_alias = (readable, not readable) if self.aliases else (False,)
        choices = itertools.product((True, False), ("json", "python"), (False, True), by_alias)
        forms = list(itertools.starmap(_Form, choices))
        return {True: forms, False: [form for form in forms if not form.whole]}

    def decode(self, argument: Any) -> Any:
        if type(argument) is self._kind and is_record(argument):  # it came pickled
            return argument
        try:
            text = self._to_json(argument)
        except ValueError as exc:
            raise_soft_limit_in(exc)
            text = None
        if text is None or b'"__value__"' in text:
            binary: list[bytes] = []
            unwrapped = _unwrapped(argument, binary)
            if text is None or binary:  # which JSON text cannot hold
                return self._validate_objects(unwrapped)
        # As JSON, for that is how it came, and so a strict model takes its dates.
        return self._adapter.validate_json(text, by_alias=True, by_name=True)

    def encode(self, payload: Any) -> Any:
        return self._encode(payload, (), self._payload_forms)

    def encode_result(self, value: Any, path: Path, whole: bool) -> Any:
        return self._encode(value, path, self._result_forms[whole])

    def _validate_objects(self, value: Any) -> Any:
        return self._adapter.validate_python(value, strict=False, by_alias=True, by_name=True)

    def _encode(self, value: Any, path: Path, forms: list[_Form]) -> Any:
        failures: list[list[Path]] = []
        masked = False
        for form in forms:
            plain = None
            try:
                plain = self._dump(value, form)
                changed = self._changes(value, plain, unset=not form.whole)
            except EncodeError:
                raise
            except Exception as exc:  # not passed on, for its text may hold a value
                raise_soft_limit_in(exc)
                changed = _paths_in(exc)
            else:
                if not changed:
                    return plain
            masked = masked or any(_masks_in(plain, ()))
            failures += [changed] if changed else []
        # The form that came closest blames no field that another form would have carried.
        closest = min(failures, key=len, default=None) or self._undumpable(value)
        raise refusal(type(value).__name__, [(*path, *each) for each in closest], masked)

    def _dump(self, value: Any, form: _Form, include: set[str] | None = None) -> Any:
        plain = self._adapter.dump_python(
            value if form.whole else _with_needed_fields_set(value),
            mode=form.mode,
            include=include,
            by_alias=form.by_alias,
            round_trip=form.round_trip,
            exclude_unset=not form.whole,
            warnings=False,
            fallback=from_numpy if form.mode == "json" else None,
        )
        return plain if form.mode == "json" else _jsonable(plain, ())

    def _changes(self, value: Any, plain: Any, unset: bool) -> list[Path]:
        try:
            got = self.decode(plain)
        except Exception as exc:
            raise_soft_limit_in(exc)
            if records_in(value) or self._meaning_of(value):
                raise
            return list(_masks_in(plain, ()))  # the worker judges it, as it does any plain dict
        changed = list(differences(value, got, (), unset))
        if not changed or is_record(value):
            return changed
        # It may be input for the type and not yet of it, as a dict is for a model.
        meant = self._meaning_of(value)
        if not meant:
            return changed if records_in(value) else list(_masks_in(plain, ()))
        # What differs from one validation to the next, such as a new id, was never sent.
        got = [self.decode(plain)]
        generated = set(differences(meant, self._meaning_of(value), (), unset))
        changed = [each[1:] for each in differences(meant, got, (), unset) if each not in generated]
        # A model in it has been validated already, so a second validation must not change it.
        for model in () if changed else filter(is_model, records_in(value)):
            kind: type = type(model)
            codec_for(kind).encode(model)
        return changed

    def _meaning_of(self, value: Any) -> list[Any]:
        """Return a list of what the value validates to, which is empty if it is invalid."""
        try:
            return [self._validate_objects(copy.deepcopy(value))]  # a validator may change it
        except Exception as exc:
            raise_soft_limit_in(exc)
            return []

    def _undumpable(self, value: Any) -> list[Path]:
        """pydantic does not say whose serializer raised, so each field is dumped alone."""
        for name in fields_of(value) if is_record(value) else ():
            try:
                self._dump(value, self._payload_forms[0], include={name})
            except Exception as exc:
                raise_soft_limit_in(exc)
                return [(name,)]
        return [()]


@lru_cache(maxsize=256)
def codec_for(kind: type) -> Codec:
    return Codec(kind)


def refusal(title: str, paths: Iterable[Path], masked: bool = False) -> EncodeError:
    names = list(dict.fromkeys(".".join(map(str, path)) or "the whole value" for path in paths))
    text = f"{title} would not arrive as it was sent: {', '.join(names[:10])}"
    hint = ". pydantic masks a secret as it dumps it, unless its field has a serializer"
    return EncodeError(text + hint if masked else text)


def is_encoded(value: Any) -> bool:
    """Say whether a value consists only of what ``Codec.encode`` returns."""
    kind = type(value)
    if kind is dict:
        return all(type(key) is str and is_encoded(each) for key, each in value.items())
    if kind is list:
        return all(map(is_encoded, value))
    return kind in SCALARS or (kind is bytes and JSON_CARRIES_BYTES and _text(value) is None)


def _with_needed_fields_set(value: Any) -> Any:
    """Return the value, or a copy of it, from which ``exclude_unset`` drops nothing needed."""
    needy = [each for each in records_in(value) if is_model(each) and sent_though_unset(each)]
    if not needy:
        return value
    only_outermost = len(needy) == 1 and needy[0] is value
    value = copy.copy(value) if only_outermost else copy.deepcopy(value)
    for model in [value] if only_outermost else filter(is_model, records_in(value)):
        model.model_fields_set.update(sent_though_unset(model))
    return value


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
    try:
        if not isinstance(value, Mapping):
            return convert(value, fallback=from_numpy)
        keys = convert(dict.fromkeys(value))
        items = list(zip(keys, value.values(), strict=True))
    except (TypeError, ValueError) as exc:
        raise_soft_limit_in(exc)
        raise _Unsendable(path) from None
    return {key: _jsonable(each, (*path, key)) for key, each in items}


def _unwrapped(value: Any, binary: list[bytes]) -> Any:
    """Copy dicts and lists, which a validator may change, and unwrap bytes as kombu 5.3 does."""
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


def _masks_in(plain: Any, path: Path) -> Iterator[Path]:
    if isinstance(plain, (dict, list)):
        for key, each in plain.items() if isinstance(plain, dict) else enumerate(plain):
            yield from _masks_in(each, (*path, key))
    elif plain == _MASK:
        yield path


def _paths_in(error: Exception) -> list[Path]:
    if isinstance(error, sys.modules["pydantic_core"].ValidationError):
        return [each["loc"] for each in error.errors()]
    return list(error.args) if isinstance(error, _Unsendable) else []


def _aliases_in(schema: Any) -> Iterator[tuple[object, object]]:
    if isinstance(schema, Mapping):
        pair = schema.get("validation_alias"), schema.get("serialization_alias")
        if schema.get("type") in _FIELD_SCHEMAS and any(pair):
            yield pair
        schema = list(schema.values())
    if isinstance(schema, (list, tuple)):
        for part in schema:
            yield from _aliases_in(part)
