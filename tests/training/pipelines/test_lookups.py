"""`--lookup`, on a synthetic log whose clicks depend only on joined attributes."""

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from clickodds import InputError, Predictor
from clickodds.artifacts.bundle import Bundle
from clickodds.features.encoder import Encoder
from clickodds_cli.main import app
from clickodds_training import train
from clickodds_training.config.settings import Settings
from clickodds_training.evaluation.evaluator import EvaluationOptions, evaluate_model
from clickodds_training.pipelines.refresh import refresh_lookups
from clickodds_training.preprocessing.prepare import prepare_dataset
from tests.support.processes import Redis, Server
from tests.support.publishing import publish_model

RANDOM = np.random.default_rng(0)
USERS = pl.DataFrame(
    {
        "user_id": np.arange(3000),
        "segment": RANDOM.choice(["new", "casual", "loyal"], 3000),
        "income": RANDOM.lognormal(10, 1, 3000).round(2),
    }
)
ADS = pl.DataFrame(
    {
        "ad": [f"a{index}" for index in range(60)],
        "brand": [f"b{index % 6}" for index in range(60)],
        "tags": [f"t{index % 3}|s{index % 4}" for index in range(60)],
    }
)
BRANDS = pl.DataFrame({"brand": [f"b{index}" for index in range(6)], "tier": ["low", "high"] * 3})
TABLES = {"user_id": USERS, "ad": ADS, "brand": BRANDS}


def join_tables(rows, tables=TABLES):
    for key, table in tables.items():
        rows = rows.join(table, key, "left", maintain_order="left")
    return rows


def generate_log(row_count, user_ids):
    columns = {"user_id": user_ids, "ad": ADS["ad"], "slot": ["top", "side"]}
    rows = pl.DataFrame(
        {name: RANDOM.choice(values, row_count) for name, values in columns.items()}
    )
    logit = 3 * (pl.col("segment") == "loyal") + (pl.col("tier") == "high") - 2.5
    probabilities = join_tables(rows).select(1 / (1 + (-logit).exp())).to_series().to_numpy()
    return rows.with_columns(click=(RANDOM.random(row_count) < probabilities).astype(int))


LOG, NEW_USERS_LOG = generate_log(3000, np.arange(2000)), generate_log(500, np.arange(2000, 3000))
KEYS = NEW_USERS_LOG.drop("click")


def build_dataset(log=LOG, previous=None, **options):
    return prepare_dataset(log, Settings.load(**options), previous)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return train(
        LOG,
        tmp_path_factory.mktemp("lookups") / "ctr",
        lookup=TABLES,
        openrtb={"columns": {"user_id": "user.id", "slot": "imp.tagid"}},
        model="lr",
        effort=0,
        refit=False,
        quiet=True,
        report=False,
    )


@pytest.fixture(scope="module")
def predictor(result):
    return Predictor.load(result)


def test_keys_score_like_joined_rows(predictor):
    encoder, plain_encoder = predictor.scorer.encoder, Encoder(predictor.manifest.inputs)
    expected = plain_encoder.keys(plain_encoder.read_table(join_tables(KEYS)))
    np.testing.assert_array_equal(encoder.keys(encoder.read_table(KEYS)), expected)
    assert evaluate_model(predictor, NEW_USERS_LOG)["auc"] > 0.75


def test_request_values_override_the_table(predictor):
    loyal_user = USERS.filter(segment="loyal").row(-1, named=True)
    rows = [
        {"user_id": loyal_user["user_id"]},
        {"user_id": loyal_user["user_id"], "segment": None},
        loyal_user | {"user_id": "unknown"},
        {"user_id": loyal_user["user_id"], "segment": "new"},
    ]
    stored, with_null, with_unknown_key, overridden = predictor.predict(rows)
    assert with_null == pytest.approx(stored) and with_unknown_key == pytest.approx(stored)
    assert overridden < stored / 2


def test_explanation_credits_attributes_without_revealing_them(predictor):
    explanation = predictor.explain({"user_id": USERS.filter(segment="loyal")["user_id"][-1]})
    largest = max(explanation.contributions, key=lambda each: each.contribution)
    assert (largest.field, largest.value) == ("segment", "(from the lookup table)")


@pytest.mark.parametrize("column", ["segment", "tier"])
def test_evaluate_groups_by_an_attribute(predictor, column):
    options, joined = EvaluationOptions(by=column), join_tables(NEW_USERS_LOG)
    overrides = pl.when(pl.int_range(pl.len()) < 20).then(pl.lit("other"))
    for log, expected in (
        (NEW_USERS_LOG, joined[column]),
        (
            NEW_USERS_LOG.with_columns(overrides.alias(column)),
            ["other"] * 20 + list(joined[20:, column]),
        ),
    ):
        groups = evaluate_model(predictor, log, options)["groups"]
        row_counts = {name: metrics["rows"] for name, metrics in groups.items()}
        assert row_counts == dict(pl.Series(expected).value_counts().rows())


def test_replica_with_only_redis_joins_on_every_route(result, predictor):
    rows = [{"user_id": 2500, "slot": "top", "ad": ad} for ad in ADS["ad"]]
    expected, candidates = predictor.predict(rows), [{"ad": row["ad"]} for row in rows]
    assert np.ptp(expected) > 0.01
    with Redis() as redis:
        publish_model(result.path, redis.url, name="ctr")
        with Server("--redis", redis.url, "--name", "ctr") as server:

            def post(route, **body):
                return server.post(f"/v1/{route}", json=body).raise_for_status().json()

            assert post("predict", fields=rows[0])["probability"] == pytest.approx(
                expected[0], abs=1e-5
            )
            ranking = post("rank", context={"user_id": 2500, "slot": "top"}, candidates=candidates)
            impressions = [{"id": "1", "tagid": "top", "banner": {}}]
            bid = post(
                "openrtb", id="r", imp=impressions, user={"id": "2500"}, candidates=candidates
            )
    for response in (ranking, bid["imp"][0]):
        np.testing.assert_allclose(response["probabilities"], expected, atol=1e-5)


def test_refresh_replaces_one_table_and_keeps_the_weights(result, predictor, tmp_path):
    users = USERS.with_columns(pl.col("segment").shuffle(1))
    users.write_csv(path := tmp_path / "users.csv")
    arguments = ["refresh", result.path, "--lookup", f"user_id={path}", "--out", tmp_path / "new"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    actual = Predictor.load(tmp_path / "new").predict(KEYS)
    np.testing.assert_array_equal(actual, predictor.predict(join_tables(KEYS, {"user_id": users})))
    assert not np.allclose(actual, predictor.predict(KEYS))


def test_refresh_rejects_unsuitable_tables(result, tmp_path):
    renamed_keys = {"user_id": USERS.with_columns(user_id=pl.format("u{}", "user_id"))}
    for lookup, message in (
        (renamed_keys, "has 0 of the current table's 3,000 keys"),
        ({"user_id": USERS.drop("income")}, "has no column 'income'"),
        ({"slot": USERS}, "no table for 'slot'"),
    ):
        with pytest.raises(InputError, match=message):
            refresh_lookups(result, lookup, tmp_path)
    assert refresh_lookups(result, renamed_keys, tmp_path, allow_new_keys=True).path.exists()


def test_warm_start_keeps_tables_unless_replaced(result):
    previous = Bundle.open(result)
    dataset = build_dataset(previous=previous, lookup={"user_id": USERS.head(1500)})
    assert dataset.schema.fields == previous.manifest.inputs.fields
    assert [len(table.hashes) for table in dataset.lookup_tables] == [1500, 60, 6]
    with pytest.raises(InputError, match="cannot add --lookup slot"):
        build_dataset(previous=previous, lookup={"slot": USERS})


def test_column_options_apply_to_attributes(tmp_path):
    pl.concat([USERS, USERS.head(5)]).write_csv(path := tmp_path / "users.csv")
    (config := tmp_path / "train.toml").write_text(f"[lookup]\nuser_id = '{path}'")
    schema = build_dataset(config=config, ignore="income", text="segment").schema
    assert schema.attribute_columns == ("segment",)
    assert schema.fields[-1].kind == "text"


def test_log_may_contain_an_attribute_that_agrees_with_the_table():
    log = join_tables(LOG, {"user_id": USERS})
    with_copy, without_copy = (
        build_dataset(each, lookup={"user_id": USERS}) for each in (log, LOG)
    )
    assert with_copy.schema.fields == without_copy.schema.fields
    np.testing.assert_array_equal(with_copy.train.ids, without_copy.train.ids)


def test_lookup_on_the_item_id_is_the_item_catalog():
    log = LOG.with_columns(timestamp=1_700_000_000 + pl.int_range(pl.len()))
    schema = build_dataset(log, user="user_id", item="ad", lookup=TABLES).schema
    assert schema.item_schema.columns == ("ad", "brand", "tags")
    assert [lookup.key for lookup in schema.lookups] == ["user_id", "brand"]


@pytest.mark.parametrize(
    ("lookup", "message"),
    [
        (
            {"ad": pl.concat([ADS, ADS.head(1).with_columns(brand=pl.lit("x"))])},
            "'a0' is listed twice",
        ),
        ({"user_id": USERS.head(9)}, r"matches \d+ of the log's 3,000 rows"),
        ({"user_id": USERS.rename({"segment": "slot"})}, "'slot' is also in the log"),
        ({"user_id": USERS.rename({"income": "slot"})}, "'slot' is also in the log"),
        ({"user_id": USERS.rename({"segment": "click"})}, "same name as the label"),
        ({"user_id": USERS, "ad": ADS.rename({"brand": "segment"})}, "joined on 'user_id'"),
        ({"user_id": ADS}, "has no column 'user_id'"),
        ({"brand": BRANDS}, "has no column 'brand'"),
        ({"ad": ADS.select("ad")}, "no attribute columns"),
        (["users.csv"], "COLUMN=FILE"),
        (["ad=a.csv", "ad=b.csv"], "'ad' twice"),
    ],
)
def test_invalid_lookup_is_rejected(lookup, message):
    with pytest.raises(InputError, match=message):
        build_dataset(lookup=lookup)


def test_mostly_single_numeric_tags_are_a_list():
    tags = [*map(str, range(1, 53)), "20,43", "3,62", "5,67", "12,54", "8,67"]
    ads = ADS.select("ad", tags=pl.Series([*tags, "12,54,60", "3,62,42", "62,5,42"]))
    assert build_dataset(lookup={"ad": ads}).schema.fields[-1].kind == "list"
