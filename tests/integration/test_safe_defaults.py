"""Tables that would give misleading scores, through the commands and the estimators."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxft import FinetunedClassifier, FinetunedRegressor, InputError, compare, finetune, load
from jaxft.cli import run_command
from tests.tables import make_noise_frame, make_patient_frame, make_random_walk_frame


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_finetune(tiny_checkpoint, tiny_regressor, linear_network):
    def run(frame, flags):
        frame.to_csv("train.csv", index=False)
        model = tiny_regressor if "regression" in flags else tiny_checkpoint
        common = f"--data train.csv --target label --model {model} --generator raw --steps 0"
        run_command(finetune.Options, finetune.finetune, f"{common} --overwrite {flags}".split())
        return load("run")

    return run


def split_label(frame):
    return frame.drop(columns="label"), frame.label


def make_leaky_frame():
    """Sorted noise with copies, a row counter and a relabeling of the target."""
    frame = pd.concat([make_noise_frame(60)] * 4).sort_values("label")
    return frame.assign(record=range(240), code=(frame.label == "yes").astype(int))


def test_command_groups_copies_and_drops_leaking_columns(run_finetune, capsys):
    frame = make_leaky_frame()
    classifier = run_finetune(frame, "--holdout 0.2")
    _, counts = np.unique(classifier.run_.predictor.context.x, axis=0, return_counts=True)
    assert set(counts) == {4}
    assert classifier.run_.predictor.context.x.shape[1] == 4
    for text in (capsys.readouterr().err, Path("run/report.html").read_text()):
        assert "180 rows are copies" in text
        assert "--no-detect-leakage" in text
        assert "row counters (see --include" in text
        assert "copies of the target (see --include" in text

    unguarded = run_finetune(frame, "--holdout 0.2 --no-detect-leakage").run_.predictor.context
    assert unguarded.groups is None
    assert unguarded.x.shape[1] == 6


def test_estimator_validates_on_other_rows_than_it_trains_on(tiny_checkpoint):
    class RecordingGenerator:
        def fit(self, table, request):
            self.table = table
            raise KeyboardInterrupt

    generator = RecordingGenerator()
    with pytest.raises(KeyboardInterrupt):
        FinetunedClassifier(tiny_checkpoint, generator).fit(*split_label(make_leaky_frame()))
    _, counts = np.unique(generator.table.x, axis=0, return_counts=True)
    assert set(counts) == {4}
    assert generator.table.x.shape == (180, 4)


def test_patients_become_groups_and_are_rejected_in_test_rows(run_finetune, capsys):
    frame = make_patient_frame()
    classifier = run_finetune(frame, "--holdout 0.2")
    assert "'patient_id' looks like a repeated identifier" in capsys.readouterr().err
    assert classifier.metrics_["columns"]["patient_id"] == "groups"
    assert set(np.unique(classifier.run_.predictor.context.groups, return_counts=True)[1]) == {4}

    new_rows = make_patient_frame(seed=1)
    with pytest.raises(InputError, match=r"(?s)240 test rows are in the groups.*include"):
        classifier.evaluate(*split_label(new_rows))
    new_patients = new_rows.assign(patient_id=new_rows.patient_id + 100)
    assert classifier.evaluate(*split_label(new_patients))["rows"] == 240
    with pytest.raises(InputError, match="240 validation rows are in the groups"):
        classifier.fit(*split_label(frame), X_val=split_label(new_rows)[0], y_val=new_rows.label)


def test_drifting_target_is_tested_on_the_latest_rows(run_finetune, capsys):
    frame = make_random_walk_frame()
    regressor = run_finetune(frame, "--task regression --holdout 0.2")
    assert "drifts along 'date'" in capsys.readouterr().err
    np.testing.assert_allclose(regressor.run_.fitted_rows.y, frame.label[:160])
    assert regressor.metrics_["held_out_lines"] == list(range(162, 202))

    regressor.fit(*split_label(frame[::2]))
    with pytest.raises(InputError, match=r"(?s)99 test rows are earlier.*drifts along 'date'"):
        regressor.evaluate(*split_label(frame[1::2]))


def test_training_rows_are_rejected_as_test_rows(run_finetune, tiny_checkpoint, capsys):
    frame = make_noise_frame()
    pd.concat([frame[:30], make_noise_frame(20, seed=1)]).to_csv("test.csv", index=False)
    with pytest.raises(SystemExit, match="2"):
        run_finetune(frame, "--test test.csv")
    assert "30 of the 50 test rows are also training rows" in capsys.readouterr().err
    assert not Path("run").exists()

    classifier = FinetunedClassifier(tiny_checkpoint, steps=0).fit(*split_label(frame))
    with pytest.raises(InputError, match="200 of the 200 test rows"):
        classifier.evaluate(*split_label(frame))
    classifier.set_params(detect_leakage=False)
    assert classifier.evaluate(*split_label(frame))["rows"] == 200


@pytest.mark.slow
def test_compare_scores_leaky_noise_at_chance(tiny_checkpoint, capsys):
    make_leaky_frame().to_csv("table.csv", index=False)
    common = f"--data table.csv --target label --model {tiny_checkpoint} --steps 0 --generators raw"
    aucs = []
    for flags in ("--out guarded", "--out unguarded --no-detect-leakage --ignore record code"):
        run_command(compare.Options, compare.compare, f"{common} {flags}".split())
        results = pd.read_csv(Path(flags.split()[1], "results.csv"), index_col="method")
        assert results.failed.sum() == 0
        aucs.append(results.auc["gradient boosting"])
    assert "180 rows are copies" in capsys.readouterr().err
    assert aucs[0] < 0.7
    assert aucs[1] > 0.85


def test_summary_names_a_class_that_was_not_scored(run_finetune, capsys):
    frame = make_noise_frame()
    frame.loc[:1, "label"] = "rare"
    classifier = run_finetune(frame, "--holdout 0.2")
    assert "No held-out row is of class 'rare'" in capsys.readouterr().out
    assert "No held-out row is of class" in Path("run/report.html").read_text()
    verdict = json.loads(Path("run/metrics.json").read_text())["verdict"]
    assert verdict["test"]["unscored_classes"] == ["rare"]
    scores = classifier.evaluate(*split_label(make_noise_frame(seed=1)))
    assert scores["unscored_classes"] == ["rare"]


def make_assay_frame(row_count, seed):
    frame = make_noise_frame(row_count, seed)
    score = frame.a + 0.3 * np.random.default_rng(seed + 9).normal(size=row_count)
    return frame.assign(a=1000 + 100 * frame.a, label=score)


@pytest.mark.parametrize("column", ["a", pytest.param("label", marks=pytest.mark.slow)])
def test_extreme_value_scores_like_a_missing_value(column, capsys):
    training = make_assay_frame(96, seed=0)
    test = make_assay_frame(300, seed=1)
    estimator = FinetunedRegressor("mini", steps=0)
    score_name = "rmse"
    if column == "a":
        training["label"] = training.label > 0
        test["label"] = test.label > 0
        estimator = FinetunedClassifier("mini", steps=0)
        score_name = "log_loss"

    def compute_loss(value, **options):
        training.loc[0, column] = value
        estimator.set_params(**options).fit(*split_label(training)).save("run", overwrite=True)
        return load("run").evaluate(*split_label(test))["kept"][score_name]

    expected = compute_loss(np.nan)
    assert compute_loss(999_999) < 1.1 * expected
    assert f"Extreme values of {column!r} are clipped" in capsys.readouterr().err
    assert compute_loss(999_999, robust_scaling=False) > 1.2 * expected


def test_non_negative_target_has_no_negative_prediction(run_finetune, capsys):
    frame = make_noise_frame()
    frame["label"] = np.exp(2 * frame.a).round()
    x, y = split_label(make_noise_frame(seed=1).assign(label=frame.label))
    regressor = run_finetune(frame, "--task regression")
    assert "--allow-negative" in capsys.readouterr().err
    predictions = regressor.predict_mean_and_quantiles(x, [0.01, 0.5, 0.99])
    assert predictions.min() == 0
    assert regressor.evaluate(x, y)["kept"]["mae"] == pytest.approx(
        np.abs(predictions[:, 0] - y).mean()
    )
    unbounded = run_finetune(frame, "--task regression --allow-negative")
    unbounded_predictions = unbounded.predict_mean_and_quantiles(x, [0.01, 0.5, 0.99])
    assert unbounded_predictions.min() < 0
    np.testing.assert_array_equal(np.maximum(unbounded_predictions, 0), predictions)

    frame.loc[0, "label"] = -1
    assert run_finetune(frame, "--task regression").predict_quantiles(x, [0.01]).min() < -1
