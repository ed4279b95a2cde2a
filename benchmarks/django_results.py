"""What it costs to store results through django-celery-results."""

import json
import os
import subprocess
import sys
import time

from t.harness.postgres import Postgres
from t.harness.process import ROOT

from .usage import Usage

MODULE = "t.integration.apps.django_app"


def django_results(lab, contender, count, fast_path):
    count, postgres = lab.scaled(count, 500), Postgres()
    with lab.run(contender) as run:
        cluster = run.cluster
        try:
            postgres.start()
            database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}
            database.update(HOST="127.0.0.1", PORT=postgres.port, USER="postgres")
            cluster.configure(t_database=database)
            setup = {"conf": cluster.conf, "queues": {}, "folder": str(cluster.folder), "tasks": {}}
            env = {**os.environ, "T_SETUP": json.dumps(setup)}
            subprocess.run([sys.executable, "-m", MODULE, "migrate"], cwd=ROOT, env=env, check=True)

            feed = run.feed(task="batch", kwargs={"do": "succeed"})
            conf = {"result_backend": "django-db", "batches_fast_path": fast_path}
            options = {"flush_every": 500, "acks_late": True}
            worker = cluster.worker(module=MODULE, conf=conf, batch=options)
            worker.container.kill("SIGSTOP")
            feed.fill(count)
            usage, start = Usage(worker), time.monotonic()
            worker.container.kill("SIGCONT")
            worker.wait_for_log("500 succeeded", count // 500)
            figures = {"cpu": 1e6 * usage.cpu() / count, "rate": count / (time.monotonic() - start)}

            (rows,) = postgres.query("SELECT count(*) FROM django_celery_results_taskresult")
            assert rows["count"] == count, f"{rows['count']} results, of {count}"
            return {"count": count, **figures}
        finally:
            postgres.teardown()
