"""mosec: a Rust front end that gathers single requests into batches for one Python worker."""

import orjson
from mosec import Runtime, Server, Worker


class Json(Worker):
    def __init__(self):
        super().__init__()
        from scorer import score_rows  # Only the worker processes load the model.

        self.score_rows = score_rows

    def deserialize(self, data):
        return orjson.loads(data)

    def serialize(self, data):
        return orjson.dumps(data)


class Single(Json):
    def forward(self, data):
        return [
            {"probability": score} for score in self.score_rows([item["fields"] for item in data])
        ]


class Batch(Json):
    def forward(self, data):
        return {"probabilities": self.score_rows(data["rows"])}


if __name__ == "__main__":
    server = Server()
    server.register_runtime(
        {
            "/v1/predict": [Runtime(Single, max_batch_size=64, max_wait_time=1)],
            "/v1/predict/batch": [Runtime(Batch)],
        }
    )
    server.run()
