"""An operator looks at dead letters, replays them and purges them, on real brokers."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from celery import chord

from celery_batches.brokers.stored import Refused, redis, sqs
from celery_batches.client.dead_letters.connection import open_queue
from t.harness import baseline
from t.harness.letters import command, define, letter, publish
from t.harness.marks import on
from t.harness.process import wait_for
from t.harness.programs import ROOT


def run(cluster, *arguments, input="", **tasks):
    return subprocess.run(**command(cluster, *arguments, **tasks), input=input, capture_output=True)


def numbers(task, **filters):
    return [each.payload for each in task.dead_letters(**filters)]


def take_replayed(cluster):
    """Empty the task's own queue, and return the messages."""
    with cluster.app.connection_for_write() as connection:
        channel = connection.default_channel
        messages = []
        while raw := channel.basic_get(cluster.queue):
            messages.append(channel.message_to_python(raw))
            messages[-1].ack()
        return messages


def replayed(cluster):
    return [message.payload[0][0] for message in take_replayed(cluster)]


def test_the_commands_take_an_operator_from_the_summary_to_an_empty_queue(cluster):
    nasty = "KeyError('\x1b[2J\x9b\u202e\nid: forged')"
    hidden = {"argsrepr": "(<hidden>,)"}
    letters = [letter(cluster, n, key=f"t{n % 2}") for n in range(5)]
    letters += [letter(cluster, "s3cret", headers=hidden, error=nasty, traceback=f"one\n{nasty}")]
    publish(cluster, letters)

    summary = run(cluster).stdout
    assert "batch: 6 dead letters" in summary
    assert {"5 ValueError('bad #')", "3 t0", "2 t1"} <= {
        " ".join(line.split()) for line in summary.splitlines()
    }
    listed = run(cluster, "list", "batch", "--since", "1h").stdout
    assert [line.split("\t")[0] for line in listed.splitlines()] == [each.id for each in letters]
    shown = run(cluster, "show", "batch", letters[-1].id).stdout
    assert "\n    one\n" in shown
    as_json = run(cluster, "list", "batch", "--json", "--error", "KeyError", "--limit", "1").stdout
    assert json.loads(as_json)["error"] == nasty
    everything = summary + listed + shown + as_json
    assert "<hidden>" in listed
    assert not any(text in everything for text in ("s3cret", "\x1b", "\x9b", "\u202e", "\nid: f"))

    assert "Would replay 3 " in run(cluster, "replay", "batch", "--key", "t0", "--dry-run").stdout
    assert "Replayed 2 " in run(cluster, "replay", "batch", "--key", "t1").stdout
    refused = run(cluster, "purge", "batch", input="n\n")
    assert ("Delete 4 dead" in refused.stdout, refused.returncode, cluster.dead()) == (True, 1, 4)
    assert "Purged 4 " in run(cluster, "purge", "batch", input="y\n").stdout
    assert (replayed(cluster), cluster.dead()) == ([1, 3], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["list", "bach"], "'bach' is no batch task. The app has: batch, other"),
        (["replay", "batch", "--since", "soon"], "'soon' is neither an age"),
        (["purge", "batch", "--force", "--error", ""], "would match every letter"),
        (["show", "batch", "nothing"], "no dead letter with the id 'nothing'"),
    ],
)
def test_a_wrong_task_or_filter_is_a_clear_error(cluster, arguments, message):
    done = run(cluster, *arguments)
    assert message in done.stderr
    assert done.returncode and "Traceback" not in done.stderr


def test_the_entry_point_gives_celery_the_command_which_shows_progress_on_a_terminal(cluster):
    """Celery finds the command in an installed package's metadata, which this stands in for."""
    (line,) = [
        each for each in (ROOT / "pyproject.toml").read_text().splitlines() if ".cli" in each
    ]
    metadata = cluster.folder / "celery_batches-2.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: celery-batches\nVersion: 2\n")
    (metadata / "entry_points.txt").write_text("[celery.commands]\n" + line.replace('"', ""))
    publish(cluster, [letter(cluster, n) for n in range(600)])
    given = command(cluster, "purge", "batch", "--force")
    given["args"][:3] = sys.executable, "-m", "celery"
    given["env"]["PYTHONPATH"] = str(cluster.folder)
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as drawn:
        process = subprocess.Popen(**given, stdout=subprocess.PIPE, stderr=terminal)
        os.close(terminal)
        text = b""
        with contextlib.suppress(OSError):  # which is how a terminal says that it has closed
            while more := drawn.read(4096):
                text += more
    assert "Purged 600 " in process.communicate()[0]
    assert b"100%" in text


@on("redis", "rabbitmq", "quorum")
def test_no_number_of_looks_drops_reorders_or_ages_a_letter_on_a_shared_queue(cluster):
    dead = cluster.add_queue("dead")
    task, other = (define(cluster, name, dead_letter_queue=dead) for name in ("batch", "other"))
    publish(cluster, [letter(cluster, n, ["batch", "other"][n % 2]) for n in range(100)], dead, 600)
    for _ in range(25):
        assert task.replay_dead_letters(limit=1) == 1
        assert numbers(other) == list(range(1, 100, 2))
    assert task.replay_dead_letters() == 25
    assert replayed(cluster) == list(range(0, 100, 2))
    if cluster.queue_arguments:
        with cluster.broker.connect() as connection:
            copy = connection.default_channel.basic_get(dead)
        assert 300_000 < int(copy.properties["expiration"]) < 600_000
    assert other.purge_dead_letters() == 50
    assert numbers(other) == numbers(task) == []


@on("redis", "quorum")
def test_two_replays_at_once_send_each_letter_once_and_in_order(cluster, broker):
    count = 5000 if broker == "redis" else 600
    task = define(cluster)
    publish(cluster, [letter(cluster, n) for n in range(count)])
    with ThreadPoolExecutor() as threads:
        assert sum(threads.map(task.replay_dead_letters, [None, None])) == count
    assert replayed(cluster) == list(range(count))
    assert numbers(task) == []


@on("redis", "rabbitmq")
def test_a_caller_may_purge_each_letter_that_it_is_given(cluster):
    task = define(cluster)
    publish(cluster, [letter(cluster, n) for n in range(600)])
    seen = []
    for each in task.dead_letters():
        seen.append(each.payload)
        if each.payload % 200 == 0:
            assert task.purge_dead_letters(id=each.id) == 1
    assert seen == list(range(600))


def test_a_full_redis_can_be_read_replayed_and_purged(cluster):
    cluster.configure(transport={"global_keyprefix": "shop:"})
    task = define(cluster)
    publish(cluster, [letter(cluster, n, key=n % 3) for n in range(900)])
    client = cluster.broker.client
    client.config_set("maxmemory", 1)
    try:
        with pytest.raises(Exception, match="maxmemory"):
            client.set("any", "thing")
        assert task.replay_dead_letters(key=0) == task.purge_dead_letters(key=1) == 300
        assert numbers(task) == list(range(2, 900, 3))
    finally:
        client.config_set("maxmemory", 0)
    assert sorted(client.keys()) == [b"shop:batch.dead", f"shop:{cluster.queue}".encode()]
    assert replayed(cluster) == list(range(0, 900, 3))


@on("redis", "rabbitmq")
def test_a_letter_that_fails_again_keeps_its_place_and_then_goes_alone(cluster):
    task = define(cluster)
    publish(
        cluster, [letter(cluster, n, headers={"x-batches-crashes": [3, 3, 0]}) for n in range(4)]
    )
    assert task.replay_dead_letters(limit=2) == 2
    first, second = (message.headers for message in take_replayed(cluster))
    assert not first["x-batches-alone"] and "x-batches-crashes" not in first
    again = letter(cluster, 0, headers=first), letter(cluster, 1, headers=second, alone=True)
    publish(cluster, again)
    assert task.replay_dead_letters(limit=3) == task.replay_dead_letters(alone=True) + 2
    sent = [(m.payload[0][0], m.headers["x-batches-alone"]) for m in take_replayed(cluster)]
    assert sent == [(0, True), (1, False), (2, False), (3, True)]


@on("redis", "rabbitmq")
def test_replayed_alone_the_good_requests_get_free_of_the_bad(cluster):
    for start in range(0, 300, 100):
        cluster.send("batch", [start], do="raise")
        cluster.send("batch", range(start + 1, start + 100))
    cluster.worker(batch={"flush_every": 100, "max_outage": None})
    wait_for(lambda: cluster.dead() == 300, "the letters")
    task = define(cluster)
    assert task.replay_dead_letters(alone=True) == 300
    assert cluster.wait(600, "start") == sorted([*range(300)] * 2)
    assert [len(batch) for batch in cluster.batches("start")[3:]] == [1] * 300
    wait_for(lambda: numbers(task) == [0, 100, 200], "only the bad ones")


def test_on_redis_the_order_of_letters_is_that_of_their_times_in_any_zone(cluster):
    times = "2027-12-31T23:59:59.5+00:00", "2027-12-31T19:00:00-05:00", "2028-02-29T23:00:00+00:00"
    times += "2028-03-01T05:00:00+05:30", "2028-02-29T23:30:00.000001+00:00"
    letters = [letter(cluster, n) for n in range(5)]
    publish(cluster, letters)
    client = cluster.broker.client
    for raw, time in zip([client.rpop("batch.dead") for _ in times], times, strict=True):
        envelope = json.loads(raw)
        envelope["headers"]["x-batches-failed-at"] = time
        client.rpush("batch.dead", json.dumps(envelope))
    client.rpush("batch.dead", b"\xff not a letter")
    assert define(cluster).replay_dead_letters() == 5
    assert replayed(cluster) == list(range(5))
    assert client.lrange("batch.dead", 0, -1) == [b"\xff not a letter"]


@on("redis", "rabbitmq")
def test_the_letters_of_1_1_have_keys_and_can_be_filtered_and_transformed(cluster):
    options = {"flush_every": 2, "acks_late": True, "dead_letter_queue": "batch.dead"}
    for number in range(4):
        cluster.send("batch", [number], do="fail", key=f"t{number % 2}")
    old = cluster.worker(env=baseline.released(baseline.V1_1), batch=options)
    wait_for(lambda: cluster.dead() == 4, "the letters")
    old.kill("SIGTERM")
    old.wait()
    task = define(cluster, flush_key=lambda request: request.kwargs["key"])
    found = {(e.payload, e.key, e.error, e.traceback) for e in task.dead_letters(key="t1")}
    assert found == {(n, "t1", f"ValueError('bad {n}')", None) for n in (1, 3)}
    assert numbers(task, until=timedelta(hours=1)) == []
    assert task.replay_dead_letters(where=lambda e: e.payload == 2, transform=lambda n: -n) == 1
    (message,) = take_replayed(cluster)
    assert (message.payload[:2], message.headers["argsrepr"]) == (
        [[-2], {"do": "fail", "key": "t0"}],
        "(-2,)",
    )


def test_a_replay_says_that_a_chords_callback_will_not_run(cluster, backend):
    members = [cluster.app.signature("batch", (n,), {"do": "fail"}) for n in range(2)]
    chord(members, cluster.app.signature("plain"), app=cluster.app).delay()
    worker = cluster.worker(batch={"flush_every": 2})
    wait_for(lambda: cluster.dead() == 2, "the letters")
    worker.kill("SIGTERM")
    worker.wait()
    assert "2 of these letters are members of chords" in run(cluster, "replay", "batch").stderr


def test_a_worker_on_the_dead_letter_queue_keeps_the_first_queue_and_does_not_spin(cluster):
    dead = cluster.add_queue("dead")
    cluster.send("batch", [0], do="fail")
    options = {"flush_every": 1, "dead_letter_queue": dead}
    worker = cluster.worker("-Q", f"{cluster.queue},{dead}", batch=options)
    wait_for(lambda: worker.ask("scheduled"), "the letter to be left for later")
    worker.kill("SIGTERM")
    worker.wait()
    assert cluster.numbers("start") == [0, 0]
    assert define(cluster, **options).replay_dead_letters() == 1
    assert [message.headers["eta"] for message in take_replayed(cluster)] == [None]


def test_on_the_dead_letter_queue_a_request_that_cannot_run_does_not_spin_either(cluster):
    dead = cluster.add_queue("dead")
    cluster.app.send_task("batch", ["no number"], queue=cluster.queue, time_limit="never")
    worker = cluster.worker("-Q", f"{cluster.queue},{dead}", batch={"dead_letter_queue": dead})

    def states():
        return [each["state"] for each in worker.ask("inflight")]

    wait_for(lambda: states() == ["scheduled"], "the letter to be left for later")
    assert worker.logs().count("Rejecting malformed message") == 2


def test_the_count_and_the_oldest_age_are_metrics(cluster):
    publish(cluster, [letter(cluster, n) for n in range(3)])
    module = "t.integration.apps.telemetry_app"
    worker = cluster.worker(module=module, env={"T_TELEMETRY": "opentelemetry"})

    def values(name):
        points = cluster.ledger.read(f"celery_batches.{name}")
        return {point["labels"]["celery.task_name"]: point["value"] for point in points}

    wait_for(lambda: worker.ask("metrics_now") and "other" in values("dead_letter_age"))
    assert (values("dead_letters")["batch"], values("dead_letters")["other"]) == (3, 0)
    assert values("dead_letter_age")["batch"] > 0 == values("dead_letter_age")["other"]


@on("sqs")
@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_sqs_replays_past_foreign_letters_with_predefined_queues_and_a_dotted_name(cluster, suffix):
    client = cluster.broker.client
    dead = f"{cluster.queue}.dead{suffix}"
    fifo = {"FifoQueue": "true"} if suffix else {}
    queues = {
        name: {"url": client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]}
        for name, attributes in [(cluster.queue, {}), (dead.replace(".", "-", 1), fifo)]
    }
    cluster.configure(transport={"predefined_queues": queues})
    task, other = (define(cluster, name, dead_letter_queue=dead) for name in ("batch", "other"))
    publish(cluster, [letter(cluster, n, "other" if n < 12 else "batch") for n in range(15)], dead)
    assert task.replay_dead_letters() == cluster.broker.depth(cluster.queue) == 3
    assert numbers(other) == list(range(12))
    assert cluster.broker.depth(dead.replace(".", "-", 1)) == 12


@on("sqs")
def test_a_pass_on_sqs_ends_though_it_outlasts_the_visibility_timeout(cluster, monkeypatch):
    receive = sqs.SqsQueue._receive
    monkeypatch.setattr(sqs.SqsQueue, "_receive", lambda queue, seconds: receive(queue, 0))
    publish(cluster, [letter(cluster, 0, "other"), letter(cluster, 1)])
    assert define(cluster).replay_dead_letters() == 1
    assert (cluster.dead(), cluster.broker.depth(cluster.queue)) == (1, 1)


@on("kafka")
def test_kafka_is_refused_before_any_letter_is_read(cluster):
    task = define(cluster)
    for attempt in task.replay_dead_letters, task.purge_dead_letters, lambda: numbers(task):
        with pytest.raises(Refused, match="Kafka cannot remove one message"):
            attempt()


def test_a_look_loses_nothing_on_a_transport_that_restores_nothing(cluster):
    cluster.configure(broker_url="memory://")
    task = define(cluster, dead_letter_queue=f"dead-{cluster.queue}")
    publish(cluster, [letter(cluster, n) for n in range(3)], task.dead_letter_queue)
    assert numbers(task) == numbers(task) == [0, 1, 2]
    assert (task.replay_dead_letters(limit=1), numbers(task), replayed(cluster)) == (1, [1, 2], [0])


def publish_as_1_1(cluster, count, error="ValueError()"):
    """1.1 gave one time to all the letters of a batch."""
    notes = {"error": error, "failed-at": "2026-01-01T00:00:00+00:00", "queue": cluster.queue}
    headers = {f"x-batches-{name}": value for name, value in notes.items()}
    with cluster.app.connection_for_write() as connection:
        producer = cluster.app.amqp.Producer(connection, auto_declare=False)
        for number in range(count):
            message = cluster.app.amqp.as_task_v2(f"id-{number}", "batch", (number,), {})
            producer.publish(message.body, "batch.dead", headers=message.headers | headers)


def test_a_replay_after_an_interrupted_put_back_loses_no_letter(cluster):
    task = define(cluster)
    publish_as_1_1(cluster, 600)
    client = cluster.broker.client
    with open_queue(task) as queue:
        queue._repeat(redis._SET_ASIDE)
        queue._remove({tag: True for tag, _ in list(queue._set_aside())[:100]})
        while not client.llen("batch.dead"):
            queue._run(redis._PUT_BACK, queue._lists)
        client.delete(f"{queue._aside}:lock")
    assert task.replay_dead_letters() == 500
    assert replayed(cluster) == list(range(100, 600))


def test_pydantics_inputs_in_a_letter_of_1_1_are_not_shown(cluster):
    publish_as_1_1(cluster, 1, error="[type=int_parsing, input_value='hunter2', input_type=str]")
    (found,) = define(cluster).dead_letters()
    assert found.error == "[type=int_parsing, input_type=str]"


def test_a_list_skips_no_letter_while_some_leave_and_others_arrive(cluster):
    task = define(cluster)
    publish(cluster, [letter(cluster, n) for n in range(1000)])
    seen = []
    for each in task.dead_letters():
        seen.append(each.payload)
        cluster.broker.client.rpop("batch.dead")
        if each.payload == 0:
            publish(cluster, [letter(cluster, n) for n in range(1000, 1100)])
    assert seen == list(range(1100))


def test_a_list_repeats_no_letter_after_a_purge_and_is_refused_if_it_loses_its_place(cluster):
    task = define(cluster)
    publish(cluster, [letter(cluster, n) for n in range(1000)])
    letters = task.dead_letters()
    next(letters)
    assert task.purge_dead_letters(where=lambda each: each.payload >= 800) == 200
    assert [each.payload for each in letters] == list(range(1, 800))
    letters = task.dead_letters()
    next(letters)
    task.purge_dead_letters(where=lambda each: 100 < each.payload < 700)
    with pytest.raises(Refused, match="while it was being read"):
        list(letters)


def test_a_pass_leaves_the_oldest_failure_where_expiry_and_the_metric_look(cluster):
    task = define(cluster)
    publish(cluster, [letter(cluster, n) for n in range(2)])
    task.replay_dead_letters(limit=1)
    publish(cluster, [letter(cluster, 0, headers=take_replayed(cluster)[0].headers)])
    oldest = min(each.failed_at for each in task.dead_letters())
    assert task.purge_dead_letters(id=[]) == 0
    with open_queue(task) as queue:
        assert queue.oldest() == oldest.timestamp()


@on("redis", "rabbitmq")
def test_the_serial_orders_the_letters_of_one_fetch(cluster):
    arrivals = {n: f"2026-01-01T00:00:00+00:00 {n}" for n in (10, 9, 11)}
    publish(cluster, [letter(cluster, n, arrival=text) for n, text in arrivals.items()])
    define(cluster).replay_dead_letters()
    assert replayed(cluster) == [9, 10, 11]


def test_a_look_at_a_redis_that_has_gone_silent_ends(cluster, proxy):
    cluster.configure(broker_url=proxy.reroute(cluster.broker.url))
    proxy.black_hole()
    done = run(cluster, "list", "batch")
    assert (done.returncode, "Timeout" in done.stderr) == (1, True)
    assert "Traceback" not in done.stderr
