"""A user's project passes ``mypy --strict``, with or without the celery-types stubs."""

import os
import re
import subprocess
import sys

import pytest

from t.harness.process import ROOT

# Celery ships no types, so without the stubs every project needs this.
CONFIG = """\
[mypy]
[mypy-celery.*]
ignore_missing_imports = True
"""

# Without the stubs `Task` and `app.task` are `Any`, whatever is built on them.
TASKS = """\
from datetime import timedelta
from typing import Any

from celery import Celery, Task

from celery_batches import Batches, LeaseMixin, RescheduleMixin, SimpleRequest
from celery_batches.signals import task_rescheduled

app = Celery()


def tenant(request: SimpleRequest) -> str:
    return str(request.kwargs["tenant"])


class Ingest(Batches):
    name = "ingest"
    flush_every = 500
    flush_interval = timedelta(seconds=2)
    flush_key = staticmethod(tenant)
    isolate_failures = True
    lease = 30

    def weigh(self, request: SimpleRequest) -> int:
        return len(request.args)

    def run(self, requests: list[SimpleRequest]) -> None:
        for request in requests:
            if request.redelivered:
                request.reject(requeue=False)
            elif request.retries > 2:
                request.fail(ValueError(request.id))
            elif "later" in request.headers:
                request.retry(countdown=1.5)
            else:
                request.succeed(request.args[0])


class Resilient(RescheduleMixin, LeaseMixin, Task):  # type: ignore[misc, type-arg, unused-ignore]
    reschedule_on_shutdown = True
    shutdown_grace = 20
    lease_max = timedelta(hours=1)

    def on_reschedule(self, request: SimpleRequest) -> None:
        print(request.started)


@app.task(base=Batches, flush_every=10)  # type: ignore[misc, untyped-decorator, unused-ignore]
def count(requests: list[SimpleRequest]) -> int:
    return len(requests)


@app.task(base=Batches, bind=True)  # type: ignore[misc, untyped-decorator, unused-ignore]
async def fetch(self: Batches, requests: list[SimpleRequest]) -> None:
    self.update_state(requests[0].id, "PROGRESS", {"of": self.flush_every})
    raise self.retry(countdown=1)


@app.task(base=Resilient, lease=30)  # type: ignore[misc, untyped-decorator, unused-ignore]
def step(run_id: int) -> int:
    return run_id


def note(request: SimpleRequest, **_: Any) -> None:
    print(request.name)


def send() -> None:
    task_rescheduled.connect(note)
    count.delay(1, tenant="acme")
    count.apply_async((1,), countdown=2)
    count.delay_many([(1,), (2,)])
    count.delay_on_commit(1)
    step.delay(1)
"""

TESTS = """\
from celery_batches.testing import Result, make_request, run_batch

from tasks import Ingest, count


def test_ingest() -> None:
    request = make_request(1, tenant="acme")
    request.retries = 3
    results: list[Result] = run_batch(Ingest(), [request]) + run_batch(count, [request])
    assert results[0].state.lower() == "failure"
    assert results[0].request.id == request.id
"""

MISTAKES = """\
from celery_batches import Batches
from celery_batches.testing import make_request, run_batch


class Wrong(Batches):
    flush_every = "many"
    lease = [30]


make_request().fail("not an exception")
make_request().retry(countdown="soon")
run_batch(Wrong(), [1])
state: int = run_batch(Wrong(), [])[0].state
"""


@pytest.fixture(scope="module")
def mypy(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    files = {"mypy.ini": CONFIG, "tasks.py": TASKS, "tests.py": TESTS, "mistakes.py": MISTAKES}
    for name, text in files.items():
        (project / name).write_text(text)
    # On PYTHONPATH the package counts as installed, and is read only if it has py.typed.
    env = {**os.environ, "PYTHONPATH": str(ROOT)}

    def run(*names):
        command = [sys.executable, "-m", "mypy", "--strict", *names]
        return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True).stdout

    return run


def test_a_project_that_uses_batches_the_mixins_and_the_kit_passes(mypy):
    assert mypy("tasks.py", "tests.py") == "Success: no issues found in 2 source files\n"


def test_mistakes_are_found(mypy):
    lines = re.findall(r"^mistakes.py:(\d+): error", mypy("mistakes.py"), re.MULTILINE)
    assert lines == ["6", "7", "10", "11", "12", "13"]
