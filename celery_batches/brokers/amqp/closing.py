"""Turn the closing of a consumer's channel into a reconnect.

Celery ends the worker when RabbitMQ closes a channel, as for its consumer timeout. And if the error
is caught on the way, py-amqp has opened the channel again, with no subscription and with delivery
tags that now mean other messages. After a closed connection it leaves ``None`` in many attributes.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from amqp import ChannelError, RecoverableConnectionError, spec

from ...compat import hooks


class Closing:
    def __init__(self, channel: Any) -> None:
        self._connection = channel.connection
        self._reason: str | None = None
        self._consuming = False
        #: In seconds, if that is why a channel was closed.
        self.consumer_timeout: float | None = None
        self.watch(channel)

    def watch(self, channel: Any) -> Any:
        stock = channel._callbacks[spec.Channel.Close]
        hooks.AMQP_CLOSE.put(channel, spec.Channel.Close, partial(self._on_close, stock))
        return channel

    def check(self) -> None:
        self._consuming = True
        if self._reason or not self._connection.connected:
            raise RecoverableConnectionError(self._reason or "The connection is closed")

    def _on_close(self, stock: Callable[..., None], code: int, text: str, *method: int) -> None:
        try:
            stock(code, text, *method)
        except ChannelError:
            if not self._consuming:  # the first subscription was refused, and would be again
                raise
            if found := re.search(r"Timeout value used: (\d+) ms", text):
                self.consumer_timeout = int(found[1]) / 1000
            self._reason = f"RabbitMQ closed the channel: {text}"
            self.check()
