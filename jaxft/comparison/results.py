"""A comparison's tables and plot, from its trials."""

from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table as TerminalTable

from jaxft.comparison.trials import UNTUNED, TrialResult
from jaxft.data.table import Table
from jaxft.metrics import compute_paired_interval, get_metric_functions
from jaxft.report.numbers import format_interval, format_number
from jaxft.report.tables import SCORE_NAMES

CHANGE_COLUMNS = ["change", "change_low", "change_high"]
BETTER_COLOR = "#1b7837"
WORSE_COLOR = "#b2182b"
INCONCLUSIVE_COLOR = "#555555"
# At the width of a terminal or a pipe, rich would wrap the method names and truncate the numbers.
CONSOLE_WIDTH = 1000


def score_trials(trials: list[TrialResult], test_tables: list[Table]) -> pd.DataFrame:
    """Return one row of scores for each trial. `test_tables` has each fold's test labels."""
    metric_functions = _get_point_metrics(test_tables[0])
    rows = []
    for trial in trials:
        row = vars(trial).copy()
        if trial.error is None:
            predictions = np.array(trial.predictions)
            for name, compute_metric in metric_functions.items():
                row[name] = compute_metric(predictions, test_tables[trial.fold].y).mean()
        rows.append(row)
    columns = ["method", "fold", *metric_functions, "seconds", "kept", "error"]
    return pd.DataFrame(rows, columns=columns)


def collect_learning_curves(trials: list[TrialResult]) -> pd.DataFrame:
    """Return one row for each validation of each trial."""
    rows = [(trial.method, trial.fold, *point) for trial in trials for point in trial.curve or ()]
    return pd.DataFrame(rows, columns=["method", "fold", "step", "validation_loss"])


def summarize_trials(trials: list[TrialResult], test_tables: list[Table]) -> pd.DataFrame:
    """Return one row for each method, scored on the test rows of all the folds.

    A method with a failed trial has no scores, because they would cover different folds.
    """
    trials_by_method: dict[str, list[TrialResult]] = {}
    for trial in sorted(trials, key=lambda trial: trial.fold):
        trials_by_method.setdefault(trial.method, []).append(trial)
    metric_functions = _get_point_metrics(test_tables[0])
    primary, secondary = metric_functions
    test_table = reduce(Table.concatenate_rows, test_tables)
    row_losses = {}
    for method, method_trials in trials_by_method.items():
        if all(trial.error is None for trial in method_trials):
            predictions = np.vstack([np.array(trial.predictions) for trial in method_trials])
            row_losses[method] = metric_functions[primary](predictions, test_table.y)

    def summarize_method(method: str) -> dict[str, object]:
        scores = score_trials(trials_by_method[method], test_tables)
        errors = scores.error.dropna()
        row: dict[str, object] = {"method": method, "folds": len(scores), "failed": len(errors)}
        if method not in row_losses:
            return row | {"error": "; ".join(errors.unique())}
        row[primary] = row_losses[method].mean()
        row[secondary] = scores[secondary].mean()
        row["seconds"] = scores.seconds.mean()
        if scores.kept.notna().all():
            row["folds_tuned"] = (scores.kept == "tuned").sum()
        if method != UNTUNED and UNTUNED in row_losses:
            interval = compute_paired_interval(
                row_losses[method], row_losses[UNTUNED], groups=test_table.groups
            )
            row.update(zip(CHANGE_COLUMNS, interval, strict=True))
        return row

    score_columns = [primary, *CHANGE_COLUMNS, secondary]
    columns = ["method", *score_columns, "seconds", "folds", "folds_tuned", "failed", "error"]
    results = pd.DataFrame(map(summarize_method, trials_by_method), columns=columns)
    return results.astype({"folds_tuned": "Int64"})


def print_results(results: pd.DataFrame) -> None:
    """Print the result of `summarize_trials` as a table, followed by any errors."""
    primary, secondary = _get_score_columns(results)
    table = TerminalTable("Method", box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    primary_name = SCORE_NAMES[primary]
    headings = primary_name, "Change (95% interval)", SCORE_NAMES[secondary], "Seconds", "Tuned"
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    rows = results.to_dict("records")
    for row in rows:
        if row["failed"]:
            table.add_row(row["method"], "failed")
            continue
        change = format_interval(row["change"], row["change_low"], row["change_high"])
        table.add_row(
            row["method"],
            format_number(row[primary]),
            "" if pd.isna(row["change"]) else change,
            format_number(row[secondary]),
            f"{row['seconds']:.1f}",
            "" if pd.isna(row["folds_tuned"]) else f"{row['folds_tuned']}/{row['folds']}",
        )
    Console(width=CONSOLE_WIDTH, markup=False, highlight=False, emoji=False).print(table)
    print(
        f"Change: {primary_name} minus the untuned model's, paired by test row. Below 0 is better."
    )
    print("Tuned: the folds that selected tuned weights. Seconds are per fold.")
    for row in rows:
        if row["failed"]:
            print("{method} failed in {failed} of {folds} folds: {error}".format_map(row))


def plot_results(results: pd.DataFrame, path: Path) -> None:
    """Write an image of each method's change from the untuned model, with its interval."""
    primary, _ = _get_score_columns(results)
    figure = Figure(figsize=(7.5, 1.2 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="#999999", linewidth=1)
    labels = []
    for position, row in enumerate(results.to_dict("records")):
        score = "failed" if row["failed"] else format_number(row[primary])
        labels.append(f"{row['method']}  {score}")
        if pd.notna(row["change"]):
            color = _get_interval_color(row["change_low"], row["change_high"])
            axes.plot([row["change_low"], row["change_high"]], [position] * 2, color=color)
            axes.plot(row["change"], position, "o", color=color)
    axes.set_yticks(range(len(results)), labels, parse_math=False)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xlabel("Change from the untuned model, with 95% interval (left is better)")
    axes.set_title(f"{SCORE_NAMES[primary]} on the test rows", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def _get_point_metrics(table: Table) -> dict[str, Any]:
    """Return log-loss and AUC, or RMSE and MAE: a regression baseline predicts only the mean."""
    return dict(list(get_metric_functions(table.y).items())[:2])


def _get_score_columns(results: pd.DataFrame) -> list[str]:
    return [name for name in results.columns if name in SCORE_NAMES]


def _get_interval_color(low: float, high: float) -> str:
    if high < 0:
        return BETTER_COLOR
    return WORSE_COLOR if low > 0 else INCONCLUSIVE_COLOR
