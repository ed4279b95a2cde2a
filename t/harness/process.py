"""A local process with the interface that pytest-celery's nodes expect of a container."""

import functools
import os
import signal as signals
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from .programs import ROOT

#: Seconds after which a wait fails. Lower it to get to a failure sooner.
PATIENCE = float(os.environ.get("T_PATIENCE", 60))

_reserved = []


def _ports():
    """Each process takes blocks of its own, and marks them by keeping their first port."""
    for block in range(10_000, 32_000, 100):
        with suppress(OSError):
            _reserved.append(socket.create_server(("127.0.0.1", block)))
            yield from range(block + 1, block + 100)


_candidates = _ports()


def free_port():
    """Return a free loopback port below the range that outgoing connections draw from.

    A broker that is down for a restart would otherwise lose its port to a client.
    """
    for port in _candidates:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port")


@functools.cache
def _reaper():
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py")]
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(condition, what="", timeout=PATIENCE):
    """Return the condition's first true value, or fail at the deadline."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or condition}")
        time.sleep(0.03)
    return value


class LocalProcess:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, name, command, folder, *, env=None, ready=lambda: True, cwd=ROOT, user=None):
        self.name = self.id = name
        self.command = [str(part) for part in command]
        self.env = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling is most of a worker's start-up
        self.log = Path(folder) / f"{name}.log"
        self.cwd, self.user = cwd, user
        self.celeryconfig = {}
        self.is_ready = ready
        self.popen = None

    @property
    def pid(self):
        return self.popen.pid

    @property
    def status(self):
        return "running" if self.popen and self.popen.poll() is None else "exited"

    def start(self):
        self._forget()
        self.popen = self.spawn()
        _reaper().stdin.write(b"+%d\n" % self.pid)
        return self

    def spawn(self):
        with self.log.open("ab") as log:
            return subprocess.Popen(
                self.command,
                env=self.env,
                cwd=self.cwd,
                user=self.user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ready(self):
        def up():
            assert self.status == "running", f"{self.name} exited:\n{self.logs()}"
            return self.is_ready()

        return wait_for(up, f"{self.name} to start", timeout=120)

    def logs(self):
        return self.log.read_text(errors="replace")

    def children(self):
        return psutil.Process(self.pid).children(recursive=True)

    def kill(self, signal="SIGKILL"):
        """Signal the main process, or with SIGKILL, SIGSTOP and SIGCONT the whole group."""
        whole = signal in ("SIGKILL", "SIGSTOP", "SIGCONT")
        with suppress(ProcessLookupError):
            (os.killpg if whole else os.kill)(self.pid, signals.Signals[signal])

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def reload(self):
        self.popen.poll()

    def restart(self, timeout=60):
        if self.status == "running":
            self.kill("SIGTERM")
            self.wait(timeout)
        self.start().ready()

    def teardown(self):
        if self.status == "running":
            children = self.children()
            self.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.wait()
        self._forget()

    def _forget(self):
        if self.popen:
            _reaper().stdin.write(b"-%d\n" % self.pid)
