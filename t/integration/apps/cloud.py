"""A transport that the package does not know. As on Pub/Sub, a requeue leaves the original."""

from kombu.transport import filesystem

from t.harness.tasks import app, ledger

__all__ = ["app"]


class Channel(filesystem.Channel):
    def basic_reject(self, delivery_tag, requeue=False):
        if requeue:
            self._restore(self.qos.get(delivery_tag))
        else:
            super().basic_reject(delivery_tag)


class Transport(filesystem.Transport):
    Channel = Channel

    def establish_connection(self):
        ledger.write("connected")
        return super().establish_connection()
