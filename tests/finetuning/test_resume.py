"""Interrupting and resuming whole fits. `tests/training` tests the rules with stubs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from jaxft import FinetunedClassifier, finetune, load
from jaxft.cli import run_command
from jaxft.generators.base import TableSampler
from jaxft.generators.blend import Blend
from jaxft.generators.mixed import Mixed
from jaxft.generators.raw import Raw
from tests.tables import make_churn_frame

FRAME = make_churn_frame(120)
TEST_FRAME = make_churn_frame(40, seed=1)
X = FRAME.drop(columns="churn")
Y = FRAME.churn
TRAIN = "--data train.csv --target churn --model tiny.ckpt --learning-rate 1e-3 --patience 0"
SHORT_RUN = f"{TRAIN} --generator raw --steps 30"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Requires POSIX signals")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, tiny_checkpoint):
    monkeypatch.chdir(tmp_path)
    Path("tiny.ckpt").symlink_to(tiny_checkpoint)
    FRAME.to_csv("train.csv", index=False)
    # Rendering the report is slow, and no test here reads it.
    monkeypatch.setattr("jaxft.finetuning.saved_run.render_report", lambda *_: "")
    # A pytest process that was started in the background ignores SIGINT, as would its children.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def run_finetune(arguments):
    run_command(finetune.Options, finetune.finetune, arguments.split())


def run_expecting_error(arguments, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        run_finetune(arguments)
    return capsys.readouterr().err


def start_subprocess(arguments, wait_for):
    """Start the command, and return its process once it has printed `wait_for`."""
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", "jaxft.finetune", *arguments.split()],
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    for line in process.stdout:
        if wait_for in line:
            break
    return process


def assert_same_model(actual, expected):
    assert actual.verdict_["kept"] == "tuned"
    assert actual.verdict_ == expected.verdict_
    np.testing.assert_array_equal(
        actual.predict_proba(TEST_FRAME), expected.predict_proba(TEST_FRAME)
    )


def interrupt_at_step_15(record):
    if record["step"] == 15:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_run_killed_at_random_times_resumes_to_same_model():
    arguments = f"{TRAIN} --generator raw+augment --steps 600 --holdout 0.1"
    run_finetune(f"{arguments} --out uninterrupted")
    checkpoint_names = set()
    delays = np.random.default_rng(0).uniform(0, 3, 10)
    # On a busy machine, only a delay from the first step reaches a checkpoint.
    for line, delay in zip(["Model:", "step "] * 5, delays, strict=True):
        with start_subprocess(f"{arguments} --resume", wait_for=line) as process:
            time.sleep(delay)
            process.kill()
        assert process.returncode in (-signal.SIGKILL, 0)
        checkpoint_names |= {path.name for path in Path("run/checkpoints").glob("step_*")}
    run_finetune(f"{arguments} --resume")

    assert checkpoint_names
    assert_same_model(load("run"), load("uninterrupted"))
    assert {path.name for path in Path("run").iterdir()} == {"metrics.json", "model", "report.html"}


@pytest.mark.slow
def test_run_that_crashes_at_each_rename_resumes_to_same_model(monkeypatch):
    """A kill at a random time rarely coincides with a rename."""
    run_finetune(f"{SHORT_RUN} --out uninterrupted")
    monkeypatch.setattr("jaxft.training.checkpointing.SAVE_INTERVAL_FACTOR", 10**6)
    # The run that is being replaced must stay readable throughout.
    run_finetune(f"{SHORT_RUN} --steps 0")
    crashed_renames = set()

    def make_crashing(rename):
        def crash_once(source, target):
            key = source.name, Path(target).name, Path(target).parent.name
            if "orbax" not in source.name and key not in crashed_renames:
                crashed_renames.add(key)
                raise SystemExit("crash")
            return rename(source, target)

        return crash_once

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, make_crashing(getattr(Path, name)))
    for _ in range(20):
        try:
            run_finetune(f"{SHORT_RUN} --resume --overwrite")
            break
        except SystemExit:
            assert load("run").predict(TEST_FRAME).shape == (40,)
    assert len(crashed_renames) >= 8
    assert_same_model(load("run"), load("uninterrupted"))


def test_time_limit_saves_best_step_and_resumes_to_same_model(capsys):
    arguments = f"{SHORT_RUN} --no-fallback"
    run_finetune(f"{arguments} --time-limit 1e-9")
    assert "--resume" in capsys.readouterr().out
    assert load("run").verdict_["best_step"] == 1
    assert "--resume" in run_expecting_error(arguments, capsys)
    for flags, key in (
        ("--seed 1", "seed"),
        ("--steps 29", "steps"),
        ("--ignore plan", "data"),
        ("--detach-context False", "detach_context"),
    ):
        assert f"'{key}'" in run_expecting_error(f"{arguments} --resume {flags}", capsys)

    run_finetune(f"{arguments} --resume")
    assert "Resuming at step 1" in capsys.readouterr().err
    run_finetune(f"{arguments} --out uninterrupted")
    assert_same_model(load("run"), load("uninterrupted"))


def test_more_steps_extend_a_finished_run(capsys):
    arguments = f"{TRAIN} --generator raw --no-fallback"
    run_finetune(f"{arguments} --steps 10")
    assert "unfinished" not in run_expecting_error(f"{arguments} --steps 30", capsys)
    run_finetune(f"{arguments} --resume")
    assert "had finished already" in capsys.readouterr().out

    run_finetune(f"{arguments} --steps 30 --resume")
    assert "Resuming at step 10" in capsys.readouterr().err
    run_finetune(f"{arguments} --steps 30 --out uninterrupted")
    assert load("run").metrics_["history"][-1]["step"] == 30
    assert_same_model(load("run"), load("uninterrupted"))


def test_paused_extension_keeps_the_model_of_a_run_that_stopped_early(capsys):
    arguments = f"{TRAIN} --generator raw --learning-rate 1e-12"
    run_finetune(f"{arguments} --steps 20 --patience 1")
    expected_metrics = load("run").metrics_
    assert expected_metrics["ended_by"] == "patience"

    for _ in range(2):
        run_finetune(f"{arguments} --steps 30 --resume --time-limit 1e-9")
        assert "is unchanged" in capsys.readouterr().out
        assert load("run").metrics_ == expected_metrics
    run_finetune(f"{arguments} --steps 30 --resume")
    assert "Resuming at step 2" in capsys.readouterr().err
    assert load("run").metrics_["history"][-1]["step"] == 30


def test_time_limit_ends_generator_with_untuned_model_and_resumes(capsys):
    arguments = f"{TRAIN} --generator teacher --steps 5 --no-fallback"
    run_finetune(f"{arguments} --time-limit 1e-9")
    assert "generator took the whole time limit" in capsys.readouterr().out
    assert load("run").verdict_["kept"] == "untuned"
    run_finetune(f"{arguments} --resume")
    assert load("run").verdict_["kept"] == "tuned"


def test_resuming_finished_run_changes_nothing(capsys):
    run_finetune(SHORT_RUN)
    expected_metrics = Path("run/metrics.json").read_text()
    # The omitted --steps comes from the stored recipe.
    run_finetune(f"{TRAIN} --generator raw --resume")
    assert "finished already" in capsys.readouterr().out
    FRAME[1:].to_csv("train.csv", index=False)
    assert "other 'data'" in run_expecting_error(f"{SHORT_RUN} --resume", capsys)
    assert Path("run/metrics.json").read_text() == expected_metrics


@pytest.mark.slow
def test_sigint_to_process_group_saves_run_and_terminates_workers(all_cores):
    flags = "--generator mixed --workers 1 --steps 100000 --no-fallback --callback builtins.print"
    with start_subprocess(f"{TRAIN} {flags}", wait_for="'step': 15") as process:
        workers = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        output = process.stdout.read()
    assert process.returncode == 130
    assert "Traceback" not in output
    assert json.loads(Path("run/metrics.json").read_text())["ended_by"] == "interrupted"
    assert load("run").verdict_["best_step"] >= 10
    assert len(workers) >= 2
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


def test_sigint_saves_best_step_and_exits_with_130():
    with pytest.raises(SystemExit, match="130"):
        run_finetune(f"{SHORT_RUN} --no-fallback --callback {__name__}.interrupt_at_step_15")
    classifier = load("run")
    assert classifier.metrics_["ended_by"] == "interrupted"
    assert classifier.verdict_["best_step"] >= 10
    assert Path("run/checkpoints/step_15").is_dir()


class CountingGenerator:
    def __init__(self, generator):
        self.generator = generator
        self.fit_count = 0

    def fit(self, table, request):
        self.fit_count += 1
        return self.generator.fit(table, request)


class CustomSampler:
    """A generator that is its own sampler, which checkpoints cannot serialize."""

    def fit(self, table, request):
        self.sampler = TableSampler((table,))
        return self

    def sample(self, rng, row_count):
        return self.sampler.sample(rng, row_count)


@pytest.mark.parametrize(
    ("generator", "expected_fit_count"),
    [
        (Blend([Raw(), Mixed(mixtures=1, classifiers=2)]), 2),
        pytest.param(CustomSampler(), 4, marks=pytest.mark.slow),
    ],
)
def test_interrupted_estimator_is_fitted_and_resumes(generator, expected_fit_count):
    def fit(classifier, **options):
        return classifier.fit(X[:90], Y[:90], X_val=X[90:], y_val=Y[90:], **options)

    options = {"steps": 30, "learning_rate": 3e-3, "folds": 2, "fallback": False}
    classifier = FinetunedClassifier("tiny.ckpt", CountingGenerator(generator), **options)
    with pytest.raises(KeyboardInterrupt):
        fit(classifier.set_params(callback=interrupt_at_step_15), checkpoints="checkpoints")
    assert classifier.metrics_["history"][-1]["step"] == 15
    assert not list(Path("checkpoints").rglob("*.p*kl*"))

    fit(classifier.set_params(callback=None), checkpoints="checkpoints")
    assert classifier.generator.fit_count == expected_fit_count
    assert_same_model(classifier, fit(FinetunedClassifier("tiny.ckpt", generator, **options)))


class InterruptedGenerator:
    def fit(self, table, request):
        raise KeyboardInterrupt


def test_sigint_before_training_saves_untuned_model_unless_a_run_exists():
    run_finetune(f"{SHORT_RUN} --out existing")
    arguments = f"{SHORT_RUN} --generator {__name__}.InterruptedGenerator --overwrite"
    for directory, expected in (("new", "untuned"), ("existing", "tuned")):
        with pytest.raises(SystemExit, match="130"):
            run_finetune(f"{arguments} --out {directory}")
        assert load(directory).verdict_["kept"] == expected


def test_failed_run_does_not_block_its_directory(capsys):
    assert "callback" in run_expecting_error(f"{SHORT_RUN} --callback absent.log", capsys)
    arguments = f"{SHORT_RUN} --learning-rate 1e30 --no-fallback"
    assert "diverged" in run_expecting_error(arguments, capsys)
    run_finetune(SHORT_RUN)
    assert load("run").verdict_["kept"] == "tuned"
