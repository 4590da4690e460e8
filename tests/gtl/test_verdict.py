"""Validation, the fallback and the verdict."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from jaxft import InputError
from jaxft.config import Recipe
from jaxft.gtl import GTLClassifier
from jaxft.gtl.labeled_rows import LabeledRows
from jaxft.gtl.language_model import load_language_model
from jaxft.gtl.validation import NEW_TABLES, OWN_TABLES, ValidationSet, Validator
from tests.language_models import make_fruit_table

X, Y = make_fruit_table(48)
X_TEST, Y_TEST = make_fruit_table(60, seed=1)
RECIPE = Recipe(learning_rate=1, steps=1, episodes_per_step=1, patience=0, allow_for_noise=False)
ANSWERS = np.array([0, 0, 1, 1])


@pytest.fixture(scope="module")
def head_classifier(tiny_llama):
    return GTLClassifier(tiny_llama, steps=20).fit(X, Y)


@pytest.fixture(scope="module")
def validation_rows(head_classifier):
    return LabeledRows(head_classifier.task_, X[:4], ANSWERS)


def make_probabilities(*positives):
    return np.column_stack([1 - np.array(positives), positives])


def test_default_objective_trains_a_head_and_no_weights(head_classifier, tiny_llama):
    verdict = head_classifier.verdict_
    assert head_classifier.model_.compute_hash() == load_language_model(tiny_llama).compute_hash()
    assert roc_auc_score(Y_TEST, head_classifier.predict_proba(X_TEST)[:, 1]) > 0.95
    assert verdict["kept"] == "tuned"
    # All but the untuned predictor's eight demonstrations.
    assert verdict["validation"]["rows"] == verdict["estimate"]["rows"] == 40
    assert verdict["estimate"]["linear"]["auc"] == pytest.approx(1)
    assert "Whether tuning helped is not settled" in head_classifier.summary()


def test_saved_head_keeps_predictions_and_verdict(head_classifier, tmp_path):
    head_classifier.save(tmp_path / "run")
    loaded = GTLClassifier.load(tmp_path / "run")
    expected = head_classifier.predict_proba(X_TEST)
    np.testing.assert_array_equal(loaded.predict_proba(X_TEST), expected)
    np.testing.assert_allclose(loaded.predict_proba(X_TEST[:1]), expected[:1], atol=1e-5)
    assert loaded.summary() == head_classifier.summary()
    with pytest.raises(InputError, match="neither its training rows"):
        loaded.evaluate(X_TEST, Y_TEST)


def test_cross_validation_finds_no_signal_in_random_labels(tiny_llama):
    x, _ = make_fruit_table(136)
    y = np.random.default_rng(0).permutation(np.arange(136) % 2)
    verdict = GTLClassifier(tiny_llama, steps=20).fit(x, y).verdict_
    # Three standard errors of the AUC of 128 rows.
    assert verdict["validation"]["tuned"]["auc"] == pytest.approx(0.5, abs=0.16)


def test_evaluate_compares_with_the_untuned_predictor(head_classifier):
    scores = head_classifier.evaluate(X_TEST, Y_TEST)
    expected = log_loss(Y_TEST, head_classifier.predict_proba(X_TEST))
    assert scores["kept"]["log_loss"] == pytest.approx(expected)
    assert scores["change"]["log_loss"]["high"] < 0
    assert "test" not in head_classifier.verdict_
    with pytest.raises(InputError, match="48 of the 48 test rows are also training rows"):
        head_classifier.evaluate(X, Y)


def test_fallback_restores_the_untuned_weights_and_demonstrations(tiny_llama):
    options = {"steps": 4, "learning_rate": 30.0}
    untuned_hash = load_language_model(tiny_llama).compute_hash()

    classifier = GTLClassifier(tiny_llama, **options).fit(X, Y)
    forced = GTLClassifier(tiny_llama, fallback=False, **options).fit(X, Y)

    assert "Kept the untuned predictor" in classifier.summary()
    assert classifier.model_.compute_hash() == untuned_hash
    assert classifier.prompts(X_TEST)[0].count("Features:") == 9
    assert forced.model_.compute_hash() != untuned_hash
    forced.evaluate(X_TEST, Y_TEST, record=True)
    assert "Tuning harmed" in forced.summary()


def test_fit_keeps_the_best_step_and_not_the_last(tiny_llama, monkeypatch):
    snapshots = []
    validate = Validator.validate

    def favor_second_step(self, tuned, params):
        snapshots.append(params)
        return validate(self, tuned, params)._replace(score=float(len(snapshots) == 2))

    monkeypatch.setattr(Validator, "validate", favor_second_step)
    classifier = GTLClassifier(tiny_llama, steps=4, fallback=False).fit(X, Y)

    assert classifier.verdict_["best_step"] == 2
    np.testing.assert_array_equal(classifier.task_.head.kernel, snapshots[1]["kernel"])
    assert not np.allclose(snapshots[1]["kernel"], snapshots[-1]["kernel"])


@pytest.mark.parametrize(
    ("own", "new", "reason"),
    [
        ((0.2, 0.3, 0.7, 0.8), (0.2, 0.3, 0.7, 0.8), "lower validation loss"),
        ((0.4, 0.51, 0.5, 0.6), (0.2, 0.3, 0.7, 0.8), "lowered the AUC on the validation rows"),
        ((0.2, 0.3, 0.7, 0.8), (0.4, 0.51, 0.5, 0.6), "lowered the AUC on the tables not"),
        ((0.2, 0.3, 0.7, 0.8), (0.98, 0.98, 0.99, 0.99), "raised the log-loss on the tables not"),
        ((0.98, 0.98, 0.99, 0.99), (0.2, 0.3, 0.7, 0.8), "no gain from tuning"),
    ],
)
def test_selection_rejects_any_regression(own, new, reason, validation_rows):
    rows = ValidationSet([validation_rows], [validation_rows.task])
    # Poorly calibrated, with a perfect ranking.
    untuned = make_probabilities(0.9, 0.91, 0.92, 0.93)
    keys = OWN_TABLES, NEW_TABLES
    validator = Validator(dict.fromkeys(keys, rows), dict.fromkeys(keys, untuned), RECIPE)
    tuned = {OWN_TABLES: make_probabilities(*own), NEW_TABLES: make_probabilities(*new)}

    selection = validator.select(tuned)

    assert reason in selection.reason
    assert selection.tuned_share == (reason == "lower validation loss")
    assert (validator.validate(tuned, {}).score > 0) == selection.tuned_share
    assert replace(validator, recipe=replace(RECIPE, fallback=False)).select(tuned).tuned_share == 1


def test_auc_of_several_tables_ranks_within_each(validation_rows):
    rows = ValidationSet([validation_rows] * 2, [validation_rows.task] * 2)
    tuned = make_probabilities(0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9)
    scores = rows.compare(tuned[:, ::-1], tuned, 1.0)
    assert [scores["untuned"]["auc"], scores["kept"]["auc"]] == pytest.approx([0, 1])
    assert scores["change"]["auc"]["mean"] == pytest.approx(1)


@pytest.mark.parametrize("objective", ["head", "answer", "paper"])
def test_fit_without_validation_rows_says_so(objective, tiny_llama):
    classifier = GTLClassifier(tiny_llama, steps=2, objective=objective)
    assert "no rows validated them" in classifier.fit(X[:2], ["no", "yes"]).summary()


@pytest.mark.parametrize("demonstrations", [0, 2])
def test_verdict_covers_a_class_without_rows(demonstrations, head_classifier, tiny_llama):
    metadata = head_classifier.meta_
    metadata["task_instruction"]["labels"] = ["yes", "maybe", "no"]
    classifier = GTLClassifier(tiny_llama, metadata, 20, demonstrations).fit(X, Y)
    scores = classifier.evaluate(X_TEST, Y_TEST)
    assert scores["unscored_classes"] == ["maybe"]
    assert scores["linear"]["accuracy"] == 1
    assert scores["kept"]["accuracy"] == (pd.Series(classifier.predict(X_TEST)) == Y_TEST).mean()


def test_head_rejects_a_learning_rate(tiny_llama):
    with pytest.raises(InputError, match="takes no learning_rate"):
        GTLClassifier(tiny_llama, steps=1, objective="head", learning_rate=0.1).fit(X, Y)
