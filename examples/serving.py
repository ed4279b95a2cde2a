"""A FastAPI service that awaits batched inference."""

import functools
import os
import time

from celery import Celery
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from celery_batches import SimpleRequest, batch_task

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])
app.conf.result_expires = 600
api = FastAPI()


class Query(BaseModel):
    text: str


@functools.cache
def model():
    """Load yours here. The threads pool has one process, so it is loaded once."""
    print("loading the model")

    def forward(texts):
        time.sleep(0.01 + 0.0002 * len(texts))  # about the same for one text or many
        return [len(text) for text in texts]

    return forward


@batch_task(app=app, name="score", flush_every=64, flush_interval=0)
def score(requests: list[SimpleRequest[Query]]) -> list[int]:
    return model()([request.payload.text for request in requests])


@api.post("/score")
async def post_score(query: Query) -> int:
    try:
        return await score.call(query, timeout=30)
    except TimeoutError:
        raise HTTPException(504) from None
