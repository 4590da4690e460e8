"""The rule that turns class probabilities into a predicted class, and the choice of a threshold."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxft.data.schema import Schema
from jaxft.data.table import Labels, Probabilities, RowMask, Values
from jaxft.errors import InputError, format_items, format_option
from jaxft.finetuning.decision_config import DecisionConfig


class Decision(NamedTuple):
    """Predicts the positive class from `threshold`, and otherwise the most probable other class."""

    positive_index: int
    # None: the most probable class is predicted.
    threshold: float | None = None

    def predict_classes(self, probabilities: Probabilities) -> Labels:
        """Return the index of each row's predicted class."""
        scores = probabilities.copy()
        if self.threshold is not None:
            is_positive = scores[:, self.positive_index] >= self.threshold
            scores[:, self.positive_index] = np.where(is_positive, np.inf, -np.inf)
        return scores.argmax(axis=1)


def find_positive_index(positive_class: object, schema: Schema, y: Labels) -> int:
    """Return the index of `positive_class` or, if that is None, of the last rarest class in `y`."""
    if positive_class is None:
        counts = np.bincount(y)
        return int(np.flatnonzero(counts == counts.min())[-1])
    try:
        [index] = schema.target.encode(pd.Series([positive_class]), schema.parse_options)
    except InputError:
        raise InputError(
            f"{format_option('positive_class', positive_class)} is not among the classes of "
            f"{schema.target.name!r}: {format_items(schema.target.column.levels)}."
        ) from None
    return int(index)


def choose_threshold(scores: Values, is_positive: RowMask, config: DecisionConfig) -> float:
    """Choose the threshold on the positive class's probabilities `scores` for the aim in `config`.

    Both classes must be among the rows, which the model must not have been fitted on.
    """
    if config.min_recall:
        positives = np.sort(scores[is_positive])
        # A new positive row falls below the k-th lowest of n with probability k / (n + 1).
        rank = int(round((1 - config.min_recall) * (len(positives) + 1), 9))
        return float(positives[max(rank, 1) - 1])
    if config.threshold == "balanced":
        costs = np.where(is_positive, 1 / is_positive.sum(), -1 / (~is_positive).sum())
    else:
        costs = np.where(
            is_positive, config.false_negative_cost or 1, -(config.false_positive_cost or 1)
        )
    distinct, ranks = np.unique(scores, return_inverse=True)
    # Entry k: the change in cost from predicting the k lowest distinct scores as negative.
    total_costs = np.concatenate([[0], np.bincount(ranks, costs).cumsum()])
    edges = np.concatenate([[0], distinct, [1]])
    best = total_costs.argmin()
    return float(edges[best : best + 2].mean())
