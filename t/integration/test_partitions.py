"""Keys in order across workers."""

import random
import threading
import time
import zlib
from collections import defaultdict
from itertools import chain, count

import pytest

from t.harness.marks import across, on
from t.harness.process import PATIENCE, wait_for
from t.harness.settings import make_app

from .apps.partitioned import define

MODULE = "t.integration.apps.partitioned"
QUICK = {"flush_every": 5, "flush_interval": 0.05}


def start(cluster, partitions=4, **given):
    options = {**QUICK, "partitions": partitions, **given.pop("batch", {})}
    return cluster.worker(module=MODULE, batch=options, **given)


@pytest.fixture
def sender(cluster):
    """Return the task as a producer with this package has it."""
    apps = []

    def sender(partitions=4):
        apps.append(make_app(cluster.conf, cluster.queues))
        return define(apps[-1], None, partitions=partitions)

    yield sender
    for app in apps:
        app.close()


def owned(worker):
    return (worker.ask("batches")["batch"]["partitions"] or {}).get("owned", [])


def await_shares(workers, partitions=4):
    def is_even():
        shares = [owned(worker) for worker in workers]
        sizes = list(map(len, shares))
        return sorted(chain(*shares)) == list(range(partitions)) and max(sizes) <= min(sizes) + 1

    wait_for(is_even, "the partitions to be shared out")


def by_key(cluster, event="end"):
    numbers = defaultdict(list)
    for entry in cluster.ledger.read(event):
        numbers[entry["key"]] += entry["numbers"]
    return dict(numbers)


def send(task, numbers, keys=10):
    task.apply_many([((n,), {"key": n % keys}) for n in numbers])


def in_order(count, keys=10):
    return {key: list(range(key, count, keys)) for key in range(keys)}


@across(
    "*redis/prefork", "*rabbitmq/prefork", "quorum/threads", "redis/gevent", "rabbitmq/eventlet",
    "redis/solo",
)  # fmt: skip
def test_workers_share_the_partitions_as_they_come_and_go(cluster, sender, pool):
    task = sender()
    first = start(cluster, pool=pool, concurrency=2)
    await_shares([first])
    send(task, range(200))
    second = start(cluster, pool=pool, concurrency=2)
    send(task, range(200, 400))
    await_shares([first, second])
    send(task, range(400, 600))
    cluster.wait(600)
    assert {entry["worker"] for entry in cluster.ledger.read("end")} == {"w1", "w2"}
    send(task, range(600, 800))
    first.kill("SIGTERM")
    await_shares([second])
    cluster.wait(800)
    assert by_key(cluster) == in_order(800)


@on("redis", "rabbitmq", "quorum")
def test_a_new_owner_starts_with_what_a_killed_one_held(cluster, sender):
    task = sender()
    first = start(cluster, batch={"lease": 2})
    task.delay(0, key=0, gate="first")
    cluster.wait(1, "start")
    send(task, range(1, 20), keys=1)
    second = start(cluster, batch={"lease": 2})
    wait_for(lambda: owned(second))
    first.kill("SIGKILL")
    send(task, range(20, 40), keys=1)
    cluster.ledger.open_gate("first")
    cluster.wait(40)
    assert by_key(cluster) == in_order(40, keys=1)


@on("redis", "rabbitmq", "quorum", "sqs")
def test_a_stock_producers_call_is_passed_on_to_its_partition(cluster):
    cluster.send("batch", range(6), key="a")
    start(cluster)
    assert cluster.wait(6) == list(range(6))
    cluster.assert_nothing_left()
    assert cluster.numbers() == list(range(6))


@on("redis", "rabbitmq")
def test_each_way_of_calling_goes_to_the_documented_queue(cluster, sender):
    task = sender(partitions=32)
    task.delay(1, key="acme")
    task.apply_async((2,), {"key": "acme"}, queue=cluster.queue)
    task.apply_many([((n,), {"key": key}) for n in range(3) for key in ("acme", 7)])
    (task.s(3, key="acme") | task.s(key=7)).delay()
    assert cluster.broker.depth(f"batch.{zlib.crc32(b'acme') % 32}") == 6
    assert cluster.broker.depth(f"batch.{zlib.crc32(b'7') % 32}") == 3
    assert cluster.broker.depth(cluster.queue) == 0
    start(cluster, 2)  # a producer may have more partitions than any worker
    cluster.wait(9)


@pytest.mark.parametrize("now", [2, None])
@on("redis", "rabbitmq")
def test_fewer_partitions_strand_nothing(cluster, sender, now):
    old = start(cluster, 8)
    await_shares([old], 8)
    old.kill("SIGTERM")
    old.wait()
    send(sender(8), range(50))
    start(cluster, now)
    cluster.wait(50)
    assert by_key(cluster) == in_order(50)


@on("redis", "rabbitmq", "quorum")
def test_a_paused_key_with_a_backlog_holds_up_no_other(cluster, sender):
    task = sender(1)
    task.delay(-1, key="down", pause=300, times=1)
    task.apply_many([((n,), {"key": "down"}) for n in range(1, 4000)])
    task.delay(0, key="well")
    worker = start(cluster, 1)
    assert cluster.wait(1) == [0]
    assert "error" in worker.ask("batches_set", task="batch", max_batches_per_key=2)
    worker.ask("batches_resume", task="batch", key="down")
    cluster.wait(4001)
    assert by_key(cluster)["down"] == [-1, *range(1, 4000)]


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
@on("redis", "rabbitmq")
def test_a_retry_keeps_its_place_count_and_wait_with_a_new_owner(cluster, sender, signal):
    task = sender()
    first = start(cluster, batch={"flush_every": 3, "lease": 1})
    first.await_control()
    task.apply_many([((n,), {"key": "a", "retry": 4, "times": int(n == 0)}) for n in range(9)])
    wait_for(lambda: first.ask("batches")["batch"]["waiting_keys"])
    first.ask("batches")  # the note is written in the tick in which the wait begins
    first.kill(signal)
    start(cluster, batch={"flush_every": 3, "lease": 1})
    cluster.wait(9)
    assert by_key(cluster) == {"a": list(range(9))}
    failed, again, *_ = cluster.ledger.read("start")
    assert again["at"] >= failed["at"] + 4
    assert again["retries"][0] == 1


@on("rabbitmq")
def test_a_hand_over_under_traffic_leaves_no_delivery_on_a_closed_channel(cluster, sender):
    task = sender(32)
    workers = [start(cluster, 32, pool="threads", concurrency=8)]
    await_shares(workers, 32)
    numbers = count()
    is_over = threading.Event()

    def keep_sending():
        while not is_over.wait(0.001):
            task.delay(n := next(numbers), key=n % 200)

    (thread := threading.Thread(target=keep_sending)).start()
    try:
        for _ in range(2):
            workers.append(start(cluster, 32, pool="threads", concurrency=8))
            await_shares(workers, 32)
    finally:
        is_over.set()
        thread.join()
    cluster.wait(sent := next(numbers))
    assert by_key(cluster) == in_order(sent, min(sent, 200))
    assert not any("Could not" in worker.logs() for worker in workers)


def test_the_first_worker_back_from_an_outage_takes_no_partitions(cluster, sender):
    task = sender(2)
    workers = [start(cluster, 2, batch={"lease": 3}, pool="threads") for _ in range(2)]
    await_shares(workers, 2)
    for key in 0, 4:  # one for each partition
        task.delay(key, key=key, gate="gate")
    cluster.wait(2, "start")
    workers[1].kill("SIGSTOP")
    cluster.broker.client.execute_command("CLIENT", "PAUSE", 3500)
    cluster.broker.client.ping()
    time.sleep(1)  # the second is this much later, which is well within a lease
    workers[1].kill("SIGCONT")
    cluster.ledger.open_gate()
    cluster.wait(2)
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 4]


@on("rabbitmq")
def test_a_wait_outlasts_a_flood_of_notes(cluster, sender):
    task = sender(1)
    limited = {"key_rate_limit": "30/m"}  # each batch writes a note
    first = start(cluster, 1, batch=limited, pool="threads")
    task.delay(-1, key="down", retry=300, times=1)
    cluster.wait(1, "start")
    task.apply_many([((n,), {"key": n}) for n in range(1100)])
    cluster.wait(1100)
    first.kill("SIGTERM")
    first.wait()
    task.delay(1100, key="after")
    start(cluster, 1, batch=limited, pool="threads")
    assert cluster.wait(1101) == list(range(1101))


@on("rabbitmq")
def test_partitions_that_were_declared_with_other_arguments_are_served(cluster, sender):
    send(sender(), range(10))
    start(cluster, conf={"task_default_queue": cluster.add_queue("new", **{"x-max-priority": 5})})
    assert cluster.wait(10) == list(range(10))


@on("redis", "rabbitmq")
def test_a_new_worker_obeys_a_pause_and_one_that_was_away_a_resume(cluster, proxy):
    first = cluster.worker(batch=QUICK)
    first.ask("batches_pause", task="batch")
    first.ask("batches")  # the note is written in the tick that follows a command
    second = cluster.worker(batch=QUICK, conf=cluster.behind(proxy))
    wait_for(lambda: second.ask("batches")["batch"]["paused"])
    cluster.send("batch", range(3))
    second.kill("SIGSTOP")
    proxy.cut()
    assert cluster.numbers("start") == []
    first.ask("batches_resume", task="batch")
    first.kill("SIGTERM")
    first.wait()
    second.reconnect(lambda: second.kill("SIGCONT"))
    wait_for(lambda: not second.ask("batches")["batch"]["paused"])
    assert cluster.wait(3) == [0, 1, 2]


@on("redis", "rabbitmq", "sqs")
def test_a_spent_request_is_a_dead_letter_and_its_replay_goes_by_its_key(cluster, sender):
    task = sender()
    start(cluster, batch={"flush_every": 1, "max_retries": 1})
    task.delay(0, key="a", retry=0.1, times=2)
    task.delay(1, key="a")
    assert cluster.wait(1) == [1]
    assert cluster.batches("start") == [[0], [0], [1]]
    wait_for(cluster.dead)
    assert task.replay_dead_letters() == 1
    assert cluster.wait(2) == [0, 1]


@pytest.mark.core
@on("quorum")
def test_a_second_hand_over_keeps_the_order_of_what_the_first_returned(cluster, sender):
    task = sender(1)
    task.delay(0, key=0, gate="gate")
    send(task, range(1, 400), keys=1)
    first = start(cluster, 1, pool="threads", concurrency=2)
    first.holds(400)
    first.kill("SIGKILL")
    second = start(cluster, 1)  # whose one slot is busy, so that it has room for only a few
    wait_for(lambda: cluster.ledger.read("start", worker=second.name()))
    second.holds(400)
    second.kill("SIGKILL")
    cluster.ledger.open_gate()
    start(cluster, 1)
    cluster.wait(400)
    assert by_key(cluster) == in_order(400, keys=1)


def take_and_go(cluster, queue, count):
    """Do as an owner does that is lost when it has had only so many messages."""
    taken = []
    with cluster.broker.connect() as connection, connection.channel() as channel:
        channel.basic_qos(0, count, False)
        channel.basic_consume(queue, callback=taken.append)
        while len(taken) < count:
            connection.drain_events(timeout=PATIENCE)


@on("quorum")
@pytest.mark.parametrize(
    ("seed", "returned", "conf"),
    [
        (1, 60, {}),  # no new message follows them
        (2, 40, {}),
        (3, 60, {"batches_auto_prefetch": False}),
        (4, 40, {"batches_fast_path": False}),
    ],
)
def test_owners_that_go_in_the_middle_of_a_takeover_leave_the_order_whole(
    cluster, sender, seed, returned, conf
):
    send(sender(1), range(60), keys=2)
    for taken in returned, *random.Random(seed).sample(range(1, returned), 6):
        take_and_go(cluster, "batch.0", taken)
    start(cluster, 1, conf=conf)
    cluster.wait(60)
    assert by_key(cluster) == in_order(60, keys=2)


@on("quorum")
def test_versions_of_a_value_keep_their_order_through_a_broken_takeover(cluster, sender):
    send(sender(1), range(10), keys=1)
    take_and_go(cluster, "batch.0", 10)
    take_and_go(cluster, "batch.0", 3)
    start(cluster, 1, batch={"coalesce": True, "flush_every": 10})
    cluster.wait(10)
    assert by_key(cluster) == in_order(10, keys=1)


@on("rabbitmq")
def test_a_classic_partitions_takeover_keeps_to_a_prefetch_that_is_not_automatic(cluster, sender):
    task = sender(1)
    task.delay(0, key=0, gate="gate")
    send(task, range(1, 100), keys=1)
    take_and_go(cluster, "batch.0", 100)
    conf = {"batches_auto_prefetch": False, "worker_prefetch_multiplier": 10}
    worker = start(cluster, 1, conf=conf)
    cluster.wait(1, "start")
    worker.holds(10)
    assert cluster.broker.depth("batch.0") == 90
    cluster.ledger.open_gate()
