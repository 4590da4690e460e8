"""The estimate, decisions, importance and unusual rows, with a stub in place of the network."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from jaxft import FinetunedClassifier, FinetunedRegressor, InputError, UnusualInputWarning, load
from jaxft.data.splits import Folds
from jaxft.finetuning import cross_validation
from jaxft.finetuning.cross_validation import plan_folds
from jaxft.finetuning.decision import Decision, choose_threshold
from jaxft.finetuning.decision_config import DecisionConfig
from tests.tables import make_label_table, make_mortality_frame, make_price_data

X = make_mortality_frame()
Y = X.pop("died")
X_TEST = make_mortality_frame(1000, seed=1)
Y_TEST = X_TEST.pop("died")

pytestmark = pytest.mark.usefixtures("linear_network")


@pytest.fixture
def fit_classifier(tiny_checkpoint):
    def fit(x=X, y=Y, **options):
        return FinetunedClassifier(tiny_checkpoint, steps=0, **options).fit(x, y)

    return fit


def test_estimate_predicts_every_row_from_the_others(fit_classifier):
    classifier = fit_classifier()
    summary = classifier.summary()
    probabilities = np.full((400, 2), np.nan)
    for train_indices, test_indices, _ in classifier.run_.folds:
        assert sorted([*train_indices, *test_indices]) == list(range(400))
        fold_classifier = fit_classifier(X.iloc[train_indices], Y.iloc[train_indices])
        probabilities[test_indices] = fold_classifier.predict_proba(X.iloc[test_indices])
    estimate = classifier.verdict_["estimate"]
    assert estimate["kept"]["auc"] == pytest.approx(metrics.roc_auc_score(Y, probabilities[:, 1]))
    assert estimate["class_counts"] == Y.value_counts().to_dict()
    assert summary.startswith("AUC 0.8")
    assert "400 cross-validated rows" in summary.splitlines()[0]
    assert "Untuned" not in summary


def test_added_folds_keep_groups_whole_and_reuse_validation_predictions():
    rng = np.random.default_rng(0)
    table = make_label_table(np.arange(120) % 2, groups=np.arange(120) // 3)
    folds = Folds.from_table(table, 1, rng)
    predictions = rng.random((len(folds.validation), 2))
    planned = plan_folds(folds, predictions, seed=0, add_folds=True)
    np.testing.assert_array_equal(planned[0].predictions, predictions)
    assert [fold.predictions for fold in planned[1:]] == [None] * 3
    assert sorted(np.concatenate([fold.test_indices for fold in planned])) == list(range(120))
    for train_indices, test_indices, _ in planned:
        assert not set(table.groups[train_indices]) & set(table.groups[test_indices])


def test_no_fold_is_added_in_time_or_beyond_the_row_limit(monkeypatch):
    def count_rows(table):
        folds = Folds.from_table(table, 1, np.random.default_rng(0))
        return [len(fold.test_indices) for fold in plan_folds(folds, None, 0, add_folds=True)]

    table = make_label_table(np.arange(120) % 2)
    assert count_rows(replace(table, times=np.arange(120.0))) == [30]
    monkeypatch.setattr(cross_validation, "MAX_PREDICTED_ROWS", 50)
    assert count_rows(table) == [30, 30]
    monkeypatch.setattr(cross_validation, "MAX_PREDICTED_ROWS", 20)
    assert count_rows(table) == [20]


def test_baselines_and_decision_scores_match_scikit_learn(fit_classifier):
    classifier = fit_classifier(threshold=0.1)
    scores = classifier.evaluate(X_TEST, Y_TEST)
    predicted = classifier.predict(X_TEST)
    assert ((predicted == "yes") == (classifier.predict_proba(X_TEST)[:, 1] >= 0.1)).all()
    decision = scores["decision"]
    assert decision["confusion_matrix"] == metrics.confusion_matrix(Y_TEST, predicted).tolist()
    for name, expected in {
        "sensitivity": metrics.recall_score(Y_TEST, predicted, pos_label="yes"),
        "specificity": metrics.recall_score(Y_TEST, predicted, pos_label="no"),
        "precision": metrics.precision_score(Y_TEST, predicted, pos_label="yes"),
        "accuracy": classifier.score(X_TEST, Y_TEST),
    }.items():
        assert decision[name]["low"] < decision[name]["mean"] == expected < decision[name]["high"]

    def encode(x):
        numbers = X[["age", "lactate"]]
        z_scores = (x[list(numbers)] - numbers.mean()) / numbers.std(ddof=0)
        return pd.concat([z_scores, pd.get_dummies(x.ward)], axis=1)

    baselines = {
        "linear": LogisticRegression().fit(encode(X), Y).predict_proba(encode(X_TEST)),
        "constant": np.full(1000, (Y == "yes").mean()),
    }
    for name, probabilities in baselines.items():
        expected = metrics.log_loss(Y_TEST, probabilities)
        assert scores[name]["log_loss"] == pytest.approx(expected, rel=1e-3)


def test_chosen_threshold_raises_recall_and_is_saved(fit_classifier, tmp_path):
    default = fit_classifier()
    classifier = fit_classifier(positive_class="yes", min_recall=0.8)
    assert default.threshold_ is None
    np.testing.assert_array_equal(classifier.predict_proba(X_TEST), default.predict_proba(X_TEST))
    default_recall, recall = (
        metrics.recall_score(Y_TEST, each.predict(X_TEST), pos_label="yes")
        for each in (default, classifier)
    )
    assert default_recall < 0.5
    assert recall == pytest.approx(0.8, abs=0.12)
    classifier.save(tmp_path)
    loaded = load(tmp_path)
    assert (loaded.min_recall, loaded.threshold_) == (0.8, classifier.threshold_)
    np.testing.assert_array_equal(loaded.predict(X_TEST), classifier.predict(X_TEST))


def test_threshold_for_a_recall_reaches_it_on_average():
    rng = np.random.default_rng(0)
    config = DecisionConfig(min_recall=0.8)
    # Of uniform scores, the fraction 1 - t reaches the threshold t.
    thresholds = [choose_threshold(rng.random(9), np.ones(9, bool), config) for _ in range(2000)]
    assert 1 - np.mean(thresholds) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": "balanced"},
        {"false_negative_cost": 8},
        {"false_negative_cost": 2, "false_positive_cost": 3},
        {"false_positive_cost": 1000},
    ],
)
def test_chosen_threshold_is_as_good_as_an_exhaustive_search(options):
    rng = np.random.default_rng(0)
    scores = rng.beta(1, 4, 300).round(2)
    is_positive = rng.random(300) < scores

    def compute_cost(threshold):
        is_flagged = scores >= threshold
        if "threshold" in options:
            return -metrics.balanced_accuracy_score(is_positive, is_flagged)
        miss_cost = options.get("false_negative_cost", 1) * (is_positive & ~is_flagged).sum()
        return miss_cost + options.get("false_positive_cost", 1) * (~is_positive & is_flagged).sum()

    threshold = choose_threshold(scores, is_positive, DecisionConfig(**options))
    assert compute_cost(threshold) == min(map(compute_cost, [*np.unique(scores), 1]))


def test_below_the_threshold_the_most_probable_other_class_is_predicted():
    probabilities = np.array([[0.5, 0.2, 0.3], [0.7, 0.2, 0.1], [0.1, 0.6, 0.3]])
    assert Decision(0, 0.7).predict_classes(probabilities).tolist() == [2, 0, 1]


def test_threshold_without_positive_validation_rows_is_rejected(fit_classifier):
    y = pd.Series(np.where(np.arange(400) < 2, "yes", "no"))
    with pytest.raises(InputError, match="0 of the 100 validation rows are of class 'yes'"):
        fit_classifier(y=y, threshold="balanced")


def test_importance_separates_used_from_unused_columns(fit_classifier):
    classifier = fit_classifier(X.assign(note="x"))
    importance = classifier.compute_feature_importance(X_TEST, Y_TEST)
    assert list(importance) == ["importance", "low", "high"]
    assert list(importance.index[:2]) == ["age", "lactate"]
    assert (importance.low[:2] > 0).all()
    assert importance.low["ward"] < 0 < importance.high["ward"] < importance.low["lactate"]
    assert importance.loc["note"].tolist() == [0, 0, 0]

    def compute_loss(x):
        return metrics.log_loss(Y_TEST, classifier.predict_proba(x))

    permuted = X_TEST.assign(age=np.random.default_rng(0).permutation(X_TEST.age))
    increase = compute_loss(permuted) - compute_loss(X_TEST)
    assert importance.low["age"] < increase < importance.high["age"]
    with pytest.raises(InputError, match="also training rows"):
        classifier.compute_feature_importance(X, Y)


def test_regression_reports_the_coverage_of_its_quantiles(tiny_regressor):
    regressor = FinetunedRegressor(tiny_regressor, steps=0).fit(*make_price_data(400))
    x, y = make_price_data(200, seed=2)
    y += np.random.default_rng(0).normal(0, 10, 200)
    scores = regressor.evaluate(x, y, record=True)
    coverage = y.between(*regressor.predict_quantiles(x, [0.05, 0.95]).T).mean()
    assert scores["coverage"]["mean"] == coverage < 1
    assert f"intervals cover {coverage:.0%}" in regressor.summary()
    assert sorted(scores["curves"]["residuals"]["y"]) == pytest.approx(
        sorted(y - regressor.predict(x))
    )
    assert scores["linear"]["rmse"] < scores["constant"]["rmse"]


def test_predict_takes_records(fit_classifier):
    classifier = fit_classifier()
    frame = X_TEST[:3].assign(ward=["icu", None, "general"])
    expected = classifier.predict_proba(frame)
    records = frame.to_dict("records")
    del records[1]["ward"]
    np.testing.assert_array_equal(classifier.predict_proba(records), expected)
    np.testing.assert_array_equal(classifier.predict_proba(frame.to_dict("list")), expected)
    np.testing.assert_allclose(classifier.predict_proba(records[0]), expected[:1])
    with pytest.raises(InputError, match="No column is named 'ward'"):
        classifier.predict(records[1])


@pytest.mark.filterwarnings("error")
def test_only_unusual_rows_are_counted_in_a_warning(fit_classifier):
    classifier = fit_classifier()
    frame = X_TEST[:5].assign(age=[100, 19, np.nan, 50, 50], ward=["ICU", None, "", "icu", "icu"])
    classifier.predict(frame)
    frame.loc[:1, "age"] = [700, -np.inf]
    frame.loc[[1, 4], "ward"] = "maternity"
    message = "3 of 5 rows .*: 2 with a value far outside .*'age'; 2 with an unseen .*'ward'"
    with pytest.warns(UnusualInputWarning, match=message) as warnings:
        classifier.predict(frame)
    assert [warning.filename for warning in warnings] == [__file__]
