"""A producer for many messages in a row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .compat import hooks


@contextlib.contextmanager
def in_bulk(app: Any) -> Iterator[dict[str, Any]]:
    """Yield options for ``apply_async``. What is buffered is sent on leaving, come what may."""
    with contextlib.ExitStack() as stack:
        producer = stack.enter_context(app.producer_or_acquire())
        options = {"producer": producer}
        if hasattr(producer, "batch"):  # kombu 5.7
            batch = producer.batch()
            batch.__enter__()
            # Told of an exception, it would drop the messages that it has not sent yet.
            stack.callback(batch.__exit__, None, None, None)
            if producer.supports_batch_publish:
                options["retry"] = False  # a publish only fills the buffer

        # kombu copies the queue for each message, only to find that it has declared it.
        declared = set()

        def declare_once(declare: Any, entity: Any, *args: Any, **kwargs: Any) -> None:
            if (producer.channel, entity) not in declared:  # a reconnect brings a new channel
                declare(entity, *args, **kwargs)
                if entity.can_cache_declaration:
                    declared.add((producer.channel, entity))

        hooks.DECLARE.wrap(producer, declare_once)
        stack.callback(hooks.DECLARE.remove, producer)
        yield options
