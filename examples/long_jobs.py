"""Compress large files on nodes that can be taken away at any time."""

import gzip
import os
import shutil
import sys
import uuid
from pathlib import Path

from celery import Celery
from pydantic import BaseModel, Field

from celery_batches import SimpleRequest, batch_task

app = Celery(broker=os.environ["BROKER_URL"])
FOLDER = Path(os.environ["DATA_DIR"])  # on storage that all the nodes share


class File(BaseModel):
    name: str = Field(pattern=r"^\w[\w.-]*$")  # so it cannot lead out of the folder


@batch_task(
    app=app,
    name="files.compress",
    flush_every=10,
    flush_interval=1,
    reschedule_on_shutdown=True,  # SIGTERM ends the run, and hands its requests back
    time_limit=4 * 3600,  # for the whole batch, or a run that hangs would be held for ever
)
def compress(requests: list[SimpleRequest[File]]) -> None:
    for request in requests:
        try:
            compress_one(FOLDER / request.payload.name)
        except FileNotFoundError as error:
            request.fail(error, now=True)
        else:
            request.succeed(now=True)  # acked at once, so the next node does not get this file


def compress_one(source: Path) -> None:
    # A run can be killed at any line. So it writes under a name of its own, and renames at the end.
    part = FOLDER / f".{uuid.uuid4()}.part"
    with source.open("rb") as reader, part.open("wb") as raw:
        with gzip.GzipFile(source.name, "wb", fileobj=raw) as writer:
            shutil.copyfileobj(reader, writer)
        raw.flush()
        os.fsync(raw.fileno())  # the node may be gone a moment after the ack
    part.replace(f"{source}.gz")


if __name__ == "__main__":
    compress.delay_many((File(name=name),) for name in sys.argv[1:])
