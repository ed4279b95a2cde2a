"""How long an operator waits for a summary and for a replay, and the command's memory."""

import base64
import contextlib
import json
import subprocess
import time

import psutil

TRACEBACK = '  File "/srv/shop/tasks.py", line 40, in save\n    insert_all(rows)\n' * 10


def dead_letters(lab, contender, count, tasks):
    # Imported late, so that the other contenders can run without the package.
    from t.harness.letters import command, letter, publish

    count = lab.scaled(count, 1000)
    names = ["batch", "other"][:tasks]
    options = {name: {"dead_letter_queue": "dead"} for name in names}
    with lab.run(contender) as run:
        cluster = run.cluster
        for start in range(0, count, 1000):
            numbers = range(start, start + 1000)
            fields = ({"task": names[n % tasks], "key": n % 7} for n in numbers)
            letters = [
                letter(cluster, n, traceback=TRACEBACK, **each)
                for n, each in zip(numbers, fields, strict=True)
            ]
            publish(cluster, letters, "dead")

        summary, shown, first_peak = _timed(command(cluster, **options))
        replay, _, second_peak = _timed(command(cluster, "replay", "batch", **options))

        assert f"batch: {count // tasks} dead letters" in shown, shown
        sent = reversed(run.broker.client.lrange(cluster.queue, 0, -1))
        numbers = [json.loads(base64.b64decode(json.loads(raw)["body"]))[0][0] for raw in sent]
        assert numbers == list(range(0, count, tasks)), "not each letter once, in order"
        assert run.broker.client.llen("dead") == count - len(numbers), "others' letters are gone"
        memory = max(first_peak, second_peak) / 1e6
        return {"count": count, "summary": summary, "replay": replay, "memory": memory}


def _timed(command):
    """Return a command's seconds, its output and its peak memory."""
    start = time.monotonic()
    peak = 0
    with psutil.Popen(**command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
        assert process.returncode == 0, "the command failed"
        return time.monotonic() - start, process.stdout.read(), peak
