"""MLServer, in-process, with routes of its own that skip its tensor codecs and validation."""

import orjson
import scorer
from fastapi import Request, Response
from mlserver import MLModel
from mlserver.handlers import custom_handler


def build_response(content):
    return Response(orjson.dumps(content), media_type="application/json")


class Model(MLModel):
    @custom_handler(rest_path="/v1/predict")
    async def predict_row(self, request: Request) -> Response:
        row = orjson.loads(await request.body())["fields"]
        return build_response({"probability": scorer.score_rows([row])[0]})

    @custom_handler(rest_path="/v1/predict/batch")
    async def predict_batch(self, request: Request) -> Response:
        return build_response(
            {"probabilities": scorer.score_rows(orjson.loads(await request.body())["rows"])}
        )
