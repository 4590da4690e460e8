"""What a run's verdict gains after training: a decision rule, scores and column importances."""

from dataclasses import replace
from typing import Any

import pandas as pd

from jaxft.data.columns import Category
from jaxft.data.table import Table
from jaxft.errors import InputError, format_option
from jaxft.finetuning.cross_validation import concatenate_folds, predict_folds
from jaxft.finetuning.decision import choose_threshold, find_positive_index
from jaxft.finetuning.decision_config import (
    DecisionConfig,
    is_default_decision,
    is_threshold_chosen,
)
from jaxft.finetuning.ensemble import Predictor
from jaxft.finetuning.evaluation import (
    blend_predictions,
    bound_means,
    compare_predictions,
    compute_calibration,
    score_models,
    serialize_interval,
)
from jaxft.finetuning.importance import compute_importance
from jaxft.finetuning.inputs import FinetuneInputs
from jaxft.finetuning.saved_run import Run
from jaxft.metrics import Interval, Predictions


def check_decision(config: DecisionConfig, inputs: FinetuneInputs) -> None:
    """Raise before training the errors that `set_decision` would raise after it."""
    if inputs.schema.task == "regression":
        if not is_default_decision(config):
            name = next(name for name, value in vars(config).items() if value is not None)
            raise InputError(f"{format_option(name)} applies only to classification.")
        return
    index = find_positive_index(config.positive_class, inputs.schema, inputs.folds.table.y)
    is_positive = inputs.folds.validation.y == index
    if is_threshold_chosen(config) and not 0 < is_positive.sum() < len(is_positive):
        raise InputError(
            f"{is_positive.sum()} of the {len(is_positive)} validation rows are of class "
            f"{inputs.schema.target.column.levels[index]!r}, so they cannot choose a threshold. "
            f"Give one instead, as in {format_option('threshold', 0.1)}."
        )


def set_decision(run: Run, config: DecisionConfig) -> Run:
    """Store the decision rule that `config` gives, or that out-of-fold predictions choose."""
    if run.schema.task == "regression":
        return run
    index = find_positive_index(config.positive_class, run.schema, run.fitted_rows.y)
    threshold = config.threshold
    if is_threshold_chosen(config):
        run = _predict_folds(run)
        table, probabilities = concatenate_folds(run.fitted_rows, run.folds)
        threshold = choose_threshold(probabilities[:, index], table.y == index, config)
    options = dict(vars(config))
    if not isinstance(config.positive_class, Category | None):
        options["positive_class"] = str(config.positive_class)
    previous_decision = run.decision
    run.verdict["decision"] = {
        "positive_class": run.schema.target.column.levels[index],
        "positive_index": index,
        "threshold": threshold,
        "options": options,
    }
    if run.decision != previous_decision:
        for key in ("decision", "curves"):
            run.verdict.get("test", {}).pop(key, None)
    return run


def add_estimate(run: Run) -> Run:
    """Score the out-of-fold predictions of `run`, and store that as its verdict's "estimate"."""
    if not run.folds:
        return run
    # Imported here, as these import much of scikit-learn, which a fit does not need.
    from jaxft.baselines import predict_baselines
    from jaxft.finetuning.diagnostics import compute_diagnostics

    run = _predict_folds(run)
    fitted = run.fitted_rows
    table, predictions = concatenate_folds(fitted, run.folds)
    floor = run.predictor.options.get_floor(fitted)
    predictions = bound_means(predictions, floor)
    splits = [(fitted.take(fold.train_indices), fitted.x[fold.test_indices]) for fold in run.folds]
    baselines = predict_baselines(fitted, splits)
    # The first rows have the predictions of selection, which blend in the tuned members.
    has_tuned_rows = run.verdict["kept"] == "tuned"
    tuned_row_count = run.verdict["validation"]["rows"] if has_tuned_rows else 0
    run.verdict["estimate"] = (
        {"used_for_selection": has_tuned_rows, "tuned_rows": tuned_row_count}
        | score_models({"kept": predictions}, table, run.schema.target, floor, baselines)
        | {"calibration": {"kept": compute_calibration(predictions, table.y)}}
        | compute_diagnostics(predictions, table, run.decision)
    )
    return run


def evaluate_run(run: Run, table: Table) -> dict[str, Any]:
    """Score `run`, its untuned predictor and the baselines on a `table` of held-out rows."""
    from jaxft.baselines import predict_baselines
    from jaxft.finetuning.diagnostics import compute_diagnostics

    predictor = run.predictor
    context = predictor.context
    members = predictor.tuned_members
    tuned: Predictions | None = None
    untuned_predictor = predictor
    if members:
        tuned = replace(predictor, members=members).predict_for_scoring(table)
        untuned_predictor = Predictor.from_base_model(predictor.base, context, predictor.options)
    untuned = untuned_predictor.predict_for_scoring(table)
    weight = min(1.0, sum(member.weight for member in members))
    floor = predictor.options.get_floor(context)
    scores = compare_predictions(
        untuned,
        tuned,
        weight,
        table,
        run.schema.target,
        floor=floor,
        used_for_selection=False,
        baselines=predict_baselines(context, [(context, table.x)]),
    )
    selected = bound_means(blend_predictions(untuned, tuned, weight), floor)
    return scores | compute_diagnostics(selected, table, run.decision)


def add_held_out_rows(run: Run, table: Table, lines: list[int]) -> Run:
    """Append the scored rows `table` to the context, and store their line numbers `lines`."""
    context = run.predictor.context.concatenate_rows(table)
    predictor = replace(run.predictor, context=context)
    return replace(run, predictor=predictor, metrics=run.metrics | {"held_out_lines": lines})


def add_importance(run: Run, test: Table | None, seed: int) -> None:
    """Store the importance of each column on `test` or, without it, on the first fold."""
    predictor = run.predictor
    table = test
    if table is None:
        _check_has_folds(run)
        fold = run.folds[0]
        table = run.fitted_rows.take(fold.test_indices)
        # The other tuned members were trained on these rows.
        predictor = Predictor.from_members(
            predictor.base,
            run.fitted_rows.take(fold.train_indices),
            predictor.tuned_members[:1],
            run.verdict["tuned_share"],
            predictor.options,
        )
    importance = compute_importance(predictor, run.schema, table, seed)
    run.verdict["importance"] = serialize_importance(importance, is_test=test is not None)


def serialize_importance(importance: pd.DataFrame, *, is_test: bool) -> dict[str, Any]:
    """Convert the result of `compute_importance` to the verdict's "importance"."""
    rows = zip(importance.index, importance.to_numpy(float), strict=True)
    return {
        "split": "test" if is_test else "validation",
        "columns": {str(name): serialize_interval(Interval(*values)) for name, values in rows},
    }


def _check_has_folds(run: Run) -> None:
    if not run.folds:
        raise InputError(
            "The run is from release 0.1.0, so it has no validation rows for a threshold or for "
            f"importance. Fit it again, with {format_option('overwrite', True)}."
        )


def _predict_folds(run: Run) -> Run:
    _check_has_folds(run)
    return replace(run, folds=predict_folds(run.without_held_out_rows().predictor, run.folds))
