"""A small synthetic log in several formats, and random bundles for a dataset's schema."""

import csv
import io
import json
from datetime import UTC, datetime, timedelta

import numpy as np

from clickodds.artifacts.bundle import Bundle
from clickodds.artifacts.manifest import Calibration
from clickodds_training.config.data_settings import DataSettings
from clickodds_training.io.stored_weights import ID_COUNTS_KEY, WEIGHTS_FILE
from clickodds_training.preprocessing.prepare import prepare_dataset
from tests.support.random_model import add_version


def generate_shop_rows(row_count=200, seed=0):
    random = np.random.default_rng(seed)
    start = datetime(2024, 3, 5, tzinfo=UTC)
    return [
        {
            "click": int(random.random() < 0.4),
            "request_id": f"r{seed}-{row}",
            "time": f"{start + timedelta(minutes=97 * row):%Y-%m-%d %H:%M:%S}",
            "city": str(random.choice(["Zürich", "Paris, TX", 'The "Big" Apple', "7", ""])),
            "ad_id": 9223372032561069219 + int(random.integers(5)),
            "price": round(float(random.gamma(2, 600)), 2),
            "tags": "|".join(random.choice(list("abcdef"), random.integers(1, 4), replace=False)),
        }
        for row in range(row_count)
    ]


def format_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def format_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def map_column(rows, column, transform):
    return [row | {column: transform(row[column])} for row in rows]


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def build_dataset(data, previous=None, **settings):
    return prepare_dataset(data, DataSettings(**settings), previous)


def assert_same_rows(actual, expected):
    for split in ("train", "validation"):
        np.testing.assert_array_equal(getattr(actual, split).ids, getattr(expected, split).ids)
        np.testing.assert_array_equal(
            getattr(actual, split).labels, getattr(expected, split).labels
        )
    assert [field.edges for field in actual.schema.fields] == [
        f.edges for f in expected.schema.fields
    ]


def create_random_bundle(model_directory, dataset):
    clicks = float(dataset.train.labels.sum())
    metadata = {
        "label": dataset.label,
        "reading": dataset.preprocessing,
        "calibration": Calibration(negative_rate=dataset.negative_rate),
        "base_rate": clicks / (clicks + (len(dataset.train) - clicks) / dataset.negative_rate),
    }
    add_version(model_directory, schema=dataset.schema, rows=dataset.sample_rows, **metadata)
    bundle = Bundle.open(model_directory)
    # Preprocessing for a warm start reads the parent's id counts.
    np.savez(bundle.path / WEIGHTS_FILE, **{ID_COUNTS_KEY: np.ones(bundle.manifest.table.rows)})
    return bundle
