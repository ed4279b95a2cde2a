"""Remote control that survives a broker's restart."""

import time
from contextlib import suppress

from kombu.exceptions import OperationalError


def ask(cluster, worker, command, seconds):
    """Send a command until the worker replies, and return the reply. Return None at the deadline.

    A command is lost if the worker is reconnecting, and a pooled connection may be dead.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with cluster.app.connection_for_write(transport_options={"max_retries": 0}) as connection:
            errors = (OperationalError, *connection.connection_errors, *connection.channel_errors)
            with suppress(*errors):
                for reply in cluster.app.control.broadcast(
                    command,
                    destination=[worker.hostname()],
                    connection=connection,
                    reply=True,
                    timeout=1.5,
                ):
                    return reply[worker.hostname()]
            connection.collect()
        time.sleep(0.2)
    return None
