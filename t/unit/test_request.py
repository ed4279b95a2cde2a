import pickle

import pytest

from celery_batches import SimpleRequest


def test_a_second_outcome_is_an_error():
    request = SimpleRequest("id", "job")
    request.succeed()
    with pytest.raises(RuntimeError, match=r"job\[id\].*already has the outcome 'succeed'"):
        request.fail(ValueError())


def test_fail_takes_only_an_exception():
    with pytest.raises(TypeError, match="exception instance, not str"):
        SimpleRequest().fail("oops")


def test_the_repr_shows_arguments_only_as_the_sender_allowed():
    request = SimpleRequest("id", "job", ["secret"], request_dict={"argsrepr": "(<hidden>,)"})
    assert repr(request) == "<SimpleRequest: job[id] (<hidden>,)>"


def test_headers_are_the_senders_own_and_other_fields_are_attributes():
    fields = {"id": "id", "lang": "py", "origin": "web", "tenant": 7}
    request = pickle.loads(pickle.dumps(SimpleRequest(request_dict=fields)))
    assert (request.headers, request.origin) == ({"tenant": 7}, "web")
    assert not hasattr(request, "nothing")
