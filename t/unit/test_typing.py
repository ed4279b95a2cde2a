"""A user's project passes ``mypy --strict``, with or without the celery-types stubs."""

import json
import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from celery_batches import Batches, LeaseMixin, RescheduleMixin
from celery_batches.options import Options
from celery_batches.typed import TaskOptions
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

TYPED = """\
from dataclasses import dataclass

from celery_batches import Batches, SimpleRequest, batch_task


@dataclass
class Event:
    qty: int


@batch_task(flush_every=5, acks_late=True, flush_key=lambda r: r.payload.qty)
def ingest(requests: list[SimpleRequest[Event]]) -> None:
    requests[0].succeed(requests[0].payload.qty + 1)
    requests[0].payload.nonsense  # wrong


@batch_task(bind=True)
async def bound(self: Batches, requests: list[SimpleRequest[int]]) -> None: ...


@batch_task
def bare(requests: list[SimpleRequest[str]]) -> None: ...


ingest.delay(Event(1)), bound.delay(1), bare.delay("a"), ingest.delay_many([(Event(1),)])
ingest.delay(1)  # wrong
calls = ingest.call(Event(1), timeout=1), ingest.send(Event(1))
wrong_call = ingest.call(1)  # wrong
wrong_send = ingest.send(1)  # wrong
bound.delay("a")  # wrong
bare.delay(1)  # wrong
ingest.delay(qty="x", nonsense=3)  # wrong
ingest.delay_many([(1,)])  # wrong
batch_task(flush_evry=10)  # wrong
batch_task(flush_every="ten")  # wrong
"""
WRONG = {str(n) for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}


@pytest.fixture(scope="module")
def mypy(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "typed.py").write_text(TYPED)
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


def test_mypy_checks_a_typed_tasks_options_and_payload(mypy):
    assert set(re.findall(r"^typed.py:(\d+): error", mypy("typed.py"), re.MULTILINE)) == WRONG


def test_pyright_does_too(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "typed.py"]
    env = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks PyPI for a newer one
    output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
    assert set(re.findall(r"typed.py:(\d+):\d+ - error", output)) == WRONG, output


def test_every_option_has_a_type():
    assert TaskOptions.__annotations__.keys() >= {option.name for option in fields(Options)}


@pytest.mark.parametrize("owner", [Batches, RescheduleMixin, LeaseMixin])
def test_a_class_annotates_just_the_options_that_are_declared_on_it(owner):
    declared = {each.name for each in fields(Options) if each.metadata["on"] == owner.__name__}
    assert {name for name in owner.__annotations__ if not name.startswith("_")} == declared
