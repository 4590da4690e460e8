"""Work saved in format version 2, and a student in its version 1, predict and resume as they did.

`fixtures/write_format_v2.py` wrote the fixtures, from the tables and models of `format_v1`.
"""

import json
import shutil
from pathlib import Path

import pytest

import jaxft
from jaxft.generators.teacher import Teacher
from tests.checkpoints import test_format_v1 as format_v1
from tests.checkpoints.test_format_v1 import QUERIES, assert_close

FIXTURE_DIRECTORY = format_v1.FIXTURE_DIRECTORY.with_name("format_v2")

pytestmark = pytest.mark.filterwarnings("ignore::jaxft.UnusualInputWarning")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Enter a copy of the fixtures, and return the expected values."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy"))
    for name in ("models", "language_model"):
        shutil.copytree(format_v1.FIXTURE_DIRECTORY / name, name)
    shutil.copy(format_v1.FIXTURE_DIRECTORY / "churn.csv", ".")
    return json.loads(Path("expected.json").read_text())


def run_jaxft(command):
    format_v1.run_module("jaxft.__main__", command)


def predict_queries(name):
    if name == "student":
        return jaxft.Student.load(name).predict_proba(QUERIES)
    return format_v1.compute_predictions(name)


@pytest.mark.parametrize(
    "name", ["classifier", "untuned", "regressor", "paused", "gtl_head", "gtl_paused", "student"]
)
def test_saved_work_gives_stored_predictions(name, expected):
    assert_close(predict_queries(name), expected["predictions"][name])


def test_run_keeps_its_threshold(expected):
    assert jaxft.load("classifier").threshold_ == expected["threshold"]


@pytest.mark.parametrize("name", ["paused", "gtl_paused"])
def test_paused_run_resumes_to_stored_predictions(name, expected, monkeypatch):
    monkeypatch.setattr(Teacher, "fit", lambda *_: pytest.fail("The generator was fitted again."))
    history = format_v1.load_estimator(name).metrics_["history"]

    run_jaxft(f"{expected['commands'][name]} --out {name} --resume")

    resumed_history = format_v1.load_estimator(name).metrics_["history"]
    assert resumed_history[-1]["step"] > history[-1]["step"]
    assert resumed_history[1]["seconds"] == history[1]["seconds"]
    assert_close(predict_queries(name), expected["resumed_predictions"][name])
