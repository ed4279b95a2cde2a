"""The fast path gives up no guarantee. Its speed is for ``benchmarks`` to show."""

import random
import subprocess
import time

import pytest
from celery import Celery
from kombu import Exchange

from celery_batches import Batches
from t.harness.brokers import RabbitMQ
from t.harness.events import Events
from t.harness.marks import CELERY, on
from t.harness.options import NEVER
from t.harness.process import free_port, wait_for


def test_bulk_fetch_keeps_priorities_and_takes_turns_between_queues(cluster):
    cluster.configure(transport={"sep": ":"})
    second = cluster.add_queue("second")
    cluster.send("batch", range(1000, 1100), {"priority": 9})
    cluster.send("batch", range(300))
    cluster.send("batch", range(500, 800), {"queue": second})
    cluster.broker.client.config_resetstat()
    cluster.worker("--without-mingle", batch={"flush_every": 20, "acks_late": True})
    cluster.wait(700)
    order = [n for batch in cluster.batches() for n in batch]
    assert order[600:] == list(range(1000, 1100))
    assert [n for n in order if n < 300] == list(range(300))
    assert 100 <= sum(n < 300 for n in order[:300]) <= 200
    assert "cmdstat_brpop" not in cluster.broker.client.info("commandstats")
    cluster.assert_nothing_left()


def test_a_stock_worker_can_restore_what_was_fetched_in_bulk(cluster):
    cluster.send("batch", range(50), {"priority": 3})
    first = cluster.worker(batch={"flush_every": 100, "flush_interval": NEVER, "lease": 2})
    first.holds(50)
    first.kill()
    first.wait()
    with cluster.broker.connect() as connection:
        connection.default_channel.visibility_timeout = -60  # as if the lease had passed
        connection.default_channel.qos.restore_visible(num=None)
    priority = "\x06\x163" if CELERY >= (5, 4) else ""  # kombu forgets it before that
    assert cluster.broker.client.llen(cluster.queue + priority) == 50
    cluster.worker(batch={"flush_every": 50})
    assert cluster.wait(50) == list(range(50))
    wait_for(lambda: not cluster.broker.client.keys("*leases*"), "the old leases to be swept")
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_sigkill_amid_bulk_fetches_and_acks_loses_nothing(cluster):
    cluster.configure(transport={"confirm_publish": False})
    options = {"flush_every": 50, "flush_interval": 0.1, "acks_late": True, "lease": 1}
    count, chance = 4000, random.Random(1)
    cluster.send("batch", range(count), sleep=0.002)
    for _ in range(4):
        worker = cluster.worker(batch=options)
        cluster.wait(1, worker=worker.name())
        time.sleep(chance.uniform(0, 0.02))  # to vary where the kill lands
        worker.kill()
        if len(set(cluster.numbers())) > count / 2:
            break
    cluster.worker(batch=options)
    wait_for(lambda: set(cluster.numbers()) == set(range(count)), "every request")
    cluster.assert_nothing_left()


@pytest.mark.parametrize(
    "conf", [{"batches_lease": 2}, {"batches_lease": None}, {"batches_fast_path": False}], ids=str
)
def test_no_message_is_ever_only_on_the_wire(cluster, proxy, conf):
    worker = cluster.worker(conf={**cluster.behind(proxy), **conf}, batch={"flush_interval": 0})
    cluster.send("batch", [0])
    cluster.wait(1)
    worker.holds(0)
    proxy.black_hole()  # Redis would now answer a waiting BRPOP into the void
    cluster.send("batch", [1])
    cluster.send("plain", [2])
    proxy.heal()
    assert cluster.wait(3) == [0, 1, 2]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("kind", ["no_ack", "broadcast"])
def test_a_no_ack_queue_and_a_broadcast_leave_nothing_held(cluster, kind):
    options = {"flush_every": 3, "flush_interval": NEVER}
    worker = cluster.worker(module="t.integration.apps.odd_queues", batch=options)
    worker.await_control()
    exchange = Exchange("everyone", type="fanout")
    route = {"queue": "unacked_tasks"} if kind == "no_ack" else {"exchange": exchange}
    cluster.send("batch", range(2), route)
    cluster.send("plain", [3], route)
    assert cluster.wait(1) == [3]
    wait_for(lambda: cluster.broker.held() == (0 if kind == "no_ack" else 2), "the records")
    cluster.send("batch", [2], route)
    assert cluster.wait(4) == [0, 1, 2, 3]
    cluster.assert_nothing_left()


def test_a_redis_that_closes_idle_connections_causes_no_reconnect(cluster):
    """Mingle leaves the connection of a BRPOP behind, which nothing uses again."""
    client = cluster.broker.client
    others = {each["id"] for each in client.client_list()}
    worker = cluster.worker(batch={"flush_every": 1})
    wait_for(lambda: not client.info()["blocked_clients"], "mingle's BRPOP to end")
    cluster.send("batch", [0])
    cluster.wait(1)
    (idle,) = {each["id"] for each in client.client_list() if each["cmd"] == "brpop"} - others
    client.client_kill_filter(_id=idle)
    worker.await_control()
    cluster.send("batch", [1])
    assert cluster.wait(2) == [0, 1]
    assert worker.logs().count("] Connected to") == 1


@pytest.fixture
def tls_rabbitmq(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("rabbitmq"), free_port()
    key, cert = folder / "key.pem", folder / "cert.pem"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*make, "-keyout", key, "-out", cert], check=True, capture_output=True)
    server = RabbitMQ(
        folder,
        f"listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.verify = verify_none\n"
        f"ssl_options.certfile = {cert}\nssl_options.keyfile = {key}\n",
    )
    server.secure = {
        "broker_url": f"amqp://guest:guest@127.0.0.1:{port}//",
        "broker_use_ssl": {"ca_certs": str(cert), "cert_reqs": 2, "server_hostname": "localhost"},
    }
    yield server.start()
    server.teardown()


@on("tls_rabbitmq")
def test_buffered_reads_work_over_tls(cluster):
    for round, pool in enumerate(["prefork", "gevent"]):
        options = {"flush_every": 100, "flush_interval": NEVER, "acks_late": True}
        worker = cluster.worker(pool=pool, conf=cluster.broker.secure, batch=options)
        for n, size in enumerate([0, 20_000, 300_000, 0] * 50, 200 * round):
            cluster.send("batch", [n], padding="x" * size)
        assert cluster.wait(200 * round + 200) == list(range(200 * round + 200))
        worker.kill("SIGTERM")
        assert worker.wait() == 0
    cluster.assert_nothing_left()


def test_without_ack_emulation_the_worker_falls_back_and_says_so(cluster):
    cluster.configure(transport={"ack_emulation": False})
    worker = cluster.worker(batch={"flush_every": 50, "acks_late": True})
    cluster.send("batch", range(50))
    cluster.wait(50)
    assert cluster.batches() == [list(range(50))]
    assert "lacks ack_emulation" in worker.logs()


def test_the_filesystem_transport_gives_full_batches_on_prefork(cluster):
    cluster.use_filesystem()
    cluster.send("batch", range(60))
    worker = cluster.worker(batch={"flush_every": 50, "flush_interval": NEVER, "acks_late": True})
    cluster.wait(50)
    assert list(map(len, cluster.batches())) == [50]
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert len(list((cluster.folder / "data").glob(f"*{cluster.queue}.msg"))) == 10


@pytest.mark.core
@on("redis", "rabbitmq")
def test_delay_many_sends_ordinary_messages(cluster, backend):
    with Celery(set_as_current=False, changes=dict(cluster.conf)) as app:

        @app.task(name="plain", base=Batches, shared=False, lazy=False)
        def task(requests):
            pass

        app.backend.remove_pending_result = cluster.app.backend.remove_pending_result
        results = task.delay_many((n,) for n in range(5))
        with pytest.raises(TypeError, match="tuples of arguments"):
            task.delay_many([(5,), "six", (7,)])
        cluster.worker()  # where "plain" is a stock task
        assert [result.get(timeout=30) for result in results] == [0, 2, 4, 6, 8]
        assert cluster.wait(6) == list(range(6))
    cluster.assert_nothing_left()


@pytest.mark.core
@on("redis", "rabbitmq")
def test_the_readmes_example_takes_the_fast_path_on_a_plain_worker(cluster, backend):
    cluster.conf.pop("batches_fast_path", None)
    app, name = cluster.app, "t.integration.apps.readme.ingest"
    results = [app.send_task(name, [{"sensor": "a", "value": n}]) for n in range(500)]
    worker = cluster.worker(module="t.integration.apps.readme")
    assert [result.get(timeout=30) for result in results] == [None] * 500
    # Celery's own prefetch comes through kombu, and a read can end inside a message.
    assert len(cluster.ledger.read("parsed")) < 50
    worker.holds(0)
    cluster.assert_nothing_left()


def test_task_events_can_be_turned_on_while_the_fast_path_is_taken(cluster):
    events = Events(cluster)
    try:
        conf = {"worker_send_task_events": False}
        worker = cluster.worker(conf=conf, batch={"flush_every": 2, "acks_late": True})
        before = cluster.send("batch", range(2))
        cluster.wait(2)
        worker.holds(0)
        worker.ask("enable_events")
        for result in cluster.send("batch", range(2, 4)):
            wait_for(lambda r=result: events.of(r.id) == ["received", "started", "succeeded"])
        assert events.of(before[0].id) == []
    finally:
        events.close()


@pytest.mark.parametrize(
    "options",
    [{}, {"acks_late": True, "flush_key": True}, {"flush_weight": 1e6}, {"events": True}],
    ids=["early ack", "key", "weight", "events"],
)
@on("redis", "rabbitmq")
def test_no_option_sends_messages_through_kombu(cluster, options):
    cluster.conf.pop("batches_fast_path", None)
    cluster.send("batch", range(150), key=1)
    cluster.send("batch", range(150, 300), {"countdown": 0.1, "expires": 600}, key=1)
    arguments = ["-E"] * options.get("events", False)
    module = "t.integration.apps.parsed"
    cluster.worker(*arguments, module=module, batch={"flush_every": 150, **options})
    assert cluster.wait(300) == list(range(300))
    assert len(cluster.ledger.read("parsed")) < 50
    cluster.assert_nothing_left()


def test_a_batchs_events_are_sent_together_by_default(cluster):
    events = Events(cluster)
    try:
        results = cluster.send("batch", range(20))
        cluster.worker(batch={"flush_every": 20})
        wait_for(lambda: "succeeded" in events.of(results[-1].id), "the last event")
    finally:
        events.close()
    # Celery's own ``send`` would give each a time of its own.
    assert len({e["timestamp"] for e in events.seen if e["type"] == "task-succeeded"}) == 1
