"""The serving example's app, with an ordinary task that calls the same model."""

from examples import serving

app = serving.app


@app.task(name="score_one", shared=False)
def score_one(payload):
    return serving.model()([serving.Query(**payload).text])[0]
