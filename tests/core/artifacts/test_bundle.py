import json
import shutil

import numpy as np
import polars as pl
import pytest

from clickodds import BundleError, InputError, Predictor
from clickodds.artifacts import bundle
from clickodds.artifacts.manifest import BundleMetadata
from clickodds.errors import NotFoundError
from clickodds.filesystem import create_staging_directory
from tests.support.random_model import add_version, generate_rows

FILES = [
    "manifest.json",
    bundle.NETWORK_FILE,
    bundle.RANKING_FILE,
    bundle.VOCABULARY_FILE,
    bundle.EMBEDDING_TABLE_FILE,
    bundle.SAMPLES_FILE,
]


@pytest.fixture
def bundle_directory(tmp_path):
    directory = tmp_path / add_version(tmp_path, rows=generate_rows(50))
    for path in directory.iterdir():
        path.chmod(0o644)
    return directory


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("corruption", ["remove", "truncate", "alter"])
def test_load_reports_the_name_of_a_corrupt_file(bundle_directory, name, corruption):
    content = (bundle_directory / name).read_bytes()
    (bundle_directory / name).unlink()
    if corruption == "truncate":
        (bundle_directory / name).write_bytes(content[: len(content) // 2])
    elif corruption == "alter":
        (bundle_directory / name).write_bytes(content.replace(b"e", b"f"))
    with pytest.raises(BundleError, match=name):
        Predictor.load(bundle_directory.parent)


@pytest.mark.parametrize(
    ("modification", "message"),
    [({"base_rate": 0.9}, "altered"), ({"format_version": 99}, "later release")],
)
def test_load_rejects_edited_manifest(bundle_directory, modification, message):
    manifest = bundle_directory / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | modification))
    with pytest.raises(BundleError, match=message):
        Predictor.load(bundle_directory)


@pytest.mark.parametrize(
    ("name", "modification", "message"),
    [
        (bundle.EMBEDDING_TABLE_FILE, lambda table: table + 1, "failed sample verification"),
        (bundle.EMBEDDING_TABLE_FILE, lambda table: table[:-1], "expected float32 and"),
        (
            bundle.VOCABULARY_FILE,
            lambda entries: entries + 1000,
            "inconsistent with the embedding table",
        ),
    ],
)
def test_load_rejects_invalid_arrays_with_valid_checksums(
    bundle_directory, name, modification, message
):
    metadata = bundle.read_manifest(bundle_directory).model_dump(
        include=set(BundleMetadata.model_fields)
    )
    with create_staging_directory(bundle_directory.parent) as staging:
        for file in FILES[1:]:
            shutil.copy(bundle_directory / file, staging)
        np.save(staging / name, modification(np.load(staging / name)))
        with pytest.raises(BundleError, match=message):
            Predictor(bundle.write_manifest(staging, BundleMetadata(**metadata)))


def test_model_directory_resolves_to_latest_version(tmp_path):
    with pytest.raises(NotFoundError, match="holds no model"):
        Predictor.load(tmp_path)
    first, second = add_version(tmp_path), add_version(tmp_path, seed=1)
    assert Predictor.load(tmp_path).version == second
    assert Predictor.load(tmp_path / first).version == first


def test_predict_preserves_order_and_row_indices_across_chunks(bundle_directory):
    predictor, rows = Predictor.load(bundle_directory), generate_rows(10)
    expected = np.tile(predictor.predict(rows), 900)
    np.testing.assert_allclose(predictor.predict(rows * 900), expected, atol=1e-6)
    np.testing.assert_allclose(predictor.predict(pl.DataFrame(rows * 900)), expected, atol=1e-6)
    assert predictor.predict([]).shape == (0,)
    with pytest.raises(InputError, match="row 9000, field 'slotprice'"):
        predictor.predict([*rows * 900, {"slotprice": "free"}])
