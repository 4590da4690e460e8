"""Model selection: the best training step, and the ensemble weight of its tuned members.

Each candidate weight gets a likelihood ratio on the validation rows, against the untuned predictor.
The selected weight is the posterior mean under a uniform prior. If the gain is mostly noise, the
posterior stays wide and its mean is conservative.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from jaxft.config import Recipe
from jaxft.data.splits import Split
from jaxft.data.table import Table, compute_mean_and_std
from jaxft.finetuning.ensemble import Member, Predictor
from jaxft.finetuning.evaluation import blend_predictions, compute_mean_scores
from jaxft.finetuning.inputs import FinetuneInputs
from jaxft.metrics import (
    Predictions,
    compute_paired_interval,
    compute_row_errors,
    compute_row_losses,
    log_loss,
    rmse,
)

ENSEMBLE_WEIGHTS = np.linspace(0, 1, 101)
# The validation rows also select the step, so their log-likelihood is tempered by this factor.
LIKELIHOOD_TEMPERING = 0.5
# Two nearly identical models have a selection score near 0, of either sign.
MIN_SELECTION_SCORE = 0.1
# Two-sided, so a model that is no better than the constant baseline passes with probability 0.05.
BASELINE_TEST_CONFIDENCE = 0.9
# The prior log odds of a gain if the teacher is no better than the base model.
MIN_PRIOR_SCORE = -1.0
MIN_RMSE = np.finfo(float).tiny


class Selection(NamedTuple):
    """The ensemble weight of the tuned members, and its explanation. A verdict stores both."""

    tuned_share: float
    reason: str


def compute_prior_score(evidence: float | None, recipe: Recipe) -> float:
    """Convert a generator's `evidence` from the training rows to the log odds of a gain.

    A tuned model imitates its teacher, so a teacher that is no better than the base model makes a
    small gain on the validation rows likely to be noise. The result is never positive, because the
    imitation of a good teacher can fail.
    """
    if evidence is None or not recipe.use_training_evidence:
        return 0.0
    return float(np.clip(MIN_PRIOR_SCORE + LIKELIHOOD_TEMPERING * evidence, MIN_PRIOR_SCORE, 0))


def compute_selection_score(
    untuned: Predictions,
    tuned: Predictions,
    validation_table: Table,
    recipe: Recipe,
    prior_score: float = 0.0,
) -> float:
    """Score the `tuned` predictions against the `untuned` ones. A positive score favours `tuned`.

    Returns:
        `prior_score` plus the log Bayes factor, averaged over `ENSEMBLE_WEIGHTS`, if
        `recipe.allow_for_noise` and `recipe.fallback` are both true. Otherwise, the decrease in
        log-loss on `validation_table`.
    """
    if recipe.allow_for_noise and recipe.fallback:
        log_ratios = _compute_log_likelihood_ratios(untuned, tuned, validation_table)
        return prior_score + float(np.asarray(logsumexp(log_ratios, b=1 / len(ENSEMBLE_WEIGHTS))))
    return log_loss(untuned, validation_table.y) - log_loss(tuned, validation_table.y)


def get_min_score_gain(recipe: Recipe) -> float:
    """Return the gain in `compute_selection_score` up to which two models count as equal."""
    return MIN_SELECTION_SCORE if recipe.allow_for_noise and recipe.fallback else 0.0


def select_ensemble_weight(
    untuned: Predictions,
    tuned: Predictions,
    validation_table: Table,
    recipe: Recipe,
    prior_score: float = 0.0,
) -> Selection:
    """Select the weight of `tuned`, from 0 to 1, given both predictions for `validation_table`."""
    if not recipe.fallback:
        return Selection(1.0, "the fallback is off")
    min_score = get_min_score_gain(recipe)
    if compute_selection_score(untuned, tuned, validation_table, recipe, prior_score) <= min_score:
        return Selection(0.0, "the validation rows show no gain from tuning")
    if not recipe.allow_for_noise:
        return Selection(1.0, "they have the lower validation loss")
    posterior = softmax(_compute_log_likelihood_ratios(untuned, tuned, validation_table))
    weight = round(float(posterior @ ENSEMBLE_WEIGHTS), 2)
    if not _is_better_than_baseline(blend_predictions(untuned, tuned, weight), validation_table):
        return Selection(
            0.0, "even the tuned model is not significantly better than a constant baseline"
        )
    return Selection(weight, "that is as far as the validation rows support them")


def _compute_log_likelihood_ratios(
    untuned: Predictions, tuned: Predictions, table: Table
) -> Float[np.ndarray, " weights"]:
    blends = (blend_predictions(untuned, tuned, weight) for weight in ENSEMBLE_WEIGHTS)
    losses = np.array([_compute_losses(predictions, table) for predictions in blends])
    return LIKELIHOOD_TEMPERING * table.count_samples() * (losses[0] - losses).min(axis=1)


def _compute_losses(predictions: Predictions, table: Table) -> list[float]:
    """Return the losses that must all improve: a sharper density can mask a worse mean.

    Up to a constant, the log of the RMSE is the log-loss of a normal density about the mean.
    """
    losses = [log_loss(predictions, table.y)]
    if table.is_regression:
        losses.append(math.log(rmse(predictions, table.y) or MIN_RMSE))
    return losses


def _is_better_than_baseline(predictions: Predictions, table: Table) -> bool:
    """On labels without signal, the best of many steps often beats the untuned model by chance."""
    y = table.y
    if table.is_regression:
        mean, std = compute_mean_and_std(y)
        losses = np.square(compute_row_errors(predictions, y) / (std or 1))
        baseline_losses = np.square((y - mean) / (std or 1))
    else:
        losses = compute_row_losses(predictions, y)
        baseline_losses = -np.log(np.bincount(y)[y] / len(y))
    interval = compute_paired_interval(
        losses, baseline_losses, BASELINE_TEST_CONFIDENCE, table.groups
    )
    return interval.high < 0


def predict_out_of_fold(
    inputs: FinetuneInputs, members_by_fold: Iterable[tuple[Member, ...]]
) -> Predictions:
    """Predict each fold's validation rows from its training rows, as public prediction would.

    Returns:
        One row for each row of `inputs.folds.validation`. A row that several folds hold out gets
        the mean of their predictions.
    """
    splits = inputs.folds.splits
    predictions = list(map(partial(_predict_split, inputs), splits, members_by_fold, strict=True))
    row_indices = np.concatenate([split.test_indices for split in splits])
    return pd.DataFrame(np.vstack(predictions)).groupby(row_indices).mean(skipna=False).to_numpy()


def score_first_member(
    inputs: FinetuneInputs, members: Sequence[Member], tuned: Predictions
) -> dict[str, float | None]:
    """Score `members[0]`, which `export` writes, alone on its own fold.

    Args:
        inputs: The inputs of the run.
        members: One tuned member for each fold.
        tuned: The out-of-fold predictions of `members`, which are reused if there is only one.
    """
    if len(members) == 1:
        predictions = tuned
        y = inputs.folds.validation.y
    else:
        split = inputs.folds.splits[0]
        predictions = _predict_split(inputs, split, (members[0],))
        y = inputs.folds.table.y[split.test_indices]
    return {"rows": len(y)} | compute_mean_scores(predictions, y)


def _predict_split(
    inputs: FinetuneInputs, split: Split, members: tuple[Member, ...]
) -> Predictions:
    training, validation = map(inputs.folds.table.take, split)
    predictor = Predictor(inputs.model, training, members, inputs.options, len(inputs.folds.table))
    return predictor.predict_for_scoring(validation)
