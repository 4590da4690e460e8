"""A trial, which is one method on one fold, and the store of finished trials."""

import multiprocessing
import threading
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

import numpy as np

from jaxft import runtime
from jaxft.baselines import BASELINES
from jaxft.config import FinetuneConfig, Task
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.leakage.rows import RowStructure
from jaxft.data.outliers import clip_features, clip_table, find_feature_bounds
from jaxft.data.splits import VALIDATION_FRACTION, make_holdout_split, make_kfold_splits
from jaxft.data.table import RowIndices, Table
from jaxft.errors import InputError
from jaxft.finetuning.inputs import prepare_inputs
from jaxft.finetuning.pipeline import run_finetuning
from jaxft.storage import (
    Fingerprint,
    check_fingerprint,
    check_keys,
    read_json,
    report_corruption,
    write_json,
)

UNTUNED = "untuned"
FOLD_COUNT = 5

FORMAT_VERSION = 1
FINGERPRINT_FILE = "contest.json"
TRIALS_DIRECTORY = "cells"
RESULTS_FILE = "results.csv"
FOLDS_FILE = "folds.csv"
CURVES_FILE = "curves.csv"
PLOT_FILE = "results.png"
OUTPUT_FILES = (RESULTS_FILE, FOLDS_FILE, CURVES_FILE, PLOT_FILE)

# A Dask worker has many threads, but a trial uses every core and its duration is reported.
_TRIAL_LOCK = threading.Lock()


class Fold(NamedTuple):
    training: RowIndices
    validation: RowIndices
    test: RowIndices


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """The result of one trial. The fields are the keys of its JSON file.

    Attributes:
        method: "untuned", or the name of a generator or a baseline.
        fold: The fold's index.
        seconds: The duration of fitting and predicting.
        error: The exception of a failed trial, which has no other results.
        predictions: Class probabilities or means, of shape (test rows, classes or 1).
        kept: For a generator, the model that was selected: "tuned" or "untuned".
        curve: For a generator, pairs of step and validation loss. Step 0 is the untuned model.
        device: The description of the device.
    """

    method: str
    fold: int
    seconds: float | None = None
    error: str | None = None
    predictions: list[list[float]] | None = None
    kept: str | None = None
    curve: list[list[float]] | None = None
    device: str | None = None

    @classmethod
    def from_error(cls, method: str, fold_index: int, error: Exception) -> Self:
        """Return the result of a trial that raised `error`."""
        return cls(method=method, fold=fold_index, error=f"{type(error).__name__}: {error}")


class _MethodOutput(NamedTuple):
    predictions: np.ndarray
    selected_model: str | None = None
    curve: list[list[float]] | None = None


def make_folds(table: Table, seed: int) -> list[Fold]:
    """Return five 60/20/20 folds with disjoint test rows, each training on every class."""
    rng = np.random.default_rng(seed)
    folds = []
    for remaining, test in make_kfold_splits(table, FOLD_COUNT, rng):
        training, validation = make_holdout_split(table.take(remaining), VALIDATION_FRACTION, rng)
        folds.append(Fold(remaining[training], remaining[validation], test))
    return folds


def run_trial(
    method: str,
    fold_index: int,
    fold: Fold,
    rows: LabeledFrame,
    structure: RowStructure,
    config: FinetuneConfig,
    task: Task,
) -> TrialResult:
    """Fit `method` on the training and validation rows of `fold`, and predict its test rows.

    An exception is returned as a failed result, so that the other trials continue.
    """
    with _TRIAL_LOCK:
        runtime.configure_runtime()
        start_time = time.monotonic()
        run_method = _run_baseline if method in BASELINES[task] else _run_network
        try:
            output = run_method(method, fold, rows, structure, config, task)
            if not np.isfinite(output.predictions).all():
                raise FloatingPointError("the predictions are not finite")
        except Exception as error:
            return TrialResult.from_error(method, fold_index, error)
        return TrialResult(
            method=method,
            fold=fold_index,
            seconds=time.monotonic() - start_time,
            predictions=output.predictions.reshape(len(fold.test), -1).tolist(),
            kept=output.selected_model,
            curve=output.curve,
            device=runtime.describe_device(),
        )


def _run_baseline(
    method: str,
    fold: Fold,
    rows: LabeledFrame,
    structure: RowStructure,
    config: FinetuneConfig,
    task: Task,
) -> _MethodOutput:
    """Encode and clip the columns as a fine-tune does, and fit a baseline on them."""
    training, validation, test = map(rows.take, fold)
    schema, table = encode_without_leaks(training, structure.apply(config), task)
    training_count = len(table)
    table = table.concatenate_rows(schema.encode(validation))
    x_test = schema.encode_features(test.x)
    if config.robust_scaling:
        x_test = clip_features(x_test, find_feature_bounds(table))
        table = clip_table(table)
    predict = BASELINES[task][method](
        table.take(np.arange(training_count)),
        table.take(np.arange(training_count, len(table))),
        config.draw_seed(),
    )
    return _MethodOutput(predict(x_test))


def _run_network(
    method: str,
    fold: Fold,
    rows: LabeledFrame,
    structure: RowStructure,
    config: FinetuneConfig,
    task: Task,
) -> _MethodOutput:
    training, validation, test = map(rows.take, fold)
    if multiprocessing.current_process().daemon:
        # A Dask worker cannot start processes. A thread prepares the same episodes.
        config = config.with_options(workers=0)
    if method == UNTUNED:
        config = config.with_options(generator="raw", steps=0, verbose=False)
    else:
        config = config.with_options(generator=method, verbose=False)
    result = run_finetuning(prepare_inputs(config, task, training, validation, structure=structure))
    if result.is_interrupted:
        raise KeyboardInterrupt
    predictions = result.predictor.predict_points(result.inputs.schema.encode_features(test.x))
    if method == UNTUNED:
        return _MethodOutput(predictions)
    metrics = result.to_run().metrics
    curve = [
        [record["step"], record["validation_loss"]]
        for record in metrics.get("history", ())
        if record["validation_loss"] is not None
    ]
    return _MethodOutput(predictions, metrics["verdict"]["kept"], curve)


def read_fingerprint(directory: Path) -> Fingerprint | None:
    """Return the fingerprint of the comparison in `directory`, or None if it has none."""
    path = directory / FINGERPRINT_FILE
    return read_json(path) if path.exists() else None


class TrialStore:
    """The trials of one comparison, as one JSON file each."""

    def __init__(self, directory: Path, fingerprint: Fingerprint) -> None:
        """Write `fingerprint` to `directory`, or check it against the stored one.

        Args:
            directory: The comparison's output directory.
            fingerprint: Everything that a trial's result depends on, except its method and fold.
        """
        self._trials_directory = directory / TRIALS_DIRECTORY
        fingerprint = {"format_version": FORMAT_VERSION, **fingerprint}
        stored = read_fingerprint(directory)
        if stored is not None:
            check_fingerprint(stored, fingerprint, directory, "a comparison")
        elif any((directory / name).exists() for name in (*OUTPUT_FILES, TRIALS_DIRECTORY)):
            raise InputError(
                f"{directory} has result files but no {FINGERPRINT_FILE}, so they are not from a "
                "comparison. Choose another --out."
            )
        else:
            write_json(directory / FINGERPRINT_FILE, fingerprint)

    def read_finished(
        self, method: str, fold_index: int, test_row_count: int
    ) -> TrialResult | None:
        """Return the stored trial, or None if it is missing or failed and so must be run."""
        path = self._get_path(method, fold_index)
        if not path.exists():
            return None
        stored = read_json(path)
        with report_corruption(path, "Delete it to run the trial again."):
            check_keys(stored, (field.name for field in fields(TrialResult)))
            trial = TrialResult(**stored)
            if trial.error is not None:
                return None
            if (trial.method, trial.fold) != (method, fold_index):
                raise ValueError(f"it has method={trial.method!r} and fold={trial.fold!r}")
            _check_result(trial, test_row_count)
        return trial

    def write(self, trial: TrialResult) -> None:
        """Store `trial` atomically."""
        write_json(self._get_path(trial.method, trial.fold), asdict(trial))

    def _get_path(self, method: str, fold_index: int) -> Path:
        name = quote(method.replace(" ", "-"), safe="+")
        return self._trials_directory / f"{name}.{fold_index}.json"


def _check_result(trial: TrialResult, test_row_count: int) -> None:
    predictions = np.array(trial.predictions, float)
    if predictions.shape[:-1] != (test_row_count,) or not np.isfinite(predictions).all():
        raise ValueError(f"its predictions are not finite numbers for {test_row_count} rows")
    if trial.curve and np.array(trial.curve, float).shape[1:] != (2,):
        raise ValueError("its curve is not a list of steps and losses")
    if not isinstance(trial.seconds, int | float):
        raise ValueError(f"it has seconds={trial.seconds!r}")
