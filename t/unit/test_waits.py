"""Keys that have to wait: in the test kit, and at an engine that fetches within its budget."""

import math
from collections import deque

import pytest
from celery import Celery

from celery_batches import Batches, PauseKey
from celery_batches.core.clock import ManualClock
from celery_batches.core.engine import Engine, Place
from celery_batches.core.outage import Health
from celery_batches.core.policy import Outcome, Status
from celery_batches.core.registry import Delivery
from celery_batches.core.versions import Version
from celery_batches.options import Options
from celery_batches.testing import fake_worker, make_request, run_batch
from celery_batches.worker.tasks import config_of


def do_nothing(requests):
    pass


def define(body=do_nothing, **options):
    """Its calls are ``delay(key, number)``."""
    app = Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    options = {"flush_key": lambda r: r.args[0], "flush_every": 1, "flush_interval": 1, **options}
    return app.task(base=Batches, name="job", shared=False, lazy=False, **options)(body)


def send(task, key, numbers):
    return [task.delay(key, number) for number in numbers]


def ran(worker, key="a"):
    return [[r.args[1] for r in batch] for batch in worker.batches if batch[0].args[0] == key]


ORDERED = pytest.mark.parametrize(
    "ordered", [{"max_batches_per_key": 1}, {"partitions": 4}], ids=lambda each: next(iter(each))
)


@pytest.mark.parametrize("options", [{}, {"partitions": 4}, {"autoretry_for": (Exception,)}])
def test_a_paused_key_keeps_its_requests_in_place_and_uses_no_retry(options):
    pauses = [PauseKey("30")]

    def body(requests):
        requests[0].succeed()
        if pauses:
            raise pauses.pop()

    task = define(body, flush_every=2, max_retries=0, **options)
    with fake_worker(task) as worker:
        results = send(task, "a", range(4)) + send(task, "b", range(2))
        worker.advance(29.9)
        assert (ran(worker), ran(worker, "b")) == ([[0, 1]], [[0, 1]])
        assert [result.state for result in results[:2]] == ["SUCCESS", "PENDING"]
        worker.advance(0.1)
        assert ran(worker) == [[0, 1], [1], [2, 3]]
        assert not any(request.retries for batch in worker.batches for request in batch)


def test_a_pause_holds_its_key_though_every_request_has_an_outcome():
    def body(requests):
        requests[0].succeed()
        raise PauseKey(5)

    task = define(body)
    with fake_worker(task) as worker:
        send(task, "a", range(3))
        worker.advance(9.9)
        assert ran(worker) == [[0], [1]]


def test_a_key_or_a_task_is_paused_and_resumed_by_hand():
    task = define()
    with fake_worker(task) as worker:
        worker.pause(task, "a")
        send(task, "a", [0]), send(task, "b", [0])
        worker.pause(task)
        send(task, "b", [1])
        worker.advance(3600)
        worker.resume(task, "a")
        assert (ran(worker), ran(worker, "b")) == ([], [[0]])
        worker.pause(task, "b")
        worker.resume(task)
        assert (ran(worker), ran(worker, "b")) == ([[0]], [[0], [1]])


def test_each_key_has_a_rate_limit_of_its_own():
    began = []

    def body(requests):
        began.append(worker.now())

    task = define(body, key_rate_limit="30/m")
    with fake_worker(task) as worker:
        send(task, "a", range(3)), send(task, "b", range(2))
        worker.advance(60)
    assert [(each - began[0]).total_seconds() for each in began] == [0, 0, 2, 2, 4]


@ORDERED
def test_a_retry_keeps_its_place_and_other_keys_flow(ordered):
    def body(requests):
        if requests[0].args == ["a", 0] and not requests[0].retries:
            raise task.retry(countdown=10)

    task = define(body, flush_every=3, **ordered)
    with fake_worker(task) as worker:
        results = send(task, "a", range(9)) + send(task, "b", range(3))
        worker.advance(9.9)
        assert (ran(worker), ran(worker, "b")) == ([[0, 1, 2]], [[0, 1, 2]])
        assert results[0].state == "RETRY"
        worker.advance(0.1)
        assert ran(worker) == [[0, 1, 2], [0, 1, 2], [3, 4, 5], [6, 7, 8]]


@ORDERED
@pytest.mark.parametrize("isolates", [False, True])
def test_a_spent_request_is_a_dead_letter_and_its_key_goes_on(ordered, isolates):
    passed = []

    def body(requests):
        numbers = [request.args[1] for request in requests]
        if 1 in numbers:
            raise ConnectionError
        passed.extend(numbers)

    retries = {"autoretry_for": (ConnectionError,), "max_retries": 2, "default_retry_delay": 5}
    size = 4 if isolates else 1
    options = {"dead_letter_queue": "dead", "isolate_failures": isolates, **retries, **ordered}
    task = define(body, flush_every=size, **options)
    with fake_worker(task) as worker:
        results = send(task, "a", range(8))
        worker.advance(9.9)
        # It is a batch's last attempt that is split.
        assert (passed, worker.dead_letters) == ([] if isolates else [0], [])
        worker.advance(60)
        ((request, error),) = worker.dead_letters
        assert (request.id, request.retries, type(error)) == (results[1].id, 2, ConnectionError)
        assert passed == [0, 2, 3, 4, 5, 6, 7]


@ORDERED
def test_a_retry_never_lets_an_older_version_run_last(ordered):
    def body(requests):
        if requests[0].args[1] == 1 and not requests[0].retries:
            requests[0].retry(countdown=10)
        else:
            requests[0].succeed()

    task = define(body, flush_every=5, coalesce=lambda r: "document", **ordered)
    with fake_worker(task) as worker:
        results = send(task, "a", [0, 1])
        worker.advance(1)
        results += send(task, "a", [2, 3])
        worker.advance(60)
        assert ran(worker) == [[1], [1], [3]]
        assert {result.state for result in results} == {"SUCCESS"}


def pauses_after_the_first(requests):
    if requests[0].args[1] == 0:
        requests[0].succeed("done")
    raise PauseKey(30)


@pytest.mark.parametrize("isolates", [False, True])
def test_run_batch_runs_a_batch_that_pauses_once(isolates):
    task = define(pauses_after_the_first, isolate_failures=isolates)
    done, paused = run_batch(task, [make_request("a", 0), make_request("a", 1)])
    assert (done.state, paused.state) == ("SUCCESS", "RETRY")
    assert paused.value.seconds == 30


def test_an_eager_call_that_pauses_does_not_wait():
    result = define(pauses_after_the_first).apply(("a", 1), throw=True)
    assert (result.state, result.result.seconds) == ("RETRY", 30)


class Fetching:
    """An engine with four slots, and for each task a queue. Every message is one byte."""

    def __init__(self, buffer_bytes=math.inf):
        self.engine = Engine(ManualClock(), str, buffer_bytes)
        self.engine.slots = 4
        self.queued = {}
        self.running = []

    def add(self, name, keys, **options):
        task = define(**options)
        queue = self.engine.configure(name, config_of(task, Options.of(task), multiplier=4))
        self.engine.budget.queues[name].add(name)
        self.queued[name] = deque(keys)
        return queue

    def work(self):
        """Fetch and begin all that may be, without time passing. Returns the keys that run."""
        while self._fetch() | self._begin():
            pass
        return [run.key for _, run in self.running]

    def end_runs(self, fail=False):
        for queue, run in self.running:
            run.health = Health.FAILED if fail else Health.PASSED
            outcome = Outcome(Status.FAILED if fail else Status.SUCCEEDED)
            self.engine.end(queue, run, [outcome] * len(run.deliveries))
        self.running.clear()

    def _fetch(self):
        engine = self.engine
        before = len(engine.registry)
        for name, keys in self.queued.items():
            for _ in range(min(engine.budget.room(name), len(keys))):
                delivery = Delivery(name, "id", None, engine.clock.now, claimed=True, size=1)
                engine.registry.add(delivery)
                debounces = engine.queues[name].buffer.limits.debounce < math.inf
                version = Version("document", delivery.serial) if debounces else None
                engine.place(delivery, Place(keys.popleft(), version=version))
        return len(engine.registry) > before

    def _begin(self):
        engine = self.engine
        engine.look()
        for queue in engine.queues.values():
            if queue.claiming and len(self.running) < engine.slots and (run := engine.take(queue)):
                assert engine.submit(queue, run)
                self.running.append((queue, run))
                return True
        return False


@pytest.mark.parametrize("options", [{"max_batches_per_key": 1}, {"key_rate_limit": "1/s"}])
def test_a_blocked_keys_backlog_delays_no_other_key_while_a_slot_is_idle(options):
    worker = Fetching()
    worker.add("a", ["busy"] * 1000 + ["other"], **options)
    assert worker.work() == ["busy", "other"]


def test_a_worker_fetches_past_the_backlog_of_keys_that_have_paused_its_task():
    worker = Fetching(buffer_bytes=1000)
    worker.add("a", [*"xyz" * 250, "well"])
    while (keys := worker.work()) and "well" not in keys:
        worker.end_runs(fail=True)
    assert "well" in keys


def test_an_outage_of_many_keys_leaves_most_of_the_backlog_in_the_broker():
    worker = Fetching(buffer_bytes=1000)
    queue = worker.add("a", range(5000))
    while worker.work():
        worker.end_runs(fail=True)
    assert 500 <= len(queue.buffer) < 550


@ORDERED
def test_keys_that_spend_their_retries_together_hold_up_no_key_that_has_passed(ordered):
    def body(requests):
        key, number = requests[0].args
        if number and key != "a":
            raise OSError("down")

    task = define(body, autoretry_for=(OSError,), max_retries=2, default_retry_delay=1, **ordered)
    with fake_worker(task) as worker:
        for number in range(2):
            for key in "abcdefghijk":
                task.delay(key, number)
            worker.advance(10)
        task.delay("a", 2)
        worker.advance(0)
        assert ran(worker) == [[0], [1], [2]]


def test_debounce_gives_one_run_for_each_key_however_many_keys_wait():
    worker = Fetching()
    worker.add(
        "a", [], flush_every=10, debounce=2, flush_interval=60, coalesce=lambda r: "document"
    )
    keys = []
    for tick in range(100):
        worker.engine.clock.now = tick / 2
        worker.queued["a"].extend(range(150) if tick < 6 else ())
        while running := worker.work():
            keys += running
            worker.end_runs()
    assert sorted(keys) == list(range(150))


@pytest.mark.parametrize("keys", [["one"] * 5000, range(5000)], ids=["one key", "many keys"])
def test_a_task_with_plain_keys_leaves_its_backlog_to_other_workers(keys):
    worker = Fetching()
    queue = worker.add("a", keys, flush_every=10)
    assert len(worker.work()) == worker.engine.slots
    limits = queue.config.limits
    assert len(worker.engine.registry) <= limits.size * worker.engine.slots + limits.room


def test_waiting_requests_stop_short_of_buffer_bytes_and_another_task_goes_on():
    worker = Fetching(buffer_bytes=500)
    queue = worker.add("a", ["paused"] * 1000)
    worker.engine.pause_key(queue, "paused", 60)
    assert worker.work() == []
    assert 400 < len(queue.buffer) < 500
    assert queue.is_full
    worker.add("b", ["other"])
    assert worker.work() == ["other"]
