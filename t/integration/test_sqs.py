"""What SQS's batch calls can answer, from moto through a front that tampers with replies."""

import json
import threading
import time
import urllib.request
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from celery_batches import Batches
from t.harness.marks import on
from t.harness.options import never_run
from t.harness.process import wait_for

pytestmark = on("sqs")

HANG_UP = object()


class Front(ThreadingHTTPServer):
    """Passes calls on to moto, but answers some itself."""

    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.moto, self.calls, self.answer = port, [], lambda action, call: None
        self.delivered = []
        self.url = f"sqs://testing:testing@127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        action = self.headers.get("X-Amz-Target", "").rpartition(".")[2]
        self.server.calls.append((action, json.loads(body)))
        answer = self.server.answer(action, json.loads(body))
        if answer is HANG_UP:
            return
        if answer:
            status, reply = answer[0], json.dumps(answer[1]).encode()
        else:
            url = f"http://127.0.0.1:{self.server.moto}{self.path}"
            with urllib.request.urlopen(
                urllib.request.Request(url, body, dict(self.headers))
            ) as moto:
                status, reply = 200, moto.read()
            self.server.delivered += json.loads(reply or "{}").get("Messages", ())
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *args):
        pass


@pytest.fixture
def front(cluster):
    with Front(cluster.broker.port) as front:
        threading.Thread(target=front.serve_forever).start()
        yield front
        cluster.close()
        front.shutdown()


def start(cluster, front, retries=False, pool="gevent", **options):
    options = {"flush_every": 25, "flush_interval": 300, "acks_late": True, **options}
    transport = dict(cluster.broker.options)
    if not retries:
        transport["client-config"] = {"retries": {"max_attempts": 0}}
    conf = {"broker_url": front.url, "broker_transport_options": transport}
    return cluster.worker(pool=pool, conf=conf, batch=options)


def failing(call, code, sender_fault):
    failed = [{"Id": e["Id"], "Code": code, "SenderFault": sender_fault} for e in call["Entries"]]
    return 200, {"Successful": [], "Failed": failed}


def test_throttled_and_failed_calls_are_tried_again_in_tens(cluster, front):
    def answer(action, call):
        if action.endswith("Batch"):
            tries = sum(made == action for made, _ in front.calls)
            if tries <= 2:
                return 400, {"__type": "RequestThrottled", "message": "slow down"}
            if tries == 3:
                return failing(call, "InternalError", False)

    front.answer = answer
    start(cluster, front, lease=6)
    cluster.send("batch", range(25), sleep=8)
    cluster.wait(25)
    cluster.assert_nothing_left()
    assert (cluster.numbers("start"), cluster.numbers("lost")) == (list(range(25)), [])
    assert max(len(call["Entries"]) for _, call in front.calls if "Entries" in call) == 10
    assert "DeleteMessage" not in dict(front.calls)


def test_a_stale_handle_is_a_lost_lease_and_is_not_used_again(cluster, front):
    def answer(action, call):
        if action == "ChangeMessageVisibilityBatch":
            return failing(call, "ReceiptHandleIsInvalid", True)

    front.answer = answer
    worker = start(cluster, front, lease=2)
    cluster.send("batch", [0])
    cluster.wait(1, "lost")
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert sum(action.endswith("Batch") for action, _ in front.calls) == 1


def test_no_renewal_reaches_past_twelve_hours(cluster, front):
    start(cluster, front, lease=24 * 3600)
    cluster.send("batch", [0])
    call = wait_for(lambda: dict(front.calls).get("ChangeMessageVisibilityBatch"), "a renewal")
    assert 43_000 < call["Entries"][0]["VisibilityTimeout"] < 43_200


def test_after_a_lost_connection_waiting_requests_are_handed_back(cluster, front):
    worker = start(cluster, front, flush_every=4)
    cluster.send("batch", range(3))
    wait_for(lambda: cluster.broker.held(cluster.queue) == 3, "the worker to take them")
    front.answer = lambda action, call: HANG_UP
    worker.wait_for_log("Connection to broker lost")
    front.answer = lambda action, call: None
    cluster.send("batch", [3])
    assert cluster.wait(4) == [0, 1, 2, 3]
    cluster.assert_nothing_left()


def test_a_copy_that_is_refused_fails_alone(cluster, front):
    worker = start(cluster, front, flush_every=4, acks_late=False, reschedule_on_shutdown=True)
    (bad,) = cluster.send("batch", [0], gate="never", padding="x" * 10_000)
    cluster.send("batch", [1, 2, 3])
    cluster.wait(4, "start")
    refusal = 400, {"__type": "InvalidParameterValue", "message": "too long"}
    front.answer = lambda action, call: len(call.get("MessageBody", "")) > 10_000 and refusal
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert cluster.broker.depth(cluster.queue) == 3
    assert f"1 messages, which are lost: batch[{bad.id}]" in worker.logs()


def test_a_call_that_stalls_is_made_once(cluster, front):
    cluster.configure(batches_lease=None)  # whose renewals are calls of the same kind
    worker = start(cluster, front, retries=True)
    cluster.send("batch", range(25))
    cluster.wait(25)
    cluster.send("batch", [25])
    wait_for(
        lambda: (cluster.broker.depth(cluster.queue), cluster.broker.held(cluster.queue)) == (0, 1)
    )
    over = threading.Event()
    front.answer = lambda action, call: action.startswith("Change") and over.wait() and HANG_UP
    try:
        worker.kill("SIGTERM")
        worker.wait()
    finally:
        over.set()
    assert sum(action.startswith("Change") for action, _ in front.calls) == 1
    assert "cannot be reached to hand back 1 messages" in worker.logs()


def test_slow_renewals_do_not_fall_behind(cluster, front):
    """One after another, a round of these calls would take longer than the lease."""
    renewals, under_way, has_helpers = Counter(), [], threading.Event()

    def answer(action, call):
        if action == "ChangeMessageVisibilityBatch":
            under_way.append(call)
            if len(under_way) >= 3:
                has_helpers.set()
            time.sleep(1)  # the latency
            under_way.pop()
            if not has_helpers.is_set():  # no lease begins while they build their clients
                return failing(call, "InternalError", False)
            renewals.update(entry["ReceiptHandle"] for entry in call["Entries"])
            return 200, {"Successful": [{"Id": e["Id"]} for e in call["Entries"]], "Failed": []}

    cluster.send("batch", range(120))
    front.answer = answer
    start(cluster, front, flush_every=500, lease=10)
    wait_for(
        lambda: cluster.numbers("lost") or (len(renewals) == 120 and min(renewals.values()) > 3)
    )
    assert cluster.numbers("lost") == []


def test_lost_leases_leave_the_prefetch(cluster, front):
    def answer(action, call):
        if action == "ChangeMessageVisibilityBatch":
            return failing(call, "ReceiptHandleIsInvalid", True)

    front.answer = answer
    start(cluster, front, lease=2)
    cluster.send("batch", range(8))  # twice Celery's prefetch
    cluster.wait(8, "lost")
    cluster.send("plain", [100])
    assert cluster.wait(1) == [100]


def test_a_throttled_renewal_does_not_list_the_queues_again(cluster, front):
    cluster.worker(
        conf={"broker_url": front.url, "batches_dead_letter_queue": None},  # whose care lists them
        batch={"flush_interval": 300, "acks_late": True, "lease": 30},
    )
    throttled = 400, {"__type": "com.amazonaws.sqs#RequestThrottled", "message": "slow down"}
    front.answer = lambda action, call: (
        throttled if action == "ChangeMessageVisibilityBatch" else None
    )
    cluster.send("batch", [0])

    def actions():
        return [action for action, _ in front.calls]

    wait_for(lambda: actions().count("ChangeMessageVisibilityBatch") > 5, "more tries")
    assert "ListQueues" not in actions()[actions().index("ChangeMessageVisibilityBatch") :]


def test_delay_many_sends_ten_in_a_call(cluster, front):
    cluster.configure(broker_url=front.url)
    task = cluster.app.task(name="batch", base=Batches, shared=False)(never_run)
    task.delay_many((n,) for n in range(25))
    sends = [len(call["Entries"]) for action, call in front.calls if action.startswith("Send")]
    assert (sends, cluster.broker.depth(cluster.queue)) == ([10, 10, 5], 25)


def test_a_long_poll_whose_connection_breaks_does_not_end_the_worker(cluster, front):
    worker = cluster.worker(conf={"broker_url": front.url}, batch={"flush_every": 1})
    front.answer = lambda action, call: HANG_UP if action == "ReceiveMessage" else None
    before = len(front.calls)
    wait_for(lambda: len(front.calls) > before + 2 or worker.container.status != "running")
    front.answer = lambda action, call: None
    cluster.send("batch", [0])
    assert cluster.wait(1) == [0]


def test_on_the_solo_pool_an_early_ack_is_answered_before_the_body_begins(cluster, front):
    def answer(action, call):
        if action == "DeleteMessageBatch":
            time.sleep(0.5)  # a broker that is far away
            begun.append(cluster.numbers("start"))

    begun = []
    front.answer = answer
    start(cluster, front, pool="solo", flush_every=1, acks_late=False)
    cluster.send("batch", [0])
    cluster.wait(1)
    cluster.assert_nothing_left()
    assert begun == [[]]


def test_the_worker_goes_on_while_sqs_takes_its_time_over_an_ack(cluster, front):
    def answer(action, call):
        if action == "DeleteMessageBatch":
            wait_for(lambda: 1 in cluster.numbers(), "the next batch")
            went_on.append(True)

    went_on = []
    front.answer = answer
    start(cluster, front, flush_every=1)
    cluster.send("batch", [0])
    wait_for(lambda: "DeleteMessageBatch" in dict(front.calls), "the ack")
    cluster.send("batch", [1])
    cluster.assert_nothing_left()
    assert went_on
    assert "Could not ack" not in cluster.workers[0].logs()


def deletes(front):
    return [len(call["Entries"]) for action, call in front.calls if action == "DeleteMessageBatch"]


def test_acks_gather_while_one_is_under_way(cluster, front):
    """One call for each small batch would fall behind, until their leases ran out."""
    over = threading.Event()
    front.answer = lambda action, call: action.startswith("Delete") and not over.wait()
    worker = start(cluster, front, flush_interval=0)
    try:
        for number in range(4):
            cluster.send("batch", [number])
            wait_for(lambda n=number: worker.logs().count("1 acked") > n, "its batch")
    finally:
        over.set()
    cluster.assert_nothing_left()
    assert max(deletes(front)) > 1


@pytest.mark.parametrize(("do", "letters"), [("succeed", 0), ("raise", 1)])
def test_a_request_that_returns_while_its_ack_is_under_way_has_ended(cluster, front, do, letters):
    over = threading.Event()
    front.answer = lambda action, call: action.startswith("Delete") and not over.wait()
    cluster.configure(transport={"visibility_timeout": 2})
    cluster.send("batch", [0], do=do, gate="gate")  # which makes the queue
    start(cluster, front, flush_interval=0, lease=4)
    try:
        wait_for(lambda: "ChangeMessageVisibilityBatch" in dict(front.calls), "a renewal")
        before = len(front.delivered)
        cluster.ledger.open_gate()
        wait_for(lambda: len(front.delivered) > before + 1, "its next delivery to have ended too")
    finally:
        over.set()
    cluster.assert_nothing_left()
    assert (cluster.numbers("start"), min(cluster.dead(), 1)) == ([0], letters)
