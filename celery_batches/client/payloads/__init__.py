"""A typed task's one argument, and the models and numpy values in any batch task's results."""

import functools
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import EncodeError

from ...compat.serialization import has_json_encoder
from ...compat.tasks import ignores_result, raise_soft_limit_in, wants_pydantic
from ...request import Outcome, SimpleRequest, Status
from .codec import Codec, Readers, codec_for, is_encoded, refusal, suppressed
from .values import LEAVES, Path, fields_of, from_numpy, is_model, is_numpy, is_record, is_secret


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
        return _Dumper(typed=True, pickles=False).dump(payload, ())
    return codec.encode(payload)


def dump_result(task: Any, requests: Sequence[SimpleRequest], value: Any) -> Any:
    """Return their result as it is stored, or raise ``EncodeError`` if it would be different."""
    if type(value) in LEAVES:
        return value
    typed = getattr(task, "has_payload", False)
    pickles = task.backend.serializer == "pickle"
    if not typed and (pickles or sys.modules.keys().isdisjoint(("numpy", "pydantic_core"))):
        return value
    signatures = [
        signature
        for request in requests
        for signature in (*(request.callbacks or ()), *(request.chain or ())[-1:], request.chord)
        if signature
    ]
    followers = list(_followers(task.app, signatures))
    codecs = [getattr(each, "payload_adapter", None) for each in followers if each is not None]
    try:
        return _Dumper(typed, pickles, Readers(codecs, None in followers)).dump(value, ())
    except EncodeError:
        if signatures or not all(ignores_result(task, request) for request in requests):
            raise
        return value  # nobody receives it, so the work need not fail over it


def _followers(app: Any, signatures: Iterable[Any]) -> Iterator[Any]:
    """Yield each task that is given the result, or None if its type cannot be seen from here."""
    for signature in signatures:
        canvas = signature.get("subtask_type")
        if canvas in ("group", "chain"):
            tasks = list(signature["kwargs"]["tasks"])
            yield from _followers(app, tasks if canvas == "group" else tasks[:1])
        elif not signature.get("immutable"):
            task = app.tasks.get(signature["task"])
            yield None if canvas or task is None or wants_pydantic(type(task)) else task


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
    pickles: bool
    readers: Readers = Readers()

    def dump(self, value: Any, path: Path) -> Any:
        if type(value) in LEAVES:
            return value
        if isinstance(value, (dict, list, tuple)) and not is_record(value):
            return self._container(value, path)
        if is_numpy(value):
            return value if self.pickles or has_json_encoder(value) else self._numpy(value, path)
        if is_record(value):
            return self._record(value, path)
        if is_secret(value) and not self.pickles:
            raise refusal(type(value).__name__, [path], value)
        return value

    def _container(self, value: Any, path: Path) -> Any:
        is_dict = isinstance(value, dict)
        before = [*value, *value.values()] if is_dict else value
        if LEAVES.issuperset(map(type, before)):
            return value
        keys = [self.dump(key, path) if is_numpy(key) else key for key in value] if is_dict else []
        items = value.items() if is_dict else enumerate(value)
        parts = [self.dump(part, (*path, key)) for key, part in items]
        if all(map(operator.is_, before, keys + parts)):
            return value
        return dict(zip(keys, parts, strict=True)) if is_dict else parts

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
        return codec_for(kind).encode_result(value, path, self.readers)


@functools.lru_cache(maxsize=256)
def _is_readable(dataclass: type) -> bool:
    """Say whether pydantic is installed, and understands the annotations."""
    with suppressed():
        _ = codec_for(dataclass).models  # which raises if one names what is not defined
        return True
    return False
