import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from jaxft import FinetunedClassifier, compare
from jaxft.cli import run_command
from jaxft.comparison.trials import make_folds
from tests.tables import make_churn_frame, make_label_table, make_price_data

FRAME = make_churn_frame(150)
BASE_FLAGS = "--data table.csv --target churn --model tiny.ckpt --steps 10 --learning-rate 3e-3"
FAILING_GENERATOR = f"{__name__}.FailingGenerator"


class FailingGenerator:
    def fit(self, table, request):
        # rich would parse the brackets as markup.
        raise RuntimeError("invalid [bold] value")


def run_compare(flags):
    run_command(compare.Options, compare.compare, f"{BASE_FLAGS} {flags}".split())


def read_results(directory="contest"):
    return pd.read_csv(f"{directory}/results.csv", index_col="method")


def read_trial_files():
    return {path: path.read_bytes() for path in Path("contest/cells").glob("*.json")}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, tiny_checkpoint):
    monkeypatch.chdir(tmp_path)
    Path("tiny.ckpt").symlink_to(tiny_checkpoint)
    FRAME.to_csv("table.csv", index=False)


def test_make_folds_stratifies_60_20_20_and_tests_each_row_once():
    y = np.repeat([0, 1, 2, 3], [150, 50, 3, 1])
    folds = make_folds(make_label_table(y), seed=0)
    for fold in folds:
        assert sorted(np.concatenate(fold)) == list(range(len(y)))
        class_counts = [np.bincount(y[indices])[:2].tolist() for indices in fold]
        assert class_counts == [[90, 30], [30, 10], [30, 10]]
        assert set(y[fold.training]) == {0, 1, 2, 3}
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(203))


@pytest.mark.parametrize("splits", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_compare_matches_estimator_and_reports_failed_trials(splits, capsys):
    run_compare(f"--generators raw {FAILING_GENERATOR} --splits {splits}")

    results = read_results()
    methods = ["untuned", "raw", FAILING_GENERATOR, "logistic regression", "gradient boosting"]
    assert results.index.tolist() == methods
    assert results.failed.tolist() == [0, 0, splits, 0, 0]
    output = capsys.readouterr().out
    error = "RuntimeError: invalid [bold] value"
    assert f"FailingGenerator failed in {splits} of {splits} folds: {error}" in output
    assert re.search(rf"logistic regression +{results.log_loss['logistic regression']:.4f}", output)
    boosting = results.loc["gradient boosting"]
    assert boosting.change == pytest.approx(boosting.log_loss - results.log_loss["untuned"])
    assert boosting.change_low < boosting.change < boosting.change_high < 0
    assert Path("contest/results.png").read_bytes().startswith(b"\x89PNG")

    x = FRAME.drop(columns="churn")
    y = FRAME.churn
    training, validation, test = make_folds(make_label_table((y == "yes").to_numpy(int)), seed=0)[1]
    classifier = FinetunedClassifier("tiny.ckpt", "raw", steps=10, learning_rate=3e-3)
    classifier.fit(x.loc[training], y[training], X_val=x.loc[validation], y_val=y[validation])
    probabilities = classifier.predict_proba(x.loc[test])[:, 1]
    scores = pd.read_csv("contest/folds.csv", index_col=["method", "fold"]).loc["raw", 1]
    assert scores.log_loss == pytest.approx(log_loss(y[test], probabilities))
    assert scores.auc == pytest.approx(roc_auc_score(y[test], probabilities))


def test_compare_reuses_finished_trials_retries_failed_ones_and_checks_fingerprint(capsys):
    flags = f"--generators {FAILING_GENERATOR} --splits 1"
    run_compare(flags)
    expected_files = read_trial_files()
    run_compare(flags)
    assert "4 trials, of which 3 are finished" in capsys.readouterr().err
    assert read_trial_files() == expected_files

    FRAME[1:].to_csv("table.csv", index=False)
    with pytest.raises(SystemExit, match="2"):
        run_compare(f"{flags} --seed 1")
    assert re.search(r"data.*(random_state|seed)", capsys.readouterr().err)
    assert json.loads(Path("contest/contest.json").read_text())["random_state"] == 0


@pytest.mark.slow
def test_killed_comparison_resumes_to_same_results(capsys):
    flags = "--generators raw --splits 2"
    command = [sys.executable, "-m", "jaxft.compare", *f"{BASE_FLAGS} {flags}".split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("[1/8]"))
        process.kill()
    finished_files = read_trial_files()
    assert 0 < len(finished_files) < 8

    run_compare(flags)
    assert f"8 trials, of which {len(finished_files)} are finished" in capsys.readouterr().err
    assert finished_files.items() <= read_trial_files().items()
    run_compare(f"{flags} --out uninterrupted")
    np.testing.assert_allclose(read_results().log_loss, read_results("uninterrupted").log_loss)


def test_rare_text_value_in_numeric_column_fails_no_fold():
    child_counts = np.where(FRAME.index < 2, "3+", (FRAME.index % 3).astype(str))
    FRAME.assign(children=child_counts).to_csv("table.csv", index=False)
    run_compare("--generators")
    assert read_results().failed.sum() == 0


@pytest.mark.parametrize(
    ("flag", "is_clipped"), [("--robust-scaling", True), ("--no-robust-scaling", False)]
)
def test_compare_reports_clipped_columns(flag, is_clipped, capsys):
    FRAME.assign(spend=FRAME.spend.mask(FRAME.index == 7, 1e9)).to_csv("table.csv", index=False)
    run_compare(f"--generators --splits 1 {flag}")
    assert bool(re.search("'spend'.*--no-robust-scaling", capsys.readouterr().err)) == is_clipped


def test_compare_rejects_invalid_inputs_before_writing(capsys):
    Path("folds.csv").write_text("unrelated")
    with pytest.raises(SystemExit, match="2"):
        run_compare("--out .")
    assert "not from a comparison" in capsys.readouterr().err
    assert Path("folds.csv").read_text() == "unrelated"

    FRAME.assign(churn=FRAME.index % 101).to_csv("table.csv", index=False)
    with pytest.raises(SystemExit, match="2"):
        run_compare("")
    assert "101 values" in capsys.readouterr().err
    assert not Path("contest").exists()


@pytest.mark.slow
def test_dask_cluster_matches_local_results():
    from distributed import LocalCluster

    flags = "--generators raw+augment --splits 1"
    with LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        run_compare(f"{flags} --scheduler {cluster.scheduler_address} --workers 1 --out remote")
        assert cluster.scheduler.n_tasks == 4
    run_compare(flags)
    assert read_results("remote").failed.sum() == 0
    np.testing.assert_allclose(read_results("remote").log_loss, read_results().log_loss, rtol=1e-4)


@pytest.mark.parametrize("steps", [0, pytest.param(10, marks=pytest.mark.slow)])
def test_compare_scores_regression_with_groups(steps, tiny_regressor, capsys):
    x, y = make_price_data(150)
    x.assign(shop=x.index // 3, price=y).to_csv("table.csv", index=False)
    flags = "--target price --task regression --groups shop --generators raw --splits 2"
    run_compare(f"{flags} --model {tiny_regressor} --steps {steps}")

    results = read_results()
    assert results.index.tolist() == ["untuned", "raw", "ridge regression", "gradient boosting"]
    assert results.change_high["ridge regression"] < 0
    assert (results.mae < results.rmse).all()
    expected_changes = results.rmse[1:] - results.rmse["untuned"]
    np.testing.assert_allclose(results.change[1:], expected_changes, rtol=1e-6, atol=1e-12)
    captured = capsys.readouterr()
    assert "RMSE" in captured.out
    assert "--allow-negative" in captured.err
