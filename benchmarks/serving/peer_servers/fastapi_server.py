"""Plain FastAPI and pydantic. With BENCH_REDIS, the table is one Redis key a row."""

import os
import sys

import numpy as np
import redis.asyncio
import scorer
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

URL = os.environ.get("BENCH_REDIS")
app = FastAPI()

if URL:
    with redis.from_url(URL) as loader:
        for start in range(0, len(scorer.TABLE), 10_000):
            rows = enumerate(scorer.TABLE[start : start + 10_000], start)
            loader.mset({number: row.tobytes() for number, row in rows})
    client = redis.asyncio.from_url(URL)

    async def score_rows(rows):
        found = await client.mget(scorer.encode_rows(rows)) if rows else []
        return scorer.run_network(np.frombuffer(b"".join(found), np.float32))
else:

    async def score_rows(rows):
        return scorer.score_rows(rows)


class Single(BaseModel):
    fields: dict[str, str]


class Batch(BaseModel):
    rows: list[dict[str, str]]


class Probability(BaseModel):
    probability: float


class Probabilities(BaseModel):
    probabilities: list[float]


@app.post("/v1/predict")
async def predict_row(request: Single) -> Probability:
    return Probability(probability=(await score_rows([request.fields]))[0])


@app.post("/v1/predict/batch")
async def predict_batch(request: Batch) -> Probabilities:
    return Probabilities(probabilities=await score_rows(request.rows))


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=False, log_level="warning")
