"""The resumable training loop of fine-tuning, GTL and pre-training."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import PyTree

from jaxft.data.episodes import Dataset, iterate_dataset
from jaxft.errors import check_positive
from jaxft.training.checkpointing import BestStep, Checkpoint, Checkpointer, StepMetrics

# Interrupts and checkpoints wait for the call that is running.
MAX_CALL_SECONDS = 60
# The keys of `TrainingResult.seconds`.
ACTIVITIES: tuple[str, ...] = ("episodes", "steps", "validation", "checkpoints")


class StopReason(StrEnum):
    """Why training ended. Runs store the values."""

    STEPS = "steps"
    PATIENCE = "patience"
    DIVERGED = "diverged"
    TIME_LIMIT = "time limit"
    INTERRUPTED = "interrupted"


RESUMABLE_STOP_REASONS = (StopReason.TIME_LIMIT, StopReason.INTERRUPTED)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """When to validate and when to stop."""

    # None: until the time limit, or the end of the dataset.
    steps: int | None
    # Seconds in this process; the limit restarts when a run resumes.
    time_limit: float | None = None
    validate_every: int = 10
    # Stop this many steps after the best validation score. 0 disables early stopping.
    patience: int = 0
    # From this step on, stop at the first validation that is not the best.
    planned_steps: int | None = None
    # A step becomes the best if its score exceeds the best one by more than this.
    min_delta: float = 0.0
    # If true, `patience` counts from step 0 until a score exceeds `min_delta`.
    is_score_a_gain: bool = False
    # Stop after more consecutive steps than this whose loss is not finite.
    max_skipped_steps: int = 0
    # If false, the steps of one call share a record, with their mean loss.
    record_every_step: bool = True
    # Processes that prepare batches. 0 uses a thread.
    worker_count: int = 0

    def __post_init__(self) -> None:
        allow_zero = "steps", "patience", "min_delta", "max_skipped_steps", "worker_count"
        check_positive(self, (*allow_zero, "record_every_step", "is_score_a_gain"))


class Validation(NamedTuple):
    """The result of a `validate` function."""

    loss: float
    # The step with the highest score is the best. Default: minus the loss.
    score: float | None = None
    # Nested dicts of NumPy arrays, kept for the best step.
    snapshot: PyTree = None


@runtime_checkable
class MultiStep[State](Protocol):
    """A train step that takes up to `max_steps` batches in a call, such as `FusedTrainStep`."""

    max_steps: int

    def run_steps(self, state: State, batches: Sequence[PyTree]) -> tuple[State, list[float]]:
        """Take a step for each batch. Return the new state and the loss before each step."""
        ...


@dataclass(frozen=True)
class TrainingResult[State]:
    """The result of `run_training`."""

    # After the last step.
    state: State
    stop_reason: StopReason
    # Starts with step 0, and includes the steps before a resume.
    history: list[StepMetrics]
    # None if no validation ran.
    best: BestStep | None
    # By activity, in this process.
    seconds: dict[str, float]


def run_training[State](
    train_step: Callable[[State, PyTree], tuple[State, dict]] | MultiStep[State],
    state: State,
    dataset: Dataset,
    config: TrainingConfig,
    *,
    validate: Callable[[State], Validation] | None = None,
    initial_validation_loss: float | None = None,
    checkpointer: Checkpointer | None = None,
    on_start: Callable[[Sequence[StepMetrics]], object] = lambda history: None,
    on_step: Callable[[StepMetrics], object] = lambda metrics: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> TrainingResult[State]:
    """Train until `config` or `should_stop` ends the run, resuming from any checkpoint.

    Args:
        train_step: `train_step(state, batch) -> (state, metrics)` with `metrics["loss"]`, as from
            `jax.jit(make_train_step(...))`.
        state: The state at step 0: any pytree of arrays. A checkpoint replaces its values.
        dataset: A `grain.MapDataset` of batches. Step i + 1 takes `dataset[i]`.
        config: When to validate and when to stop.
        validate: Scores a state, every `config.validate_every` steps and at the end.
        initial_validation_loss: Recorded for step 0.
        checkpointer: Saves periodically and when the run pauses, and restores the latest step.
        on_start: Receives the history so far, before the first step.
        on_step: Receives each new record of the history.
        should_stop: Polled between calls of `train_step`. True pauses the run.

    Returns:
        The last state, why the run stopped, its history and its best validated step.
    """
    first_record = StepMetrics(0, 0.0, None, initial_validation_loss)
    restored = checkpointer.restore_latest(state) if checkpointer else None
    start = restored or Checkpoint(state, [first_record], None)
    on_start(start.history)
    if len(start.history) == 1:
        on_step(first_record)
    step_count = len(dataset) if config.steps is None else min(config.steps, len(dataset))
    multi_step = train_step if isinstance(train_step, MultiStep) else _SingleStep(train_step)
    loop = _Loop(multi_step, config, step_count, validate, checkpointer, *start)
    # Only one copy of the state may stay on the devices.
    del state, restored, start
    batches = iterate_dataset(dataset, loop.history[-1].step, config.worker_count)
    with closing(batches):
        stop_reason = loop.run(batches, on_step, should_stop)
    return TrainingResult(loop.state, stop_reason, loop.history, loop.best, loop.seconds)


@dataclass
class _SingleStep[State]:
    train_step: Callable[[State, PyTree], tuple[State, dict]]
    max_steps: int = 1

    def run_steps(self, state: State, batches: Sequence[PyTree]) -> tuple[State, list[float]]:
        state, metrics = self.train_step(state, batches[0])
        return state, [float(metrics["loss"])]


@dataclass
class _Loop[State]:
    train_step: MultiStep[State]
    config: TrainingConfig
    step_count: int
    validate: Callable[[State], Validation] | None
    checkpointer: Checkpointer | None
    state: State
    history: list[StepMetrics]
    best: BestStep | None
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(ACTIVITIES, 0.0))
    skipped_step_count: int = 0

    def run(
        self,
        batches: Iterator[PyTree],
        on_step: Callable[[StepMetrics], object],
        should_stop: Callable[[], bool],
    ) -> StopReason:
        start_time = time.monotonic() - self.history[-1].seconds
        deadline = self.history[-1].seconds + (self.config.time_limit or math.inf)
        while not (stop_reason := self._get_stop_reason(deadline, should_stop)):
            with self._time_activity("episodes"):
                next_batches = list(islice(batches, self._count_next_steps(deadline)))
            with self._time_activity("steps"):
                self.state, losses = self.train_step.run_steps(self.state, next_batches)
            if self._has_diverged(losses):
                return StopReason.DIVERGED
            records = self._make_records(losses, time.monotonic() - start_time)
            step = records[-1].step
            if step % self.config.validate_every == 0 or step == self.step_count:
                validated = self._add_validation(records[-1])
                if validated is None:
                    return StopReason.DIVERGED
                records[-1] = validated
            for record in records:
                self.history.append(record)
                on_step(record)
            if self.checkpointer and self.checkpointer.is_due and step < self.step_count:
                self._save()
        last = self.history[-1]
        if stop_reason in RESUMABLE_STOP_REASONS:
            # Save first: an uninterrupted run would not have had this validation.
            self._save()
            if last.step and last.validation_loss is None:
                self.history[-1] = self._add_validation(last) or last
        return stop_reason

    def _count_next_steps(self, deadline: float) -> int:
        """Count the steps up to the next full call, validation, last step or deadline."""
        last = self.history[-1]
        if last.step == 0:
            # A single step measures the seconds per step, and reports progress early.
            return 1
        periods = self.train_step.max_steps, self.config.validate_every
        remaining_seconds = min(MAX_CALL_SECONDS, deadline - last.seconds)
        return min(
            *(period - last.step % period for period in periods),
            self.step_count - last.step,
            math.ceil(remaining_seconds * last.step / max(last.seconds, 1e-9)),
        )

    def _has_diverged(self, losses: Sequence[float]) -> bool:
        for loss in losses:
            self.skipped_step_count = 0 if math.isfinite(loss) else self.skipped_step_count + 1
            if self.skipped_step_count > self.config.max_skipped_steps:
                return True
        # No later step can confirm that the parameters still give a finite loss.
        is_last_call = self.history[-1].step + len(losses) == self.step_count
        return is_last_call and self.skipped_step_count > 0

    def _make_records(self, losses: Sequence[float], seconds: float) -> list[StepMetrics]:
        last = self.history[-1]
        steps = range(last.step + 1, last.step + len(losses) + 1)
        if not self.config.record_every_step:
            steps = steps[-1:]
            losses = [float(np.mean(losses))]
        end_times = np.linspace(last.seconds, seconds, len(steps) + 1)[1:].tolist()
        return [
            StepMetrics(step, end_time, loss if math.isfinite(loss) else None, None)
            for step, end_time, loss in zip(steps, end_times, losses, strict=True)
        ]

    def _add_validation(self, record: StepMetrics) -> StepMetrics | None:
        """Return `record` with the validation loss, or None if that is not finite."""
        if self.validate is None:
            return record
        with self._time_activity("validation"):
            loss, score, snapshot = self.validate(self.state)
        if not math.isfinite(loss):
            return None
        score = -float(loss) if score is None else float(score)
        if self.best is None or score > self.best.score + self.config.min_delta:
            self.best = BestStep(record.step, score, snapshot)
        return record._replace(validation_loss=float(loss))

    def _save(self) -> None:
        if self.checkpointer:
            with self._time_activity("checkpoints"):
                self.checkpointer.save(Checkpoint(self.state, self.history, self.best))

    def _get_stop_reason(
        self, deadline: float, should_stop: Callable[[], bool]
    ) -> StopReason | None:
        last = self.history[-1]
        if last.step >= self.step_count:
            return StopReason.STEPS
        if self.config.patience and last.validation_loss is not None and self.best:
            has_gain = self.best.score > self.config.min_delta or not self.config.is_score_a_gain
            is_extension = last.step >= (self.config.planned_steps or math.inf)
            patience = 1 if is_extension else self.config.patience
            if last.step - (self.best.step if has_gain else 0) >= patience:
                return StopReason.PATIENCE
        if last.seconds >= deadline:
            return StopReason.TIME_LIMIT
        return StopReason.INTERRUPTED if should_stop() else None

    @contextmanager
    def _time_activity(self, activity: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.seconds[activity] += time.monotonic() - start_time
