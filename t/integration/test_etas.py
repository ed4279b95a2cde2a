"""Requests whose ETA is far off wait in the broker."""

import subprocess
import time
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace
from unittest.mock import MagicMock

import click
import pytest
from celery import signature

from celery_batches.run import revokes
from t.harness import baseline, letters
from t.harness.marks import across, on
from t.harness.process import PATIENCE, wait_for

from .test_partitions import sender, start  # noqa: F401

SOON = {"park_after": 2, "flush_interval": 0}
DAY = {"countdown": 86400}


def scheduled(cluster, *arguments):
    command = letters.command(cluster, *arguments, group="scheduled")
    return subprocess.run(**command, capture_output=True, check=True).stdout


def await_parked(cluster, count):
    from celery_batches.brokers.parked import count_parked

    task = letters.define(cluster)
    with cluster.app.connection_for_write() as connection:
        wait_for(lambda: count_parked(connection.default_channel, task).total == count)


def stop(*workers, signal="SIGTERM"):
    for worker in workers:
        worker.kill(signal)
        worker.wait()


@on("redis", "rabbitmq", "quorum", "sqs")
def test_by_default_a_worker_keeps_nothing_of_a_request_that_is_a_day_off(cluster):
    cluster.send("batch", range(30), DAY)
    cluster.send("batch", [30])
    worker = cluster.worker(batch={"flush_interval": 0})
    assert cluster.wait(1) == [30]
    await_parked(cluster, 30)
    stop(worker)
    assert "Handing back" not in worker.logs()
    assert cluster.broker.depth(cluster.queue) == 0
    assert scheduled(cluster, "batch").startswith("batch: 30 parked")


def test_the_command_says_when_the_next_is_due(cluster):
    eta = datetime.now(timezone.utc).replace(microsecond=0) + timedelta(hours=2)
    cluster.send("batch", [0], DAY)
    cluster.send("batch", [1], {"eta": eta + timedelta(seconds=0.5)})
    cluster.worker()
    await_parked(cluster, 2)
    first, second = scheduled(cluster).splitlines()
    assert first.startswith("batch: 2 parked, the next due in 1:59:")
    assert (first.endswith(eta.isoformat()), second) == (True, "other: 0 parked")


@across("*redis/prefork", "*rabbitmq/prefork", "quorum/gevent", "sqs/threads")
def test_a_parked_request_outlasts_its_worker_whole_and_runs_once(cluster, backend, pool):
    first = cluster.worker("-Q", cluster.queue, pool=pool, batch=SOON)
    eta = datetime.now(timezone.utc) + timedelta(seconds=13)
    later = cluster.add_queue("later")
    options = {"eta": eta, "priority": 6, "retries": 2, "link": signature("next", queue=later)}
    (result,) = cluster.send("batch", [1], options, do="succeed", show=True)
    (expired,) = cluster.send("batch", [2], {"eta": eta, "expires": eta - timedelta(seconds=1)})
    await_parked(cluster, 2)
    if cluster.broker.url.startswith("sqs"):
        wait_for(lambda: not cluster.broker.held(cluster.queue))
    else:
        first.holds(0)
    stop(first, signal="SIGKILL")
    cluster.worker("-Q", cluster.queue, pool=pool, batch=SOON)
    assert result.get(PATIENCE) == 2
    wait_for(lambda: expired.state == "REVOKED")
    (run,) = cluster.ledger.read("start")
    (seen,) = run["seen"]
    assert run["at"] >= eta.timestamp()
    assert (seen["retries"], seen["delivery_info"]["priority"]) == (2, 6)
    assert not seen["delivery_info"]["redelivered"]
    assert cluster.broker.depth(later) == 1
    await_parked(cluster, 0)


@pytest.mark.parametrize("broker", [pytest.param("redis", marks=pytest.mark.core), "rabbitmq"])
def test_a_revoke_outlasts_every_worker(cluster, broker, request):
    if broker != "redis":
        backend = request.getfixturevalue("backend")
    first = cluster.worker(batch=SOON)
    revoked, _ = cluster.send("batch", range(2), {"countdown": 12})
    await_parked(cluster, 2)
    first.ask("revoke", task_id=revoked.id)
    if broker != "redis":  # another thread stores it
        own = f"celery-task-meta-{revoked.id}".encode()
        wait_for(lambda: set(backend.client.keys("celery-task-meta-*")) - {own})
    stop(first)
    second = cluster.worker(batch=SOON)
    wait_for(
        lambda: f"Discarding revoked task: batch[{revoked.id}]" in first.logs() + second.logs()
    )
    assert cluster.wait(1) == [1]


def with_unreadable_backend(cluster, backend, **options):
    module = "t.integration.apps.backends"
    conf = {"result_backend": f"{module}:Unreadable+{backend.url}"}
    return cluster.worker(module=module, conf=conf, batch={"flush_interval": 0, **options})


@on("rabbitmq")
def test_a_reminder_waits_while_its_revoke_cannot_be_looked_up(cluster, backend):
    worker = with_unreadable_backend(cluster, backend)
    revokes.store(cluster.app.backend, ["cancelled"])
    cluster.send("batch", [0], {"countdown": 0.01, "task_id": "cancelled"})
    cluster.send("batch", [1], {"countdown": 0.01})
    cluster.send("batch", [2], {**DAY, "headers": {"x-batches-resent": True}})
    worker.wait_for_log("Could not look up whether")
    cluster.send("batch", [3])
    assert cluster.wait(1) == [3]
    await_parked(cluster, 1)
    cluster.ledger.open_gate("backend")
    worker.wait_for_log("Discarding revoked task: batch[cancelled]")
    assert cluster.wait(2) == [1, 3]
    cluster.assert_nothing_left()


@on("rabbitmq")
def test_a_reminder_whose_lookup_is_refused_for_good_becomes_a_dead_letter(cluster, backend):
    with_unreadable_backend(cluster, backend, max_outage=1)
    (result,) = cluster.send("batch", [0], {"countdown": 0.01})
    with pytest.raises(RuntimeError, match=r"whether the request is revoked.*closed"):
        result.get(PATIENCE)
    wait_for(lambda: cluster.dead() == 1)
    assert cluster.numbers("start") == []
    cluster.assert_nothing_left()


@on("rabbitmq")
def test_reminders_that_wait_for_a_lookup_stop_the_fetching_when_they_fill_the_buffer(
    cluster, backend
):
    cluster.configure(batches_buffer_bytes=10_000)
    cluster.send("batch", range(2000), {"countdown": 0.01})
    with_unreadable_backend(cluster, backend, max_outage=2)
    wait_for(cluster.dead)
    assert cluster.broker.depth(cluster.queue) > 0
    cluster.ledger.open_gate("backend")
    wait_for(lambda: len(cluster.numbers()) + cluster.dead() == 2000)


def test_a_reminder_waits_while_redis_refuses_to_look_up_its_revoke(cluster):
    key = "celery-batches:v1:revoked:"
    client = cluster.broker.client
    client.set(key, "not a sorted set")
    worker = cluster.worker(batch={"flush_interval": 0})
    cluster.send("batch", [0], {"countdown": 0.01, "task_id": "cancelled"})
    cluster.send("batch", [1], {"countdown": 0.01})
    worker.wait_for_log("Could not look up whether")
    cluster.send("batch", [2])
    assert cluster.wait(1) == [2]
    client.pipeline().delete(key).zadd(key, {"cancelled": 1000 * (time.time() + 3600)}).execute()
    worker.wait_for_log("Discarding revoked task: batch[cancelled]")
    assert cluster.wait(2) == [1, 2]
    cluster.assert_nothing_left()


def test_a_request_that_was_parked_replaces_no_newer_one(cluster):
    options = {**SOON, "coalesce": True, "flush_interval": 300, "flush_every": 2}
    cluster.worker(batch=options)
    cluster.send("batch", [1], {"countdown": 6}, doc="a")
    await_parked(cluster, 1)
    cluster.send("batch", [2], doc="a")
    assert cluster.wait(2) == [1, 2]


@on("redis", "rabbitmq", "sqs")
def test_a_partitions_request_is_parked_and_holds_up_no_key(cluster, sender):  # noqa: F811
    task = sender()
    start(cluster, batch={"park_after": 2})
    due = time.time() + 12
    task.apply_async((0,), {"key": "a"}, countdown=12)
    await_parked(cluster, 1)
    task.delay(1, key="a")
    cluster.wait(2)
    assert cluster.batches() == [[1], [0]]
    assert cluster.ledger.read("start")[1]["at"] >= due


@pytest.mark.parametrize("version", ["1.1", "stock"])
def test_after_a_rollback_on_redis_a_parked_request_still_runs(cluster, version):
    ours = cluster.worker(batch=SOON)
    due = time.time() + 6
    cluster.send("batch", [0], {"countdown": 6})
    await_parked(cluster, 1)
    stop(ours)
    if version == "stock":  # which looks as it starts, and then every 100 seconds
        wait_for(lambda: time.time() > due + 0.5)
        cluster.worker(module="t.integration.apps.stock")
    else:
        cluster.worker(env=baseline.released(baseline.V1_1), batch={"flush_interval": 0})
    assert cluster.wait(1) == [0]
    assert cluster.ledger.read("end")[0]["at"] >= due
    await_parked(cluster, 0)


@on("rabbitmq")
def test_where_parking_is_forbidden_etas_take_bounded_room_and_starve_nothing(cluster):
    user, allowed = cluster.queue, r"^(?!.*\.parked)"
    cluster.broker.ctl("add_user", user, "secret")
    cluster.broker.ctl("set_permissions", "-p", cluster.broker.vhost, user, allowed, ".*", ".*")
    url = cluster.broker.url.replace("guest:guest", f"{user}:secret")
    conf = {"broker_url": url, "batches_buffer_bytes": 200_000}
    worker = cluster.worker(conf=conf, batch={"flush_interval": 0})
    cluster.send("batch", [0], DAY)
    worker.wait_for_log("ACCESS_REFUSED")
    cluster.send("batch", range(1, 100), DAY, padding="x" * 10_000)
    cluster.send("batch", [100])
    assert cluster.wait(1) == [100]
    assert "cannot park" in worker.logs()
    assert worker.ask("batches")["batch"]["states"]["scheduled"] <= 11
    stop(worker)
    wait_for(lambda: cluster.broker.depth(cluster.queue) >= 100)


def test_parking_on_rabbitmq_drops_only_the_brokers_own_headers(monkeypatch):
    from celery_batches.brokers.amqp import parking

    names = "x-death", "x-first-death-queue", "x-last-death-reason", "date-of-death"
    copy = MagicMock(headers=dict.fromkeys(names), **{"route.priority": 0})
    monkeypatch.setattr(parking, "copy_message", lambda delivery: copy)
    parked = parking.Parking().copy(MagicMock(), MagicMock(task="batch", returns_at=1))
    assert list(parked.headers) == ["date-of-death"]


def test_a_revoke_that_the_backend_refuses_is_stored_later():
    from celery_batches.worker.etas import Etas

    etas = Etas(MagicMock(**{"connector.broker.revokes": None, "connector.live": None}), None)
    etas._backend_keeps_revokes = True
    etas._background = MagicMock(call=lambda function: function())
    etas._next_count = 1
    etas.loop.post = lambda function, *arguments: function(*arguments)
    store = etas._app.backend.store_result
    store.side_effect = [ConnectionError, None]
    etas.on_revoke(["reminder"], {})
    for _ in range(2):
        etas.review(0)
    refused, stored = store.call_args_list
    assert refused.args == stored.args


def test_the_command_copes_with_the_last_eta_that_there_is(monkeypatch, capsys):
    from celery_batches import cli
    from celery_batches.brokers.parked import Parked

    last = datetime.max.replace(tzinfo=timezone.utc).timestamp()  # which rounds to the year 10000
    monkeypatch.setattr(cli, "connect", MagicMock())
    monkeypatch.setattr(cli, "count_parked", lambda *_: Parked(1, last))
    with click.Context(cli.scheduled, obj=MagicMock()):
        cli.scheduled.callback(SimpleNamespace(name="batch"))
    assert "at 9999-12-31T23:59:59" in capsys.readouterr().out
