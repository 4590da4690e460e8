"""Synthetic rows, pseudo-labeled by an ensemble that is weighted by its out-of-fold loss."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from sklearn.calibration import CalibratedClassifierCV

from jaxft.data.splits import Split, make_kfold_splits
from jaxft.data.table import Features, Labels, Table, is_regression_target
from jaxft.errors import InputError, check_positive, format_option
from jaxft.generators.base import EPISODES_PER_TABLE, FitRequest, TableSampler, add_missing_classes
from jaxft.generators.learners import Learner, Predictions, fit_and_predict, make_default_learners
from jaxft.generators.parallel import FIT_ERRORS, limit_threads_and_warnings, map_in_parallel
from jaxft.generators.sampling import (
    Preprocessor,
    add_resampled_residuals,
    mix_neighbors,
    sample_from_mixtures,
)
from jaxft.generators.search_spaces import MAX_FIT_ATTEMPTS, sample_classifier, sample_regressor
from jaxft.progress import track_progress

FOLD_COUNT = 3
# With more classes, the base model takes several passes, and most of a fit's time.
MAX_BACKBONE_CLASSES = 10
# Probability mass added uniformly to all classes, so that a tree's log-loss is finite.
SMOOTHING = 1e-3
# The softmax temperatures among which calibration selects.
TEMPERATURES = np.geomspace(0.35, 4, 22)


class Candidate(NamedTuple):
    learner: Learner
    # For the test rows of each split, concatenated.
    out_of_fold: Predictions


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """Distills an ensemble of classical models and the base model into synthetic rows.

    Attributes:
        mixtures: The number of the paper's Gaussian mixtures, each of which adds one episode's
            rows to those that are mixed from neighbors.
        classifiers: The number of the paper's random classifiers or regressors, which are
            candidates beside the fixed ones.
        picks: The rounds of greedy selection. A member's weight is its selection frequency.
    """

    mixtures: int = 0
    classifiers: int = 0
    picks: int = 12

    def fit(self, table: Table, request: FitRequest) -> TableSampler:
        """Select an ensemble on `table`, and return a sampler of the rows that it labels."""
        check_positive(self, allow_zero=("mixtures", "classifiers"))
        with limit_threads_and_warnings():
            return self._fit(table, request)

    def _fit(self, table: Table, request: FitRequest) -> TableSampler:
        rng = np.random.default_rng(request.seed)
        preprocessor = Preprocessor.from_table(table, rng)
        real = replace(preprocessor.table, y=preprocessor.standardize_target(preprocessor.table.y))
        feature_blocks, mixture_failure_count = sample_from_mixtures(
            preprocessor, self.mixtures, request.rows, replace(request, lifelike=True), rng
        )
        mixed_rows = mix_neighbors(preprocessor, EPISODES_PER_TABLE * request.rows, rng)
        x = np.vstack([mixed_rows, *feature_blocks])
        splits = _make_splits(real, rng)
        tested = real.take(np.concatenate([split.test_indices for split in splits]))
        real_y = tested.y

        functions = [partial(_sample_candidate, preprocessor, real, splits)] * self.classifiers
        results = map_in_parallel(functions, rng, request.jobs)
        candidates = [candidate for candidate, _ in results if candidate]
        learners = make_default_learners(preprocessor, int(rng.integers(2**32)))
        classical_count = len(candidates) + len(learners)
        backbone = request.backbone if len(np.unique(real.strata)) <= MAX_BACKBONE_CLASSES else None
        if backbone:
            learners.append(backbone)
        candidates += [
            _cross_validate(learner, real, splits)
            for learner in track_progress(learners, "cross-validating models")
        ]
        candidates = [_calibrate(candidate, real_y) for candidate in candidates]
        out_of_fold = np.stack([candidate.out_of_fold for candidate in candidates])
        selection_counts = select_greedily(out_of_fold, real_y, self.picks)

        selected = np.flatnonzero(selection_counts).tolist()
        predictions = [
            _predict(candidates[index].learner, real, x, real.y)
            for index in track_progress(selected, "labeling rows")
        ]
        ensemble = np.average(predictions, axis=0, weights=selection_counts[selected])
        real_ensemble = np.average(out_of_fold, axis=0, weights=selection_counts)
        if real.is_regression:
            y = add_resampled_residuals(ensemble, real_ensemble, real_y, rng)
            y = preprocessor.unstandardize_target(y, match_support=True)
            pseudo_labeled = Table(x, y, real.categorical)
        else:
            ensemble = _apply_temperature(ensemble, _fit_temperature(real_ensemble, real_y))
            y = rng.multinomial(1, ensemble).argmax(axis=1)
            pseudo_labeled = Table(x, y, real.categorical, ensemble)
        counts = {
            "mixtures_failed": mixture_failure_count,
            "classifiers_failed": sum(failure_count for _, failure_count in results),
            "classifier_picks": selection_counts[:classical_count].sum(),
            "backbone_picks": selection_counts[classical_count:].sum(),
        }
        evidence = None
        if backbone:
            gain = _compute_loss(out_of_fold[-1], real_y) - _compute_loss(real_ensemble, real_y)
            # The same rows selected the members, so each costs one nat, as in Akaike's criterion.
            member_count = np.count_nonzero(selection_counts[:classical_count])
            evidence = float(gain * tested.count_samples() - member_count)
        return TableSampler((add_missing_classes(pseudo_labeled, real),), counts, evidence)


def select_greedily(
    out_of_fold: Float[np.ndarray, "candidates rows *classes"], y: Labels, round_count: int
) -> Int[np.ndarray, " candidates"]:
    """Run forward ensemble selection with replacement, on log-loss or squared error.

    Args:
        out_of_fold: Each candidate's class probabilities or means.
        y: The targets, of shape (rows,).
        round_count: The number of selections.

    Returns:
        How often each candidate was selected.
    """
    is_regression = is_regression_target(y)
    # Residuals, or the probabilities of the true classes.
    values = out_of_fold - y if is_regression else out_of_fold[:, np.arange(len(y)), y]
    selection_counts = np.zeros(len(out_of_fold), int)
    for _ in range(round_count):
        sums = selection_counts @ values + values
        losses = np.square(sums) if is_regression else -np.log(sums)
        selection_counts[losses.mean(axis=1).argmin()] += 1
    return selection_counts


def _make_splits(real: Table, rng: np.random.Generator) -> list[Split]:
    splits = make_kfold_splits(real, FOLD_COUNT, rng, require_every_class=False)
    splits = [split for split in splits if len(split.test_indices)]
    if not splits:
        raise InputError(
            f"teacher cannot split {real.describe_rows()}. Try {format_option('generator', 'raw')}."
        )
    return splits


def _sample_candidate(
    preprocessor: Preprocessor, real: Table, splits: list[Split], rng: np.random.Generator
) -> tuple[Candidate | None, int]:
    """Return a random model that fits every split, and the number of attempts that failed."""
    class_count = len(np.unique(real.y))
    for failure_count in range(MAX_FIT_ATTEMPTS):
        model = sample_regressor(rng) if real.is_regression else sample_classifier(class_count, rng)
        if not (real.is_regression or hasattr(model, "predict_proba")):
            model = CalibratedClassifierCV(model, cv=FOLD_COUNT, ensemble=False)  # pyright: ignore[reportArgumentType]
        try:
            learner = partial(fit_and_predict, model, preprocessor.standardize)
            return _cross_validate(learner, real, splits), failure_count
        except FIT_ERRORS:
            continue
    return None, MAX_FIT_ATTEMPTS


def _cross_validate(learner: Learner, real: Table, splits: list[Split]) -> Candidate:
    predictions = [
        _predict(learner, real.take(split.train_indices), real.x[split.test_indices], real.y)
        for split in splits
    ]
    return Candidate(learner, np.concatenate(predictions))


def _calibrate(candidate: Candidate, y: Labels) -> Candidate:
    if is_regression_target(y):
        return candidate
    temperature = _fit_temperature(candidate.out_of_fold, y)
    return Candidate(
        lambda training, x: _apply_temperature(candidate.learner(training, x), temperature),
        _apply_temperature(candidate.out_of_fold, temperature),
    )


def _fit_temperature(probabilities: Predictions, y: Labels) -> float:
    return min(
        TEMPERATURES, key=lambda value: _compute_loss(_apply_temperature(probabilities, value), y)
    )


def _compute_loss(predictions: Predictions, y: Labels) -> float:
    """Compute the log-loss. A regression's is that of a normal density, up to a constant."""
    if is_regression_target(y):
        return np.log(np.square(predictions - y).mean() + np.finfo(float).eps) / 2
    return -np.log(predictions[np.arange(len(y)), y]).mean()


def _apply_temperature(probabilities: Predictions, temperature: float) -> Predictions:
    weights = np.maximum(probabilities, SMOOTHING / probabilities.shape[1]) ** (1 / temperature)
    return weights / weights.sum(axis=1, keepdims=True)


def _predict(learner: Learner, training: Table, x: Features, all_y: Labels) -> Predictions:
    """Predict means within the range of `all_y`, or a probability for each of its classes."""
    if training.is_regression:
        return np.clip(np.nan_to_num(learner(training, x)), all_y.min(), all_y.max())
    class_count = all_y.max() + 1
    training_classes = np.unique(training.y)
    probabilities = np.full((len(x), class_count), SMOOTHING / class_count)
    if len(training_classes) > 1:
        probabilities[:, training_classes] += np.nan_to_num(learner(training, x))
    else:
        probabilities[:, training_classes] += 1
    return probabilities / probabilities.sum(axis=1, keepdims=True)
