"""The training loop and its checkpoints, on a two-parameter model that needs no compilation."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import grain
import numpy as np
import pytest

from jaxft import Checkpointer, InputError, StopReason, TrainingConfig, Validation, run_training
from jaxft.training import loop

DATASET = grain.MapDataset.range(1, 1000)
CONFIG = TrainingConfig(steps=12, validate_every=4)


def make_state():
    return {"total": np.float32(0), "checksum": np.float32(0)}


def train_step(state, batch):
    """`checksum` depends on the order of the batches."""
    state = {"total": state["total"] + batch, "checksum": state["checksum"] / 2 + batch}
    return state, {"loss": float(batch)}


class StubMultiStep:
    max_steps = 5

    def __init__(self, nan_batches=()):
        self.nan_batches = nan_batches
        self.call_sizes = []

    def run_steps(self, state, batches):
        self.call_sizes.append(len(batches))
        for batch in batches:
            state, _ = train_step(state, batch)
        return state, [math.nan if batch in self.nan_batches else batch for batch in batches]


def validate(state):
    """Best at step 8, where the total is 36."""
    return Validation(abs(float(state["total"]) - 36), snapshot={"total": np.array(state["total"])})


def get_losses(result):
    return [(record.step, record.train_loss, record.validation_loss) for record in result.history]


def test_loop_takes_batches_in_order_and_selects_best_step():
    records = []
    result = run_training(
        train_step,
        make_state(),
        DATASET,
        replace(CONFIG, steps=10),
        validate=validate,
        initial_validation_loss=36,
        on_step=records.append,
    )
    assert result.stop_reason == StopReason.STEPS
    assert result.state["total"] == 55
    assert records == result.history
    assert [record.train_loss for record in records] == [None, *range(1, 11)]
    validated = {r.step: r.validation_loss for r in records if r.validation_loss is not None}
    assert validated == {0: 36, 4: 26, 8: 0, 10: 19}
    assert result.best == (8, 0, {"total": 36})


def test_loop_ends_with_finite_dataset():
    result = run_training(train_step, make_state(), DATASET[:3], TrainingConfig(steps=None))
    assert (result.stop_reason, result.state["total"]) == (StopReason.STEPS, 6)


def test_calls_end_at_validations_and_share_a_record():
    step = StubMultiStep()
    result = run_training(step, make_state(), DATASET, replace(CONFIG, record_every_step=False))
    assert step.call_sizes == [1, 3, 1, 3, 2, 2]
    assert get_losses(result)[1:3] == [(1, 1, None), (4, 3, None)]


def test_early_stopping_counts_steps_after_best_validation():
    config = replace(CONFIG, steps=100, patience=8)
    result = run_training(train_step, make_state(), DATASET, config, validate=validate)
    assert (result.stop_reason, result.history[-1].step) == (StopReason.PATIENCE, 16)


@pytest.mark.parametrize(("planned_steps", "expected_step"), [(4, 12), (16, 16), (99, 48)])
def test_run_passes_planned_steps_only_while_validation_improves(planned_steps, expected_step):
    config = replace(CONFIG, steps=100, patience=40, planned_steps=planned_steps)
    result = run_training(train_step, make_state(), DATASET, config, validate=validate)
    assert (result.best.step, result.history[-1].step) == (8, expected_step)


def test_gains_below_min_delta_neither_become_best_nor_delay_early_stopping():
    def validate(state):
        return Validation(1 - 1e-3 * float(state["total"]))

    config = replace(CONFIG, steps=100, patience=4, min_delta=0.03)
    result = run_training(train_step, make_state(), DATASET, config, validate=validate)
    assert (result.best.step, result.history[-1].step) == (4, 8)


@pytest.mark.parametrize(("score", "expected_step"), [(0.05, 8), (0.2, 12)])
def test_patience_counts_from_step_zero_until_a_gain(score, expected_step):
    config = replace(CONFIG, steps=100, patience=8, min_delta=0.1, is_score_a_gain=True)
    result = run_training(
        train_step, make_state(), DATASET, config, validate=lambda _: Validation(1, score)
    )
    assert result.history[-1].step == expected_step


@pytest.mark.parametrize(
    ("nan_batches", "max_skipped_steps", "expected"),
    [
        ([6], 0, StopReason.DIVERGED),
        ([6, 9], 1, StopReason.STEPS),
        ([5, 6], 1, StopReason.DIVERGED),
        ([12], 1, StopReason.DIVERGED),
    ],
)
def test_consecutive_non_finite_losses_stop_training(nan_batches, max_skipped_steps, expected):
    config = replace(CONFIG, max_skipped_steps=max_skipped_steps)
    result = run_training(
        StubMultiStep(nan_batches), make_state(), DATASET, config, validate=validate
    )
    assert result.stop_reason == expected
    assert result.best.step >= 4


def test_non_finite_validation_loss_stops_training_and_is_never_best():
    result = run_training(
        train_step, make_state(), DATASET, CONFIG, validate=lambda _: Validation(math.nan)
    )
    assert (result.stop_reason, result.best) == (StopReason.DIVERGED, None)


def test_time_limit_pauses_and_restarts_on_resume(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def timed_step(state, batch):
        clock.seconds += 1
        return train_step(state, batch)

    config = replace(CONFIG, time_limit=3)
    for expected_step in (3, 6):
        checkpointer = Checkpointer(tmp_path)
        result = run_training(timed_step, make_state(), DATASET, config, checkpointer=checkpointer)
        assert (result.stop_reason, result.history[-1].step) == (
            StopReason.TIME_LIMIT,
            expected_step,
        )


@pytest.mark.parametrize("pause_step", [0, 3, 9])
def test_resumed_run_equals_uninterrupted_run(pause_step, tmp_path):
    expected = run_training(train_step, make_state(), DATASET, CONFIG, validate=validate)
    directory = tmp_path / "Project [2027]"
    polls = itertools.count()
    paused = run_training(
        train_step,
        make_state(),
        DATASET,
        CONFIG,
        validate=validate,
        checkpointer=Checkpointer(directory),
        should_stop=lambda: next(polls) == pause_step,
    )
    assert paused.stop_reason == StopReason.INTERRUPTED
    assert [path.name for path in directory.iterdir()] == [f"step_{pause_step}"]

    starts = []
    resumed = run_training(
        train_step,
        make_state(),
        DATASET,
        CONFIG,
        validate=validate,
        checkpointer=Checkpointer(directory),
        on_start=lambda history: starts.append(history[-1].step),
    )
    assert starts == [pause_step]
    assert resumed.state == expected.state
    assert resumed.best == expected.best
    assert get_losses(resumed) == get_losses(expected)


def test_checkpoint_of_another_state_is_rejected_by_name(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    run_training(train_step, make_state(), DATASET, CONFIG, checkpointer=checkpointer)
    with pytest.raises(InputError, match="'checksum', 'renamed' differ"):
        checkpointer.restore_latest({"total": np.float32(0), "renamed": np.float32(0)})


def test_config_rejects_zero_validation_interval():
    with pytest.raises(InputError, match="validate_every"):
        TrainingConfig(steps=1, validate_every=0)
