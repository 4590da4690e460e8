"""The tables of a run's results, as formatted cells for the terminal and for the report.

`verdict` is that entry of a run's metrics.json, and `scores` is one of its sets of scores.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxft.errors import MAX_LISTED_ITEMS
from jaxft.report.numbers import format_interval

SCORE_NAMES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "log_loss": "Log-loss",
    "auc": "AUC",
    "accuracy": "Accuracy",
}
RATE_NAMES = {
    "sensitivity": "Sensitivity (recall)",
    "specificity": "Specificity",
    "precision": "Precision",
    "accuracy": "Accuracy",
}
SPLIT_TITLES = {
    "validation": "validation rows (used for selection)",
    "test": "held-out rows (unbiased)",
}
QUALITY_HEADINGS = {"kept": "This model", "linear": "Linear model", "constant": "Constant"}
STUDENT_HEADINGS = {"teacher": "The run", "student": "Student"}


class TextTable(NamedTuple):
    title: str
    # The first heading is that of the rows' names. A table may have none.
    headings: list[str]
    rows: list[list[str]]


def get_quality_splits(verdict: Mapping[str, Any]) -> list[str]:
    """List the keys of `verdict` that score the model beside the baselines, most reliable first."""
    return [split for split in ("test", "estimate") if "linear" in verdict.get(split, ())]


def describe_rows(verdict: Mapping[str, Any], split: str) -> str:
    """Count the rows of a split, and say how far their scores can be trusted."""
    scores = verdict[split]
    if split != "estimate":
        return f"{scores['rows']:,} {SPLIT_TITLES[split]}"
    if scores["tuned_rows"] == scores["rows"]:
        return f"{scores['rows']:,} validation rows (used for selection, so slightly optimistic)"
    return f"{scores['rows']:,} cross-validated rows"


def make_quality_table(verdict: Mapping[str, Any], split: str) -> TextTable:
    """Tabulate the scores of the selected model and of the baselines."""
    scores = verdict[split]
    title = describe_rows(verdict, split) + _format_class_counts(scores)
    return _make_score_table(title, scores, QUALITY_HEADINGS, _is_argmax(verdict))


def make_decision_tables(verdict: Mapping[str, Any], split: str) -> list[TextTable]:
    """Return the rates and the confusion matrix of a classifier's decision rule, if scored."""
    scores = verdict[split]
    if "decision" not in scores:
        return []
    decision = scores["decision"]
    has_threshold = decision["threshold"] is not None
    classes = list(scores["class_counts"])
    rows = [
        [heading, format_interval(**decision[name], sign="") or "-"]
        for name, heading in RATE_NAMES.items()
        if has_threshold or name != "accuracy"
    ]
    label = classes[decision["positive_index"]]
    title = f"Detecting {label!r} when it is the most probable class"
    if has_threshold:
        title = f"Detecting {label!r} from a probability of {decision['threshold']:.3g}"
        title += _format_aim(verdict["decision"]["options"], split)
    matrix = [
        [f"Actual {name!r}", *(f"{count:,}" for count in counts)]
        for name, counts in zip(classes, decision["confusion_matrix"], strict=True)
    ]
    return [TextTable(title, [], rows), TextTable("", ["Predicted", *map(repr, classes)], matrix)]


def make_tuning_tables(verdict: Mapping[str, Any]) -> list[TextTable]:
    """Compare the untuned and the tuned model on each split. No column repeats another."""
    tables = []
    for split in SPLIT_TITLES:
        scores = verdict.get(split)
        if not scores or not (scores["tuned"] or split not in get_quality_splits(verdict)):
            continue
        headings = {"untuned": "Untuned"}
        if scores["tuned"]:
            headings["tuned"] = "Tuned alone"
        if 0 < verdict["tuned_share"] < 1:
            headings["kept"] = "Kept"
        change_heading = "Kept - untuned" if verdict["tuned_share"] else ""
        title = f"Tuning, on {describe_rows(verdict, split)}"
        tables.append(
            _make_score_table(title, scores, headings, _is_argmax(verdict), change_heading)
        )
    return tables


def make_importance_table(verdict: Mapping[str, Any], task: str, max_count: int) -> TextTable:
    """Tabulate the `max_count` most important columns."""
    importance = verdict["importance"]
    columns = list(importance["columns"].items())
    loss = "RMSE" if task == "regression" else "log-loss"
    split = "held-out" if importance["split"] == "test" else "validation"
    title = f"Increase in {loss} when a column of the {split} rows is permuted"
    if len(columns) > max_count:
        title += f" (the first {max_count} of {len(columns)})"
    rows = [
        [name, format_interval(**interval) if interval["mean"] else "0"]
        for name, interval in columns[:max_count]
    ]
    return TextTable(title, [], rows)


def make_student_table(scores: Mapping[str, Any]) -> TextTable:
    """Compare a student with its run, on held-out rows."""
    title = f"{scores['rows']:,} held-out rows{_format_class_counts(scores)}"
    table = _make_score_table(title, scores, STUDENT_HEADINGS, False, "Student - run")
    if decisions := scores.get("decisions"):
        for name, heading in RATE_NAMES.items():
            rates = [decisions[model][name] for model in STUDENT_HEADINGS]
            cells = [format_interval(**rate, sign="") or "-" for rate in rates]
            table.rows.append([heading, *cells, ""])
    return table


def format_score(scores: Mapping[str, Any], model: str, name: str) -> str:
    """Format one metric of one model with its interval, which release 0.1.0 did not store."""
    interval = scores["intervals"][model][name] if "intervals" in scores else {}
    # A constant ranks no row above another, whatever the rows.
    if (model, name) == ("constant", "auc") and scores[model][name] is not None:
        return "0.5"
    return format_interval(scores[model][name], **interval, sign="") or "-"


def _make_score_table(
    title: str,
    scores: Mapping[str, Any],
    headings: Mapping[str, str],
    with_accuracy: bool,
    change_heading: str = "",
) -> TextTable:
    """`headings` are by model. With a `change_heading`, the last column is `scores["change"]`."""
    rows = []
    for name, heading in SCORE_NAMES.items():
        if name not in scores[next(iter(headings))] or (name == "accuracy" and not with_accuracy):
            continue
        cells = [format_score(scores, model, name) for model in headings]
        if set(cells) == {"-"}:
            continue
        if change_heading:
            cells.append(format_interval(**scores["change"][name]))
        rows.append([heading, *cells])
    return TextTable(title, ["", *filter(None, [*headings.values(), change_heading])], rows)


def _is_argmax(verdict: Mapping[str, Any]) -> bool:
    """Under a threshold, the accuracy of the most probable class is not that of the predictions."""
    return verdict.get("decision", {}).get("threshold") is None


def _format_class_counts(scores: Mapping[str, Any]) -> str:
    counts = scores.get("class_counts", {})
    if len(counts) > MAX_LISTED_ITEMS:
        return f": {min(counts.values()):,} to {max(counts.values()):,} of each class"
    items = [f"{count:,} {label!r}" for label, count in counts.items()]
    return f": {', '.join(items)}" if items else ""


def _format_aim(options: Mapping[str, Any], split: str) -> str:
    costs = options["false_negative_cost"], options["false_positive_cost"]
    if options["min_recall"]:
        aim = f"a recall of {options['min_recall']:g}"
    elif any(costs):
        aim = f"a cost of {costs[0] or 1:g} for a miss and {costs[1] or 1:g} for a false alarm"
    elif options["threshold"] == "balanced":
        aim = "balanced accuracy"
    else:
        return ""
    return f", chosen {'on these rows ' if split == 'estimate' else ''}for {aim}"
