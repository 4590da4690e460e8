"""Selection of the step and the ensemble weight, on synthetic predictions."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from jaxft.config import PAPER, Recipe
from jaxft.finetuning.selection import (
    compute_prior_score,
    compute_selection_score,
    select_ensemble_weight,
)
from tests.tables import make_label_table

DEFAULT = Recipe(learning_rate=1, steps=1, episodes_per_step=1, patience=0)


def to_probabilities(logits):
    return np.c_[expit(-logits), expit(logits)]


def sample_logits_and_labels(row_count):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, row_count)
    return logits, (rng.random(row_count) < expit(logits)).astype(int)


def select_weight(untuned_logits, tuned_logits, table, recipe=DEFAULT):
    predictions = map(to_probabilities, (untuned_logits, tuned_logits))
    return select_ensemble_weight(*predictions, table, recipe).tuned_share


def compute_score(untuned_logits, tuned_logits, table, recipe):
    predictions = map(to_probabilities, (untuned_logits, tuned_logits))
    return compute_selection_score(*predictions, table, recipe)


def test_weight_increases_with_row_count_at_equal_gain():
    logits, y = sample_logits_and_labels(100)
    weights = []
    for repeat_count in (1, 10, 100):
        tiled_logits = np.tile(logits, repeat_count)
        table = make_label_table(np.tile(y, repeat_count))
        weights.append(select_weight(tiled_logits / 2, tiled_logits, table))
    assert 0.3 < weights[0] < weights[1] < weights[2]
    assert weights[0] < 0.75 < weights[2]


@pytest.mark.parametrize("recipe", [DEFAULT, PAPER])
def test_worse_or_equal_model_has_zero_weight_unless_fallback_is_off(recipe):
    logits, y = sample_logits_and_labels(300)
    table = make_label_table(y)
    for tuned_logits in (logits / 4, logits):
        assert select_weight(logits, tuned_logits, table, recipe) == 0
        assert select_weight(logits, tuned_logits, table, replace(recipe, fallback=False)) == 1


def test_training_evidence_decides_only_when_validation_is_ambiguous():
    logits, y = sample_logits_and_labels(300)
    recipe = replace(DEFAULT, use_training_evidence=True)

    def is_selected(untuned_logits, tuned_logits, evidence):
        predictions = map(to_probabilities, (untuned_logits, tuned_logits))
        prior_score = compute_prior_score(evidence, recipe)
        return (
            select_ensemble_weight(
                *predictions, make_label_table(y), recipe, prior_score
            ).tuned_share
            > 0
        )

    for evidence in (-100, 100):
        assert is_selected(logits / 4, logits, evidence)
        assert not is_selected(logits, logits / 4, evidence)
        assert is_selected(0.7 * logits, logits, evidence) == (evidence > 0)
        assert not is_selected(logits, logits, evidence)
    assert compute_prior_score(None, recipe) == compute_prior_score(-100, DEFAULT) == 0


def test_bayesian_score_rewards_anticorrelated_errors():
    logits, y = sample_logits_and_labels(2000)
    table = make_label_table(y)
    errors = np.random.default_rng(1).normal(size=2000)

    def score_error_scale(scale, recipe):
        return compute_score(logits + errors, logits + scale * errors, table, recipe)

    assert score_error_scale(-1.2, DEFAULT) > score_error_scale(0.9, DEFAULT) > 0
    assert score_error_scale(0.9, PAPER) > 0 > score_error_scale(-1.2, PAPER)


def test_best_of_twenty_steps_on_random_labels_is_rarely_selected():
    rng = np.random.default_rng(0)
    table = make_label_table(np.arange(40) % 2)

    def is_noise_selected(recipe):
        untuned, *steps = rng.normal(0, 0.3, 40) + rng.normal(0, 0.2, (21, 40))
        best = max(steps, key=lambda tuned: compute_score(untuned, tuned, table, recipe))
        return select_weight(untuned, best, table, recipe) > 0

    assert np.mean([is_noise_selected(DEFAULT) for _ in range(100)]) < 0.2
    assert np.mean([is_noise_selected(PAPER) for _ in range(100)]) > 0.8


def test_weight_is_unchanged_by_duplicates_within_groups():
    logits, y = sample_logits_and_labels(100)
    expected = select_weight(logits / 2, logits, make_label_table(y))
    tiled_logits = np.tile(logits, 20)
    table = make_label_table(np.tile(y, 20), groups=np.arange(2000) % 100)
    assert select_weight(tiled_logits / 2, tiled_logits, table) == expected > 0


def test_regression_weight_requires_better_density_and_better_mean():
    rng = np.random.default_rng(0)
    y = rng.normal(size=300)
    errors = rng.normal(0, 0.3, 300)

    def make_predictions(density, error_scale):
        return np.c_[np.full(300, density), y, y + error_scale * errors]

    def select_regression_weight(density, error_scale):
        untuned = make_predictions(1, 1)
        tuned = make_predictions(density, error_scale)
        return select_ensemble_weight(untuned, tuned, make_label_table(y), DEFAULT).tuned_share

    assert select_regression_weight(density=3, error_scale=1.2) == 0
    assert select_regression_weight(density=0.5, error_scale=0.8) == 0
    assert select_regression_weight(density=3, error_scale=0.8) > 0.9
