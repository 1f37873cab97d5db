import json
from pathlib import Path

import numpy as np
import pytest

from clickodds.artifacts.bundle import parse_manifest
from clickodds.artifacts.manifest import Calibration

STORED_DIRECTORY = Path(__file__).parents[2] / "stored" / "format-1"


@pytest.mark.parametrize("model_name", ["ctr", "feed"])
def test_stored_manifest_round_trips_unchanged(model_name):
    (path,) = (STORED_DIRECTORY / model_name).glob("*/manifest.json")
    manifest = parse_manifest(path.read_bytes())
    stored, parsed = (
        json.loads(path.read_bytes()),
        manifest.model_dump(mode="json", exclude_unset=True),
    )
    # The example's values are replaced, because a format-1 example may show a real row.
    assert parsed.pop("example").keys() == stored.pop("example").keys()
    assert parsed == stored
    assert manifest.training.rows == manifest.reading.rows["train"]


def test_calibration_corrects_for_negative_downsampling():
    calibration, logits = Calibration(scale=2, shift=1, negative_rate=0.1), np.array([0.0, 1.0])
    assert calibration.apply(logits, negative_rate=1) == pytest.approx([1, 3])
    assert calibration.apply(logits) == pytest.approx(np.log(0.1 * np.exp([1, 3])))
    assert calibration.apply(logits)[0] == calibration.offset
