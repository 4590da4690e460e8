"""Work saved by jaxft 0.1.0 predicts and resumes as it did under that version.

`fixtures/write_format_v1.py` wrote the fixtures and the expected values. These tests use public
interfaces only, so that they hold for any layout of the modules.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxft
from jaxft.generators.raw import Raw
from jaxft.gtl import GTLClassifier

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
QUERIES = pd.read_csv(FIXTURE_DIRECTORY / "queries.csv")
# Other XLA flags change the results by about 1e-7.
TOLERANCE = 1e-5


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))


def run_module(module, arguments):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "argv", [module, *arguments.split()])
        # runpy warns about a module that another test has imported.
        monkeypatch.delitem(sys.modules, module, raising=False)
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def resume_run(name):
    module = "jaxft.gtl.__main__" if name.startswith("gtl") else "jaxft.finetune"
    run_module(module, f"{EXPECTED['arguments'][name]} --out {name} --resume")


def load_estimator(name):
    return GTLClassifier.load(name) if name.startswith("gtl") else jaxft.load(name)


def compute_predictions(name):
    if name == "regressor":
        return jaxft.load(name).predict_mean_and_quantiles(QUERIES)
    return load_estimator(name).predict_proba(QUERIES)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize("name", EXPECTED["models"]["logits"])
def test_converted_model_gives_stored_logits(name):
    logits = jaxft.load_model(f"models/{name}").logits(*EXPECTED["models"]["inputs"].values())
    assert_close(logits, EXPECTED["models"]["logits"][name])


@pytest.mark.parametrize("name", EXPECTED["predictions"])
def test_run_gives_stored_predictions(name):
    assert_close(compute_predictions(name), EXPECTED["predictions"][name])


def test_predict_command_keeps_negative_quantiles_of_stored_regressor():
    run_module("jaxft.predict", "regressor --data queries.csv --out predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert pd.read_csv("claims.csv").claim.min() > 0 > predictions["quantile_0.05"].min()
    assert_close(predictions, EXPECTED["predictions"]["regressor"])


@pytest.mark.parametrize("name", ["classifier", "regressor", "gtl_finished"])
def test_resuming_finished_run_trains_nothing(name):
    # The history has each step's duration, which a second training would not reproduce.
    history = load_estimator(name).metrics_["history"]
    resume_run(name)
    assert load_estimator(name).metrics_["history"] == history
    assert_close(compute_predictions(name), EXPECTED["predictions"][name])


@pytest.mark.parametrize("name", EXPECTED["resumed_predictions"])
def test_paused_run_resumes_to_stored_predictions_without_refitting(name, monkeypatch):
    monkeypatch.setattr(Raw, "fit", lambda *_: pytest.fail("The generator was fitted again."))
    history = load_estimator(name).metrics_["history"]
    resume_run(name)

    metrics = load_estimator(name).metrics_
    assert metrics["history"][: len(history)] == history
    assert (history[-1]["step"], metrics["history"][-1]["step"]) == (10, 20)
    # More steps can extend a fine-tune, but not a GTL run.
    assert Path(name, "checkpoints").exists() == (name == "paused")
    assert_close(compute_predictions(name), EXPECTED["resumed_predictions"][name])


def test_comparison_reuses_finished_trials_and_recomputes_missing_trial():
    missing_path = Path("comparison/cells/raw.1.json")
    expected_trial = json.loads(missing_path.read_text())
    expected_results = pd.read_csv("comparison/results.csv")
    missing_path.unlink()
    Path("comparison/results.csv").unlink()
    finished_trials = {path: path.read_text() for path in missing_path.parent.iterdir()}

    run_module("jaxft.compare", f"{EXPECTED['arguments']['comparison']} --out comparison")

    assert {path: path.read_text() for path in finished_trials} == finished_trials
    trial = json.loads(missing_path.read_text())
    assert_close(trial["predictions"], expected_trial["predictions"])
    assert_close(trial["curve"], expected_trial["curve"])
    results = pd.read_csv("comparison/results.csv")
    columns = ["log_loss", "change", "change_low", "change_high"]
    assert_close(results[columns], expected_results[columns])
