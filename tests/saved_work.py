"""Helpers for the tests of saving and corruption, which use the version 1 fixtures."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import jaxft
from jaxft.gtl import GTLClassifier
from jaxft.training.checkpointing import Checkpoint, StepMetrics
from tests.checkpoints.test_format_v1 import FIXTURE_DIRECTORY


def enter_fixture_copy(directory, monkeypatch):
    """Copy the fixtures to `directory`, and make it the working directory."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, directory))


def load_run(directory):
    return GTLClassifier.load(directory) if "gtl" in str(directory) else jaxft.load(directory)


def upgrade_run(directory):
    """Save the run again, in the current format."""
    load_run(directory).save(directory, overwrite=True)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@contextmanager
def edit_json(path):
    content = json.loads(Path(path).read_text())
    yield content
    Path(path).write_text(json.dumps(content))


def delete_key(content, dotted_key):
    *parent_keys, key = [int(key) if key.isdigit() else key for key in dotted_key.split(".")]
    for parent_key in parent_keys:
        content = content[parent_key]
    del content[key]


def make_state(step, size=4):
    return {"params": np.random.default_rng(step).random(size, np.float32)}


def save_step(checkpointer, step, size=4):
    """Save a checkpoint whose state depends on `step`."""
    history = [StepMetrics(step, 0.0, None, None)]
    checkpointer.save(Checkpoint(make_state(step, size), history, None))


def restore_step(checkpointer):
    """Return the latest step, after checking that its state is what `save_step` wrote."""
    checkpoint = checkpointer.restore_latest(make_state(0))
    step = checkpoint.history[-1].step
    np.testing.assert_array_equal(checkpoint.state["params"], make_state(step)["params"])
    return step
