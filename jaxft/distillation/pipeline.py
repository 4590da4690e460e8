"""Distillation: label synthetic rows with a run, train a student on them, and compare the two."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import rel_entr

from jaxft.data.table import Table, compute_mean_and_std
from jaxft.distillation.config import DistillConfig
from jaxft.distillation.graph import build_onnx_model
from jaxft.distillation.network import Encoding, train_layers
from jaxft.distillation.student import Student
from jaxft.distillation.transfer_set import generate_rows
from jaxft.finetuning.diagnostics import score_decision
from jaxft.finetuning.ensemble import PointPredictions
from jaxft.finetuning.evaluation import compute_changes, score_models
from jaxft.finetuning.saved_run import Run
from jaxft.metrics import Predictions, convert_means_to_predictions, rmse

# The bounds of the default number of synthetic rows.
MIN_ROW_COUNT = 8192
MAX_ROW_COUNT = 50_000
# Without test rows, the student is compared with the run on this many of its training rows.
MAX_COMPARED_ROWS = 500


def run_distillation(run: Run, config: DistillConfig, test: Table | None = None) -> Student:
    """Train a student on `run`, and score it on the held-out rows `test`, if there are any."""
    rng = np.random.default_rng(config.random_state)
    context = run.predictor.context
    row_count = config.row_count or min(max(2 * len(context), MIN_ROW_COUNT), MAX_ROW_COUNT)
    x = generate_rows(context, row_count, rng)
    targets = run.predictor.predict_points(x)
    head = run.decision
    if head is None:
        mean, std = compute_mean_and_std(targets)
        targets = (targets[:, None] - mean) / (std or 1)
        head = mean, std, run.predictor.options.get_floor(context)
    encoding = Encoding.from_rows(x, context.categorical)
    layers = train_layers(encoding.apply(x), targets, rng)
    schema = run.schema
    model = build_onnx_model(
        schema.features, run.usual_ranges, encoding, layers, schema.target, head
    )
    student = Student(model, schema, run.usual_ranges, run.decision, {})
    table = test
    if table is None:
        table = context.take(rng.permutation(len(context))[:MAX_COMPARED_ROWS])
    return replace(student, scores_=_compare_models(student, run, table, is_test=test is not None))


def _compare_models(student: Student, run: Run, table: Table, *, is_test: bool) -> dict[str, Any]:
    """The labels of training rows are in the run's context, so only test rows' labels count."""
    models = {
        "teacher": _convert_points(run.predictor.predict_points(table.x)),
        "student": _convert_points(student.predict_points(table.x)),
    }
    teacher_predictions, student_predictions = models.values()
    scores: dict[str, Any] = {"rows": len(table), "held_out": is_test}
    if decision := run.decision:
        divergences = rel_entr(teacher_predictions, np.maximum(student_predictions, 1e-30))
        teacher_classes, student_classes = map(decision.predict_classes, models.values())
        scores["fidelity"] = {
            "kl_divergence": float(divergences.sum(axis=1).mean()),
            "agreement": float(np.mean(teacher_classes == student_classes)),
        }
    else:
        scores["fidelity"] = {
            "rms_difference": rmse(student_predictions, teacher_predictions[:, -1]),
            "target_std": compute_mean_and_std(table.y)[1],
        }
    if is_test:
        scores |= score_models(models, table, run.schema.target, -np.inf)
        scores["change"] = compute_changes(student_predictions, teacher_predictions, table)
        if decision:
            scores["decisions"] = {
                name: score_decision(predictions, table, decision)
                for name, predictions in models.items()
            }
    return scores


def _convert_points(points: PointPredictions) -> Predictions:
    return convert_means_to_predictions(points) if points.ndim == 1 else points
