"""``examples/webhooks.py``, on workers that join, stop, die and freeze."""

import itertools
import json
import math
import runpy
import threading
import time
import zlib
from collections import Counter, defaultdict
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from t.harness.marks import on
from t.harness.process import PATIENCE, wait_for

TASK = "webhooks.deliver"
SLOTS = 2
TENANTS = [f"t{n}" for n in range(50)]
#: One answers 503 for good, one asks for ten minutes once, and five ask for a second now and then.
DOWN = TENANTS[0]
AWAY = TENANTS[1]
THROTTLED = TENANTS[2:7]

APP = """
import json
import os

from examples.webhooks import app

app.conf.update(json.loads(os.environ["T_SETUP"])["conf"])
"""


class Tenants(ThreadingHTTPServer):
    """Their endpoints. A call's path is ``/<worker>/<tenant>``."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock = threading.Lock()
        self.calls = Counter()
        self.accepted = defaultdict(list)
        self.last_caller = {}
        #: When each one's Retry-After ends, and the calls that came before that.
        self.closed_until = defaultdict(float)
        self.too_early = []
        self.first_in_calls_to_down = set()
        #: The worker whose calls get no answer until ``released`` is set, and those calls.
        self.trapping = None
        self.trapped = []
        self.released = threading.Event()

    def answer(self, worker, tenant, numbers):
        with self.lock:
            self.calls[tenant] += 1
            self.last_caller[tenant] = worker
            if time.monotonic() < self.closed_until[tenant]:
                self.too_early.append((worker, tenant, numbers))
            if tenant == DOWN:
                self.first_in_calls_to_down.add(numbers[0])
                return 503, None
            if worker != self.trapping:
                return self._take(tenant, numbers)
            self.trapped.append((tenant, numbers))
            released = self.released
        released.wait(PATIENCE)
        return 200, None

    def _take(self, tenant, numbers):
        count = self.calls[tenant]
        if (tenant == AWAY and count == 1) or (tenant in THROTTLED and count % 3 == 1):
            seconds = 600 if tenant == AWAY else 1
            self.closed_until[tenant] = time.monotonic() + seconds
            return 429, seconds
        self.accepted[tenant] += numbers
        return 200, None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        events = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        numbers = [event["data"]["n"] for event in events]
        status, seconds = self.server.answer(*self.path.split("/")[1:], numbers)
        self.send_response(status)
        if seconds:
            self.send_header("Retry-After", str(seconds))
        self.end_headers()

    def log_message(self, *_):
        pass


class Job:
    def __init__(self, cluster, example, tenants):
        self.cluster = cluster
        self.example = example
        self.tenants = tenants
        self.sent = Counter()
        self._turns = itertools.cycle(TENANTS)

    def start(self):
        name = f"w{len(self.cluster.workers) + 1}"
        url = f"http://127.0.0.1:{self.tenants.server_port}/{name}/{{tenant}}"
        env = {"WEBHOOK_URL": url, "no_proxy": "127.0.0.1"}
        return self.cluster.worker(module="hooks", concurrency=SLOTS, env=env, wait=False)

    def send(self, tenants):
        events = []
        for tenant in tenants:
            data = {"n": self.sent[tenant]}
            events.append(self.example["Event"](tenant=tenant, type="counted", data=data))
            self.sent[tenant] += 1
        self.example["deliver"].delay_many((event,) for event in events)

    def send_until(self, condition, what):
        """Events keep coming while the workers change."""
        wait_for(lambda: self.send(itertools.islice(self._turns, 5)) or condition(), what)

    def await_shares(self, *workers):
        def is_even():
            shares = [(state(each)["partitions"] or {}).get("owned", []) for each in workers]
            is_whole = sorted(itertools.chain(*shares)) == list(range(32))
            return is_whole and min(map(len, shares)) == 32 // len(workers)

        self.send_until(lambda: all(" ready." in each.logs() for each in workers), "the workers")
        self.send_until(is_even, "the partitions to be shared out")

    def trap(self, worker):
        """Return the batches that are under way, once they fill the worker's pool.

        It has then acted on every answer that it has had, and it holds more events behind them.
        """
        tenants = self.tenants
        with tenants.lock:
            tenants.trapped = []
            tenants.released = threading.Event()
            tenants.trapping = worker.name()
        self.send_until(lambda: len(tenants.trapped) == SLOTS, "a call from each slot")
        tenants.trapping = None
        self.send(TENANTS)
        wait_for(lambda: state(worker)["states"].get("ready"), "events to wait behind them")
        return tenants.trapped

    def await_delivery(self, but):
        accepted = self.tenants.accepted
        wanted = {tenant: self.sent[tenant] for tenant in TENANTS if tenant not in but}
        wait_for(lambda: all(len(accepted[t]) >= n for t, n in wanted.items()), "every event")
        assert {t: accepted[t] for t in wanted} == {t: list(range(n)) for t, n in wanted.items()}


def state(worker):
    return worker.ask("batches")[TASK]


def load_example(monkeypatch, url):
    monkeypatch.setenv("BROKER_URL", url)
    with monkeypatch.context() as patch:
        patch.setattr("celery.Celery.set_current", lambda app: None)
        # Celery would share its task with each later app, whose broker may have no partitions.
        patch.setattr("celery._state._on_app_finalizers", set())
        return runpy.run_module("examples.webhooks")


@pytest.fixture
def job(cluster, monkeypatch):
    cluster.configure(batches_lease=4, broker_heartbeat=3)
    (cluster.folder / "hooks.py").write_text(APP)
    example = load_example(monkeypatch, cluster.broker.url)
    example["app"].conf.update(cluster.conf, broker_heartbeat=0)
    with Tenants() as tenants, example["app"]:
        threading.Thread(target=tenants.serve_forever, daemon=True).start()
        yield Job(cluster, example, tenants)
        tenants.released.set()
        tenants.shutdown()


@pytest.mark.long
@on("redis", "rabbitmq")
def test_each_tenant_gets_its_events_in_order_whatever_happens_to_the_workers(cluster, job):
    tenants = job.tenants
    job.send([AWAY, DOWN])
    stopped, killed, frozen = (job.start() for _ in range(3))
    job.await_shares(stopped, killed, frozen)
    job.await_delivery(but=(DOWN, AWAY))
    wait_for(lambda: tenants.calls[AWAY], "the long Retry-After")

    joined = job.start()
    job.await_shares(stopped, killed, frozen, joined)

    # What is under way at a SIGTERM counts as delivered, so it must not come again.
    for tenant, numbers in job.trap(stopped):
        tenants.accepted[tenant] += numbers
    stopped.kill("SIGTERM")
    stopped.wait_for_log("Warm shutdown")
    tenants.released.set()
    job.await_shares(killed, frozen, joined)
    assert stopped.wait() == 0

    # What is under way at a kill or a freeze does not count, so just that must come again.
    job.trap(killed)
    killed.kill("SIGKILL")
    job.await_shares(frozen, joined)
    tenants.released.set()

    job.trap(frozen)
    frozen.kill("SIGSTOP")
    tenants.released.set()
    job.await_shares(joined)
    job.await_delivery(but=(DOWN, AWAY))

    # All that it holds has been delivered, so whatever it started of that would be a repeat.
    frozen.kill("SIGCONT")
    frozen.await_control()
    job.await_shares(frozen, joined)
    job.send(TENANTS)
    job.await_delivery(but=(DOWN, AWAY))
    assert frozen.name() in tenants.last_caller.values()

    assert (tenants.too_early, tenants.calls[AWAY]) == ([], 1)
    tenants.closed_until[AWAY] = -math.inf
    for worker in frozen, joined:
        worker.ask("batches_resume", task=TASK, key=AWAY)
    job.await_delivery(but=(DOWN,))

    for worker in frozen, joined:
        worker.kill("SIGTERM")
    assert (frozen.wait(), joined.wait()) == (0, 0)
    job.await_delivery(but=(DOWN,))
    assert (tenants.too_early, tenants.first_in_calls_to_down) == ([], {0})
    assert tenants.calls[DOWN] > 1
    assert cluster.broker.depth(f"{TASK}.{zlib.crc32(DOWN.encode()) % 32}") == job.sent[DOWN]
    assert cluster.dead(TASK) == 0


def test_any_retry_after_gives_a_pause_within_bounds(monkeypatch):
    seconds_in = load_example(monkeypatch, "memory://")["seconds_in"]
    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    dates = [formatdate(1_000_000 + ahead, usegmt=True) for ahead in (90, -90)]
    headers = ["7", *dates, "0", "-5", "9" * 400, "", "nan", "Fri, 31 Dec 99999 23:59:59 GMT"]
    assert list(map(seconds_in, headers)) == [7, 90, 1, 1, 1, 3600, 30, 30, 30]
