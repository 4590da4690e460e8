"""Running a comparison: every method on every fold, resumably."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from jaxft import runtime
from jaxft.baselines import BASELINES
from jaxft.checkpoints.loading import MODEL_NAMES, load_model
from jaxft.comparison.executors import Tasks, open_executor
from jaxft.comparison.results import (
    collect_learning_curves,
    plot_results,
    score_trials,
    summarize_trials,
)
from jaxft.comparison.trials import (
    CURVES_FILE,
    FOLD_COUNT,
    FOLDS_FILE,
    PLOT_FILE,
    RESULTS_FILE,
    UNTUNED,
    TrialResult,
    TrialStore,
    make_folds,
    read_fingerprint,
    run_trial,
)
from jaxft.config import FinetuneConfig, Task
from jaxft.data.columns import mask_undeclared_na
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.leakage.rows import detect_row_structure
from jaxft.data.output import write_table
from jaxft.data.schema import Schema
from jaxft.data.table import Table
from jaxft.errors import InputError
from jaxft.finetuning.evaluation import list_unscored_classes
from jaxft.finetuning.inputs import check_row_count, make_prediction_options
from jaxft.finetuning.messages import format_bound_messages
from jaxft.generators.registry import get_generator
from jaxft.models.model import Model
from jaxft.report.text import format_unscored_classes
from jaxft.storage import Fingerprint, compute_hash, write_atomically

# These change no result, or are identified otherwise: by the model's hash or the trial's method.
NON_FINGERPRINT_OPTIONS = ("callback", "generator", "model", "verbose", "workers")


def run_comparison(
    rows: LabeledFrame,
    generators: Sequence[str],
    config: FinetuneConfig,
    task: Task,
    output_directory: Path,
    *,
    splits: int = FOLD_COUNT,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Cross-validate `generators`, the untuned model and the baselines on the same folds.

    Args:
        rows: The labeled rows.
        generators: The generators' names, as `get_generator` takes them.
        config: The options of every fine-tune, except its generator.
        task: The type of the target.
        output_directory: Receives the trials, three CSV files and a plot. Finished trials that it
            has already are reused.
        splits: How many of the five folds to run.
        scheduler: The address of a Dask scheduler. By default, trials run in this process.

    Returns:
        One row for each method, as in results.csv.
    """
    # Fail on an unknown name before any trial runs.
    for generator in generators:
        get_generator(generator)
    if not 1 <= splits <= FOLD_COUNT:
        raise InputError(f"--splits must be from 1 to {FOLD_COUNT}, not {splits}.")
    seed = config.random_state
    if seed is None:
        raise InputError("A comparison needs a --seed, so that all its trials use the same folds.")
    runtime.configure_runtime()
    config = config.validate().adopt_stored(read_fingerprint(output_directory))
    rows, structure = detect_row_structure(rows, config, task)
    labels = rows.encode_labels(config, task)
    folds = make_folds(labels, seed)[:splits]
    if min(len(indices) for fold in folds for indices in fold) < 2:
        with structure.explain_errors():
            raise InputError(f"{labels.describe_rows()} are too few for five folds.")
    model = load_model(config.model, task)
    check_row_count(max(len(f.training) + len(f.validation) for f in folds))
    # This schema decides the column types. Each trial infers its own category codes.
    schema, table = encode_without_leaks(rows, structure.apply(config), task)
    fingerprint = _compute_fingerprint(rows, model, config, task)
    rows = replace(rows, x=mask_undeclared_na(rows.x, schema.features))
    trial_config = _resolve_trial_config(config, schema)
    methods = [UNTUNED, *dict.fromkeys(generators), *BASELINES[task]]
    keys = [(method, index) for index in range(splits) for method in methods]

    def log(message: str) -> None:
        if config.verbose:
            print(message, file=sys.stderr)

    with open_executor(scheduler) as execute:
        store = TrialStore(output_directory, fingerprint)
        trials = {}
        tasks: Tasks = {}
        for method, index in keys:
            if trial := store.read_finished(method, index, len(folds[index].test)):
                trials[method, index] = trial
            else:
                tasks[method, index] = partial(
                    run_trial, method, index, folds[index], rows, structure, trial_config, task
                )
        log(f"Scheduler: {scheduler}." if scheduler else f"Device: {runtime.describe_device()}.")
        options = make_prediction_options(config, model)
        for message in (
            *schema.format_messages(rows.missing_target_count),
            *structure.format_messages(),
            *format_bound_messages(schema, table, options),
        ):
            log(message)
        log(f"{len(keys)} trials, of which {len(trials)} are finished.")
        for trial in execute(tasks):
            store.write(trial)
            trials[trial.method, trial.fold] = trial
            log(f"[{len(trials)}/{len(keys)}] {_format_trial(trial)}")

    test_tables = [labels.take(fold.test) for fold in folds]
    test_labels = np.concatenate([test_table.y for test_table in test_tables])
    if unscored_classes := list_unscored_classes(test_labels, schema.target):
        log(format_unscored_classes(unscored_classes, "test"))
    return _write_results([trials[key] for key in keys], test_tables, output_directory)


def _compute_fingerprint(
    rows: LabeledFrame, model: Model, config: FinetuneConfig, task: Task
) -> Fingerprint:
    """Hash the contents of the data and the model, to detect a changed file of the same name."""
    data_hash = compute_hash(rows.x.to_csv(index=False), rows.y.to_csv(index=False))
    options = {
        name: value
        for name, value in config.to_dict().items()
        if name not in NON_FINGERPRINT_OPTIONS
    }
    return {"data": data_hash, "model": model.compute_hash(), **options, "task": task}


def _resolve_trial_config(config: FinetuneConfig, schema: Schema) -> FinetuneConfig:
    """Make explicit what `schema` inferred from all the rows, so that every fold agrees."""
    # A rare "3+" makes a column categorical also in the folds that do not train on that row.
    categorical = [column.name for column in schema.features if column.kind == "category"]
    if config.groups is not None:
        categorical.append(config.groups)
    # A fold may have too few rows for a leak to be detected.
    leaks = [column.name for column in schema.columns if column.kind in ("counter", "target copy")]
    return config.with_options(
        # A cluster's workers have other working directories.
        model=config.model if config.model in MODEL_NAMES else Path(config.model).absolute(),
        categorical=tuple(categorical),
        ignore=(*config.ignore, *leaks),
    )


def _format_trial(trial: TrialResult) -> str:
    status = f"failed: {trial.error}" if trial.error else f"{trial.seconds:.1f} s"
    return f"{trial.method}, fold {trial.fold}: {status}"


def _write_results(
    trials: list[TrialResult], test_tables: list[Table], output_directory: Path
) -> pd.DataFrame:
    results = summarize_trials(trials, test_tables)
    write_table(results, output_directory / RESULTS_FILE)
    write_table(score_trials(trials, test_tables), output_directory / FOLDS_FILE)
    write_table(collect_learning_curves(trials), output_directory / CURVES_FILE)
    with write_atomically(output_directory / PLOT_FILE) as plot_path:
        plot_results(results, plot_path)
    return results
