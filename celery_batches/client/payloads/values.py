"""Look inside payloads and results. pydantic and numpy are used only if the user imported them."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Container, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

#: The names, keys and positions that lead to a part of a value.
Path = tuple[object, ...]

NUMBERS = frozenset({int, float, bool})
SCALARS = NUMBERS | {str, type(None)}
#: Common types with nothing inside. A container of only these needs no walk in Python.
LEAVES = SCALARS | {bytes, date, datetime, Decimal, UUID}
COLLECTIONS = list, tuple, set, frozenset, deque


def is_model(value: object) -> bool:
    return hasattr(value, "__pydantic_fields_set__") and not isinstance(value, type)


def is_record(value: object) -> bool:
    """Say whether it is an instance of a model or a dataclass."""
    return is_model(value) or hasattr(type(value), "__dataclass_fields__")


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def from_numpy(value: Any) -> Any:
    """Return Python's own numbers, strings and lists, where those hold the same value."""
    if is_numpy(value):
        # ``tolist`` would make a bare integer of a time, and has no type for a long double.
        kind = value.dtype.kind
        if kind in "biuSUTO" or (kind == "f" and value.dtype.itemsize <= 8):
            return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def fields_of(record: Any) -> dict[str, Any]:
    """Return the fields and extras that ``==`` would compare, were it not overridden."""
    if not is_model(record):
        return {f.name: getattr(record, f.name, None) for f in dataclasses.fields(record)}
    # ``cached_property`` keeps its values in ``vars`` too.
    declared = type(record).__pydantic_fields__
    fields = {name: value for name, value in vars(record).items() if name in declared}
    # An extra may have the name of a field that goes by an alias, and must not hide it.
    for key, each in (record.__pydantic_extra__ or {}).items():
        fields[f"({key})" if key in fields else key] = each
    return fields


def walk(value: Any, skip: Container[Any] = (), path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the value and its parts, the outermost first. ``skip`` makes a long vector cheap."""
    yield path, value
    if type(value) in LEAVES:
        return
    if is_record(value):
        value = fields_of(value)
    if isinstance(value, (Mapping, *COLLECTIONS)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(part) not in skip:
                yield from walk(part, skip, (*path, key))


def records_in(value: Any) -> list[Any]:
    """Return the models and dataclasses at any depth."""
    return [part for _, part in walk(value, LEAVES) if is_record(part)]


def models_in(value: Any) -> list[Any]:
    return list(filter(is_model, records_in(value)))


def copied(value: Any) -> Any:
    """Copy deeply, but share what is no field, for a private lock or client cannot be copied."""
    shared = {}
    for record in records_in(value):
        fields = fields_of(record)
        held = getattr(record, "__dict__", {}) | _private(record)
        shared.update({id(each): each for name, each in held.items() if name not in fields})
    return copy.deepcopy(value, shared)


def _private(record: Any) -> dict[str, Any]:
    return getattr(record, "__pydantic_private__", None) or {}


def masks_in(plain: Any, value: Any) -> list[Path]:
    """Say where the dump of a value has a mask in place of a secret."""
    parts = [part for _, part in walk(value, NUMBERS)]
    # A subclass of ``Secret`` may have a mask of its own, and an empty secret has none.
    masks = {"**********", *(str(part) for part in parts if is_secret(part))}
    masks -= {"", *(part for part in parts if type(part) is str)}
    return [path for path, part in walk(plain, NUMBERS) if type(part) is str and part in masks]


def sent_though_unset(model: Any) -> set[str]:
    """Name the unset fields that the receiver could not fill in for itself."""
    fields = type(model).__pydantic_fields__
    values = vars(model)
    unset = values.keys() - model.__pydantic_fields_set__
    return {n for n in unset if n in fields and not _is_implied(fields[n], values[n])}


def _is_implied(field: Any, value: object) -> bool:
    if field.default_factory is not None:
        # Equal now is not enough: ``date.today`` may give another day by the time it is read.
        empty = type(value) in (list, dict, set, tuple, frozenset) and not value
        if not empty or field.default_factory_takes_validated_data:
            return False
        return bool(field.default_factory() == value)
    if value is None and field.default is None:
        return True
    if get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1:
        return False  # it is the tag by which a union tells its members apart
    # A default that was changed in place, as by ``append``, still counts as unset.
    return not any(differences(value, field.default, ("default",)))


def differences(sent: Any, got: Any, path: Path = ()) -> Iterator[Path]:
    """Yield where two values differ, also in which of their fields were set."""
    if is_record(sent):
        yield from _record_differences(sent, got, path)
    elif isinstance(sent, Mapping) and isinstance(got, Mapping):
        # kombu's JSON would take such a dict for one of its own wrappers, and unwrap it.
        if sent.keys() == {"__type__", "__value__"}:
            yield path
        yield from _item_differences(sent, got, path)
    elif any(isinstance(sent, kind) and isinstance(got, kind) for kind in (list, tuple, deque)):
        yield from _item_differences(dict(enumerate(sent)), dict(enumerate(got)), path)
    elif hasattr(sent, "tolist"):  # an array or a tensor, whose ``==`` gives no single answer
        plain = sent.tolist()
        other = got.tolist() if hasattr(got, "tolist") else got
        yield from [path] if is_numpy(plain) else differences(plain, other, path)
    elif not _equal(sent, got):
        yield path


def _record_differences(sent: Any, got: Any, path: Path) -> Iterator[Path]:
    if origin(type(sent)) is not origin(type(got)):
        kept = fields_of(got if is_record(got) else sent)
        yield from [(*path, name) for name in fields_of(sent) if name not in kept] or [path]
        return
    yield from _item_differences(fields_of(sent), fields_of(got), path)
    if not is_model(sent):
        return
    if names := sent.model_fields_set ^ got.model_fields_set:
        yield from ((*path, name) for name in sorted(names - sent_though_unset(sent)))
    # What a factory or ``model_post_init`` builds, such as a lock, is the receiver's own. A
    # private value is lost only if the receiver is left with a constant default in its place.
    for name, attribute in sent.__private_attributes__.items():
        rebuilt = _private(got).get(name, attribute.default)
        if _equal(rebuilt, attribute.default):
            yield from differences(_private(sent).get(name, rebuilt), rebuilt, (*path, name))


def origin(kind: type) -> object:
    """To pydantic, a ``Page[int]`` equals a ``Page`` with the same fields."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def _item_differences(sent: Any, got: Any, path: Path) -> Iterator[Path]:
    if LEAVES.issuperset(map(type, sent.values())) and _equal(sent, got):
        return
    if sent.keys() != got.keys():
        lost = [key for key in sent if key not in got]
        yield from ((*path, key) for key in lost or got.keys() - sent.keys())
        return
    for key, value in sent.items():
        yield from differences(value, got[key], (*path, key))


def _equal(sent: Any, got: Any) -> bool:
    try:
        if sent is got or sent == got:
            return True
    except (TypeError, ValueError):  # as for two tables, of which nothing more can be said
        return False
    if isinstance(sent, (float, Decimal)):
        return sent != sent and isinstance(got, (float, Decimal)) and got != got  # NaN
    if isinstance(sent, datetime) and isinstance(got, datetime) and sent.tzinfo and got.tzinfo:
        # In the hour that a clock change repeats, times of two zones never compare equal.
        return sent.isoformat() == got.isoformat()
    # A class with no ``__eq__`` would otherwise be refused however well it travels.
    compare: object = type(sent).__eq__
    if type(sent) is type(got) and compare is object.__eq__:
        state = getattr(sent, "__dict__", None)
        return bool(state) and not any(differences(state, vars(got), ("state",)))
    return False
