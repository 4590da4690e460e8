"""Correcting a default learning rate, from how far one small step moves the predictions.

That distance needs no labels, so it varies less than a validation loss and overfits nothing.
"""

import math

import numpy as np
from jaxtyping import PyTree

from jaxft.data.table import Probabilities
from jaxft.finetuning.ensemble import Member, Predictor
from jaxft.finetuning.inputs import FinetuneInputs
from jaxft.models.base import Params
from jaxft.training.optimizers import get_eval_delta, set_learning_rate
from jaxft.training.packing import unpack_tree
from jaxft.training.step import FusedTrainStep

# The probe takes this fraction of the rate. The distance of a full step saturates.
PROBE_FRACTION = 0.1
MAX_PROBE_QUERIES = 64
# At mini's best rate, the distance is 0.05 to 0.25. Beyond these bounds, a rate is corrected.
MIN_DISTANCE = 0.04
MAX_DISTANCE = 0.33
# What a correction aims at. A rate that is too low costs only time, so it is raised cautiously.
RAISED_DISTANCE = 0.05
LOWERED_DISTANCE = 0.1
MAX_CORRECTION = 10
# Added to the probabilities, as the logarithm of a negligible one varies widely.
PROBABILITY_OFFSET = 1e-4


def calibrate_learning_rate(inputs: FinetuneInputs, step: FusedTrainStep, batch: PyTree) -> float:
    """Return the recipe's rate, corrected after one trial `step` on `batch`, which is discarded."""
    table = inputs.folds.table
    training, validation = map(table.take, inputs.folds.splits[0])
    x = validation.x[:: math.ceil(len(validation) / MAX_PROBE_QUERIES)]

    def predict(delta: Params | None) -> Probabilities:
        member = Member(inputs.options.get_plain_view(0), delta=delta)
        predictor = Predictor(inputs.model, training, (member,), inputs.options, len(table))
        return predictor.predict_probabilities(x)

    rate = inputs.recipe.learning_rate
    initial = predict(None)
    state, _ = step.run_steps(set_learning_rate(step.init_state(), PROBE_FRACTION * rate), [batch])
    return rate * compute_correction(initial, predict(unpack_tree(get_eval_delta(state))))


def compute_correction(initial: Probabilities, probed: Probabilities) -> float:
    """Return the rate's factor, from the root mean square change in the log-probabilities."""
    changes = np.log((probed + PROBABILITY_OFFSET) / (initial + PROBABILITY_OFFSET))
    distance = math.sqrt(np.square(changes).mean())
    # A distance of 0 says nothing about the rate: the step was skipped, or the gradient is 0.
    if distance == 0 or MIN_DISTANCE <= distance <= MAX_DISTANCE:
        return 1.0
    if distance < MIN_DISTANCE:
        return min(RAISED_DISTANCE / distance, MAX_CORRECTION)
    # In this order, NaN gives the first value.
    return max(1 / MAX_CORRECTION, LOWERED_DISTANCE / distance)
