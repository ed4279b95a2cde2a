"""Telling an outage of the result backend from a request's own fault."""

import pytest
from celery import Celery
from celery.app.task import Context
from celery.backends.base import BaseBackend
from celery.exceptions import BackendStoreError

from celery_batches import compat


@pytest.mark.parametrize(
    ("error", "is_outage"),
    [(ConnectionError, True), (BackendStoreError, True), (TypeError, False), (KeyError, False)],
)
def test_in_a_chord_the_errors_class_decides(error, is_outage):
    class Backend(BaseBackend):
        connection_errors = (ConnectionError, KeyError)

        def on_chord_part_return(self, *_):
            self.store_result("the body's id", None, "FAILURE")

        def store_result(self, *_):
            raise error("refused")

    backend = Backend(Celery(broker="memory://", set_as_current=False))
    member = Context(chord={"task": "body"})
    with pytest.raises(error) as caught:
        backend.mark_as_failure("id", ValueError(), request=member, store_result=False)
    assert compat.is_outage(backend, caught.value, caught.tb) is is_outage
