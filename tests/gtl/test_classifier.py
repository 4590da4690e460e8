import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score

from jaxft import InputError
from jaxft.gtl import GTLClassifier
from jaxft.training.step import FusedTrainStep
from tests.language_models import make_fruit_table

X, Y = make_fruit_table()
X_TEST, Y_TEST = make_fruit_table(60, seed=1)
TRAINING_OPTIONS = {"steps": 60, "learning_rate": 3e-3}


@pytest.fixture(scope="module")
def trained_classifier(tiny_llama):
    return GTLClassifier(tiny_llama, **TRAINING_OPTIONS).fit(X, Y)


def test_fit_learns_rule(trained_classifier):
    assert roc_auc_score(Y_TEST, trained_classifier.predict_proba(X_TEST)[:, 1]) > 0.95


def test_paper_objective_learns_rule(tiny_llama):
    classifier = GTLClassifier(tiny_llama, objective="paper", **TRAINING_OPTIONS).fit(X, Y)
    assert roc_auc_score(Y_TEST, classifier.predict_proba(X_TEST)[:, 1]) > 0.95


def test_save_and_pickle_preserve_predictions(trained_classifier, tmp_path):
    expected = trained_classifier.predict_proba(X_TEST)
    trained_classifier.save(tmp_path / "run")
    loaded = GTLClassifier.load((tmp_path / "run").rename(tmp_path / "moved"))
    unpickled = pickle.loads(pickle.dumps(trained_classifier))
    for classifier in (loaded, unpickled):
        np.testing.assert_array_equal(classifier.predict_proba(X_TEST.iloc[:, ::-1]), expected)


def test_cross_val_score_equals_separate_fits_on_arrays(tiny_llama):
    x = X.to_numpy()
    expected = []
    for train_indices, test_indices in StratifiedKFold(2).split(x, Y):
        classifier = GTLClassifier(tiny_llama, demonstrations=4)
        classifier.fit(x[train_indices], Y[train_indices])
        expected.append(-log_loss(Y[test_indices], classifier.predict_proba(x[test_indices])))

    scores = cross_val_score(classifier, x, Y, cv=2, scoring="neg_log_loss", error_score="raise")

    np.testing.assert_allclose(scores, expected)
    assert expected[0] != pytest.approx(expected[1])


def test_cross_val_score_trains_each_fold(tiny_llama):
    classifier = GTLClassifier(tiny_llama, **TRAINING_OPTIONS)
    scores = cross_val_score(
        classifier, X_TEST, Y_TEST, cv=2, scoring="roc_auc", error_score="raise"
    )
    assert scores.min() > 0.95


def test_long_prompt_drops_demonstrations_of_its_row_only(tiny_llama):
    classifier = GTLClassifier(tiny_llama).fit(X, Y)
    expected = classifier.predict_proba(X_TEST[:2])[1]
    x = X_TEST[:2].assign(colour=["z" * 60, X_TEST.colour[1]])
    prompt_tokens = classifier.model_.tokenizer.encode_prefix(classifier.prompts(x)[1])
    classifier.set_params(max_tokens=len(prompt_tokens) + 5)
    with pytest.warns(UserWarning, match=r"For 1 rows, only [1-7] of the 8 demonstrations"):
        np.testing.assert_allclose(classifier.predict_proba(x)[1], expected, atol=1e-6)


def test_prompt_longer_than_max_tokens_is_rejected(tiny_llama):
    classifier = GTLClassifier(tiny_llama).fit(X, Y)
    with pytest.raises(InputError, match="tokens without any demonstration"):
        classifier.predict_proba(X_TEST[:2].assign(colour="z" * 5000))
    with pytest.raises(InputError, match=r"tokens without any demonstration.*increase max_tokens"):
        GTLClassifier(tiny_llama, steps=1, max_tokens=30).fit(X, Y)


def test_zero_shot_probabilities_follow_sorted_classes(tiny_llama):
    drafted = GTLClassifier(tiny_llama, demonstrations=0).fit(X, Y)
    metadata = drafted.meta_
    metadata["task_instruction"]["labels"].reverse()

    zero_shot = GTLClassifier(tiny_llama, metadata).fit()

    assert zero_shot.classes_.tolist() == ["no", "yes"]
    expected = drafted.predict_proba(X_TEST)[:, ::-1]
    np.testing.assert_array_equal(zero_shot.predict_proba(X_TEST), expected)


def test_fit_without_rows_requires_metadata(tiny_llama):
    classifier = GTLClassifier(tiny_llama)
    with pytest.raises(InputError, match="Without labeled rows, pass meta"):
        classifier.fit()
    with pytest.raises(NotFittedError):
        classifier.predict(X)


def test_columns_named_by_digits_are_matched_by_name(tiny_llama):
    classifier = GTLClassifier(tiny_llama).fit(X.set_axis(["2020", "2021"], axis=1), Y)
    x = X_TEST.set_axis(["2020", "2021"], axis=1)
    assert classifier.prompts(x.assign(id=1).iloc[:, ::-1]) == classifier.prompts(x)


def test_fit_skips_one_non_finite_loss_and_raises_on_two(tiny_llama, monkeypatch):
    def fit_with_losses(*losses):
        remaining_losses = iter(losses)

        def run_steps(self, state, batches):
            return state, [next(remaining_losses) for _ in batches]

        monkeypatch.setattr(FusedTrainStep, "run_steps", run_steps)
        return GTLClassifier(tiny_llama, steps=len(losses), objective="paper").fit(X, Y)

    assert fit_with_losses(1.0, np.nan, 1.0).metrics_["ended_by"] == "steps"
    with pytest.raises(InputError, match=r"diverged after step \d\. Lower learning_rate"):
        fit_with_losses(1.0, np.nan, np.nan, 1.0)


def test_bfloat16_training_loss_is_close_to_float32(tiny_llama):
    def compute_final_loss(precision):
        options = {"steps": 3, "objective": "paper", "precision": precision}
        classifier = GTLClassifier(tiny_llama, **options).fit(X, Y)
        return classifier.metrics_["history"][-1]["train_loss"]

    expected = compute_final_loss("float32")
    assert 0 < abs(compute_final_loss("bfloat16") - expected) < 0.01 * expected
