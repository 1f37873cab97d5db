"""The HTML report: its data, and its rendering in a real browser."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from clickodds import Predictor
from clickodds_training import train
from clickodds_training.reporting import html_report
from clickodds_training.reporting.model_summary import ModelSummary
from tests.support.browser import launch_chromium
from tests.support.training_data import (
    SMALL_MODEL_OPTIONS,
    generate_interaction_log,
    train_small_model,
)

LOG, _ = generate_interaction_log()
CLICKED, ROW = pl.col("click") == 1, pl.int_range(pl.len())
MARKUP_NAME, MARKUP_VALUE = "<b>$\\frac{$ {{ 7 }} 広告", "<img src=x> [/bold]"


def test_summary_curves_and_importance_match_ground_truth():
    trained = train_small_model(LOG, model="fm", epochs=15)
    test_log, probabilities = generate_interaction_log(40_000, seed=1)
    labels, weights = test_log["click"].to_numpy(), np.ones(len(test_log))
    summary = ModelSummary.from_trained_model("fm", trained, (labels, probabilities / 2, weights))
    assert np.trapezoid(*summary.roc[::-1]) == pytest.approx(roc_auc_score(labels, probabilities))
    predicted, observed, error = summary.reliability
    assert (np.abs(observed - 2 * predicted) < 3 * error).all()
    importance = summary.importance
    assert (
        min(importance["site"], importance["ad"])
        > importance["device"]
        > 2 * abs(importance["tags"])
    )


def test_report_renders_offline_and_escapes_user_text(tmp_path, capsys):
    leaking_column = (
        pl.when(CLICKED & (ROW % 2 == 0)).then(pl.lit(MARKUP_VALUE)).otherwise(pl.lit("no"))
    )
    options = SMALL_MODEL_OPTIONS | {"report": True, "quiet": False, "categorical": [MARKUP_NAME]}
    result = train(
        LOG.with_columns(leaking_column.alias(MARKUP_NAME)), tmp_path, model="fm", **options
    )
    assert result.report == tmp_path / f"{result.version}.html"
    assert f"may leak the label: {MARKUP_NAME!r} is {MARKUP_VALUE!r} on" in capsys.readouterr().err
    with launch_chromium() as browser:
        page, requested_urls = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(result.report.as_uri())
        assert [url for url in requested_urls if not url.startswith("data:")] == [
            result.report.as_uri()
        ]
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert MARKUP_VALUE in page.inner_text("#leakage")
        assert page.locator("#importance tbody th").first.inner_text() == MARKUP_NAME
        model_row, baseline = page.locator("#metrics tbody tr").all_inner_texts()
        assert f"{result.metrics['auc']:.4f}" in model_row
        assert "baseline" in baseline


def test_report_failure_keeps_saved_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(html_report, "render_charts", lambda _: 1 / 0)
    result = train(LOG, tmp_path, model="lr", **SMALL_MODEL_OPTIONS | {"report": True})
    assert "writing its report failed: ZeroDivisionError" in capsys.readouterr().err
    assert result.report is None
    assert [path.name for path in tmp_path.iterdir()] == [Predictor.load(tmp_path).version]
