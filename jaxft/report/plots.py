"""The report's plots, as SVG data URIs. They contain no text from the user's table."""

import base64
import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxft.config import Task
from jaxft.report.tables import SPLIT_TITLES

UNTUNED_COLOR = "#6b7280"
TUNED_COLOR = "#1d63b5"
DECISION_COLOR = "#c2410c"
REFERENCE_COLOR = "#cccccc"
CALIBRATION_LABELS = {
    "classification": {"xlabel": "probability of the predicted class", "ylabel": "accuracy"},
    "regression": {"xlabel": "probability of the central interval", "ylabel": "coverage"},
}


def plot_learning_curves(history: list[dict[str, Any]], best_step: int | None) -> str:
    """Plot the validation and training losses in `history`, whose first record is step 0."""
    figure, (validation_axes, training_axes) = _create_figure(2)
    for axes, key, title in (
        (validation_axes, "validation_loss", "Log-loss on the validation rows"),
        (training_axes, "train_loss", "Loss on the training episodes"),
    ):
        records = [record for record in history[1:] if record[key] is not None]
        steps = [record["step"] for record in records]
        losses = [record[key] for record in records]
        axes.plot(steps, losses, ".-", color=TUNED_COLOR, markersize=4, label="tuned alone")
        axes.set(title=title, xlabel="step", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    untuned_loss = history[0]["validation_loss"]
    validation_axes.axhline(untuned_loss, color=UNTUNED_COLOR, ls="--", label="untuned")
    if best_step:
        validation_axes.axvline(best_step, color=TUNED_COLOR, ls=":", label="best step")
    validation_axes.legend(frameon=False)
    return _encode_data_uri(figure)


def plot_calibration(evaluation: dict[str, Any], task: Task) -> str:
    """Plot a reliability diagram for each split in `evaluation`, a run's `verdict` entry."""
    splits = [split for split in SPLIT_TITLES if split in evaluation]
    colors = {"untuned": UNTUNED_COLOR}
    if evaluation["kept"] == "tuned":
        colors["kept"] = TUNED_COLOR
    figure, panels = _create_figure(len(splits))
    for axes, split in zip(panels, splits, strict=True):
        for model, color in colors.items():
            curve = evaluation[split]["calibration"][model]
            axes.plot(curve["confidence"], curve["accuracy"], "o-", color=color, label=model)
        limits = (min(axes.get_xlim()[0], axes.get_ylim()[0]), 1.02)
        axes.plot(limits, limits, color=REFERENCE_COLOR, linewidth=1, zorder=0)
        axes.set(title=SPLIT_TITLES[split].capitalize(), xlim=limits, ylim=limits)
        axes.set(**CALIBRATION_LABELS[task])
        axes.legend(frameon=False)
    return _encode_data_uri(figure)


def plot_class_curves(scores: dict[str, Any]) -> str:
    """Plot the ROC, precision-recall and risk curves in a classifier's set of `scores`."""
    curves = scores["curves"]
    decision = scores["decision"]
    figure, (roc_axes, precision_axes, risk_axes) = _create_figure(3, panel_width=3.2)
    counts = list(scores["class_counts"].values())
    prevalence = counts[decision["positive_index"]] / sum(counts)
    recall, specificity, precision = (
        decision[name]["mean"] for name in ("sensitivity", "specificity", "precision")
    )
    for axes, name, chance, point in (
        (roc_axes, "roc", (0, 1), (1 - specificity, recall)),
        (precision_axes, "precision_recall", (prevalence, prevalence), (recall, precision)),
    ):
        axes.plot((0, 1), chance, color=REFERENCE_COLOR, linewidth=1, label="chance")
        axes.plot(curves[name]["x"], curves[name]["y"], color=TUNED_COLOR)
        if None not in point:
            axes.plot(*point, "o", color=DECISION_COLOR, label="decision", clip_on=False)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    roc_axes.set(title="ROC", xlabel="1 - specificity", ylabel="sensitivity")
    roc_axes.legend(frameon=False, loc="lower right")
    precision_axes.set(title="Precision and recall", xlabel="recall", ylabel="precision")

    bins = pd.DataFrame(curves["risk"], dtype=float)
    risk_axes.vlines(bins["predicted"], bins["low"], bins["high"], color=TUNED_COLOR, linewidth=1)
    risk_axes.plot(bins["predicted"], bins["mean"], "o", color=TUNED_COLOR, markersize=4)
    limits = (-0.02, min(1, float(np.nanmax(bins))) + 0.02)
    risk_axes.plot(limits, limits, color=REFERENCE_COLOR, linewidth=1, zorder=0)
    risk_axes.set(title="Predicted and observed risk", xlim=limits, ylim=limits)
    risk_axes.set(xlabel="mean predicted probability", ylabel="observed frequency")
    return _encode_data_uri(figure)


def plot_residuals(scores: dict[str, Any]) -> str:
    """Plot the residuals in a regressor's set of `scores`, and the coverage of its intervals."""
    figure, (residual_axes, coverage_axes) = _create_figure(2)
    residuals = scores["curves"]["residuals"]
    residual_axes.axhline(0, color=REFERENCE_COLOR, linewidth=1)
    residual_axes.plot(residuals["x"], residuals["y"], ".", color=TUNED_COLOR, alpha=0.6)
    residual_axes.set(title="Residuals", xlabel="prediction", ylabel="actual - prediction")
    curve = scores["calibration"]["kept"]
    coverage_axes.plot((0, 1), (0, 1), color=REFERENCE_COLOR, linewidth=1)
    coverage_axes.plot(curve["confidence"], curve["accuracy"], "o-", color=TUNED_COLOR)
    coverage_axes.set(title="Prediction intervals", **CALIBRATION_LABELS["regression"])
    return _encode_data_uri(figure)


def _create_figure(panel_count: int, panel_width: float = 4.8) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(panel_width * panel_count, 3.3), layout="constrained")
    panels = list(figure.subplots(1, panel_count, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _encode_data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
