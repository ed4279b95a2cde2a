"""Workers forked from a process that has already imported Celery. ``launch.py`` is that process.

It imports only what a plain worker on the same broker would, and never ``celery_batches``. The
package behaves differently once OpenTelemetry is imported, which redis-py does if it can, so each
transport has servers of its own.
"""

import atexit
import functools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from .process import LocalProcess

LAUNCH = [sys.executable, str(Path(__file__).with_name("launch.py"))]

CELERY = (
    "celery.bin.celery",
    "celery.app.amqp",
    "celery.app.control",
    "celery.app.events",
    "celery.app.log",
    "celery.apps.worker",
    "celery.backends.base",
    "celery.concurrency.prefork",
    "celery.events.state",
    "celery.worker.autoscale",
    "celery.worker.components",
    "celery.worker.consumer",
)
TRANSPORTS = {"redis": ("kombu.transport.redis",), "sqs": ("kombu.transport.SQS",)}


class ForkServer:
    """It ends when its input does, which is when the tests end."""

    def __init__(self, modules):
        env = {**os.environ, "C_FORCE_ROOT": "1"}  # Celery reads this when it is imported.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env.pop("PYTHONHASHSEED", None)  # tox sets it, and each server needs a seed of its own.
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [*LAUNCH, "--fork-server", *modules],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        atexit.register(self._process.communicate)

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            answer = self._process.stdout.readline()
        assert answer, "the fork server has ended"
        return json.loads(answer)


@functools.cache
def _server(preloaded, _turn):
    return ForkServer(CELERY + preloaded)


class Fork:
    """The part of ``Popen`` that the tests use, for a child of the server."""

    def __init__(self, server, **request):
        self._server = server
        self.pid = server.ask(**request)
        self.returncode = None
        self._lock = threading.Lock()  # An exit status can be collected only once.

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._server.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.03)
        return self.returncode


class ForkedProcess(LocalProcess):
    """A command that begins with ``LAUNCH``, for a test's nth worker."""

    def __init__(self, *arguments, broker_url, nth, **options):
        super().__init__(*arguments, **options)
        # Forks share their server's hash seed, which would hide a reliance on hash() between
        # workers. So a test's workers come from two servers in turn.
        self._server = _server(TRANSPORTS.get(broker_url.partition(":")[0], ()), nth % 2)

    def spawn(self):
        self.log.touch()
        arguments = self.command[len(LAUNCH) :]
        return Fork(
            self._server, arguments=arguments, env=self.env, cwd=str(self.cwd), log=str(self.log)
        )
