"""Find the broker programs, installing those that are missing.

``python -m t.harness.programs`` gets them all, or those named. ``BROKER_PROGRAMS`` names the folder
that conda-forge's builds go to, ``.brokers`` by default.
"""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("BROKER_PROGRAMS", ROOT / ".brokers"))
PROGRAMS = ("redis-server", "valkey-server", "rabbitmq-server")


def find(name, version=None, package=None):
    """Return the program's path: from PATH, else from conda-forge, else from Debian.

    A given version can come only from conda-forge.
    """
    if not version and (found := shutil.which(name)):
        return Path(found)
    HOME.mkdir(exist_ok=True)
    with open(HOME / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A prefix each: Valkey's package also ships a redis-server.
        prefix = HOME / (f"{name}-{version}" if version else name)
        program = prefix / "bin" / name
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda and not program.exists():
            create = [conda, "create", "-qy", "--override-channels", "-c", "conda-forge"]
            subprocess.run(
                [*create, "-p", prefix, f"{package or name}={version or '*'}"], check=True
            )
        if program.exists():
            return program
        if version:
            raise RuntimeError(f"Installing {name} {version} needs micromamba, mamba or conda")
        if not shutil.which("apt-get"):
            raise RuntimeError(f"{name} is not on PATH, and neither micromamba nor apt-get is")
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "-y", package or name], check=True)
    return Path(shutil.which(name) or f"/usr/sbin/{name}")


def rabbitmq():
    """Return the folder of RabbitMQ's real scripts, and the prefix that holds Erlang.

    What is on PATH is often a wrapper that switches to the system's user and data.
    """
    program = find("rabbitmq-server", os.environ.get("T_RABBITMQ"))
    prefix = program.parent.parent
    folders = (prefix / "lib/rabbitmq/sbin", prefix / "lib/rabbitmq/bin", program.resolve().parent)
    return next(f for f in folders if (f / "rabbitmq-env").exists()), prefix


def postgres():
    """Return the folder of PostgreSQL's programs. Debian keeps them off PATH."""
    debian = functools.partial(Path("/usr/lib/postgresql").glob, "*/bin/initdb")
    found = max(debian(), default=None) or find("initdb", package="postgresql")
    return (found if found.exists() else max(debian())).resolve().parent


if __name__ == "__main__":
    for program in sys.argv[1:] or PROGRAMS:
        print(find(program))
    if not sys.argv[1:]:
        print(postgres())
