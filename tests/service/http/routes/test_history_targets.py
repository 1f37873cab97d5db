"""A history model with several targets, made by adding half of its probability as a target."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from clickodds import Client, Predictor
from clickodds.artifacts import bundle
from clickodds.artifacts.manifest import BundleMetadata, Target
from clickodds.filesystem import create_staging_directory
from tests.support.processes import Server


def add_half_target(source, model_directory):
    model = onnx.load(source.path / bundle.NETWORK_FILE)
    for node in model.graph.node:
        node.output[:] = ["primary" if name == "probability" else name for name in node.output]
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 0.5]), "factors"))
    model.graph.node.append(
        helper.make_node("Einsum", ["primary", "factors"], ["probability"], equation="r,t->rt")
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    samples = json.loads((source.path / bundle.SAMPLES_FILE).read_text())
    samples["probabilities"] = [[value, value / 2] for value in samples["probabilities"]]
    metadata = source.manifest.model_dump(include=set(BundleMetadata.model_fields))
    metadata["targets"] = [Target(label=label, base_rate=0.1) for label in ("like", "half")]
    with create_staging_directory(model_directory) as staging:
        for name in source.manifest.files:
            shutil.copyfile(source.path / name, staging / name)
        onnx.save(model, staging / bundle.NETWORK_FILE)
        (staging / bundle.SAMPLES_FILE).write_text(json.dumps(samples))
        bundle.commit_bundle(bundle.write_manifest(staging, BundleMetadata(**metadata)))


def test_history_model_returns_all_targets(
    attention_result, attention_predictor, train_events, tmp_path
):
    add_half_target(bundle.Bundle.open(attention_result), tmp_path / "feed")
    rows = train_events.select("user", "item")[:600]
    expected = attention_predictor.predict(rows, train_events)
    targets = Predictor.load(tmp_path / "feed").predict_targets(rows, train_events)
    np.testing.assert_allclose(targets["half"], expected / 2, atol=1e-6)

    user = rows["user"][0]
    events, candidates = train_events.filter(user=user).to_dicts(), rows.select("item").to_dicts()
    expected = attention_predictor.predict([row | {"user": user} for row in candidates], events)
    with Server(tmp_path / "feed") as server, Client(server.url) as client:
        response = client.rank({"user": user}, candidates, objective={"half": 2}, history=events)
        explanation = client.explain(candidates[0] | {"user": user}, history=events)
    np.testing.assert_allclose(response.ecpm, 1000 * expected, atol=0.01)
    assert explanation.targets["half"] == pytest.approx(expected[0] / 2, abs=1e-6)
    assert explanation.attention
