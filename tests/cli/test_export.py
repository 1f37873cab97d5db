"""Score parity between `Predictor`, the exported ONNX model and the service."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from clickodds import Predictor
from clickodds.artifacts.bundle import Bundle
from clickodds.errors import InputError, TooLargeError
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds.learning.delta_writer import DeltaWriter
from clickodds.schema.fields import Field, Schema
from clickodds.schema.normalization import Normalization
from clickodds_training import train
from clickodds_training.export.standalone import export_standalone_model
from clickodds_training.models.registry import MODEL_CLASSES
from clickodds_training.models.user_item import UserItemModel
from tests.support.processes import Server
from tests.support.random_updates import RandomLearner
from tests.support.training_data import SMALL_MODEL_OPTIONS, generate_interaction_log

MODELS = [name for name, cls in MODEL_CLASSES.items() if not issubclass(cls, UserItemModel)]
ROW = pl.int_range(pl.len())
LOG = generate_interaction_log(1500)[0].with_columns(
    price=(ROW % 50 + 20 * pl.col("click")) / 4, hour=ROW % 24
)
ROWS = [
    *LOG.head(40).drop("click").to_dicts(),
    {"site": "new", "tags": "q|new", "price": -3, "hour": "07"},
    {"site": None, "ad": "a1", "tags": "", "price": "null", "hour": 7.0},
]
FAST_OPTIONS = SMALL_MODEL_OPTIONS | {"epochs": 1, "report": False}


@pytest.fixture(scope="module")
def guide():
    """The functions that the export guide defines, by name."""
    page = (Path(__file__).parents[2] / "docs/guides/export.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], functions := {})
    return functions


@pytest.fixture(scope="module")
def models_root(tmp_path_factory):
    models_root = tmp_path_factory.mktemp("models")
    for model in MODELS:
        train(
            LOG,
            models_root / model,
            model=model,
            numeric="price",
            negative_rate=0.01,
            **FAST_OPTIONS,
        )
    return models_root


def export_to_session(model, tmp_path):
    export_standalone_model(Bundle.open(model), output_path := tmp_path / "out/model.onnx")
    assert list(output_path.parent.iterdir()) == [output_path]
    onnx.checker.check_model(output_path, full_check=True)
    assert {node.domain for node in onnx.load(output_path).graph.node} == {""}
    return onnxruntime.InferenceSession(output_path.read_bytes())


@pytest.mark.parametrize("model", MODELS)
def test_exported_model_matches_predictor(model, models_root, guide, tmp_path):
    session = export_to_session(models_root / model, tmp_path)
    expected = Predictor.load(models_root / model).predict(ROWS)
    assert expected.std() > 0
    for count in (1, len(ROWS)):
        scores = guide["predict"](session, ROWS[:count])
        np.testing.assert_allclose(scores, expected[:count], rtol=1e-4)


def test_delta_version_supports_export_inspect_and_warm_start(
    models_root, guide, tmp_path, run_cli
):
    model_directory = shutil.copytree(models_root / "fnn", tmp_path / "model")
    bundle = Bundle.open(model_directory)
    writer, learner = DeltaWriter(bundle), RandomLearner(bundle)
    for counts in ({"added_count": 9, "expired_count": 0}, {"added_count": 0, "expired_count": 9}):
        update = learner.generate_update(**counts)
        np.abs(update.table.rows, out=update.table.rows)  # Count columns are not negative.
        version = writer.write_version(model_directory, update).version
    scores = guide["predict"](export_to_session(model_directory, tmp_path), ROWS)
    np.testing.assert_allclose(scores, Predictor.load(model_directory).predict(ROWS), rtol=1e-4)
    assert not np.allclose(scores, Predictor(bundle).predict(ROWS), rtol=1e-3)
    assert version in run_cli("inspect", model_directory)
    newer_log = LOG.with_columns(price=pl.col("price") + 1)
    result = train(
        newer_log,
        model_directory,
        warm_start=model_directory,
        negative_rate=0.01,
        epochs=1,
        report=False,
    )
    assert result.bundle.manifest.training.warm_start == version


def test_service_matches_predictor_for_every_model(models_root):
    with Server(*(models_root / model for model in MODELS)) as server:
        for model in MODELS:
            expected = Predictor.load(models_root / model).predict(ROWS)
            batch = server.post(f"/v1/models/{model}/predict/batch", json={"rows": ROWS}).json()
            np.testing.assert_allclose(batch["probabilities"], expected, rtol=1e-4)
            single = server.post(f"/v1/models/{model}/predict", json={"fields": ROWS[-1]}).json()
            assert single["probability"] == pytest.approx(expected[-1], rel=1e-4)


@given(st.text(max_size=20) | st.text("0123456789.eE+-, ", max_size=8) | st.integers().map(str))
@example(" N/A ")
@example("TRUE")
@example("-0.0")
@example("4.10")
@example("007")
@example("NA")
@example("e\u0301\xa0c^b^4.10^NA")
@example("1200.0e-2")
def test_documented_hash_function_matches_encoder(guide, value):
    assume("\x1e" not in value and "\x1f" not in value)  # Reserved control characters.
    flags = dict.fromkeys(("unicode", "leading_zeros", "trailing_zeros", "unordered"), True)
    rules = Normalization(null_tokens=("null",), separators=",^ ", **flags)
    fields = [Field(name="größe"), Field(name="tags", kind="list", slots=2)]
    fields += [
        field.model_copy(update={"name": f"{field.name}2", "normalization": rules})
        for field in fields
    ]
    schema = Schema(fields=tuple(fields))
    encoder, row = Encoder(schema), dict.fromkeys(schema.columns, value)
    try:
        expected = encoder.hash_batch(next(read_rows(encoder, [row])))[0].tolist()
    except InputError:
        assume(False)
    assert guide["compute_row_keys"](schema.model_dump()["fields"], row) == expected


def test_exported_history_model_matches_predictor(guide, tmp_path):
    events = LOG.select("click", user="site", item="ad", time=1_700_000_000 + 60 * ROW)
    items = pl.DataFrame({"item": [f"a{index}" for index in range(8)], "genres": ["x|y", "z"] * 4})
    items.write_csv(tmp_path / "items.csv")
    columns = {"user": "user", "item": "item", "time": "time", "feedback": "click"}
    options = FAST_OPTIONS | columns | {"items": tmp_path / "items.csv", "list": "genres"}
    predictor = Predictor.load(train(events, tmp_path / "model", model="attention", **options))
    session, schema = export_to_session(tmp_path / "model", tmp_path), predictor.manifest.inputs
    fields, past_events = schema.model_dump()["fields"], events.filter(user="s1").tail(3).reverse()
    rows = items.with_columns(user=pl.lit("s1")).to_dicts()

    signals = np.zeros((1, predictor.manifest.history_length, 3), np.float32)
    signals[0, :3] = np.c_[
        [1] * 3, np.log1p(past_events["time"][0] - past_events["time"]) / 17, past_events["click"]
    ]
    item_fields = fields[[field["name"] for field in fields].index("item") :]
    history = np.zeros((*signals.shape[:2], schema.item_schema.slot_count), np.uint64)
    history[0, :3] = [
        guide["compute_row_keys"](item_fields, rows[int(item[1])]) for item in past_events["item"]
    ]
    keys = np.array([[guide["compute_row_keys"](fields, row) for row in rows]], np.uint64)
    inputs = {"keys": keys.view(np.int64), "history_keys": history.view(np.int64)}
    scores = session.run(["probability"], inputs | {"signals": signals})[0]
    np.testing.assert_allclose(scores, predictor.predict(rows, history=past_events), rtol=1e-4)

    bundle = Bundle.open(tmp_path / "model")
    DeltaWriter(bundle).write_version(tmp_path / "model", RandomLearner(bundle).generate_update(5))
    updated = Predictor.load(tmp_path / "model").predict(rows, history=past_events)
    assert not np.allclose(scores, updated, rtol=1e-4)


def test_export_command_needs_no_torch(models_root, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from clickodds_cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "export",
        models_root / "fnn",
        "--out",
        tmp_path / "m.onnx",
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert [value.name for value in onnx.load(tmp_path / "m.onnx").graph.input] == ["keys"]


def test_export_rejects_oversized_model_and_invalid_output_path(models_root, tmp_path):
    bundle = Bundle.open(models_root / "fm")
    table = bundle.manifest.table.model_copy(update={"rows": 1 << 28})
    large = replace(bundle, manifest=bundle.manifest.model_copy(update={"table": table}))
    with pytest.raises(TooLargeError, match="an ONNX file holds 2 GB"):
        export_standalone_model(large, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="must end in"):
        export_standalone_model(bundle, tmp_path / "log.csv")
    with pytest.raises(InputError, match="inside a version"):
        export_standalone_model(bundle, bundle.path / "network.onnx")
    assert not any(tmp_path.iterdir())
