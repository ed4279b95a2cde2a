"""Dead letters made without a worker, and the ``celery batches`` command."""

import json
import os
import sys

from celery import uuid

from celery_batches import Batches
from celery_batches.client import dead_letters
from celery_batches.message import Parts, RawMessage, as_parts

from .options import never_run
from .programs import ROOT

#: What the entry point does, for a checkout that is not installed.
_CELERY = (
    "from celery.bin.celery import celery; from celery_batches.cli import batches;"
    "celery.add_command(batches); celery(prog_name='celery')"
)


def command(cluster, *arguments, group="dead", **tasks):
    """Return the keywords for ``subprocess`` that run ``celery batches dead``."""
    setup = {"conf": cluster.conf, "queues": cluster.queues, "folder": str(cluster.folder)}
    return {
        "args": [
            sys.executable,
            "-c",
            _CELERY,
            "-A",
            "t.harness.tasks",
            "batches",
            group,
            *arguments,
        ],
        "env": {**os.environ, "T_SETUP": json.dumps({**setup, "tasks": tasks})},
        "cwd": ROOT,
        "text": True,
    }


def define(cluster, name="batch", **options):
    """Return a task as an operator's shell has it."""
    return cluster.app.task(name=name, base=Batches, lazy=False, shared=False, **options)(never_run)


def letter(cluster, number, task="batch", *, headers=None, error=None, **fields):
    """Return what a worker makes of a failed call with one number."""
    id = uuid()
    message = cluster.app.amqp.as_task_v2(id, task, (number,), {})
    body = json.dumps(message.body).encode()
    headers = {**message.headers, **(headers or {})}
    parts = Parts(headers, message.properties, {}, "application/json", "utf-8", body)
    raw = RawMessage(None, None, as_parts, parts, len(body))
    error = error or f"ValueError('bad {number}')"
    return dead_letters.Letter(task, id, cluster.queue, raw, error, **fields)


def publish(cluster, letters, name="batch.dead", ttl=None):
    with dead_letters.connect(cluster.app) as channel:
        queue = dead_letters.queue_named(cluster.app, channel, name)
        queue.declare(ttl)
        dead_letters.publish(cluster.app, channel, queue, ttl, dict(enumerate(letters)))
