import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxft.gtl import GTLClassifier
from jaxft.gtl.__main__ import main
from jaxft.gtl.saved_run import load_run
from tests.language_models import make_fruit_table

X, Y = make_fruit_table()
X_TEST, Y_TEST = make_fruit_table(60, seed=1)
TRAIN = "train --data train.csv --target class --model tiny"


@pytest.fixture(autouse=True)
def working_directory(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny").symlink_to(tiny_llama)
    X.join(Y).to_csv("train.csv", index=False)
    X_TEST.assign(id=range(60)).to_csv("new.csv", index=False)


@pytest.fixture
def default_sigint_handler():
    """Install Python's handler, as a test process in the background ignores SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def run_expecting_error(capsys):
    def run_and_get_stderr(command):
        with pytest.raises(SystemExit, match=r"^2$"):
            run_gtl(command)
        return capsys.readouterr().err

    return run_and_get_stderr


def run_gtl(command):
    main(command.split())


def interrupt_at_step_7(record):
    if record["step"] == 7:
        signal.raise_signal(signal.SIGINT)


def test_draft_train_and_predict_match_the_estimator():
    run_gtl("draft --data train.csv --target class")
    metadata_path = Path("meta.json")
    text = metadata_path.read_text().replace('"subject": "colour"', '"subject": "skin"')
    metadata_path.write_text(text)
    run_gtl(f"{TRAIN} --meta meta.json --shots 6")
    run_gtl("predict run --data new.csv --keep id")
    run_gtl("predict tiny --meta meta.json --data new.csv --out zero.csv")

    classifier = GTLClassifier.load("run")
    predictions = pd.read_csv("predictions.csv")
    assert list(predictions) == ["id", "prediction", "proba_no", "proba_yes"]
    np.testing.assert_allclose(predictions.iloc[:, 2:], classifier.predict_proba(X_TEST))
    assert classifier.prompts(X_TEST)[0].count("The skin is") == 7
    zero_shot = GTLClassifier("tiny", metadata_path).fit().predict_proba(X_TEST)
    np.testing.assert_allclose(pd.read_csv("zero.csv").iloc[:, 1:], zero_shot)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (TRAIN, "a run already"),
        ("predict run --data train.csv --out train.csv", "would overwrite"),
        ("predict tiny --data new.csv", "not a run of jaxft.gtl"),
        (f"{TRAIN} --model ./absent --out other", "neither a directory"),
        (f"{TRAIN} --shots 1 --out other", "--shots 1 cannot cover 2 classes"),
        (f"{TRAIN} --packs-per-step 0 --out other", "--packs-per-step"),
        (f"{TRAIN} --test train.csv --out other", "also training rows"),
        (f"{TRAIN} --test new.csv --holdout 0.2 --out other", "not both"),
    ],
)
def test_commands_reject_invalid_arguments(command, message, run_expecting_error):
    run_gtl(TRAIN)
    assert message in run_expecting_error(command)


def test_train_drafts_metadata_from_all_rows_with_shots():
    X.assign(doors=["5more"] * 2 + [2, 4] * 11).join(Y).to_csv("train.csv", index=False)
    run_gtl(f"{TRAIN} --shots 2")
    assert GTLClassifier.load("run").meta_["feature_serialization"]["doors"]["type"] == "cat"


@pytest.mark.usefixtures("default_sigint_handler")
def test_corpus_training_resumes_exactly(run_expecting_error, capsys):
    Path("tables").mkdir()
    for seed in range(2):
        x, y = make_fruit_table(80, seed)
        x.join(y).to_csv(f"tables/{seed}.csv", index=False)
    train = "train --data tables --model tiny --steps 20 --learning-rate 3e-3"
    run_gtl(f"{train} --out uninterrupted")
    with pytest.raises(SystemExit, match="130"):
        run_gtl(f"{train} --callback {__name__}.interrupt_at_step_7")
    assert "unfinished run" in run_expecting_error(train)
    assert "seed" in run_expecting_error(f"{train} --resume --seed 1")
    assert "needs the run's --steps" in run_expecting_error(f"{train} --resume --steps 0")

    run_gtl(f"{train} --resume")

    # An interrupt takes effect after the call of several steps that is running.
    assert "Resuming at step 10" in capsys.readouterr().err
    run_gtl(f"{train} --resume")
    assert "finished already" in capsys.readouterr().err
    assert "steps" in run_expecting_error(f"{train} --resume --steps 21")
    assert "--meta" in run_expecting_error("predict run --data new.csv")
    expected_hash = GTLClassifier("uninterrupted").fit(X, Y).model_.compute_hash()
    assert GTLClassifier("run").fit(X, Y).model_.compute_hash() == expected_hash
    history = json.loads(Path("run/model/jaxft.json").read_text())["metrics"]["history"]
    assert history[-1]["validation_loss"] < 0.8 * history[0]["validation_loss"]
    assert [path.name for path in Path("run").iterdir()] == ["model"]


@pytest.mark.usefixtures("default_sigint_handler")
def test_head_training_resumes_exactly(run_expecting_error):
    train = f"{TRAIN} --steps 20"
    run_gtl(f"{train} --out uninterrupted")
    with pytest.raises(SystemExit, match="130"):
        run_gtl(f"{train} --callback {__name__}.interrupt_at_step_7")
    assert "objective" in run_expecting_error(f"{train} --resume --objective paper")
    expected = GTLClassifier.load("uninterrupted")

    # The second command finds the run finished.
    for _ in range(2):
        run_gtl(f"{train} --resume")
        resumed = GTLClassifier.load("run")
        assert resumed.verdict_ == expected.verdict_
        np.testing.assert_array_equal(resumed.predict_proba(X_TEST), expected.predict_proba(X_TEST))


@pytest.mark.parametrize(("flag", "row_count"), [("--test test.csv", 60), ("--holdout 0.5", 12)])
def test_train_scores_held_out_rows(flag, row_count, capsys):
    X_TEST.join(Y_TEST).to_csv("test.csv", index=False)
    run_gtl(f"{TRAIN} --steps 20 {flag}")
    assert f"on {row_count} held-out rows (unbiased)" in capsys.readouterr().out
    assert GTLClassifier.load("run").verdict_["test"]["rows"] == row_count


def test_corpus_training_validates_on_a_table_that_it_does_not_train_on(
    run_expecting_error, capsys
):
    Path("tables").mkdir()
    x, y = make_fruit_table(80)
    x.join(y).to_csv("tables/own.csv", index=False)
    # The opposite rule, so that learning the first table harms this one.
    x, y = make_fruit_table(80, seed=1)
    x.join(y.map({"no": "yes", "yes": "no"})).to_csv("tables/other.csv", index=False)
    train = "train --data tables --model tiny --steps 60 --learning-rate 3e-3 --demonstrations 0"
    assert "must be among" in run_expecting_error(f"{train} --validation-tables absent")
    assert "no table to train" in run_expecting_error(f"{train} --validation-tables own other")

    run_gtl(f"{train} --validation-tables other")

    verdict = load_run(Path("run")).verdict
    assert verdict["tables"] == {"validation": ["own"], "new_tables": ["other"]}
    assert verdict["kept"] == "untuned"
    assert "on the tables not trained on" in verdict["reason"]
    assert "of other tables: other" in capsys.readouterr().out
