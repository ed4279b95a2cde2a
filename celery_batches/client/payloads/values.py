"""Look inside payloads and results. pydantic and numpy are used only if the user imported them."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

#: The names, keys and positions that lead to a part of a value.
Path = tuple[object, ...]

SCALARS = frozenset({str, int, float, bool, type(None)})
#: Common types with nothing inside. A container of only these needs no walk in Python.
LEAVES = SCALARS | {bytes, date, datetime, Decimal, UUID}
COLLECTIONS = list, tuple, set, frozenset, deque


def is_model(value: object) -> bool:
    return hasattr(value, "__pydantic_fields_set__") and not isinstance(value, type)


def is_record(value: object) -> bool:
    """Say whether it is an instance of a model or a dataclass."""
    return is_model(value) or hasattr(type(value), "__dataclass_fields__")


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
    """Return all that ``==`` would compare, were it not overridden."""
    if not is_model(record):
        return {f.name: getattr(record, f.name, None) for f in dataclasses.fields(record)}
    fields: dict[str, Any] = vars(record)
    declared = type(record).__pydantic_fields__
    if len(fields) > len(declared):  # ``cached_property`` keeps its values there too
        fields = {name: value for name, value in fields.items() if name in declared}
    extra = record.__pydantic_extra__
    private = record.__pydantic_private__
    if not (extra or private):
        return fields
    # An extra may have the name of a field that goes by an alias, and must not hide it.
    extra = {f"({key})" if key in fields else key: each for key, each in (extra or {}).items()}
    return {**fields, **extra, **(private or {})}


def records_in(value: Any) -> list[Any]:
    """Return the models and dataclasses at any depth, the outermost first."""
    found = []
    if is_record(value):
        found.append(value)
        parts: Any = fields_of(value).values()
    elif isinstance(value, COLLECTIONS):
        parts = value
    else:
        parts = value.values() if isinstance(value, Mapping) else ()
    for part in parts:
        if type(part) not in LEAVES:
            found += records_in(part)
    return found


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
    return not any(differences(value, field.default, ("default",), unset=False))


def differences(sent: Any, got: Any, path: Path, unset: bool) -> Iterator[Path]:
    """Yield where two values differ. With ``unset``, it matters too which fields were set."""
    if is_record(sent):
        yield from _record_differences(sent, got, path, unset)
    elif isinstance(sent, Mapping) and isinstance(got, Mapping):
        # kombu's JSON would take such a dict for one of its own wrappers, and unwrap it.
        if len(sent) == 2 and "__type__" in sent and "__value__" in sent:
            yield path
        yield from _item_differences(sent, got, path, unset)
    elif any(isinstance(sent, kind) and isinstance(got, kind) for kind in (list, tuple, deque)):
        if not (LEAVES.issuperset(map(type, sent)) and _equal(sent, got)):
            yield from _item_differences(dict(enumerate(sent)), dict(enumerate(got)), path, unset)
    elif hasattr(sent, "tolist"):  # an array or a tensor, whose ``==`` gives no single answer
        plain = sent.tolist()
        other = got.tolist() if hasattr(got, "tolist") else got
        yield from [path] if is_numpy(plain) else differences(plain, other, path, unset)
    elif not _equal(sent, got):
        yield path


def _record_differences(sent: Any, got: Any, path: Path, unset: bool) -> Iterator[Path]:
    if type(sent) is not type(got) and _origin(sent) is not _origin(got):
        kept = fields_of(got) if is_record(got) else fields_of(sent)
        yield from [(*path, name) for name in fields_of(sent) if name not in kept] or [path]
        return
    yield from _item_differences(fields_of(sent), fields_of(got), path, unset)
    if unset and is_model(sent) and sent.__pydantic_fields_set__ != got.__pydantic_fields_set__:
        names = (sent.model_fields_set ^ got.model_fields_set) - sent_though_unset(sent)
        yield from ((*path, name) for name in sorted(names))


def _origin(record: object) -> object:
    """To pydantic, a ``Page[int]`` equals a ``Page`` with the same fields."""
    generic = getattr(record, "__pydantic_generic_metadata__", {})
    return generic.get("origin") or type(record)


def _item_differences(sent: Any, got: Any, path: Path, unset: bool) -> Iterator[Path]:
    if LEAVES.issuperset(map(type, sent.values())) and _equal(sent, got):
        return
    if sent.keys() != got.keys():
        lost = [key for key in sent if key not in got]
        yield from ((*path, key) for key in lost or got.keys() - sent.keys())
        return
    for key, value in sent.items():
        other = got[key]
        if not (type(value) in LEAVES and type(other) in LEAVES and value == other):
            yield from differences(value, other, (*path, key), unset)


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
        return bool(state) and not any(differences(state, vars(got), ("state",), unset=False))
    return False
