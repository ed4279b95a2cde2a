"""Batch tasks in a Django project, with django-celery-results as the backend."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from t.harness.process import ROOT, wait_for

MODULE = "t.integration.apps.django_app"


def manage(cluster, command):
    setup = {"conf": cluster.conf, "queues": cluster.queues, "folder": str(cluster.folder)}
    env = {**os.environ, "T_SETUP": json.dumps({**setup, "tasks": {}})}
    subprocess.run([sys.executable, "-m", MODULE, command], cwd=ROOT, env=env, check=True)


@pytest.fixture
def on_postgres(cluster, postgres):
    """Give the project a database of its own. Returns a function that reads its results."""
    postgres.query(f"CREATE DATABASE {cluster.queue}")
    address = {"HOST": "127.0.0.1", "PORT": postgres.port, "USER": "postgres"}
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": cluster.queue, **address}
    cluster.configure(t_database=database)
    manage(cluster, "migrate")
    rows = "SELECT * FROM django_celery_results_taskresult"
    return lambda: {row["task_id"]: row for row in postgres.query(rows, cluster.queue)}


def stored(cluster):
    with closing(sqlite3.connect(cluster.folder / "django.db", timeout=60)) as db:
        db.row_factory = sqlite3.Row
        rows = db.execute("SELECT * FROM django_celery_results_taskresult")
        return {row["task_id"]: dict(row) for row in rows}


def test_delay_on_commit_sends_only_when_the_transaction_commits(cluster):
    cluster.worker(module=MODULE, batch={"flush_every": 6})
    manage(cluster, "send")
    cluster.wait(6, "start")
    assert cluster.batches("start") == [
        ["before the commit", "delay", "apply_async", "many", "more", "no transaction"]
    ]
    cluster.assert_nothing_left()


def test_each_request_has_an_extended_result_and_no_connection_outlives_its_batch(cluster):
    manage(cluster, "migrate")
    conf = {"result_backend": "django-db", "result_extended": True}
    cluster.worker(module=MODULE, conf=conf, batch={"flush_every": 2})
    endings = ["succeed", "fail", "store", "raise", None, "succeed"]
    ids = [cluster.send("batch", [n], do=do)[0].id for n, do in enumerate(endings)]
    wait_for(lambda: ids[-1] in stored(cluster), "the last result")

    rows = stored(cluster)
    del ids[4]  # it got no outcome
    assert sorted(rows) == sorted(ids)
    assert [rows[id]["status"] for id in ids] == ["SUCCESS", "FAILURE"] * 2 + ["SUCCESS"]
    values = [json.loads(rows[id]["result"]) for id in ids]
    assert values[::2] == [0, 4, 10]
    assert [value["exc_type"] for value in values[1::2]] == ["ValueError", "KeyError"]
    assert "raise KeyError(number)" in rows[ids[3]]["traceback"]
    for id, number in zip(ids, (0, 1, 2, 3, 5), strict=True):
        row = rows[id]
        assert (row["task_name"], row["worker"]) == ("batch", "w1@test")
        assert json.loads(row["task_args"]) == repr((number,))
        assert json.loads(row["task_kwargs"]) == repr({"do": endings[number]})
    assert [run["left_open"] for run in cluster.ledger.read("start")] == [0, 0, 0]
    cluster.assert_nothing_left()


@pytest.mark.parametrize("task", ["batch", "single"])
def test_a_timed_out_run_is_recorded_after_postgres_drops_an_idle_connection(
    cluster, postgres, on_postgres, task
):
    options = {"time_limit": 1, "acks_late": True}
    tasks = {"batch": {"flush_every": 1, **options}, "single": options}
    worker = cluster.worker(module=MODULE, conf={"result_backend": "django-db"}, **tasks)
    for number in range(2):
        (result,) = cluster.send(task, [number], do="hang")
        wait_for(lambda id=result.id: id in on_postgres(), "the failure")
        worker.holds(0)
        postgres.drop_connections(cluster.queue)
    assert [row["status"] for row in on_postgres().values()] == ["FAILURE"] * 2
    started = cluster.numbers("start")  # the limit may come before a body has begun
    assert len(started) == len(set(started))
    cluster.assert_nothing_left()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_an_async_body_recovers_once_postgres_drops_its_connection(
    cluster, postgres, on_postgres, pool
):
    worker = cluster.worker(module=MODULE, pool=pool)
    for number in range(3):
        cluster.send("awaiting", [number])
        assert cluster.wait(number + 1) == list(range(number + 1))
        worker.holds(0)
        postgres.drop_connections(cluster.queue)


def test_results_go_to_postgres_in_one_statement_as_the_same_rows(cluster, postgres, on_postgres):
    conf = {"result_backend": "django-db", "result_extended": True}
    tables = []
    for fast in True, False:
        for n in range(40):
            cluster.send("batch", [n], {"task_id": f"id{n}"}, do="fail" if n % 4 else "succeed")
        options = {"flush_every": 40, "track_started": True}
        worker = cluster.worker(
            module=MODULE, conf={**conf, "batches_fast_path": fast}, batch=options
        )
        worker.wait_for_log("10 succeeded, 30 failed")
        worker.teardown()
        commits = "SELECT count(DISTINCT xmin::text) FROM django_celery_results_taskresult"
        assert postgres.query(commits, cluster.queue)[0]["count"] == (1 if fast else 40)
        rows = on_postgres().values()
        assert all(row["date_created"] and row["date_done"] > row["date_started"] for row in rows)
        varying = "id", "worker", "date_created", "date_started", "date_done"
        tables.append(
            {r["task_id"]: {k: v for k, v in r.items() if k not in varying} for r in rows}
        )
        postgres.query("TRUNCATE django_celery_results_taskresult", cluster.queue)
    assert tables[0] == tables[1]


def test_a_receiver_of_post_save_sees_each_result(cluster):
    manage(cluster, "migrate")
    cluster.send("batch", range(3), do="succeed")
    conf = {"result_backend": "django-db"}
    cluster.worker(module=MODULE, conf=conf, batch={"flush_every": 3}, watched={})
    assert len(cluster.wait(3, "saved")) == 3
