import socket
from contextlib import ExitStack

import pytest

from t.harness.proxy import Proxy


@pytest.fixture
def network():
    """A proxy, and a function that returns both ends of a new connection through it."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        proxy = stack.enter_context(Proxy(listener.getsockname()[1]))

        def connect():
            client = stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port)))
            return client, stack.enter_context(listener.accept()[0])

        yield proxy, connect


def hears(receiver, sender=None, timeout=5):
    """Return what arrives: b"" if the connection is closed, and None for silence."""
    if sender:
        sender.sendall(b"x")
    receiver.settimeout(timeout)
    try:
        return receiver.recv(1)
    except TimeoutError:
        return None


def test_a_cut_tells_both_ends(network):
    proxy, connect = network
    client, server = connect()
    assert hears(server, client) == hears(client, server) == b"x"
    proxy.cut()
    assert hears(client) == hears(server) == b""


def test_half_open_tells_only_the_server(network):
    proxy, connect = network
    client, server = connect()
    assert hears(server, client) == b"x"
    proxy.half_open()
    assert hears(server) == b""
    assert hears(client, client, timeout=0.2) is None
    assert hears(*connect()) == b"x"


def test_a_black_hole_is_silent_until_healed(network):
    proxy, connect = network
    proxy.black_hole()
    client, server = connect()
    assert hears(server, client, timeout=0.2) is hears(client, server, timeout=0.2) is None
    proxy.heal()
    assert hears(client) == hears(server) == b""
    assert hears(*connect()) == b"x"
