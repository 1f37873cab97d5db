"""Types and normalization come from the whole log, and values outrank names."""

import json
import unicodedata
from functools import partial

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from clickodds.errors import InputError
from clickodds.features.encoder import Encoder
from clickodds.inputs.python_reader import read_rows
from clickodds_training.io import log_reader
from clickodds_training.io.log_reader import get_column_roles, open_log
from clickodds_training.preprocessing import reading_pass
from clickodds_training.preprocessing.planning import schema_inference
from clickodds_training.preprocessing.profiling.sketch import MAX_SAMPLED_VALUES, ColumnSketch
from tests.support import logs
from tests.support.logs import assert_same_rows

build_dataset = partial(logs.build_dataset, statistics=False)

# Tests must not draw from RANDOM while they run, or their data would depend on their order.
RANDOM, ROW_COUNT, HEAD_ROW_COUNT = np.random.default_rng(0), 1200, 200
TAGS = [(10 + RANDOM.permutation(40)[: RANDOM.integers(1, 4)]).tolist() for _ in range(ROW_COUNT)]
TOPICS = ["arts", "news", "São Paulo", "men's", "tech", "food", "cars"]
TOPIC_LISTS = [[TOPICS[tag % 7] for tag in tags] for tags in TAGS]
FRACTIONS = RANDOM.uniform(0, 120, ROW_COUNT).round(2)
VECTORS = RANDOM.normal(size=(ROW_COUNT, 3)).round(4)


@pytest.fixture(autouse=True)
def _short_head(monkeypatch):
    monkeypatch.setattr(schema_inference, "INFERENCE_ROW_COUNT", HEAD_ROW_COUNT)
    monkeypatch.setattr(log_reader, "ROW_CHUNK_SIZE", HEAD_ROW_COUNT)


def create_log(**columns):
    labels = np.random.default_rng(1).random(ROW_COUNT) < 0.3
    return pl.DataFrame({"click": labels, "slot": "top", **columns})


def cycle_values(*values):
    return [values[index % len(values)] for index in range(ROW_COUNT)]


def join_tags(separator, max_length=3):
    return [separator.join(map(str, tags[:max_length])) for tags in TAGS]


def infer_field(name, values, **settings):
    schema = build_dataset(create_log(**{name: values}), **settings).schema
    return schema.fields[schema.get_field_index(name)]


def count_ids(dataset, name, values):
    """Return the number of distinct ids that requests get, all of which must be in vocabulary."""
    encoder = Encoder(dataset.schema)
    (batch,) = read_rows(encoder, [{name: value} for value in values])
    ids = encoder.lookup_ids(encoder.hash_batch(batch), dataset.vocabulary)
    slot = dataset.schema.get_slots(name)[0]
    assert encoder.oov_ids[slot] not in ids[:, slot]
    return len(set(ids[:, slot]))


LATE_REPEATING_IDS = [f"u{index % 300}" for index in range(ROW_COUNT)]
COLUMNS = {
    "user_id": (LATE_REPEATING_IDS, "category"),
    "visitor": ([index % 300 for index in range(ROW_COUNT)], "category"),
    "minutes_on_site": (FRACTIONS, "number"),
    "seconds_on_site": (FRACTIONS.astype(int), "number"),
    "ctr_user": (FRACTIONS, "number"),
    "diagnosis_code": (cycle_values(*FRACTIONS[:50]), "category"),
    "revision": (cycle_values("4.1", "4.10", "4.2", "4.20"), "category"),
    "floor": (cycle_values("0.5", "0.50", "1.25"), "number"),
    "height": (["?" if value < 30 else str(value) for value in FRACTIONS], "number"),
    "weight": ([f"{value:g}".replace(".", ",") for value in FRACTIONS], "number"),
    "charm": (cycle_values("4,99", "9,49", "19,95", "20"), "number"),
    "stars": (
        cycle_values(*(f"{tenths / 10}".replace(".", ",") for tenths in range(99))),
        "number",
    ),
    "pairs": (join_tags(",", 2), "list"),
    "words": ([" ".join(f"w{tag}x" for tag in tags) for tags in TAGS], "list"),
    "sequence": (
        [f"{3 * row}^{3 * row + 1}" + "^7" * (row % 2) for row in range(ROW_COUNT)],
        "list",
    ),
    "rare_lists": (
        [f"{row % 40}" + f"|{row % 7}" * (row % 51 == 0) for row in range(ROW_COUNT)],
        "list",
    ),
    "rare_pairs": (
        [
            f"{row % 9 + 1},{10 + row % 43}" if row % 31 == 0 else str(row % 60)
            for row in range(ROW_COUNT)
        ],
        "list",
    ),
    "growing": (["a|b"] * 900 + join_tags("|")[900:], "list"),
    "city": (cycle_values("New York", "San Jose", "York", "Paris, TX", "(not set)"), "category"),
    "ratio": (cycle_values(*(f"{a}:{b}" for a in range(4) for b in range(4))), "category"),
    "interval": (cycle_values("[0,10]", "(10,50]", "(50,Inf]"), "category"),
    "quantile": (cycle_values("[0.5, 1.5)", "[1.5, 2.5)", "[2.5, 9.0)"), "category"),
    "bracket": (cycle_values("< $10,000", "$10,000-$19,999", "$20,000 to $49,999"), "category"),
    "duration_ms": (cycle_values(*(1000 * FRACTIONS[:90]).astype(int)), "number"),
    "payload": (cycle_values('{"a": 1, "b": 2}', '{"a": 2, "b": 2}'), "category"),
    "embedding": (VECTORS.tolist(), "vector"),
    "request": ([f"r{index}" for index in range(ROW_COUNT)], None),
    "line": (np.arange(ROW_COUNT) * 5, None),
}


@pytest.fixture(scope="module")
def wide_log():
    return create_log(**{name: values for name, (values, _) in COLUMNS.items()})


def test_types_follow_the_values_of_the_whole_log(wide_log):
    fields = {field.name: field for field in build_dataset(wide_log).schema.fields}
    kinds = {name: fields[name].kind if name in fields else None for name in COLUMNS}
    assert kinds == {name: kind for name, (_, kind) in COLUMNS.items()}
    assert (fields["growing"].slots, fields["embedding"].dimension) == (3, 3)


@pytest.mark.parametrize("order", ["shuffled", "reversed", "height", "pairs", "user_id", "click"])
def test_row_order_changes_no_inferred_type(wide_log, order):
    def describe_fields(log):
        schema = build_dataset(log).schema
        return [field.model_dump(exclude={"edges"}) for field in schema.fields], schema.left_out

    orders = {"shuffled": wide_log.sample(fraction=1, shuffle=True, seed=0)}
    orders["reversed"] = wide_log.reverse()
    reordered = orders[order] if order in orders else wide_log.sort(order)
    assert describe_fields(reordered) == describe_fields(wide_log)


def test_sketch_is_bounded_and_independent_of_row_order():
    random = np.random.default_rng(0)
    values = np.array(["NA", "", *(f"value {index}" for index in random.zipf(1.1, 60_000))])
    profiles = []
    for chunk_count in (1, 7):
        sketch = ColumnSketch()
        chunks = np.array_split(random.permutation(values), chunk_count)
        sketch.add_values(pa.chunked_array(chunks))
        profiles.append(sketch.get_profile())
    first, second = (dict(zip(each.values, each.counts, strict=True)) for each in profiles)
    true_counts = dict(zip(*np.unique(values, return_counts=True), strict=True))
    assert list(first.items()) == list(second.items())
    assert first.items() <= true_counts.items()
    assert len(first) <= MAX_SAMPLED_VALUES
    assert profiles[0].cardinality == pytest.approx(len(true_counts), rel=0.06)
    assert (profiles[0].row_count, profiles[0].null_tokens) == (60_000, {"NA", ""})


@pytest.mark.parametrize(("values", "pass_count"), [(FRACTIONS, 1), (LATE_REPEATING_IDS, 2)])
def test_log_is_read_again_only_if_its_first_rows_mislead(monkeypatch, values, pass_count):
    calls, spill_log = [], reading_pass.spill_log
    monkeypatch.setattr(
        reading_pass, "spill_log", lambda *args: calls.append(1) or spill_log(*args)
    )
    build_dataset(create_log(x=values))
    assert len(calls) == pass_count


LIST_FORMATS = {
    "json": json.dumps,
    "python": repr,
    "numpy": lambda items: str(np.array(items)),
    "numpy scalars": lambda items: repr(list(np.array(items))),
    "postgres": lambda items: "{" + json.dumps(items, ensure_ascii=False)[1:-1] + "}",
    "spark": lambda items: f"[{', '.join(map(str, items))}]",
    "caret": lambda items: "^".join(map(str, items)),
    "comma and space": lambda items: ", ".join(map(str, items)),
}


@pytest.mark.parametrize("lists", [TAGS, TOPIC_LISTS], ids=["integers", "strings"])
@pytest.mark.parametrize("list_format", LIST_FORMATS)
def test_list_as_text_trains_the_rows_of_the_typed_list(lists, list_format):
    as_text = build_dataset(create_log(x=list(map(LIST_FORMATS[list_format], lists))))
    assert_same_rows(as_text, build_dataset(create_log(x=lists)))


@pytest.mark.parametrize("separator", ["^", " ", "#", "/"])
@pytest.mark.parametrize("settings", [{}, {"list": "x"}])
def test_other_separators_split_a_list(separator, settings):
    dataset = build_dataset(create_log(x=join_tags(separator)), **settings)
    assert_same_rows(dataset, build_dataset(create_log(x=TAGS)))


def test_declared_list_with_one_unique_item_per_row_is_rejected():
    with pytest.raises(InputError, match=r"column 'x': .* is one item.*--list.*--text"):
        infer_field("x", [f"{row}*{row + 1}" for row in range(ROW_COUNT)], list="x")


def test_numbers_that_could_be_lists_are_rejected_until_an_option_decides():
    values = cycle_values(*(f"{100 + tag},{tag}" for tag in range(11, 40)), *map(str, range(30)))
    with pytest.raises(InputError, match=r"column 'x': .*--list, or --decimal comma"):
        infer_field("x", values)
    assert infer_field("x", values, list="x").slots == 2
    assert infer_field("x", values, decimal="comma").kind == "number"


@pytest.mark.parametrize(
    ("name", "logged", "requested", "id_count"),
    [
        ("app_version", ["4.1", "4.10", "7", "7.0"], [4.1, "4.1", "4.10", 7, "7.0"], 3),
        ("x", ["4.1", "4.10", "4.1.2"], ["4.1", "4.10"], 2),
        ("x", ["7", "7.0", "08"], ["7", "7.0", "07", 8], 2),
        ("x", ["7", "007"], [7, "007"], 2),
        ("x", ["NA", "", "Europe"], ["NA", "", None, "NULL"], 2),
        ("x", ["None", "", "some"], ["None", None], 2),
        ("x", ["NA", "red", "blue"], ["NA", None], 1),
        ("x", ["NA", "", "3", "5"], ["NA", None], 1),
        ("x", ["Zürich", "Bern\xa0"], ["Zürich", "Zu\u0308rich", "Bern", "Bern\xa0"], 2),
    ],
)
def test_spellings_stay_apart_only_where_the_log_uses_both(name, logged, requested, id_count):
    # Sorted, so that the first rows have only one spelling.
    dataset = build_dataset(create_log(**{name: sorted(cycle_values(*logged))}))
    assert count_ids(dataset, name, requested) == id_count


def test_region_na_is_a_value_unless_the_log_writes_null_as_na():
    log = create_log(region=cycle_values("NA", "EU", "APAC"))
    assert build_dataset(log).field_statistics["region"].missing == 0
    from_r = log.with_columns(age=pl.Series(cycle_values("NA", "31", "47", "52")))
    assert build_dataset(from_r).field_statistics["region"].missing > 0.2


@pytest.mark.parametrize(
    "format_vector",
    [list, json.dumps, lambda vector: str(np.array(vector)), lambda v: ",".join(map(str, v))],
)
def test_float_vector_is_read_as_numbers(format_vector):
    values = [format_vector(vector) for vector in VECTORS.tolist()]
    for settings in ({}, {"numeric": "x"}):
        dataset = build_dataset(create_log(x=values), **settings)
        assert [(field.kind, field.dimension) for field in dataset.schema.fields][1] == (
            "vector",
            3,
        )
    encoder = Encoder(dataset.schema)
    dense = encoder.hash_batch(encoder.read_table(pa.table({"x": values})))[:, -3:].view(float)
    np.testing.assert_allclose(dense, VECTORS, rtol=1e-6)


def test_integer_lists_are_vectors_only_with_an_option_or_if_multi_hot():
    triples = (VECTORS * 3).astype(int).tolist()
    assert infer_field("x", triples).kind == "list"
    assert infer_field("x", triples, numeric="x").dimension == 3
    assert infer_field("x", np.eye(5)[np.arange(ROW_COUNT) % 5].tolist()).dimension == 5
    with pytest.raises(InputError, match="row 701, column 'x': expected a vector of 3 numbers"):
        infer_field("x", [*VECTORS[:700].tolist(), [0.5], *VECTORS[701:].tolist()])


@pytest.mark.parametrize("seed", range(3))
def test_value_gets_the_same_id_from_every_format_and_from_requests(tmp_path, seed):
    random = np.random.default_rng(seed)
    pool = ["NA", "", "4.1", "4.10", "007", "7", "é", "e\u0301", "a\xa0", "N/A", "x y", 'q"', "1e5"]
    log = create_log(x=random.choice(random.permutation(pool)[:9], ROW_COUNT), tags=TOPIC_LISTS)
    dataset = build_dataset(log)
    encoder, roles = Encoder(dataset.schema), get_column_roles(dataset.schema)

    def encode_batches(batches):
        hashes = np.concatenate([encoder.hash_batch(batch) for batch in batches])
        return encoder.lookup_ids(hashes, dataset.vocabulary)

    expected = encode_batches(read_rows(encoder, log.to_dicts()))
    assert not (expected == encoder.oov_ids).any()
    printed = pl.Series([unicodedata.normalize("NFD", repr(items)) for items in TOPIC_LISTS])
    log.with_columns(tags=printed).write_csv(tmp_path / "log.csv")
    log.write_parquet(tmp_path / "log.parquet")
    log.write_ndjson(tmp_path / "log.jsonl")
    for data in (*tmp_path.iterdir(), log.to_pandas()):
        batches = open_log(data).read_batches(roles)
        actual = encode_batches(encoder.read_table(batch.table) for batch in batches)
        np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(encode_batches(read_rows(encoder, log)), expected)


@pytest.mark.parametrize("is_flat", [True, False])
def test_region_na_is_a_value_in_a_bid_request(tmp_path, is_flat):
    regions = cycle_values("NA", "EU", None)
    requests = [
        {"id": "r", "imp": [{"id": "1"}], "device": {"geo": {"region": region}}}
        for region in regions
    ]
    log = create_log(region=regions)
    if is_flat:
        dataset = build_dataset(log, openrtb={"columns": {"region": "device.geo.region"}})
    else:
        lines = [row | {"click": click} for row, click in zip(requests, log["click"], strict=True)]
        dataset = build_dataset(logs.write_file(tmp_path / "log", logs.format_json_lines(lines)))
    encoder, slot = Encoder(dataset.schema), dataset.schema.get_slots("region")[0]
    bodies = [msgspec.Raw(json.dumps(request).encode()) for request in requests[:3]]
    hashes = encoder.hash_batch(encoder.openrtb_reader.read(bodies).raw_batch)
    (batch,) = read_rows(encoder, [{"region": region} for region in regions[:3]])
    assert hashes[:, slot].tolist() == encoder.hash_batch(batch)[:, slot].tolist()
    assert count_ids(dataset, "region", regions[:3]) == 3


def test_words_are_the_same_as_a_string_or_an_array():
    values = [" ".join(["arts", "news", f"w{tags[0]}", *"abc"[: len(tags)]]) for tags in TAGS]
    values = [f"{value} {TOPICS[index % 7]}" for index, value in enumerate(values)]
    dataset = build_dataset(create_log(x=values))
    encoder = Encoder(dataset.schema)
    assert dataset.schema.fields[1].kind == "text"
    (batch,) = read_rows(encoder, [{"x": values[0]}, {"x": values[0].split()}])
    np.testing.assert_array_equal(*encoder.hash_batch(batch))
