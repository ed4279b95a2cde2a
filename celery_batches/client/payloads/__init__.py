"""A typed task's one argument, and the models and numpy values in any batch task's results."""

import functools
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import EncodeError

from ...compat.serialization import has_json_encoder
from ...compat.tasks import ignores_result, raise_soft_limit_in
from ...request import Outcome, SimpleRequest, Status
from .codec import Codec, codec_for, is_encoded, refusal
from .values import LEAVES, Path, fields_of, from_numpy, is_model, is_numpy, is_record


class InvalidPayload(ValueError):
    """Names the fields that did not validate, but not their values."""


def adapter_for(body: Callable[..., Any], name: str) -> Codec | None:
    """Return the codec for the ``T`` of a ``list[SimpleRequest[T]]``, if there is one."""
    parameters = list(inspect.signature(body).parameters.values())
    if not parameters or parameters[0].annotation is inspect.Parameter.empty:
        return None
    # Only this annotation, for the others may name what is imported just for a type checker.
    only = SimpleNamespace(__annotations__={"requests": parameters[0].annotation})
    try:
        names = getattr(inspect.unwrap(body), "__globals__", {})
        hint = typing.get_type_hints(only, names, include_extras=True)["requests"]
    except NameError as exc:
        raise ImproperlyConfigured(
            f"Task {name!r}: cannot read the body's annotation: {exc}"
        ) from exc
    request = next(iter(typing.get_args(hint)), None)
    if typing.get_origin(request) is not SimpleRequest or typing.get_args(request) == (Any,):
        return None
    try:
        import pydantic
    except ImportError as exc:
        text = f"Task {name!r} has a typed payload, which needs celery-batches[pydantic]"
        raise ImproperlyConfigured(text) from exc
    if tuple(map(int, pydantic.VERSION.split(".")[:2])) < (2, 11):
        raise ImproperlyConfigured(f"Task {name!r} needs pydantic 2.11, not {pydantic.VERSION}")
    return Codec(typing.get_args(request)[0])


def load(task: Any, request: SimpleRequest) -> SimpleRequest:
    """Set ``payload`` if the task has one, or else fail the request."""
    if not getattr(task, "has_payload", False):
        return request
    codec = task.payload_adapter
    try:
        if len(request.args) != 1 or request.kwargs:
            raise InvalidPayload(f"{request.task} takes its payload as the one positional argument")
        (argument,) = request.args
        request.payload = argument if codec is None else codec.decode(argument)
    except Exception as exc:
        raise_soft_limit_in(exc)
        request._invalid = error = storable(exc)
        request._outcome = Outcome(Status.FAILED, error)
    return request


def dump(codec: Codec | None, payload: Any) -> Any:
    """Return a payload as it is sent, or raise ``EncodeError`` if it would arrive different."""
    if is_encoded(payload):  # such as a plain dict, or the argument of a signature
        return payload
    if codec is None:
        return _Dumper(typed=True, whole=True, pickles=False).dump(payload, ())
    return codec.encode(payload)


def dump_result(task: Any, requests: Sequence[SimpleRequest], value: Any) -> Any:
    """Return their result as it is stored, or raise ``EncodeError`` if it would be different."""
    if type(value) in LEAVES:
        return value
    typed = getattr(task, "has_payload", False)
    pickles = task.backend.serializer == "pickle"
    if not typed and (pickles or sys.modules.keys().isdisjoint(("numpy", "pydantic_core"))):
        return value
    goes_on = any(request.chain or request.callbacks or request.chord for request in requests)
    try:
        # A caller reads a dict, and needs its defaults. A next task would take them for set fields.
        return _Dumper(typed, whole=not goes_on, pickles=pickles).dump(value, ())
    except EncodeError:
        if goes_on or not all(ignores_result(task, request) for request in requests):
            raise
        return value  # nobody receives it, so the work need not fail over it


def storable(error: BaseException) -> BaseException:
    """pydantic's error has no arguments, so a result backend would store an empty exception."""
    core = sys.modules.get("pydantic_core")
    if not (core and isinstance(error, core.ValidationError)):
        return error
    fields = (f"{'.'.join(map(str, e['loc'])) or 'payload'}: {e['msg']}" for e in error.errors())
    return InvalidPayload(f"Invalid {error.title}: {'; '.join(fields)}")


class _Dumper(typing.NamedTuple):
    """Dumps the models and numpy values in a value of no declared type. Celery does the rest."""

    typed: bool
    whole: bool
    pickles: bool

    def dump(self, value: Any, path: Path) -> Any:
        if type(value) in LEAVES:
            return value
        if isinstance(value, (dict, list, tuple)) and not is_record(value):
            return self._container(value, path)
        if is_numpy(value):
            return value if self.pickles or has_json_encoder(value) else self._numpy(value, path)
        if is_record(value):
            return self._record(value, path)
        if hasattr(type(value), "get_secret_value") and not self.pickles:
            raise refusal(type(value).__name__, [path], masked=True)
        return value

    def _container(self, value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            before = [*value, *value.values()]
            if LEAVES.issuperset(map(type, before)):
                return value
            keys = [self.dump(key, path) if is_numpy(key) else key for key in value]
            parts = [self.dump(part, (*path, key)) for key, part in value.items()]
            same = all(map(operator.is_, before, keys + parts))
            return value if same else dict(zip(keys, parts, strict=True))
        if LEAVES.issuperset(map(type, value)):
            return value
        parts = [self.dump(part, (*path, n)) for n, part in enumerate(value)]
        return value if all(map(operator.is_, value, parts)) else parts

    def _numpy(self, value: Any, path: Path) -> Any:
        try:
            plain = from_numpy(value)
        except TypeError:
            raise refusal(f"numpy's {value.dtype}", [path]) from None
        return self.dump(plain, path) if value.dtype.kind == "O" else plain

    def _record(self, value: Any, path: Path) -> Any:
        pydantics = is_model(value) or hasattr(value, "__pydantic_serializer__")
        if not self.typed and (not pydantics or has_json_encoder(value)):
            return value
        kind: type = type(value)
        if not (pydantics or _is_readable(kind)):
            return self.dump(fields_of(value), path)
        return codec_for(kind).encode_result(value, path, self.whole)


@functools.lru_cache(maxsize=256)
def _is_readable(dataclass: type) -> bool:
    """Say whether pydantic is installed, and understands the annotations."""
    try:
        _ = codec_for(dataclass).aliases  # which raises if one names what is not defined
    except Exception as exc:
        raise_soft_limit_in(exc)
        return False
    return True
