"""Dead letters under ``fake_worker``, and what a letter may say of an error."""

from datetime import timedelta

import pytest
from celery import Celery
from pydantic import BaseModel

from celery_batches import SimpleRequest, batch_task
from celery_batches.testing import fake_worker


class Order(BaseModel):
    tenant: str
    cents: int


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as app:
        yield app


def test_letters_are_filtered_purged_and_rewritten_for_a_new_schema(app):
    saved = []

    @batch_task(app=app, flush_every=1, shared=False)
    def save(requests: list[SimpleRequest[Order]]):
        saved.extend(request.payload for request in requests)

    def upgrade(old):
        return Order(tenant=old["tenant"], cents=100 * old["euros"])

    with fake_worker(save) as worker:
        save.apply_async([{"tenant": "a", "euros": 1}], argsrepr="hidden")
        worker.advance(60)
        save.apply_async([{"tenant": "b", "euros": 2}])
        (recent,) = save.dead_letters(since=timedelta(seconds=30), error="cents")
        assert (recent.payload, recent.failed_at) == ({"tenant": "b", "euros": 2}, worker.now())
        with pytest.raises(KeyError):
            save.replay_dead_letters(transform=lambda old: old["typo"])
        with pytest.raises(TypeError, match="tenant"):
            save.purge_dead_letters(tenant="b")
        assert save.purge_dead_letters(id=[]) == 0
        assert save.purge_dead_letters(id=recent.id) == 1
        assert save.replay_dead_letters(transform=upgrade) == 1
        assert list(save.dead_letters()) == []
    assert saved == [Order(tenant="a", cents=100)]
    assert worker.batches[-1][0].argsrepr == "hidden"


def test_a_replayed_request_is_still_alone_after_a_retry(app):
    @batch_task(app=app, flush_every=1, max_retries=1, shared=False)
    def stubborn(requests):
        requests[0].retry(ValueError(), countdown=0)

    with fake_worker(stubborn) as worker:
        stubborn.delay(1)
        assert stubborn.replay_dead_letters(alone=True) == 1
    runs = [request for (request,) in worker.batches]
    assert [run.request_dict.get("x-batches-alone") for run in runs] == [None, None, True, True]
    assert "x-batches-alone" not in runs[-1].headers


@pytest.mark.parametrize("how", ["raised", "chained", "quoted"])
def test_neither_a_letter_nor_the_log_has_pydantics_inputs(app, caplog, how):
    @batch_task(app=app, flush_every=1, shared=False)
    def parse(requests):
        try:
            Order(tenant="a", cents=requests[0].payload)
        except ValueError as exc:
            if how == "raised":
                raise
            raise RuntimeError(f"no order: {exc if how == 'quoted' else ''}") from exc

    secret = "hunter2"
    with fake_worker(parse):
        parse.delay(secret)
        (letter,) = parse.dead_letters()
    assert "valid integer" in letter.traceback and "valid integer" in caplog.text
    assert secret not in letter.error + letter.traceback + caplog.text
