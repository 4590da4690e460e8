"""The finetune and predict commands."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss

from jaxft import UnusualInputWarning, finetune, load, predict, runtime
from jaxft.cli import run_command
from tests.tables import make_churn_frame, make_price_data

TRAIN = "--data train.csv --target churn --model tiny.ckpt --generator raw --learning-rate 3e-3"
TEST_FRAME = make_churn_frame(40, seed=1)


def run_finetune(arguments):
    run_command(finetune.Options, finetune.finetune, arguments.split())


def run_predict(arguments):
    run_command(predict.Options, predict.predict, arguments.split())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, tiny_checkpoint):
    monkeypatch.chdir(tmp_path)
    Path("tiny.ckpt").symlink_to(tiny_checkpoint)
    make_churn_frame(120).to_csv("train.csv", index=False)
    TEST_FRAME.rename_axis("id").to_csv("new.csv")


def test_predict_command_matches_finetune_scores_and_estimator(capsys):
    run_finetune(f"{TRAIN} --steps 30 --test new.csv")
    run_predict("run --data new.csv --keep id")

    output, errors = capsys.readouterr()
    predictions = pd.read_csv("predictions.csv")
    assert list(predictions) == ["id", "prediction", "proba_no", "proba_yes"]
    assert predictions.id.tolist() == TEST_FRAME.index.tolist()
    classifier = load("run")
    probabilities = predictions[["proba_no", "proba_yes"]]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(TEST_FRAME))
    assert predictions.prediction.tolist() == classifier.predict(TEST_FRAME).tolist()

    scores = json.loads(Path("run/metrics.json").read_text())["verdict"]["test"]
    assert scores["kept"]["log_loss"] == pytest.approx(log_loss(TEST_FRAME.churn, probabilities))
    printed_loss = re.search(r"Tuning, on 40 held-out rows.*\n.*\n +Log-loss +(\S+)", output)[1]
    assert printed_loss == f"{scores['untuned']['log_loss']:.{len(printed_loss) - 2}f}"
    assert "validation rows (used for selection)" in output
    assert "Tuning helped" in output
    assert "Tuning helped" in Path("run/report.html").read_text()
    assert "Device: " in errors
    assert "ETA" in errors


def test_commands_apply_decimal_separator_and_date_format(tiny_regressor, linear_network, capsys):
    x, y = make_price_data()
    frame = x.assign(day=pd.date_range("2024-01-01", periods=120), price=y)
    csv_options = {"index": False, "sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}
    frame[::-1].to_csv("train.csv", **csv_options)
    flags = "--task regression --decimal , --date-format %d.%m.%Y --time-column day --holdout 0.25"
    run_finetune(f"{TRAIN} --steps 0 --target price --model {tiny_regressor} {flags}")
    regressor = load("run")
    np.testing.assert_allclose(regressor.run_.predictor.context.y, [*y[:90][::-1], *y[90:][::-1]])

    frame.loc[0, "plan"] = "gold"
    frame.loc[5] = None
    frame.to_csv("new.csv", **csv_options)
    run_predict("run --data new.csv --quantiles 0.1 --keep day --out out.parquet")
    predictions = pd.read_parquet("out.parquet")
    assert list(predictions) == ["day", "prediction", "quantile_0.1", "input_warning"]
    with pytest.warns(UnusualInputWarning):
        expected = regressor.predict_mean_and_quantiles(frame.drop(5), [0.1])
    np.testing.assert_allclose(predictions.iloc[:, 1:3], expected, rtol=1e-6)
    assert re.search(
        "1 with an unseen category.*'plan'.*\nSkipped 1 empty", capsys.readouterr().err
    )


def test_holdout_rows_are_scored_before_they_join_the_context(linear_network):
    run_finetune(f"{TRAIN} --steps 0 --holdout 0.25")
    classifier = load("run")
    frame = make_churn_frame(120)
    # The header is line 1.
    held_out = frame.iloc[np.array(classifier.metrics_["held_out_lines"]) - 2]
    training = frame.drop(held_out.index)
    assert (len(held_out), len(classifier.run_.predictor.context)) == (30, 120)

    def fit(rows):
        return clone(classifier).fit(rows.drop(columns="churn"), rows.churn)

    expected_loss = log_loss(held_out.churn, fit(training).predict_proba(held_out))
    assert classifier.verdict_["test"]["kept"]["log_loss"] == pytest.approx(expected_loss)
    expected = fit(frame).predict_proba(TEST_FRAME)
    np.testing.assert_allclose(classifier.predict_proba(TEST_FRAME), expected)

    expected_metrics = Path("run/metrics.json").read_text()
    run_finetune(f"{TRAIN} --steps 0 --holdout 0.25 --resume")
    assert Path("run/metrics.json").read_text() == expected_metrics
    np.testing.assert_allclose(load("run").predict_proba(TEST_FRAME), expected)


@pytest.mark.parametrize(
    ("generator", "fixture_name"),
    [
        pytest.param("raw", "all_cores", id="raw"),
        pytest.param("mixed", "default_xla_flags", id="default", marks=pytest.mark.slow),
    ],
)
def test_demo_runs_offline_without_torch(generator, fixture_name, request):
    request.getfixturevalue(fixture_name)
    arguments = f"-X importtime -m jaxft.finetune --generator {generator} --steps 10"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(request.config.rootpath)}
    expected_paths = set(Path().iterdir())
    process = subprocess.run(
        [sys.executable, *arguments.split()], env=environment, capture_output=True, text=True
    )

    assert process.returncode == 0, process.stderr
    assert "demo on the embedded model" in process.stdout
    assert re.search(
        r"held-out rows.*\n.*\n +Log-loss +0\.\d+ \(0\.\d+ to 0\.\d+\)", process.stdout
    )
    imported_modules = set(re.findall(r"\| +(\S+)$", process.stderr, re.MULTILINE))
    assert "jax" in imported_modules
    assert not {"torch._C", "tabpfn"} & imported_modules
    assert "Warning" not in process.stderr
    assert set(Path().iterdir()) == expected_paths


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        (run_finetune, "--data absent.csv --target y", "absent.csv"),
        (run_finetune, "--data train.csv", "--target"),
        (run_finetune, "--data train.csv --target chrun", "'chrun'.*'churn'"),
        (run_finetune, "--data train.csv --target spend", "regression"),
        (run_finetune, f"{TRAIN} --holdout 20", "between 0 and 1"),
        (run_finetune, f"{TRAIN} --holdout 0.001", "no row"),
        (run_finetune, f"{TRAIN} --out train.csv", "is a file"),
        (run_finetune, f"{TRAIN} --ignore age", "'age'"),
        (run_finetune, f"{TRAIN} --test train.csv", "--holdout"),
        (run_finetune, f"{TRAIN} --batch-size 0", "--batch-size"),
        (run_finetune, f"{TRAIN} --callback absent.log", "--callback absent.log"),
        (run_finetune, f"{TRAIN} --positive-class maybe", "--positive-class maybe.*'no', 'yes'"),
        (run_finetune, f"{TRAIN} --min-recall 80", "--min-recall"),
        (run_finetune, f"{TRAIN} --threshold 0.2 --min-recall 0.8", "--threshold and --min-recall"),
        (run_finetune, "--model train.csv", "PyTorch"),
        (run_predict, "absent --data new.csv", "not a fine-tuning run"),
        (run_predict, "run --data new.csv --out new.csv", "overwrite the input"),
    ],
)
def test_invalid_input_prints_one_error_and_exits_with_2(run, arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(arguments)
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_existing_run_is_rejected_before_training(capsys):
    run_finetune(f"{TRAIN} --steps 0")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        run_finetune(TRAIN)
    assert re.fullmatch("error: run .*already.*--overwrite.*\n", capsys.readouterr().err)


def test_describe_device_suggests_cuda_if_gpu_is_unused(monkeypatch):
    monkeypatch.setattr(runtime.jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(runtime.shutil, "which", lambda _: "nvidia-smi")
    assert "pip install" in runtime.describe_device()
    monkeypatch.setattr(runtime.shutil, "which", lambda _: None)
    assert "pip install" not in runtime.describe_device()
