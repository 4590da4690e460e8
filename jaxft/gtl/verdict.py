"""A run's verdict, in the main path's format: its scores beside the baselines, and its text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxft.baselines import predict_baselines
from jaxft.data.columns import Column
from jaxft.data.frames import find_columns, has_column
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.duplicates import count_leaked_rows
from jaxft.data.leakage.rows import RowStructure
from jaxft.data.splits import Split
from jaxft.data.table import Probabilities, Table
from jaxft.errors import InputError, format_option
from jaxft.finetuning.evaluation import compare_predictions, score_models
from jaxft.finetuning.selection import Selection
from jaxft.gtl.labeled_rows import LabeledRows, encode_table
from jaxft.gtl.language_model import LanguageModel
from jaxft.gtl.scoring import predict_answers
from jaxft.gtl.task import PredictionTask
from jaxft.gtl.validation import NEW_TABLES, OWN_TABLES, ignore_dropped_demonstrations
from jaxft.report import tables, text


class Reference(NamedTuple):
    """The untuned predictor, and the rows of the fit, from which the baselines learn."""

    model: LanguageModel
    task: PredictionTask
    # None for a zero-shot fit.
    rows: LabeledRows | None
    # What was detected in `rows`.
    structure: RowStructure = RowStructure()
    detect_leakage: bool = True


def make_verdict(selection: Selection, best_step: int | None = None) -> dict[str, Any]:
    """Return the entries that every verdict has."""
    verdict = {"kept": "tuned" if selection.tuned_share else "untuned"} | selection._asdict()
    return verdict if best_step is None else verdict | {"best_step": best_step}


def make_unvalidated_verdict(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the verdict of a run that has no training or no validation rows."""
    step = metrics["history"][-1]["step"] if metrics else 0
    if not step:
        return make_verdict(Selection(0.0, "nothing was trained"))
    return make_verdict(Selection(1.0, "they are the last, and no rows validated them"), step)


def compute_estimate(
    rows: LabeledRows, splits: Sequence[Split], predictions: Probabilities, *, is_tuned: bool
) -> dict[str, Any]:
    """Score `predictions`, which are for the test rows of `splits` in order, and the baselines."""
    table = rows.label_table.take(np.concatenate([split.test_indices for split in splits]))
    baselines = _predict_baselines(encode_table(rows), splits, predictions.shape[1])
    scores = score_models({"kept": predictions}, table, rows.target, -np.inf, baselines)
    return scores | {"used_for_selection": is_tuned, "tuned_rows": len(table) if is_tuned else 0}


def encode_held_out_rows(
    rows: LabeledFrame, training: LabeledRows, structure: RowStructure, *, detect_leakage: bool
) -> LabeledRows:
    """Raise `InputError` if `rows` share groups, times or, beyond chance, rows with `training`."""
    if not detect_leakage:
        return LabeledRows.from_frame(training.task, rows)
    dates = None
    if structure.time_column is not None and has_column(rows.x.columns, structure.time_column):
        [index] = find_columns(rows.x.columns, [structure.time_column])
        column = Column(structure.time_column, "date")
        dates = column.encode(rows.x.iloc[:, index], training.task.parse_options)
    rows = structure.check_held_out_rows(rows, dates, training.label_table, "test")
    test = LabeledRows.from_frame(training.task, rows)
    table, split = _join_rows(training, test)
    if count := count_leaked_rows(table.take(split.test_indices), table.take(split.train_indices)):
        raise InputError(
            f"{count} of the {len(test)} test rows are also training rows, so their score would "
            "be optimistic. Remove them from one side or, if the rows are independent, pass "
            f"{format_option('detect_leakage', False)}."
        )
    return test


def score_held_out_rows(
    model: LanguageModel,
    task: PredictionTask,
    verdict: dict[str, Any],
    reference: Reference | None,
    rows: LabeledFrame,
) -> dict[str, Any]:
    """Return the verdict's "test": `model` against the untuned predictor and the baselines."""
    if reference is None:
        raise InputError(
            "A saved run has neither its training rows nor the untuned predictor to compare with. "
            "Call evaluate on the estimator that was fitted, or train with --test or --holdout."
        )
    if reference.rows is None:
        test = LabeledRows.from_frame(task, rows)
        baselines = {}
    else:
        test = encode_held_out_rows(
            rows, reference.rows, reference.structure, detect_leakage=reference.detect_leakage
        )
        table, split = _join_rows(reference.rows, test)
        baselines = _predict_baselines(table, [split], len(task.answer_order))
    untuned = predict_answers(model, task, test.frame)
    tuned = None
    if verdict["tuned_share"]:
        tuned = untuned
        with ignore_dropped_demonstrations():
            untuned = predict_answers(reference.model, reference.task, test.frame)
    return compare_predictions(
        untuned,
        tuned,
        verdict["tuned_share"],
        test.label_table,
        test.target,
        floor=-np.inf,
        used_for_selection=False,
        baselines=baselines,
    )


def _join_rows(training: LabeledRows, test: LabeledRows) -> tuple[Table, Split]:
    indices = np.arange(len(training) + len(test))
    return encode_table(training, test), Split(*np.split(indices, [len(training)]))


def _predict_baselines(
    table: Table, splits: Sequence[Split], class_count: int
) -> dict[str, Probabilities]:
    """The metadata may list classes that no training row has, which get a probability of 0."""
    train_indices = np.unique(np.concatenate([split.train_indices for split in splits]))
    classes = np.unique(table.y[train_indices])
    if len(classes) < 2:
        return {}
    table = replace(table, y=np.searchsorted(classes, table.y))
    pairs = [(table.take(split.train_indices), table.x[split.test_indices]) for split in splits]
    baselines = predict_baselines(table.take(train_indices), pairs)
    return {name: array @ np.eye(class_count)[classes] for name, array in baselines.items()}


def format_run_summary(metrics: dict[str, Any], verdict: dict[str, Any]) -> str:
    """Return the text that the train command prints."""
    if "tables" not in verdict and verdict.keys() & {OWN_TABLES, "test"}:
        return text.format_summary(metrics | {"verdict": verdict})
    paragraphs = [f"{text.format_stop_reason(metrics)}\n{text.format_selection(verdict)}".strip()]
    for key, role in ((OWN_TABLES, "of the tables trained on"), (NEW_TABLES, "of other tables")):
        if key in verdict:
            [table] = tables.make_tuning_tables(verdict | {OWN_TABLES: verdict[key]})
            title = f"{table.title} {role}: {', '.join(verdict['tables'][key])}"
            paragraphs.append(text.format_table(table._replace(title=title)))
    if "tables" in verdict and NEW_TABLES not in verdict:
        paragraphs.append("Nothing checked the effect on other tables: see --validation-tables.")
    return "\n\n".join(paragraphs)
