"""The classifier, through whole fits of a tiny network. Most tests share one table shape."""

import logging
import pickle
import shutil
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss, roc_auc_score

from jaxft import FinetunedClassifier, InputError, load, load_model, runtime, save_model
from jaxft.finetuning import ensemble, saved_run
from jaxft.generators.base import TableSampler
from tests.tables import make_churn_frame, make_numeric_table

FRAME = make_churn_frame(120)
TEST_FRAME = make_churn_frame(40, seed=1)
X = FRAME.drop(columns="churn")
Y = FRAME.churn


@pytest.fixture(scope="module")
def make_classifier(tiny_checkpoint):
    defaults = {"model": tiny_checkpoint, "generator": "raw", "steps": 30, "learning_rate": 3e-3}
    return lambda **changes: FinetunedClassifier(**defaults | changes)


@pytest.fixture(scope="module")
def tuned(make_classifier):
    return make_classifier().fit(X, Y)


@pytest.fixture(scope="module")
def untuned(make_classifier):
    return make_classifier(steps=0).fit(X, Y)


@pytest.fixture(scope="module")
def without_fallback(make_classifier):
    return make_classifier(fallback=False).fit(X, Y)


class RecordingGenerator:
    """A custom generator that records its arguments."""

    def __init__(self):
        self.tables = []

    def fit(self, table, request):
        self.tables.append(table)
        self.request = request
        return TableSampler((table,), {"fits": 1, "failures": 0})


def fit_with_validation_rows(classifier):
    return classifier.fit(X[:90], Y[:90], X_val=X[90:], y_val=Y[90:])


def test_fit_without_fallback_selects_lowest_validation_loss(without_fallback):
    history = without_fallback.metrics_["history"]
    validated = [record for record in history if record["validation_loss"] is not None]
    best = min(validated[1:], key=lambda record: record["validation_loss"])
    verdict = without_fallback.verdict_
    assert [record["step"] for record in validated] == [0, 10, 20, 30]
    assert (verdict["kept"], verdict["best_step"]) == ("tuned", best["step"])
    assert verdict["validation"]["tuned"]["log_loss"] == best["validation_loss"]
    assert verdict["first_member"] == {"rows": 30} | verdict["validation"]["tuned"]


def test_validation_scores_match_public_prediction(make_classifier):
    classifier = fit_with_validation_rows(make_classifier())
    scores = classifier.verdict_["validation"]
    run = classifier.run_
    assert 0 < classifier.verdict_["tuned_share"] < 1
    assert len(run.predictor.context) == 120

    training = run.predictor.context.take(np.arange(90))
    classifier.run_ = replace(run, predictor=replace(run.predictor, context=training))
    estimators = {"untuned": make_classifier(steps=0).fit(X[:90], Y[:90]), "kept": classifier}
    for name, estimator in estimators.items():
        expected = log_loss(Y[90:], estimator.predict_proba(X[90:]))
        assert scores[name]["log_loss"] == pytest.approx(expected)


def test_first_tuned_member_matches_network_without_preprocessing(without_fallback):
    run = without_fallback.run_
    [member] = run.predictor.members
    context = run.predictor.context
    model = load_model(without_fallback.model).add_delta(member.delta)
    logits = model.logits(context.x, context.y, run.schema.encode_features(TEST_FRAME))
    np.testing.assert_allclose(
        without_fallback.predict_proba(TEST_FRAME), jax.nn.softmax(logits / 0.9), atol=1e-5
    )


def test_fallback_selects_untuned_predictor_if_tuning_harms(make_classifier, untuned):
    expected = untuned.predict_proba(TEST_FRAME)
    classifier = make_classifier(learning_rate=1.0, steps=5).fit(X, Y)
    assert classifier.verdict_["kept"] == "untuned"
    np.testing.assert_array_equal(classifier.predict_proba(TEST_FRAME), expected)

    classifier.set_params(fallback=False).fit(X, Y)
    assert np.abs(classifier.predict_proba(TEST_FRAME) - expected).max() > 0.01


def test_patience_option_controls_early_stopping(make_classifier):
    random_labels = np.random.default_rng(0).permutation(Y)
    metrics = make_classifier(steps=10**4, patience=10).fit(X, random_labels).metrics_
    assert metrics["ended_by"] == "patience"
    assert metrics["history"][-1]["step"] == metrics["verdict"]["best_step"] + 10
    step_count = metrics["history"][-1]["step"] + 5
    metrics = make_classifier(steps=step_count, patience=0).fit(X, random_labels).metrics_
    assert metrics["history"][-1]["step"] == step_count


def test_each_fold_tunes_one_member_on_its_own_rows_and_view(make_classifier, tmp_path):
    generator = RecordingGenerator()
    classifier = make_classifier(generator=generator, folds=4, include=["visits"])
    classifier.fit(X.assign(visits=X.index), Y)
    held_out = [set(X.index) - set(table.x[:, 1]) for table in generator.tables]
    assert sorted(index for indices in held_out for index in indices) == list(X.index)
    assert classifier.metrics_["generator_counts"] == {"fits": 4, "failures": 0}

    verdict = classifier.verdict_
    members = classifier.run_.predictor.tuned_members
    expected_views = list(map(classifier.run_.predictor.options.get_plain_view, range(4)))
    assert [member.view for member in members] == expected_views
    assert sum(member.weight for member in members) == pytest.approx(verdict["tuned_share"])
    assert verdict["validation"]["rows"] == 120
    classifier.save(tmp_path)
    np.testing.assert_array_equal(
        load(tmp_path).predict_proba(TEST_FRAME), classifier.predict_proba(TEST_FRAME)
    )


def test_each_member_trains_and_predicts_under_the_same_view(make_classifier):
    # A random network needs the exact gradient to learn the table in so few steps.
    classifier = fit_with_validation_rows(
        make_classifier(folds=3, fallback=False, detach_context=False)
    )
    predictor = classifier.run_.predictor
    x = classifier.run_.schema.encode_features(TEST_FRAME)
    assert classifier.verdict_["validation"]["rows"] == 30
    assert len(predictor.members) == 3
    for member in predictor.members:
        probabilities = replace(predictor, members=(member,)).predict_probabilities(x)
        assert log_loss(TEST_FRAME.churn, probabilities) < 0.6


def test_evaluate_matches_scikit_learn(tuned, untuned):
    y = TEST_FRAME.churn
    scores = tuned.evaluate(TEST_FRAME, y)
    assert not scores["used_for_selection"]
    assert tuned.verdict_["validation"]["used_for_selection"]
    assert "test" not in tuned.verdict_
    for name, classifier in (("untuned", untuned), ("kept", tuned)):
        probabilities = classifier.predict_proba(TEST_FRAME)
        assert scores[name] == pytest.approx(
            {
                "log_loss": log_loss(y, probabilities),
                "auc": roc_auc_score(y, probabilities[:, 1]),
                "accuracy": classifier.score(TEST_FRAME, y),
            }
        )


@pytest.mark.parametrize(("options", "expected_rows"), [({}, 30), ({"learning_rate": 1e-6}, 120)])
def test_estimate_adds_folds_only_if_tuning_changed_little(options, expected_rows, make_classifier):
    classifier = make_classifier(fallback=False, **options).fit(X, Y)
    summary = classifier.summary()
    estimate = classifier.verdict_["estimate"]
    assert (estimate["rows"], estimate["tuned_rows"]) == (expected_rows, 30)
    is_validation_only = estimate["kept"] == pytest.approx(
        classifier.verdict_["validation"]["kept"]
    )
    assert is_validation_only == ("optimistic" in summary.splitlines()[0]) == (expected_rows == 30)


def test_callback_receives_each_record_and_is_not_saved(make_classifier, tmp_path):
    records = []
    classifier = make_classifier(steps=10, callback=records.append).fit(X, Y)
    assert [record["step"] for record in records] == [0, 1, 5, 10]
    assert records[-1] == classifier.metrics_["history"][-1]
    assert all(None not in record.values() for record in records)
    classifier.save(tmp_path)
    assert load(tmp_path).callback is None


def test_diverged_run_selects_untuned_predictor_or_raises(make_classifier):
    classifier = make_classifier(learning_rate=1e30).fit(X, Y)
    assert (classifier.metrics_["ended_by"], classifier.verdict_["kept"]) == ("diverged", "untuned")
    with pytest.raises(InputError, match=r"diverged.*learning_rate"):
        classifier.set_params(fallback=False).fit(X, Y)


def test_train_step_is_compiled_once_for_similar_tables(make_classifier, caplog, request):
    # No other test uses this number of episodes, so the first fit has to compile.
    options = {"batch_size": 1, "steps": 12}
    # The context manager would not reach the thread that compiles.
    jax.config.update("jax_log_compiles", True)
    request.addfinalizer(lambda: jax.config.update("jax_log_compiles", False))
    with caplog.at_level(logging.WARNING):
        # Augmented episodes vary in their row, feature and class counts.
        make_classifier(generator="augment", **options).fit(X, Y)
        x = X[:111].assign(more=X.spend[:111])
        make_classifier(learning_rate=1e-4, **options).fit(x, Y[:111])
    assert sum(message.startswith("Compiling jit(run_steps)") for message in caplog.messages) == 1


@pytest.mark.parametrize("row_count", [120, pytest.param(800, marks=pytest.mark.slow)])
def test_paper_recipe_uses_published_settings(row_count, make_classifier):
    generator = RecordingGenerator()
    table = make_numeric_table(row_count, feature_count=3)
    table.x[::5, 1] = np.nan
    classifier = make_classifier(recipe="paper", generator=generator, steps=3, learning_rate=None)
    metrics = classifier.fit(table.x, table.y).metrics_

    expected = {
        "learning_rate": 1e-7,
        "weight_decay": 0.01,
        "episodes_per_step": 4,
        "max_gradient_norm": 1.0,
        "max_episode_rows": None,
    }
    assert metrics["recipe"].items() >= expected.items()
    validated_steps = [record["step"] for record in metrics["history"] if record["validation_loss"]]
    assert validated_steps == [0, 1, 2, 3]
    [training] = generator.tables
    assert sum(metrics["episode"].values()) == len(training) == metrics["rows"]["training"]
    assert len(training) == pytest.approx(0.75 * row_count, abs=1)
    assert np.isfinite(training.x).all()
    assert not generator.request.lifelike


def test_generator_receives_no_validation_row(make_classifier):
    generator = RecordingGenerator()
    fit_with_validation_rows(make_classifier(generator=generator, steps=1))
    np.testing.assert_array_equal(generator.tables[0].x[:, 0], X.spend[:90])

    x = X.assign(spend=X.index)
    options = {"steps": 1, "include": ["spend"]}
    automatic = make_classifier(generator=generator, **options).fit(x, Y)
    is_unseen = ~X.index.isin(generator.tables[1].x[:, 0])
    explicit = make_classifier(**options).fit(
        x[~is_unseen], Y[~is_unseen], X_val=x[is_unseen], y_val=Y[is_unseen]
    )
    assert is_unseen.sum() == 30
    assert automatic.verdict_["validation"]["untuned"] == explicit.verdict_["validation"]["untuned"]


def test_time_limit_ends_run_with_a_validation(make_classifier):
    record = make_classifier(steps=10**6, time_limit=1e-3).fit(X, Y).metrics_["history"][-1]
    assert record["step"] == 1
    assert record["validation_loss"] > 0


def test_random_state_determines_predictions(tuned):
    expected = tuned.predict_proba(TEST_FRAME)
    classifier = clone(tuned)
    np.testing.assert_array_equal(classifier.fit(X, Y).predict_proba(TEST_FRAME), expected)
    classifier.set_params(random_state=1)
    assert not np.array_equal(classifier.fit(X, Y).predict_proba(TEST_FRAME), expected)


def test_saving_moving_and_pickling_preserve_predictions(
    make_classifier, tiny_checkpoint, tmp_path
):
    checkpoint = shutil.copy(tiny_checkpoint, tmp_path / "base.ckpt")
    classifier = make_classifier(model=checkpoint).fit(X, Y)
    classifier.save(tmp_path / "run")
    checkpoint.unlink()
    loaded = load((tmp_path / "run").rename(tmp_path / "moved"))

    assert loaded.metrics_ == classifier.metrics_
    assert loaded.get_params() == classifier.get_params() | {"model": str(checkpoint)}
    expected_probabilities = classifier.predict_proba(TEST_FRAME)
    expected_labels = classifier.predict(TEST_FRAME)
    for copy in (loaded, pickle.loads(pickle.dumps(classifier))):
        np.testing.assert_array_equal(copy.predict_proba(TEST_FRAME), expected_probabilities)
        np.testing.assert_array_equal(copy.predict(TEST_FRAME), expected_labels, strict=True)


def test_saved_run_is_replaced_only_by_successful_overwrite(tuned, untuned, tmp_path, monkeypatch):
    tuned.save(tmp_path)
    with pytest.raises(InputError, match=r"already.*overwrite=True"):
        untuned.save(tmp_path)

    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(saved_run, "write_model", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            untuned.save(tmp_path, overwrite=True)
    assert load(tmp_path).verdict_["kept"] == "tuned"
    untuned.save(tmp_path, overwrite=True)
    assert load(tmp_path).verdict_["kept"] == "untuned"


def test_save_rejects_unrelated_model_directory(tuned, tmp_path):
    (tmp_path / "empty" / "model").mkdir(parents=True)
    save_model(tuned.run_.predictor.base, tmp_path / "converted" / "model")
    for name in ("empty", "converted"):
        with pytest.raises(InputError, match="not a run's"):
            tuned.save(tmp_path / name, overwrite=True)


def test_second_prediction_neither_prefills_nor_compiles(make_classifier, monkeypatch, caplog):
    classifier = make_classifier(steps=0).fit(X, Y)
    pickle_size = len(pickle.dumps(classifier))
    expected = classifier.predict_proba(TEST_FRAME)
    assert len(pickle.dumps(classifier)) == pickle_size

    monkeypatch.delattr(ensemble, "PrefilledModel")
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        actual = classifier.predict_proba(pd.concat([TEST_FRAME] * 110))
    np.testing.assert_allclose(actual, np.tile(expected, (110, 1)), atol=1e-6)
    assert not caplog.messages


def test_kv_cache_over_budget_is_recomputed_with_same_predictions(tuned, monkeypatch):
    expected = tuned.predict_proba(TEST_FRAME)
    copy = pickle.loads(pickle.dumps(tuned))
    monkeypatch.setattr(runtime, "get_kv_cache_budget", lambda: 0)
    np.testing.assert_allclose(copy.predict_proba(TEST_FRAME), expected, atol=1e-6)
    monkeypatch.delattr(ensemble, "PrefilledModel")
    with pytest.raises(NameError, match="PrefilledModel"):
        copy.predict_proba(TEST_FRAME)


@pytest.mark.slow
def test_bfloat16_changes_predictions_less_than_another_seed(make_classifier, tuned):
    def compute_mean_change(classifier):
        return np.abs(classifier.predict_proba(TEST_FRAME) - tuned.predict_proba(TEST_FRAME)).mean()

    mixed_precision = make_classifier(precision="bfloat16").fit(X, Y)
    assert "bfloat16" in mixed_precision.metrics_["plan"].values()
    other_seed = make_classifier(random_state=1).fit(X, Y)
    assert 0 < compute_mean_change(mixed_precision) < compute_mean_change(other_seed)


def test_prediction_is_independent_of_other_query_rows(tuned):
    frame = TEST_FRAME.assign(spend=TEST_FRAME.spend.mask(TEST_FRAME.index == 1, 1e300))
    probabilities = tuned.predict_proba(frame)
    assert np.isfinite(probabilities).all()
    np.testing.assert_allclose(tuned.predict_proba(TEST_FRAME[:1]), probabilities[:1], atol=1e-6)
    assert tuned.predict_proba(TEST_FRAME[:0]).shape == (0, 2)


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e12), (1e-12, 0), (1e40, 0)])
def test_prediction_is_invariant_to_feature_units(scale, shift, make_classifier, untuned):
    def convert_units(frame):
        return frame.assign(visits=frame.visits * scale + shift)

    classifier = make_classifier(steps=0).fit(convert_units(X), Y)
    actual = classifier.predict_proba(convert_units(TEST_FRAME))
    np.testing.assert_allclose(actual, untuned.predict_proba(TEST_FRAME), atol=1e-5)


def test_table_with_too_few_rows_is_not_tuned(make_classifier, linear_network):
    table = make_numeric_table(8, class_count=4)
    classifier = make_classifier().fit(table.x, table.y)
    assert "16 training and 5 validation rows" in classifier.verdict_["reason"]
    assert not classifier.run_.predictor.tuned_members
    assert classifier.predict_proba(table.x).shape == (8, 4)


def test_episodes_over_memory_budget_shrink_or_raise(make_classifier, tiny_checkpoint, monkeypatch):
    row_bytes = load_model(tiny_checkpoint).backbone.estimate_costs(90, 3).remat_gradient_bytes
    monkeypatch.setattr(runtime, "get_memory_per_episode", lambda *_: 30 * row_bytes)
    assert make_classifier(steps=1).fit(X, Y).metrics_["episode"] == {"context": 24, "queries": 6}
    with pytest.raises(InputError, match="do not fit in memory"):
        make_classifier(steps=1, recipe="paper").fit(X, Y)


@pytest.mark.parametrize(
    ("table_options", "options", "message"),
    [
        ({"row_count": 404, "class_count": 101}, {}, "up to 100 recurring"),
        ({"feature_count": 501}, {}, "more than 500 features"),
        ({"row_count": 200_001}, {}, "200,001 rows"),
        ({}, {"steps": -1}, "steps"),
        ({}, {"folds": 0}, "folds"),
        ({"row_count": 20}, {"folds": 21}, "too few for 21 folds"),
        ({}, {"callback": "absent.log"}, "absent.log"),
        ({}, {"callback": 3}, "callback"),
        ({}, {"learning_rate": 0}, "learning_rate"),
        ({}, {"ignore": "spend"}, "ignore"),
        ({}, {"recipe": "fast"}, "'default' or 'paper'"),
        ({}, {"generator": "gan"}, "'raw'.*'mixed'"),
    ],
)
def test_fit_rejects_invalid_arguments(table_options, options, message, make_classifier):
    table = make_numeric_table(**table_options)
    with pytest.raises(InputError, match=message):
        make_classifier(**options).fit(table.x, table.y)
