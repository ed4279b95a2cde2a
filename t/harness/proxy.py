"""A loopback TCP proxy whose connections can be slowed, cut, left half-open or black-holed."""

import socket
import threading
import time
from contextlib import suppress

from .process import free_port


def _shut(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class _Link:
    """One client's connection, and the one to the server that stands for it."""

    def __init__(self, client, server, silent, delay):
        self.delay = delay
        self.client, self.server, self.silent = client, server, silent
        for sock in (client, server):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        replies = threading.Thread(target=self._pump, args=(self.server, self.client), daemon=True)
        with self.client, self.server:
            replies.start()
            self._pump(self.client, self.server)
            replies.join()

    def _pump(self, source, sink):
        try:
            while data := source.recv(65536):
                if source is self.server and (delay := self.delay()):
                    time.sleep(delay() if callable(delay) else delay)
                if not self.silent:
                    sink.sendall(data)
            if not self.silent:
                sink.shutdown(socket.SHUT_WR)
        except OSError:
            if not self.silent:
                self.cut()

    def cut(self):
        _shut(self.client)
        _shut(self.server)


class Proxy:
    """Forward a port of its own to a loopback port, until closed.

    The proxy's kernel answers TCP keepalives, so a client finds a silent connection only by its
    own timeouts and heartbeats. ``heal`` stands in for the keepalive that would end it.
    """

    def __init__(self, target):
        self.target = target
        self.port = free_port()
        #: Seconds by which each read of a reply is held up, or a function that returns them.
        self.delay = 0
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._lock = threading.Lock()  # guards the links and the hole
        self._links = set()
        self._closed = False
        self._hole = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def reroute(self, url):
        """Return the server's URL as it is through the proxy."""
        return url.replace(f":{self.target}", f":{self.port}")

    def cut(self):
        """Close every connection, telling both ends."""
        with self._lock:
            for link in self._links:
                link.cut()

    def half_open(self):
        """Close every connection at the server's end only. New connections work."""
        with self._lock:
            for link in self._links:
                link.silent = True
                _shut(link.server)

    def abandon(self):
        """Close every connection at the client's end only. New connections work."""
        with self._lock:
            for link in self._links:
                link.silent = True
                _shut(link.client)

    def silence(self):
        """Drop all that either end sends, and tell neither. New connections work."""
        with self._lock:
            for link in self._links:
                link.silent = True

    def black_hole(self):
        """Drop all that either end sends, on new connections too, and tell neither."""
        with self._lock:
            self._hole = True
            for link in self._links:
                link.silent = True

    def heal(self):
        """Forward again. Silent connections have lost bytes, so they are cut."""
        with self._lock:
            self._hole = False
            for link in self._links:
                if link.silent:
                    link.cut()

    def refuse(self):
        """Take no new connections."""
        self._closed = True
        # Only Linux wakes a blocked accept() when its socket is shut.
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()

    def close(self):
        self.refuse()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        with self._listener:
            while True:
                client, _ = self._listener.accept()
                if self._closed:
                    return client.close()
                with self._lock:  # so that a fault finds any connection that the server has seen
                    try:
                        server = socket.create_connection(("127.0.0.1", self.target))
                    except OSError:
                        client.close()
                        continue
                    link = _Link(client, server, self._hole, lambda: self.delay)
                    self._links.add(link)
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link):
        link.run()
        with self._lock:
            self._links.remove(link)
