import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from clickodds_training.data.synthetic import SyntheticDataGenerator
from clickodds_training.evaluation import metrics


def test_synthetic_labels_are_calibrated_and_nonlinear():
    generator = SyntheticDataGenerator(click_rate=0.1, value_count=600)
    (train, _), (test, true_probabilities) = (
        generator.generate_frame(20_000),
        generator.generate_frame(20_000, seed=1),
    )
    assert true_probabilities.mean() == pytest.approx(0.1, rel=0.05)
    assert metrics.compute_calibration_ratio(test["click"], true_probabilities) == pytest.approx(
        1, abs=0.06
    )
    columns = [
        name for name in train.columns[1:] if train[name].n_unique() < 400 and name != "payprice"
    ]
    encoder = OneHotEncoder(handle_unknown="ignore")
    linear = LogisticRegression(C=0.1, solver="liblinear")
    linear.fit(encoder.fit_transform(train[columns]), train["click"])
    scores = linear.decision_function(encoder.transform(test[columns]))
    assert (
        metrics.compute_auc(test["click"], true_probabilities)
        > metrics.compute_auc(test["click"], scores) + 0.08
    )


def test_synthetic_logs_are_seeded_and_support_downsampling():
    assert (
        SyntheticDataGenerator()
        .generate_frame(50)[0]
        .equals(SyntheticDataGenerator().generate_frame(50)[0])
    )
    frame, _ = SyntheticDataGenerator(click_rate=0.01).generate_frame(5000, negative_rate=0.1)
    assert len(frame) == 5000
    assert frame["click"].mean() == pytest.approx(0.01 / (0.01 + 0.099), rel=0.15)
