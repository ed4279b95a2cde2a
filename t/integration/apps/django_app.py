"""A Django project's Celery app. Run as a module, it is that project's web process."""

import json
import os
import sys
from contextlib import suppress

import django
from celery import Celery, Task
from django.core.management import call_command
from django.db import connection, transaction
from django.db.backends.signals import connection_created
from django.db.models.signals import post_save

from celery_batches import Batches, RescheduleMixin
from t.harness.settings import from_environment

os.environ["DJANGO_SETTINGS_MODULE"] = "t.integration.apps.django_settings"

# The harness's app has no fixups, and Django's is what these tests are about.
plain, ledger, options = from_environment()
app = Celery("project")
app.conf.update(json.loads(os.environ["T_SETUP"])["conf"], task_queues=plain.conf.task_queues)

opened = []


def note_connection(connection, **_):
    opened.append(connection.connection)


connection_created.connect(note_connection)
if "watched" in options:
    post_save.connect(lambda **_: ledger.write("saved", numbers=[0]), weak=False)


def is_open(database):
    if connection.vendor != "sqlite":
        return not database.closed
    try:
        database.execute("SELECT 1")
    except connection.Database.ProgrammingError:
        return False
    return True


@app.task(name="batch", base=Batches, bind=True, **options.get("batch", {}))
def batch(self, requests):
    left_open = sum(map(is_open, opened))
    connection.ensure_connection()
    ledger.write("start", numbers=[r.args[0] for r in requests], left_open=left_open)
    for request in requests:
        do, number = request.kwargs.get("do"), request.args[0]
        if do == "succeed":
            request.succeed(number * 2)
        elif do == "fail":
            request.fail(ValueError(f"bad {number}"))
        elif do == "store":
            self.backend.mark_as_done(request.id, number * 2, request=request)
        elif do == "hang":
            ledger.wait_at_gate("never")
        elif do == "raise":
            raise KeyError(number)


@app.task(name="awaiting", base=Batches, flush_every=1)
async def awaiting(requests):
    from django_celery_results.models import TaskResult

    await TaskResult.objects.acount()
    ledger.write("end", numbers=requests[0].args)


class Resilient(RescheduleMixin, Task):
    pass


@app.task(name="single", base=Resilient, **options.get("single", {}))
def single(number, do):
    ledger.write("start", numbers=[number])
    ledger.wait_at_gate("never")


def send_from_transactions():
    with suppress(KeyError), transaction.atomic():
        batch.delay_on_commit("rolled back")
        raise KeyError
    with transaction.atomic():
        batch.delay_on_commit("delay")
        batch.apply_async_on_commit(("apply_async",))
        batch.delay_many_on_commit([("many",)])
        batch.apply_many_on_commit([("more",)], headers={"a": 1})
        batch.delay("before the commit")
    batch.delay_on_commit("no transaction")


if __name__ == "__main__":
    django.setup()
    if sys.argv[1] == "migrate":
        call_command("migrate", verbosity=0)
    else:
        send_from_transactions()
