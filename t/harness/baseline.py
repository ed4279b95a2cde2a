"""0.11 and our own releases, installed out of the way, to run beside this package."""

import fcntl
import subprocess
import sys

from .programs import HOME, ROOT

#: 1.0.1 has the Redis keys and delivery tags of format v1, and 1.1.0 the dead letters.
V1_0 = "728eb77"
V1_1 = "435f6da"


def environment():
    """Return the variables with which a worker imports 0.11.

    It declares ``celery<5.7`` but runs on 5.7, hence ``--no-deps``.
    """
    target = HOME / "celery-batches-0.11"
    HOME.mkdir(exist_ok=True)
    with open(HOME / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps"]
            subprocess.run([*install, "--target", target, "celery-batches==0.11"], check=True)
    return {"PYTHONPATH": str(target)}


def released(commit):
    """Return the variables with which a worker imports a release, from the repository's history."""
    target = HOME / f"celery-batches-{commit}"
    HOME.mkdir(exist_ok=True)
    with open(HOME / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            archive = ["git", "archive", f"--prefix={target.name}/", commit, "celery_batches"]
            files = subprocess.check_output(archive, cwd=ROOT)
            subprocess.run(["tar", "x"], input=files, cwd=HOME, check=True)
    return {"PYTHONPATH": str(target)}
