"""A run's results as text.

`metrics` is the content of a run's metrics.json, and `evaluation` is its `verdict` entry.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len

from jaxft.errors import MAX_LISTED_ITEMS, format_items
from jaxft.report import tables
from jaxft.report.numbers import format_number
from jaxft.report.tables import SCORE_NAMES, TextTable

STOP_MESSAGES = {
    "steps": "Training took all of its {steps} steps.",
    "time limit": "Training reached its time limit at step {steps}.",
    "interrupted": "Training was interrupted at step {steps}.",
    "patience": "Training stopped at step {steps}, as the validation rows showed no more progress.",
    "diverged": "Training stopped at a loss that was not finite. Lower the learning rate.",
}
MAX_IMPORTANCE_ROWS = 10


def format_summary(metrics: dict[str, Any]) -> str:
    """Return the text that a fine-tune prints when it ends."""
    evaluation = metrics["verdict"]
    return _join_paragraphs(
        [
            *_format_quality(metrics, tables.get_quality_splits(evaluation), with_importance=True),
            f"{format_stop_reason(metrics)}\n{format_selection(evaluation)}".strip(),
            *map(format_table, tables.make_tuning_tables(evaluation)),
            format_conclusion(evaluation),
        ]
    )


def format_test_summary(metrics: dict[str, Any], *, with_importance: bool) -> str:
    """Return the text that `jaxft evaluate` prints: only what the held-out rows show."""
    paragraphs = _format_quality(metrics, ["test"], with_importance=with_importance)
    return _join_paragraphs([*paragraphs, format_conclusion(metrics["verdict"])])


def format_student_summary(scores: dict[str, Any]) -> str:
    """Compare a student with its run, from the student's `scores_`."""
    fidelity = scores["fidelity"]
    rows = f"On {scores['rows']:,} {'held-out' if scores['held_out'] else 'real training'} rows"
    if "agreement" in fidelity:
        sentence = (
            f"{rows}, the student predicts the run's class for {fidelity['agreement']:.1%}. Its "
            f"expected excess log-loss (KL divergence) is {fidelity['kl_divergence']:.2g}."
        )
    else:
        sentence = (
            f"{rows}, the student differs from the run by {fidelity['rms_difference']:.3g} (RMS), "
            f"where the target's standard deviation is {fidelity['target_std']:.3g}."
        )
    table = format_table(tables.make_student_table(scores)) if scores["held_out"] else ""
    return _join_paragraphs([sentence, table])


def format_table(table: TextTable) -> str:
    """Align the columns of `table` under its title."""
    rows = [row for row in (table.headings, *table.rows) if row]
    widths = [max(map(cell_len, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = [
        "".join(
            f"  {cell}{' ' * (width - cell_len(cell))}"
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    return "\n".join(filter(None, [table.title, *lines]))


def format_headlines(evaluation: dict[str, Any], splits: Sequence[str]) -> list[str]:
    """State how good the model is on `splits`, and compare it with the baselines on the first."""
    if not splits:
        return []
    first = evaluation[splits[0]]
    loss = _get_loss_name(first["kept"])
    name = "auc" if first["kept"].get("auc") is not None else loss
    lines = [
        f"{SCORE_NAMES[name]} {tables.format_score(evaluation[split], 'kept', name)} on "
        f"{tables.describe_rows(evaluation, split)}."
        for split in splits
    ]
    linear, constant = (
        _describe_change(first[f"change_from_{model}"][loss]) for model in ("linear", "constant")
    )
    loss_name = "RMSE" if loss == "rmse" else "log-loss"
    lines.insert(1, f"Its {loss_name} is {constant} a constant's, and {linear} a linear model's.")
    return lines


def format_split_notes(scores: dict[str, Any]) -> list[str]:
    """State the coverage of a regressor's intervals, and which model predicted which rows."""
    notes = []
    if coverage := scores.get("coverage"):
        low, high = coverage["low"], coverage["high"]
        bounds = "" if low is None else f" ({low:.0%} to {high:.0%})"
        notes.append(
            f"The {coverage['nominal']:.0%} prediction intervals cover {coverage['mean']:.0%}"
            f"{bounds} of these rows."
        )
    if 0 < scores.get("tuned_rows", 0) < scores["rows"]:
        notes.append(
            f"The tuned weights were trained on all but {scores['tuned_rows']:,} of these rows, "
            "so the untuned predictor stands in for the others."
        )
    return notes


def _format_quality(
    metrics: dict[str, Any], splits: Sequence[str], *, with_importance: bool
) -> list[str]:
    evaluation = metrics["verdict"]
    paragraphs = ["\n".join(format_headlines(evaluation, splits))]
    for split in splits[:1]:
        table = format_table(tables.make_quality_table(evaluation, split))
        paragraphs.append("\n".join([table, *format_split_notes(evaluation[split])]))
        # The confusion matrix of many classes is too wide for a terminal.
        paragraphs += [
            format_table(table)
            for table in tables.make_decision_tables(evaluation, split)
            if len(table.headings) <= MAX_LISTED_ITEMS + 1
        ]
    if with_importance and "importance" in evaluation:
        table = tables.make_importance_table(evaluation, metrics["task"], MAX_IMPORTANCE_ROWS)
        paragraphs.append(format_table(table))
    return paragraphs


def _join_paragraphs(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _get_loss_name(values_by_metric: dict[str, Any]) -> str:
    return "rmse" if "rmse" in values_by_metric else "log_loss"


def _describe_change(change: dict[str, Any]) -> str:
    if not _is_significant(change):
        return "not clearly different from"
    return "better than" if change["mean"] < 0 else "worse than"


def format_generator_counts(metrics: dict[str, Any]) -> str:
    """List the generator's nonzero counts, or return "" if it has none."""
    counts = metrics.get("generator_counts", {})
    items = [f"{name.replace('_', ' ')}: {count}" for name, count in counts.items() if count]
    return f"Generator ({'; '.join(items)})." if items else ""


def format_stop_reason(metrics: dict[str, Any]) -> str:
    """State why training stopped, or return "" if there was no training."""
    if "history" not in metrics:
        return ""
    return STOP_MESSAGES[metrics["ended_by"]].format(steps=metrics["history"][-1]["step"])


def format_selection(evaluation: dict[str, Any]) -> str:
    """State which model was selected, and why."""
    tuned_weight = evaluation["tuned_share"]
    reason = evaluation["reason"]
    if tuned_weight == 0:
        return f"Kept the untuned predictor: {reason}."
    tuned_model = f"the tuned weights of step {evaluation['best_step']}"
    if tuned_weight == 1:
        return f"Kept {tuned_model}: {reason}."
    return f"Kept {tuned_model} at {tuned_weight:.0%}, beside the untuned predictor: {reason}."


def format_conclusion(evaluation: dict[str, Any]) -> str:
    """State whether tuning helped, and list any classes that no score covers."""
    splits = [split for split in ("test", "estimate", "validation") if split in evaluation]
    scores = evaluation[splits[0]] if splits else {}
    split_name = "held-out" if "test" in evaluation else "validation"
    warning = format_unscored_classes(scores.get("unscored_classes", ()), split_name)
    return f"{_format_effect(evaluation)} {warning}".rstrip()


def format_unscored_classes(classes: Sequence[str], split_name: str) -> str:
    """Warn that the split has no row of `classes`, or return "" if there are none."""
    if not classes:
        return ""
    return f"No {split_name} row is of class {format_items(classes)}, so no score covers it."


def _format_effect(evaluation: dict[str, Any]) -> str:
    """Describe the effect of tuning, which only rows that selection did not use can show."""
    if evaluation["kept"] == "untuned":
        return "The predictions are the untuned model's."
    if "test" not in evaluation:
        return (
            "Whether tuning helped is not settled: the validation rows selected this model, so "
            "their scores are optimistic. --holdout or --test (evaluate, in Python) gives an "
            "unbiased estimate."
        )
    test = evaluation["test"]
    score = _get_loss_name(test["change"])
    change = test["change"][score]
    untuned_score = test["untuned"][score]
    size = abs(change["mean"])
    size_text = f"{size / untuned_score:.1%}" if untuned_score else format_number(size)
    score_name = "RMSE" if score == "rmse" else "log-loss"
    is_worse = change["mean"] > 0
    difference = f"held-out {score_name} is {size_text} {'higher' if is_worse else 'lower'}"
    if _is_significant(change):
        effect = f"Tuning {'harmed' if is_worse else 'helped'}: {difference}."
    else:
        effect = (
            f"No clear difference from tuning: {difference}, which {test['rows']} rows cannot "
            "tell from chance."
        )
    log_loss_change = test["change"]["log_loss"]
    if score == "rmse" and _is_significant(log_loss_change):
        direction = "worse" if log_loss_change["mean"] > 0 else "better"
        effect += f" The predicted distributions fit {direction}."
    return effect


def _is_significant(change: dict[str, Any]) -> bool:
    return change["low"] is not None and not change["low"] <= 0 <= change["high"]
