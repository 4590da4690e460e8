"""`jaxft finetune`: fine-tune on a table file, and save the run."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxft.cli import run_command
from jaxft.config import MAX_TRAINING_FILE_ROWS, FinetuneConfig, ReadOptions, Task
from jaxft.errors import InputError
from jaxft.finetuning.decision_config import DecisionConfig, is_default_decision
from jaxft.signals import defer_sigint

# The library is imported inside the functions, so that --help starts quickly.
if TYPE_CHECKING:
    from jaxft.data.labeled_frame import LabeledFrame
    from jaxft.data.leakage.rows import RowStructure
    from jaxft.data.table import Table
    from jaxft.finetuning.inputs import FinetuneInputs
    from jaxft.finetuning.saved_run import Run
    from jaxft.storage import Fingerprint
    from jaxft.training.run_directory import RunDirectory

DEMO_HOLDOUT = 0.5
# Rows and features.
DEMO_SHAPE = 600, 8


@dataclass
class FileOptions:
    data: Path | None = None
    """The training table, as CSV, TSV, Parquet, xlsx or ARFF. Without it, a demo runs."""
    target: str | None = None
    """The column to predict."""
    task: Task = "classification"
    """Whether the target is a class label or a numeric value."""
    out: Path | None = None
    """The directory for the model, metrics and report. Default: run (a demo saves nothing)."""
    resume: bool = False
    """Continue the run in --out, if it was killed, interrupted or reached its time limit."""
    overwrite: bool = False
    """Replace the run in --out."""
    test: Path | None = None
    """A labeled table that training and selection never see, for an unbiased score."""
    test_skip_lines: tuple[int, ...] = ()
    """The line numbers to skip in that table."""
    holdout: float | None = None
    """The fraction of the rows to hold out for that score. The saved model then uses them too."""
    importance: bool = False
    """Measure how much the model relies on each column, by permuting its values in unseen rows."""


@dataclass
class Options(ReadOptions, DecisionConfig, FinetuneConfig, FileOptions):
    """Fine-tune a tabular foundation model on a table, and report how good the model is."""

    model: str | None = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """tabpfn-v2 (the default), tabpfn-v2-original, tabicl-v1, tabicl-v1.1, tabicl-v2, tabdpt-1.1,
    tabdpt-1.3, small, mini (the demo's), or a checkpoint's path."""


class TestRows(NamedTuple):
    """The encoded rows of --test or --holdout."""

    table: Table
    # The line numbers in --data of the rows of --holdout.
    lines: list[int] | None = None


def finetune(options: Options) -> None:
    """Run the command. After Ctrl-C, save the best model so far and raise `KeyboardInterrupt`."""
    options = replace(
        options, model=options.model or (FinetuneConfig.model if options.data else "mini")
    )
    config = options.validate()
    decision_config = options.validate_decision()
    rows, test = _read_rows(options)
    if not options.data:
        model = "the embedded model 'mini'" if config.model == "mini" else config.model
        print(f"This is a demo on {model} and a synthetic XOR problem with six useless columns.")
        print("Tuning gains much on such a table, and far less or nothing on many others.")
        print("For your own table, give --data and --target.", flush=True)

    from jaxft.finetuning.pipeline import run_finetuning
    from jaxft.finetuning.saved_run import RUN_FORMAT, read_decision_options
    from jaxft.runtime import configure_runtime
    from jaxft.training.run_directory import RunDirectory

    configure_runtime()
    path = options.out or (Path("run") if options.data else None)
    if path is None:
        inputs, test_rows = _prepare_inputs(options, config, rows, test, stored=None)
        result = run_finetuning(inputs)
        _assess_and_print(result.to_run(), inputs, test_rows, options)
        is_interrupted = result.is_interrupted
    else:
        directory = RunDirectory(
            path=path, run_format=RUN_FORMAT, resume=options.resume, overwrite=options.overwrite
        )
        stored = directory.read_fingerprint()
        if stored and is_default_decision(decision_config):
            options = replace(options, **read_decision_options(path, stored))
        inputs, test_rows = _prepare_inputs(options, config, rows, test, stored)
        with directory.open():
            is_interrupted = _run_in_directory(inputs, test_rows, options, directory)
    if is_interrupted:
        raise KeyboardInterrupt


def _run_in_directory(
    inputs: FinetuneInputs, test: TestRows | None, options: Options, directory: RunDirectory
) -> bool:
    """Train or resume, test and save. Return whether Ctrl-C was pressed."""
    from jaxft.checkpoints.run_layout import REPORT
    from jaxft.finetuning.assessment import add_held_out_rows
    from jaxft.finetuning.pipeline import run_finetuning
    from jaxft.finetuning.saved_run import is_run_directory, load_run, save_run
    from jaxft.training.loop import RESUMABLE_STOP_REASONS

    path = directory.path
    is_interrupted = False
    has_finished = directory.has_finished(inputs.fingerprint)
    if has_finished:
        print(f"The run in {path} had finished already.")
        run = load_run(path)
    else:
        result = run_finetuning(inputs, directory.checkpointer)
        is_interrupted = result.is_interrupted
        is_trained = result.report and result.report.best_step
        if is_interrupted and not is_trained and is_run_directory(path):
            print(f"Nothing was trained, so the model in {path} is unchanged.")
            return True
        if result.stop_reason in RESUMABLE_STOP_REASONS:
            # Extending a run that stopped early repeats its steps.
            saved_step = directory.get_extended_step(inputs.fingerprint)
            if saved_step > (result.report.history[-1].step if result.report else 0):
                print(f"The model in {path} is unchanged, as training has not passed its step.")
                directory.finish(result.stop_reason)
                return is_interrupted
        run = result.to_run()
    with defer_sigint(partial(print, file=sys.stderr)) as interrupt:
        run = _assess_and_print(run, inputs, test, options)
        if test and test.lines and not has_finished:
            run = add_held_out_rows(run, test.table, test.lines)
            print(f"The saved model also predicts from the {len(test.lines):,} held-out rows.")
        save_run(run, path, overwrite=True)
        print(f"\nSaved to {path}. The report is {path / REPORT}.")
        directory.finish(run.metrics.get("ended_by"))
    return is_interrupted or interrupt.is_set()


def _assess_and_print(
    run: Run, inputs: FinetuneInputs, test: TestRows | None, options: Options
) -> Run:
    """Add the decision rule and the scores to the verdict of `run`, and print its summary."""
    from jaxft.finetuning.assessment import add_estimate, add_importance, evaluate_run, set_decision
    from jaxft.report.text import format_summary
    from jaxft.training.loop import StopReason
    from jaxft.training.progress import ProgressDisplay

    display = ProgressDisplay(verbose=inputs.config.verbose)
    with display.show_phase("Cross-validating"):
        run = add_estimate(set_decision(run, options.validate_decision()))
    # The context of a finished run can include the held-out rows.
    tested_run = run.without_held_out_rows() if test and test.lines else run
    if test:
        with display.show_phase("Testing"):
            run.verdict["test"] = evaluate_run(tested_run, test.table)
    # After Ctrl-C, the model is saved without this wait.
    if options.importance and run.metrics.get("ended_by") != StopReason.INTERRUPTED.value:
        with display.show_phase("Measuring importance"):
            add_importance(tested_run, test.table if test else None, inputs.seed)
    print(format_summary(run.metrics))
    return run


def _prepare_inputs(
    options: Options,
    config: FinetuneConfig,
    rows: LabeledFrame,
    test: LabeledFrame | None,
    stored: Fingerprint | None,
) -> tuple[FinetuneInputs, TestRows | None]:
    """Return the inputs of the fit, and the encoded rows of --test or --holdout."""
    from jaxft.data.leakage.rows import encode_held_out_rows
    from jaxft.finetuning.assessment import check_decision
    from jaxft.finetuning.inputs import prepare_inputs
    from jaxft.finetuning.saved_run import check_unseen_by_base_run

    holdout = DEMO_HOLDOUT if options.data is None and options.holdout is None else options.holdout
    structure = None
    if holdout is not None:
        rows, test, structure = _split_test_rows(
            rows, holdout, config.adopt_stored(stored), options.task
        )
    inputs = prepare_inputs(config, options.task, rows, structure=structure, stored=stored)
    check_decision(options.validate_decision(), inputs)
    if test is None:
        if options.importance and len(inputs.folds.splits[0].test_indices) < 2:
            raise InputError("--importance needs 2 validation rows, or --test.")
        return inputs, None
    if options.importance and len(test.y) < 2:
        raise InputError("--importance needs 2 held-out rows.")
    if inputs.detect_leakage:
        check_unseen_by_base_run(config.model, test)
    if holdout is not None:
        return inputs, TestRows(inputs.schema.encode(test), test.x.index.tolist())
    test_table = encode_held_out_rows(
        test,
        inputs.folds.table,
        inputs.schema,
        inputs.structure,
        role="test",
        detect_leakage=inputs.detect_leakage,
    )
    return inputs, TestRows(test_table)


def _split_test_rows(
    rows: LabeledFrame, fraction: float, config: FinetuneConfig, task: Task
) -> tuple[LabeledFrame, LabeledFrame, RowStructure]:
    """Return the rows to fit, the rows to test on, and the structure that the split honoured."""
    from jaxft.data.leakage.rows import detect_row_structure

    rows, structure = detect_row_structure(rows, config, task)
    with structure.explain_errors():
        training, test = rows.split(fraction, config, task)
    if dropped_count := len(rows.y) - len(training.y) - len(test.y):
        print(
            f"Left out {dropped_count} rows, so that no group is on both sides of the time split."
        )
    return training, test, structure


def _read_rows(options: Options) -> tuple[LabeledFrame, LabeledFrame | None]:
    """Read the rows of --data or the demo, and those of --test."""
    from jaxft.data.labeled_frame import read_labeled_frame

    if options.test and options.holdout is not None:
        raise InputError("Give --test or --holdout, not both.")
    if options.data is None:
        if options.target or options.test or options.task != "classification":
            raise InputError("--target, --test and --task need --data.")
        return load_demo_rows(options), None
    if options.target is None:
        raise InputError("--data needs --target, the column to predict.")
    rows = read_labeled_frame(
        options.data, options.target, options, options, MAX_TRAINING_FILE_ROWS
    )
    if options.test is None:
        return rows, None
    read_options = replace(options, skip_lines=options.test_skip_lines)
    if options.test.samefile(options.data):
        raise InputError("--test is the training file. To test on a subset of it, give --holdout.")
    test = read_labeled_frame(
        options.test, options.target, options, read_options, training=rows.conventions
    )
    for note in test.notes:
        print(note)
    if test.missing_target_count:
        print(f"Left out {test.missing_target_count} test rows that have no {options.target!r}.")
    return rows, test


def load_demo_rows(config: FinetuneConfig) -> LabeledFrame:
    """Draw an XOR problem: the label says whether the first two sensors have the same sign."""
    import numpy as np
    import pandas as pd

    from jaxft.data.labeled_frame import LabeledFrame

    x = pd.DataFrame(np.random.default_rng(0).normal(size=DEMO_SHAPE)).add_prefix("sensor_")
    y = pd.Series(np.where(x["sensor_0"] * x["sensor_1"] > 0, "yes", "no"), name="agree")
    return LabeledFrame.from_xy(x, y, config)


if __name__ == "__main__":
    run_command(Options, finetune)
