"""The ``celery`` command, with the repository last on the path.

An installed ``celery_batches``, which may be 0.11, thus wins over the one in the checkout.

With ``--fork-server MODULE...`` it imports those modules and then forks a ``celery`` command for
each request on its input, because imports are most of a worker's start-up. ``forking.py`` is the
other end.
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from celery.__main__ import main


def reply(value):
    os.write(1, json.dumps(value).encode() + b"\n")


def serve(modules):
    """Answer requests until the input ends. Only a forked process returns."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A collection in a fork would copy every page that holds one of these objects.
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            reply(os.waitstatus_to_exitcode(status) if ended else None)
        elif os.fork() == 0:
            become(**request)
            return
    sys.exit()


def become(arguments, env, cwd, log):
    """Give a fork what ``Popen`` gives a new process."""
    os.setsid()
    reply(os.getpid())  # Only now is there a process group for the test to signal.
    with open(os.devnull) as nothing, open(log, "ab") as output:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    sys.path.append(str(Path(__file__).parents[2]))
    # The AMQP shell and other packages' commands take up to half of a worker's start-up to import.
    # The benchmark keeps them, for they count toward its memory.
    if "PYTEST_CURRENT_TEST" in os.environ:
        sys.modules["click_repl"] = SimpleNamespace(register_repl=lambda group: None)
        sys.modules["click_plugins"] = SimpleNamespace(with_plugins=lambda _: lambda group: group)
    if sys.argv[1] == "--fork-server":
        serve(sys.argv[2:])
    main()
