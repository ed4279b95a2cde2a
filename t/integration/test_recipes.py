"""The manual's recipes, as printed, against the faults that they are meant to handle."""

import json
import operator
import os
import re
import sqlite3
import subprocess
import sys
import textwrap
import urllib.request
import uuid
import zlib
from contextlib import closing
from pathlib import Path

import pytest

import celery_batches
from t.harness.marks import across, on
from t.harness.process import PATIENCE, ROOT, free_port, wait_for

DOCS = ROOT / "docs"

#: An app that does not import celery_batches.
PLAIN_APP = """
import json
import os

from celery import Celery

app = Celery("plain")
app.conf.update(json.loads(os.environ["T_SETUP"])["conf"])
"""
ON_THE_TESTS_BROKER = """
import json

if "T_SETUP" in os.environ:  # which it is not for migrate
    app.conf.update(json.loads(os.environ["T_SETUP"])["conf"])
"""
SCRAPED_APP = """
import json
import os

from examples.monitoring import app

app.conf.update(json.loads(os.environ["T_SETUP"])["conf"])
"""
HOLDS_AN_HOUR = """
from examples.monitoring import ingest

ingest.park_after = 3600
"""
PARTITIONED = """
from examples.monitoring import ingest

ingest.flush_key = lambda request: request.args[0] % 10
ingest.flush_interval = 0
ingest.partitions = 12
"""


def write(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)


def celery_command(worker, folder, app, *words):
    """Run the real ``celery`` command, which loads entry points, and return the worker's reply."""
    path = [folder]
    if Path(celery_batches.__file__).is_relative_to(ROOT / "celery_batches"):
        # The checkout is under test, so do for it what an installation does.
        project = (ROOT / "pyproject.toml").read_text()
        tables = re.findall(r'^\[project.entry-points."(.+)"\]\n((?:.+\n)+)', project, re.M)
        entry_points = "".join(f"[{group}]\n{lines}" for group, lines in tables).replace('"', "")
        write(folder, "celery_batches-0.dist-info/METADATA", "Name: celery-batches\nVersion: 0\n")
        write(folder, "celery_batches-0.dist-info/entry_points.txt", entry_points)
        path.append(ROOT)
    env = {**worker.container.env, "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, "-m", "celery", "-A", app, words[0], "--json", "-t", str(PATIENCE)]
    command += ["-d", worker.hostname(), *words[1:]]
    worker.await_control()
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.core
def test_the_command_line_knows_our_commands_though_the_app_does_not(cluster):
    write(cluster.folder, "plain.py", PLAIN_APP)
    worker = cluster.worker(batch={"flush_interval": 300})
    cluster.send("batch", [0])
    worker.holds(1)
    reply = celery_command(worker, cluster.folder, "plain", "inspect", "batches")
    assert reply[worker.hostname()]["batch"]["states"]["ready"] == 1
    celery_command(worker, cluster.folder, "plain", "control", "batches_flush", "batch")
    assert cluster.wait(1) == [0]


@pytest.mark.parametrize("engine", ["sqlite3", "postgresql"])
def test_the_django_recipe_saves_each_good_row_once_and_fails_the_bad_one(
    cluster, backend, request, engine
):
    folder = cluster.folder
    database = {"ENGINE": f"django.db.backends.{engine}", "NAME": str(folder / "shop.db")}
    if engine == "postgresql":
        postgres = request.getfixturevalue("postgres")
        postgres.query(f"CREATE DATABASE {cluster.queue}")
        database.update(NAME=cluster.queue, HOST="127.0.0.1", PORT=postgres.port, USER="postgres")

    def pages():
        query = "SELECT page FROM shop_view"
        if engine == "postgresql":
            return [row["page"] for row in postgres.query(query, cluster.queue)]
        with closing(sqlite3.connect(database["NAME"])) as db:
            return [page for (page,) in db.execute(query)]

    manual = (DOCS / "bulk-writes.rst").read_text()
    for name, code in re.findall(r"   # (\S+\.py)\n((?:\n|   .*\n)+)", manual):
        more = ON_THE_TESTS_BROKER if name == "mysite/celery.py" else ""
        write(folder, name, textwrap.dedent(code) + more)
    settings = f"SECRET_KEY = 'x'\nINSTALLED_APPS = ['shop']\nDATABASES = {{'default': {database}}}"
    write(folder, "mysite/settings.py", settings)
    write(folder, "shop/__init__.py", "")
    migrate = [sys.executable, "-m", "django", "migrate", "--run-syncdb", "-v0"]
    subprocess.run([*migrate, "--settings=mysite.settings"], cwd=folder, check=True)

    def send(page, id):
        return cluster.send("shop.tasks.save_view", [page], {"task_id": id})[0]

    calls = [("no path" if n == 7 else f"/{n}", str(uuid.uuid4())) for n in range(500)]
    send(*calls[0])  # so it is twice in the first batch
    results = [send(*call) for call in calls]
    worker = cluster.worker(module="mysite.celery")
    wait_for(lambda: not cluster.broker.depth(cluster.queue), "the worker to take them")
    send(*calls[1])  # and this one comes after its row was saved
    wait_for(lambda: all(result.ready() for result in results), "each result")
    cluster.assert_nothing_left()

    assert [n for n, result in enumerate(results) if not result.successful()] == [7]
    assert sorted(pages()) == sorted(page for page, _ in calls if page != "no path")
    (queue,) = cluster.broker.client.scan_iter("*.dead", _type="list")
    letters = cluster.broker.client.lrange(queue, 0, -1)
    assert [json.loads(letter)["headers"]["id"] for letter in letters] == [results[7].id]
    reply = celery_command(worker, folder, "mysite.celery", "inspect", "batches")
    assert list(reply[worker.hostname()]) == ["shop.tasks.save_view"]


def start_scraped(cluster, pool="prefork", changes=""):
    """Start the manual's worker, and return a function that answers ``sum(name{matchers})``."""
    from prometheus_client.parser import text_string_to_metric_families

    port = free_port()
    write(cluster.folder, "scraped.py", SCRAPED_APP + changes)
    env = {"METRICS_PORT": port, "METRICS_HOST": "127.0.0.1", "BROKER_URL": cluster.broker.url}
    cluster.worker(module="scraped", pool=pool, env={**env, "ALIVE_FILE": cluster.folder / "alive"})

    def answer(query):
        name, matchers = re.fullmatch(r"sum\((\w+)\{(.*)\}\)", query).groups()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        for matcher in filter(None, matchers.split(",")):
            label, sign, value = re.fullmatch(r'(\w+)(!?=)"(.*)"', matcher).groups()
            compare = operator.eq if sign == "=" else operator.ne
            samples = [s for s in samples if compare(s.labels.get(label, ""), value)]
        return sum(sample.value for sample in samples)

    return answer


def test_the_keda_recipe_counts_work_that_is_due_and_no_reminders(cluster):
    query = re.search(r"query: (.*)", (DOCS / "monitoring.rst").read_text())[1]
    cluster.send("ingest", range(1, 101), {"countdown": 6 * 3600})
    cluster.send("ingest", range(1, 6), {"countdown": 1800})
    cluster.send("ingest", range(1, 4))
    answer = start_scraped(cluster, changes=HOLDS_AN_HOUR)
    redis = cluster.broker.client
    wait_for(lambda: redis.zcard("celery-batches:v1:parked:ingest") == 100, "the parking")
    wait_for(lambda: answer("sum(celery_batches_held{})") == 8, "the worker to hold the rest")
    assert cluster.broker.depth(cluster.queue) + answer(query) == 3


def test_the_keda_recipe_counts_every_partition_and_no_dead_letters(cluster):
    manual = (DOCS / "monitoring.rst").read_text()
    exported = re.search(r"--check-keys '(.*?)'", manual)[1]
    pattern = re.search(r'redis_key_size\{key=~"(.*)"', manual)[1]
    answer = start_scraped(cluster, changes=PARTITIONED)
    (worker,) = cluster.workers
    cluster.send("ingest", [0])
    wait_for(lambda: cluster.dead("ingest"), "a dead letter")
    for key in range(10):
        worker.ask("batches_pause", task="ingest", key=key)
    cluster.send("ingest", range(1, 101))
    wait_for(lambda: answer("sum(celery_batches_waiting_keys{})") == 10, "the keys to wait")
    wait_for(lambda: answer("sum(celery_batches_partitions{})") == 12, "it to own them all")
    ready = 'sum(celery_batches_held{celery_batches_state="ready"})'
    wait_for(lambda: answer(ready) == 100, "it to hold them all")
    worker.kill("SIGTERM")
    worker.wait()
    redis = cluster.broker.client
    lists = [key for key in redis.keys(exported) if re.fullmatch(pattern, key.decode())]
    assert sum(map(redis.llen, lists)) == 100


@on("redis", "rabbitmq")
def test_a_producer_without_the_package_reaches_the_partition_that_ours_does(cluster):
    manual = (DOCS / "partitions.rst").read_text()
    code = re.search(r"   import zlib\n(?:\n|   .*\n)+", manual)[0]
    recipe = {}
    exec(textwrap.dedent(code).replace("webhooks.deliver", "batch"), recipe)
    recipe["send"](cluster.app, {"tenant": "acme"})
    options = {"flush_key": lambda request: request.args[0]["tenant"], "partitions": 32}

    @cluster.app.task(name="batch", base=celery_batches.Batches, shared=False, **options)
    def batch(requests): ...

    batch.delay({"tenant": "acme"})
    checksum, number = re.search(r"``acme`` has (\d+), and so partition (\d+)", manual).groups()
    try:
        assert (zlib.crc32(b"acme"), cluster.broker.depth(f"batch.{number}")) == (int(checksum), 2)
    finally:  # a reset finds only partitions that are numbered from 0
        with cluster.broker.connect() as connection:
            connection.default_channel.queue_delete(f"batch.{number}")


@across("sqs/prefork", "sqs/gevent")  # kombu polls in another way on each
def test_the_lag_is_measured_on_sqs_with_no_option_set(cluster, pool):
    cluster.send("ingest", range(1, 5))
    answer = start_scraped(cluster, pool)
    wait_for(lambda: answer("sum(celery_batches_requests_total{})") == 4, "the batch")
    wait_for(lambda: answer("sum(celery_batches_lag_seconds_count{})") == 1, "its lag")
    assert answer("sum(celery_batches_lag_seconds_sum{})") > 0
