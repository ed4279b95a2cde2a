"""The serving cases' app: each body as a batch task, and as an ordinary one."""

import asyncio
import functools
import os

from celery_batches import SimpleRequest, batch_task
from t.harness.settings import from_environment

MODEL = "Xenova/all-MiniLM-L6-v2"
#: A padded group of texts has at most this many tokens.
GROUP_TOKENS = 128


@functools.cache
def model():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # The callers and the broker need a core too.
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    return session, tokenizer.compile()


def embed(texts):
    """Run texts of similar length together, as sentence-transformers does, to pad little."""
    import numpy

    session, tokenizer = model()
    tokens = [list(tokenizer.encode(text).ids) for text in texts]
    left = sorted(range(len(texts)), key=lambda n: -len(tokens[n]))
    vectors = {}
    while left:
        width = len(tokens[left[0]])
        group = left[: max(1, GROUP_TOKENS // width)]
        del left[: len(group)]
        ids = numpy.array([tokens[n] + [0] * (width - len(tokens[n])) for n in group])
        mask = (ids > 0).astype(ids.dtype)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (session.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        sums /= numpy.linalg.norm(sums, axis=1, keepdims=True)
        vectors.update(zip(group, sums.tolist(), strict=True))
    return [[texts[n], vectors[n]] for n in range(len(texts))]


def echo(texts):
    return [[text, None] for text in texts]


def seconds_for(text):
    return 3 if text == "slow" else 0.2


def define_ordinary(app):
    for body in embed, echo:

        @app.task(name=body.__name__, shared=False, acks_late=True)
        def ordinary(text, body=body):
            return body([text])[0]

    return app


def define(app):
    """Each result is a pair that begins with its text, so that the caller can check it."""
    for body in embed, echo:

        @batch_task(app=app, name=body.__name__, shared=False, flush_every=50, flush_interval=0)
        def batched(requests: list[SimpleRequest[str]], body=body):
            return body([request.payload for request in requests])

    @batch_task(app=app, name="remote", shared=False, flush_every=50, flush_interval=0.01)
    async def remote(requests: list[SimpleRequest[str]]):
        async def one(request):
            await asyncio.sleep(seconds_for(request.payload))
            request.succeed([request.payload, None], now=True)

        await asyncio.gather(*map(one, requests))

    return app


if "T_SETUP" in os.environ:
    # A worker with no batch task fetches as stock Celery does.
    app, _, options = from_environment()
    (define_ordinary if options["ordinary"] else define)(app)
