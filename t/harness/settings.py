"""Build the same Celery app in a test and in its workers."""

import json
import os

from celery import Celery
from kombu import Exchange, Queue

from .filesystem import write_messages_whole
from .ledger import Ledger


def make_app(conf, queues):
    """Take JSON-friendly settings, and queue names with their AMQP arguments."""
    write_messages_whole()
    app = Celery("t", set_as_current=False, fixups=[])
    app.conf.update(conf)
    app.conf.task_queues = [
        Queue(name, Exchange(name), name, queue_arguments=arguments)
        for name, arguments in queues.items()
    ]
    return app


def from_environment():
    """Return a worker's app, its ledger, and the options that the test gave each task."""
    setup = json.loads(os.environ["T_SETUP"])
    return make_app(setup["conf"], setup["queues"]), Ledger(setup["folder"]), setup["tasks"]
