"""The typed result of a fine-tune, and its one conversion to the JSON of `metrics.json`."""

import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from jaxft import runtime
from jaxft.config import Recipe
from jaxft.data.episodes import EpisodeShape
from jaxft.finetuning.cross_validation import is_like_untuned, plan_folds
from jaxft.finetuning.ensemble import Predictor
from jaxft.finetuning.inputs import FinetuneInputs
from jaxft.finetuning.saved_run import Run
from jaxft.finetuning.selection import Selection
from jaxft.metrics import Predictions
from jaxft.models.base import ComputeConfig
from jaxft.training.checkpointing import StepMetrics
from jaxft.training.loop import StopReason
from jaxft.version import VERSION

REPORTED_PACKAGES = ("jax", "flax", "optax", "numpy", "pandas", "scikit-learn")


@dataclass(frozen=True, kw_only=True)
class TuningReport:
    """The settings, history and scores of training. Scores and diagnostics are JSON values."""

    # As adjusted to the table.
    recipe: Recipe
    compute_config: ComputeConfig
    episode_shape: EpisodeShape
    history: list[StepMetrics]
    best_step: int | None
    validation_scores: dict[str, Any]
    # The selected ensemble's out-of-fold predictions for `inputs.folds.validation`.
    validation_predictions: Predictions
    # None unless a tuned member was selected.
    first_member_scores: dict[str, Any] | None
    generator_counts: dict[str, int]
    generator_diagnostics: list[dict[str, Any]]
    seconds: dict[str, float]


@dataclass(frozen=True, eq=False)
class FinetuneResult:
    """The result of `run_finetuning`."""

    inputs: FinetuneInputs
    predictor: Predictor
    selection: Selection
    # None if nothing was trained.
    report: TuningReport | None = None
    stop_reason: StopReason | None = None
    # Whether Ctrl-C was pressed, at any step; the caller raises it after saving.
    is_interrupted: bool = False

    def to_run(self, *, add_folds: bool = True) -> Run:
        """Convert to the `Run` that an estimator has and a run directory stores.

        If `add_folds`, its estimate may also hold out rows other than the validation rows.
        """
        inputs = self.inputs
        selected = "tuned" if self.selection.tuned_share else "untuned"
        verdict = {"kept": selected} | self.selection._asdict()
        metrics: dict[str, Any] = {
            "verdict": verdict,
            "recipe": asdict(inputs.recipe),
            "rows": {
                "training": inputs.folds.min_training_row_count,
                "validation": len(inputs.folds.validation),
                "without_target": inputs.missing_target_count,
            },
        }
        if self.stop_reason:
            metrics["ended_by"] = self.stop_reason.value
        if report := self.report:
            verdict |= {"best_step": report.best_step, "validation": report.validation_scores}
            if report.first_member_scores:
                verdict["first_member"] = report.first_member_scores
            metrics |= _serialize_report(report)
        add_folds &= not self.is_interrupted
        add_folds &= report is None or is_like_untuned(report.validation_scores)
        folds = plan_folds(
            inputs.folds,
            report.validation_predictions if report else None,
            inputs.seed,
            add_folds=add_folds,
        )
        metrics |= _serialize_inputs(inputs)
        return Run(self.predictor, inputs.schema, metrics, folds)


def _serialize_report(report: TuningReport) -> dict[str, Any]:
    shape = report.episode_shape
    return {
        "recipe": asdict(report.recipe),
        "plan": asdict(report.compute_config),
        "episode": {"context": shape.context_row_count, "queries": shape.query_row_count},
        "generator_counts": report.generator_counts,
        "seconds": report.seconds,
        "history": [record._asdict() for record in report.history],
        "synthetic": report.generator_diagnostics,
    }


def _serialize_inputs(inputs: FinetuneInputs) -> dict[str, Any]:
    # A function cannot be saved, and a loaded run must not call one by name.
    options = inputs.config.to_dict() | {"callback": None}
    versions = {"python": platform.python_version(), "jaxft": VERSION}
    return {
        "task": inputs.schema.task,
        "settings": {name: _convert_to_json(value) for name, value in options.items()},
        "conditions": inputs.fingerprint,
        "device": runtime.describe_device(),
        "columns": {column.name: column.kind for column in inputs.schema.columns},
        "row_structure": asdict(inputs.structure),
        "messages": inputs.messages,
        "versions": versions | {name: version(name) for name in REPORTED_PACKAGES},
    }


def _convert_to_json(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(item) for item in value]
    return value if isinstance(value, int | float | None) else str(value)
