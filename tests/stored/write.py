"""Writes synthetic fixtures in the current storage formats, for backward compatibility tests.

Run it once per new format. Never regenerate a released format:

    python -m tests.stored.write tests/stored/format-N
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import polars as pl

from clickodds import Predictor
from clickodds_training import train
from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.history.synthetic import generate_interactions
from tests.support.processes import CLICKODDS, Redis

TRAINING_OPTIONS = {
    "effort": 0,
    "epochs": 1,
    "hidden": (8,),
    "factors": 2,
    "report": False,
    "quiet": True,
}


def dump_redis_commands(client):
    for key in sorted(client.keys()):
        match client.type(key):
            case b"string":
                yield ["SET", key, client.get(key)]
            case b"hash":
                yield from (["HSET", key, *item] for item in client.hgetall(key).items())
            case b"set":
                yield ["SADD", key, *client.smembers(key)]
            case b"zset":
                yield from (["ZADD", key, 0, member] for member in client.zrange(key, 0, -1))


def main(output_directory):
    log = SyntheticDataGenerator(value_count=600).generate_frame(600)[0]
    events, items = generate_interactions(400, 10, 20)
    with tempfile.TemporaryDirectory() as temporary_path, Redis() as redis:
        data_directory = Path(temporary_path)
        items.write_csv(data_directory / "items.csv")
        events.head(120).write_csv(data_directory / "events.csv")
        train(log, output_directory / "ctr", negative_rate=0.5, **TRAINING_OPTIONS)
        roles = {"label": "like", "user": "user", "item": "item", "feedback": "like,hide"}
        train(
            events,
            output_directory / "feed",
            model="attention",
            items=data_directory / "items.csv",
            **roles,
            **TRAINING_OPTIONS,
        )

        def run_command(*arguments):
            subprocess.run(
                [CLICKODDS, *arguments], check=True, env={"CLICKODDS_HISTORY_DAYS": "36500"}
            )

        run_command("publish", output_directory / "ctr", "--redis", redis.url)
        run_command("publish", output_directory / "feed", "--redis", redis.url)
        run_command(
            "load-history",
            output_directory / "feed",
            data_directory / "events.csv",
            "--redis",
            redis.url,
        )
        run_command("load-history", output_directory / "feed", data_directory / "events.csv")
        commands = list(dump_redis_commands(redis.client))
        (output_directory / "redis.msgpack").write_bytes(msgspec.msgpack.encode(commands))
        for name in ("ctr", "feed"):
            rollout = redis.client.get(f"clickodds:{{{name}}}:rollout")
            (output_directory / name / ".service").mkdir(exist_ok=True)
            (output_directory / name / ".service" / "rollout.json").write_bytes(rollout)

    history_rows = events.head(120).select("user", "item").gather_every(15).to_dicts()
    rows = log.head(8).drop("click").cast(pl.String).to_dicts()
    expected = {
        "ctr": (rows, Predictor.load(output_directory / "ctr").predict(rows).tolist()),
        "feed": (
            history_rows,
            Predictor.load(output_directory / "feed")
            .predict(history_rows, history=events.head(120))
            .tolist(),
        ),
    }
    (output_directory / "expected.json").write_text(json.dumps(expected))
    for lock in output_directory.rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
