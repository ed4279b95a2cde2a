"""A FastAPI service that awaits batched inference.

::

    export REDIS_URL=redis://localhost:6379/0
    celery -A examples.serving worker -P threads -c 1
    uvicorn examples.serving:api
"""

import asyncio
import functools
import os
import time
from contextlib import asynccontextmanager

from celery import Celery, states, uuid
from celery.result import denied_join_result
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from redis.asyncio import Redis

from celery_batches import SimpleRequest, batch_task

URL = os.environ["REDIS_URL"]
app = Celery(broker=URL, backend=URL)


class Query(BaseModel):
    text: str


@functools.cache
def model():
    """The threads pool has one process, so this is loaded once, and a GPU is safe to use."""
    print("loading the model")

    def forward(texts):
        time.sleep(0.01 + 0.0002 * len(texts))  # about the same for one text or many
        return [len(text) for text in texts]

    return forward


@batch_task(app=app, name="score", flush_every=64, flush_interval=0)
def score(requests: list[SimpleRequest[Query]]) -> None:
    scores = model()([request.payload.text for request in requests])
    for request, value in zip(requests, scores, strict=True):
        request.succeed(value)


class Results:
    """The Redis backend publishes each result on its key. One subscription hears all of ours."""

    def __init__(self):
        self.prefix, self.waiting = uuid(), {}

    @asynccontextmanager
    async def listen(self, _=None):
        async with Redis.from_url(URL) as client, client.pubsub() as pubsub:
            await pubsub.psubscribe(**{f"celery-task-meta-{self.prefix}*": self.on_result})
            await pubsub.get_message(timeout=10)  # Redis has taken the subscription
            reader = asyncio.create_task(pubsub.run(exception_handler=self.on_error))
            try:
                yield
            finally:
                reader.cancel()

    async def on_error(self, error, pubsub):
        print(f"reconnecting to Redis after {error!r}")
        await asyncio.sleep(1)

    def on_result(self, message):
        meta = app.backend.decode_result(message["data"])
        future = self.waiting.get(meta["task_id"])
        if future and not future.done() and meta["status"] in states.READY_STATES:
            future.set_result(meta)

    async def call(self, task, payload, timeout=30):
        id = f"{self.prefix}-{uuid()}"
        self.waiting[id] = asyncio.get_running_loop().create_future()
        try:
            # This blocks for one round trip to Redis. Nobody wants the result after the timeout.
            with denied_join_result():  # or Celery subscribes to it too, and never reads that
                task.apply_async((payload,), task_id=id, expires=timeout)
            return await asyncio.wait_for(self.waiting[id], timeout)
        finally:
            del self.waiting[id]


results = Results()
api = FastAPI(lifespan=results.listen)


@api.post("/score")
async def post_score(query: Query) -> int:
    try:
        meta = await results.call(score, query)
    except asyncio.TimeoutError:
        raise HTTPException(504) from None
    if meta["status"] != states.SUCCESS:
        raise HTTPException(502, repr(meta["result"]))
    return meta["result"]
