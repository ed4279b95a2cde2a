"""With no safety option set, every request ends done, dropped on purpose or a dead letter."""

import pickle

import pytest
from celery import Celery

from celery_batches import Batches
from t.harness import baseline
from t.harness.marks import across, on
from t.harness.options import NEVER, never_run
from t.harness.process import free_port, wait_for

README = "t.integration.apps.readme"
INGEST = f"{README}.ingest"
ON_CALL = "t.integration.apps.on_call"
QUICK = {"worker_lost_wait": 0.1}


def readings(cluster, values):
    with cluster.app.producer_or_acquire() as producer:
        return [
            cluster.app.send_task(INGEST, [{"sensor": "a", "value": n}], producer=producer)
            for n in values
        ]


def accounted(cluster, count):
    """Wait until each of the README's rows is stored or a dead letter, and return the letters."""
    wait_for(
        lambda: len(set(cluster.numbers())) + cluster.dead(INGEST) == count, "every row", timeout=90
    )
    return cluster.dead(INGEST)


@pytest.mark.long
def test_the_readme_loses_nothing_to_sigkill(cluster):
    """This one waits for the default lease."""
    (cluster.folder / "slow").touch()
    readings(cluster, range(600))
    first = cluster.worker(module=README)
    cluster.wait(500, "start")
    first.kill("SIGKILL")
    (cluster.folder / "slow").unlink()
    leases = cluster.broker.client.zrange(
        "celery-batches:v1:leases:unacked", 0, -1, withscores=True
    )
    now = cluster.broker.client.time()[0]
    assert len(leases) == 600
    assert all(40 < deadline / 1000 - now <= 61 for _, deadline in leases)
    cluster.worker(module=README)
    assert cluster.wait(600, timeout=90) == list(range(600))
    cluster.assert_nothing_left()


@pytest.mark.core
def test_the_readme_keeps_a_batch_with_a_bad_row_and_blames_only_a_killer(cluster, backend):
    readings(cluster, [*range(499), -1, *range(499, 998), -9])
    (last,) = readings(cluster, [998])
    cluster.worker(module=README, conf=QUICK)
    assert accounted(cluster, 1001) == 501
    assert (cluster.numbers(), last.get(timeout=30)) == (list(range(499, 999)), None)
    assert [len(batch) for batch in cluster.batches("start") if -1 in batch] == [500]
    assert cluster.batches("start").count([-9]) == 3
    cluster.assert_nothing_left()


def test_the_readme_rides_out_an_outage(cluster):
    (cluster.folder / "down").touch()
    readings(cluster, range(4000))
    worker = cluster.worker(module=README)
    wait_for(lambda: len(cluster.batches("start")) >= 5, "two probes")
    (cluster.folder / "down").unlink()
    dead = accounted(cluster, 4000)
    sizes = list(map(len, cluster.batches("start")))
    assert sizes[:5] == [500, 500, 500, 1, 1]
    assert 1502 <= dead <= 1500 + sizes.count(1)
    assert "paused until one request passes. The cause is OSError('down')" in worker.logs()
    assert worker.logs().count("the outage is over") == 1
    cluster.assert_nothing_left()


@on("redis", "sqs")
def test_a_batch_and_an_eta_that_outlast_the_visibility_timeout_run_once(cluster):
    sweeping = {"unacked_restore_interval": 0.2, "unacked_restore_throttle": 1}
    cluster.configure(transport={"visibility_timeout": 2, **sweeping})
    cluster.worker(concurrency=3, batch={"flush_every": 1})
    cluster.send("batch", [0], sleep=6)
    cluster.send("batch", [1], {"countdown": 6})
    assert cluster.wait(2) == [0, 1]
    cluster.assert_nothing_left()
    assert cluster.numbers("start") == [0, 1]


@across("*redis/prefork", "rabbitmq/threads", "quorum/gevent", "sqs/prefork")
def test_a_body_that_raises_runs_once_and_its_requests_are_kept(cluster, pool):
    cluster.send("batch", range(3), do="raise")
    first = cluster.worker(pool=pool, batch={"flush_every": 3})
    first.wait_for_log("3 failed")
    cluster.assert_nothing_left()
    assert (cluster.batches("start"), cluster.dead()) == ([[0, 1, 2]], 3)
    cluster.worker().wait_for_log("WARNING/MainProcess] 3 dead letters wait in batch.dead")


def test_each_default_can_be_turned_off_in_the_settings(cluster):
    off = {"lease": None, "max_crashes": None, "dead_letter_queue": "None", "acks_late": "false"}
    conf = {f"batches_{name}": value for name, value in off.items()}
    worker = cluster.worker(
        conf={**conf, **QUICK, "task_acks_late": True}, batch={"flush_every": 2}
    )
    cluster.send("batch", range(2), do="kill", gate="gate")
    cluster.wait(2, "start")
    wait_for(lambda: cluster.broker.held() == 0, "the early acks")
    cluster.ledger.open_gate()
    worker.wait_for_log("2 failed")
    assert "acks early, no lease\n" in worker.logs()
    assert (cluster.batches("start"), cluster.dead()) == ([[0, 1]], 0)


@on("redis", "rabbitmq")
def test_letters_expire_from_the_default_queue_but_not_from_a_named_one(cluster):
    named = f"kept-{cluster.queue[1:]}"
    tasks = {"batch": {"dead_letter_ttl": 2}, "other": {"dead_letter_queue": named}}
    worker = cluster.worker(conf={"batches_flush_every": 1}, **tasks)
    options = {name: each["options"] for name, each in worker.ask("batches").items()}
    assert (options["batch"]["dead_letter_ttl"], options["other"]["dead_letter_ttl"]) == (2, None)
    for task in "other", "batch":
        cluster.send(task, [0], do="fail")
    wait_for(cluster.dead, "the letter")
    wait_for(lambda: not cluster.dead(), "it to expire")
    assert cluster.broker.depth(named) == 1


@on("sqs")
def test_sqs_keeps_letters_for_14_days_also_in_a_queue_that_1_1_made(cluster):
    client = cluster.broker.client
    client.create_queue(QueueName=f"old-{cluster.queue}")
    cluster.worker(other={"dead_letter_queue": f"old-{cluster.queue}"})
    for name in "batch-dead", f"old-{cluster.queue}":
        url = client.get_queue_url(QueueName=name)["QueueUrl"]
        attributes = client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])
        assert attributes["Attributes"]["MessageRetentionPeriod"] == str(14 * 86400)


def test_with_isolation_an_outage_fails_nothing_and_holds_up_no_other_task(cluster):
    cluster.send("batch", range(200), do="outage")
    cluster.send("plain", [1000])
    worker = cluster.worker(batch={"flush_interval": NEVER, "isolate_failures": True})
    assert cluster.wait(1) == [1000]
    worker.wait_for_log("has an outage")
    cluster.ledger.open_gate("outage")
    assert cluster.wait(201) == [*range(200), 1000]
    cluster.assert_nothing_left()
    assert (cluster.dead(), "the outage is over" in worker.logs()) == (0, True)


@on("redis", "rabbitmq")
def test_a_key_that_is_down_is_paused_alone_and_takes_no_room(cluster):
    cluster.configure(worker_prefetch_multiplier=1)
    cluster.send("batch", range(300), do="outage", key="hunter2")
    cluster.send("batch", range(300, 310), key="well")
    worker = cluster.worker(batch={"flush_every": 5, "flush_interval": NEVER, "flush_key": True})
    assert cluster.wait(10) == list(range(300, 310))
    assert cluster.dead() < 25
    assert "A key of batch has an outage" in worker.logs()
    assert "hunter2" not in worker.logs()


def test_many_keys_that_are_down_hold_up_no_healthy_one(cluster):
    worker = cluster.worker(batch={"flush_every": 1, "flush_key": True})
    cluster.send("batch", [0], key="well")
    worker.wait_for_log("size 1")
    for number in range(100, 140):
        cluster.send("batch", [number], do="outage", key=f"down{number}")
    worker.wait_for_log("batch has an outage")
    cluster.send("batch", [1], key="well")
    cluster.send("batch", [2], key="new")
    assert cluster.wait(3) == [0, 1, 2]


def test_expected_errors_and_a_bodys_own_fail_are_no_outage(cluster):
    cluster.send("batch", range(10), do="raise")
    cluster.send("other", range(10), do="fail")
    worker = cluster.worker(batch={"flush_every": 2, "throws": True}, other={"flush_every": 2})
    wait_for(lambda: cluster.dead() + cluster.dead("other") == 20, "the letters")
    assert set(map(len, cluster.batches("start"))) == {2}
    assert "outage" not in worker.logs()


def test_retries_name_their_cause_and_are_not_used_up_by_an_outage(cluster):
    cluster.send("batch", range(100), do="outage")
    worker = cluster.worker(
        batch={"autoretry_for": True, "default_retry_delay": 0, "flush_interval": 0.1}
    )
    worker.wait_for_log("has an outage")
    worker.wait_for_log("Retrying 1 requests of batch after ConnectionError('down')", 2)
    cluster.ledger.open_gate("outage")
    assert cluster.wait(100) == list(range(100))
    assert cluster.dead() == 0


def test_a_deploy_in_which_every_request_kills_its_process_is_an_outage(cluster):
    cluster.send("batch", range(100), do="fatal-outage")
    worker = cluster.worker(conf=QUICK, batch={"flush_interval": NEVER})
    worker.wait_for_log("flushed by probe", 3)
    cluster.ledger.open_gate("outage")
    assert cluster.wait(100) == list(range(100))
    assert len(cluster.batches("start")) - len(cluster.batches()) <= 8
    assert (cluster.dead(), "The cause is WorkerLostError" in worker.logs()) == (0, True)


class Missing:
    """The worker has no class of this name."""


@across("*redis/prefork", "*rabbitmq/prefork", "sqs/prefork")
def test_an_undecodable_message_is_kept_as_it_came_and_its_caller_is_told(cluster, backend, pool):
    cluster.configure(accept_content=["json", "pickle"])
    lacking = pickle.dumps(([Missing()], {}, {}), 0).replace(b"Missing", b"Nothing")
    bad = {
        "class": (lacking, "application/x-python-serialize", {}),
        "deep": (b"[" * 90_000, "application/json", {}),
        "refused": (b"hunter2: 1", "application/x-yaml", {}),
        "text": (b"\xff hunter2", "application/json", {}),
        "inflate": (b"hunter2", "application/json", {"compression": "application/x-gzip"}),
    }
    with cluster.app.producer_or_acquire() as producer:
        for id, (body, kind, more) in bad.items():
            headers = {
                "lang": "py",
                "task": "batch",
                "id": id,
                "eta": None,
                "expires": None,
                **more,
            }
            queue = cluster.app.amqp.queues[cluster.queue]
            content = {"content_type": kind, "content_encoding": "binary", "headers": headers}
            producer.publish(body, routing_key=queue.name, declare=[queue], **content)
    cluster.send("batch", [0])
    worker = cluster.worker(module=ON_CALL, batch={"flush_interval": 0.2})
    assert cluster.wait(1) == [0]
    cluster.assert_nothing_left()
    assert {m.headers["id"]: m.body for m in cluster.letters()} == {i: b[0] for i, b in bad.items()}
    assert len(cluster.ledger.read("hook")) == len(bad)
    assert {cluster.app.AsyncResult(id).state for id in bad} == {"FAILURE"}
    assert "hunter2" not in worker.logs()


@on("redis", "rabbitmq", "sqs")
def test_a_requeue_with_early_acks_runs_again(cluster):
    cluster.send("batch", [0], do="requeue")
    cluster.worker(batch={"flush_every": 1, "acks_late": False})
    assert cluster.wait(2) == [0, 0]
    cluster.assert_nothing_left()


@on("redis", "rabbitmq")
def test_dead_letters_follow_failover_urls(cluster):
    down = cluster.broker.url.replace(f":{cluster.broker.port}", f":{free_port()}")
    conf = {"broker_url": f"{down};{cluster.broker.url}"}
    worker = cluster.worker(conf=conf, batch={"flush_every": 1})
    cluster.send("batch", [0], do="raise")
    worker.wait_for_log("1 failed")
    assert (cluster.dead(), cluster.numbers("start")) == (1, [0])


def test_a_long_error_is_cut_everywhere_and_a_deep_one_gives_one_letter(cluster, backend):
    long = cluster.send("batch", range(500), do="long-error")
    (deep,) = cluster.send("other", [0], do="deep-error")
    worker = cluster.worker(module=ON_CALL, batch={"flush_every": 500}, other={"flush_every": 1})
    worker.wait_for_log("500 failed")
    worker.wait_for_log("1 failed")
    for result in long[0], deep:
        with pytest.raises(ValueError):
            result.get(timeout=30)
    assert max(map(backend.client.strlen, backend.client.keys("celery-task-meta-*"))) < 15_000
    assert max(map(len, worker.logs().splitlines())) < 3000
    assert (cluster.dead(), cluster.dead("other"), len(cluster.ledger.read("hook"))) == (
        500,
        1,
        501,
    )


@on("redis", "rabbitmq")
def test_workers_of_1_1_share_the_broker_and_their_letters_replay(cluster):
    options = {"flush_every": 2, "acks_late": True, "lease": 1, "dead_letter_queue": "batch.dead"}
    old = cluster.worker(env=baseline.released(baseline.V1_1), batch={**options, "max_crashes": 3})
    cluster.send("batch", range(2), do="outage")
    old.wait_for_log("2 failed")
    cluster.send("batch", range(2, 4), gate="gate")
    cluster.wait(4, "start")
    new = cluster.worker(batch={"flush_every": 2, "flush_interval": 0.2})
    old.kill("SIGKILL")
    cluster.ledger.open_gate()
    assert cluster.wait(2) == [2, 3]
    cluster.send("batch", range(4, 6), do="outage")
    wait_for(lambda: cluster.dead() == 4, "the letters")
    new.kill("SIGTERM")
    new.wait()
    cluster.ledger.open_gate("outage")
    with Celery(set_as_current=False, changes=dict(cluster.conf)) as app:
        task = app.task(name="batch", base=Batches, shared=False)(never_run)
        app.conf.task_queues = cluster.app.conf.task_queues
        assert task.replay_dead_letters() == 4
    cluster.worker(env=baseline.released(baseline.V1_1), batch=options)
    assert cluster.wait(6) == list(range(6))
    cluster.assert_nothing_left()


@pytest.mark.parametrize("do", ["raise", "requeue"])
@across("redis/threads", "redis/gevent")
def test_an_early_ack_through_a_request_comes_before_the_end_of_a_quick_run(cluster, pool, do):
    options = {"flush_every": 2, "acks_late": False, "isolate_failures": True}
    cluster.worker(module="t.integration.apps.listening", pool=pool, batch=options)
    for n in range(0, 20, 2):
        cluster.send("batch", [n], do=do)
        cluster.send("batch", [n + 1])
    if do == "raise":
        wait_for(lambda: cluster.dead() == 10, "a letter for each bad request")
    else:
        wait_for(lambda: len(cluster.numbers("start")) == 30, "each to run again")
