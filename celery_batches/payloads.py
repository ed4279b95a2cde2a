"""A typed task's one argument. pydantic validates and dumps it, and is imported only for that."""

import contextlib
import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import EncodeError

from .compat.tasks import raise_soft_limit_in
from .request import Outcome, SimpleRequest, Status


class InvalidPayload(ValueError):
    """Names the fields that did not validate, but not their values."""


def adapter_for(body: Callable[..., Any], name: str) -> Any:
    """Return pydantic's adapter for the ``T`` of a ``list[SimpleRequest[T]]``, if there is one."""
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
    return pydantic.TypeAdapter(typing.get_args(request)[0])


def load(task: Any, request: SimpleRequest) -> SimpleRequest:
    """Set ``payload`` if the task has one, or else fail the request."""
    if not getattr(task, "has_payload", False):
        return request
    adapter = task.payload_adapter
    try:
        if len(request.args) != 1 or request.kwargs:
            raise InvalidPayload(f"{request.task} takes its payload as the one positional argument")
        if adapter is None:
            request.payload = request.args[0]
        else:  # as JSON, for that is how it came, and so a strict model takes its dates
            request.payload = _validate(adapter, _to_json(request.args[0]))
    except Exception as exc:
        raise_soft_limit_in(exc)
        request._invalid = error = storable(exc)
        request._outcome = Outcome(Status.FAILED, error)
    return request


def dump(adapter: Any, payload: Any) -> Any:
    """What is plain JSON already, such as a dict or a retry's argument, is sent as it is."""
    if adapter is None or _is_plain(payload):
        return dump_models(payload)
    # By name, for a field's two aliases may differ.
    plain = adapter.dump_python(
        payload, mode="json", by_alias=False, round_trip=True, warnings=False
    )
    text = _to_json(plain)
    if b'"**********"' in text and _validate(adapter, text) != payload:
        raise EncodeError("pydantic masks a secret as it dumps it. Give the field a serializer")
    return plain


def _to_json(value: Any) -> Any:
    return sys.modules["pydantic_core"].to_json(value)


def _validate(adapter: Any, text: bytes) -> Any:
    return adapter.validate_json(text, by_alias=True, by_name=True)


def dump_models(value: Any) -> Any:
    if "pydantic_core" not in sys.modules or not _has_model(value):
        return value
    with contextlib.suppress(Exception):  # the serializer will say what is wrong with it
        return sys.modules["pydantic_core"].to_jsonable_python(value)
    return value


def is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_serializer__")


def storable(error: BaseException) -> BaseException:
    """pydantic's error has no arguments, so a result backend would store an empty exception."""
    core = sys.modules.get("pydantic_core")
    if not (core and isinstance(error, core.ValidationError)):
        return error
    fields = (f"{'.'.join(map(str, e['loc'])) or 'payload'}: {e['msg']}" for e in error.errors())
    return InvalidPayload(f"Invalid {error.title}: {'; '.join(fields)}")


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


def _has_model(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_has_model, value.values() if isinstance(value, dict) else value))
    return is_model(value) or dataclasses.is_dataclass(value)
