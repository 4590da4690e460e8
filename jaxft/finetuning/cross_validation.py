"""Predictions for rows that the model was not fitted on, from as many of the rows as is useful.

The validation rows have predictions from selection. In a small table they are too few for a useful
score, so the untuned predictor, which needs no training, predicts the other rows in further folds.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxft.data.splits import Folds, Split, make_kfold_splits, permute_with_class_coverage
from jaxft.data.table import RowIndices, Table
from jaxft.finetuning.ensemble import Predictor
from jaxft.metrics import Predictions
from jaxft.progress import track_progress

# Each further fold is as large as the default validation rows.
FOLD_COUNT = 4
# More rows narrow the intervals by too little to be worth their predictions.
MAX_PREDICTED_ROWS = 2000


class ScoredFold(NamedTuple):
    """A split of the fitted rows, and the predictions for its test rows from its training rows."""

    train_indices: RowIndices
    test_indices: RowIndices
    # None until `predict_folds`.
    predictions: Predictions | None = None


def is_like_untuned(validation_scores: dict[str, Any]) -> bool:
    """Return whether the untuned predictor can stand in for the selected one in further folds.

    It can if that biases the loss by less than the sampling error of the validation rows alone.
    """
    name = "rmse" if "rmse" in validation_scores["kept"] else "log_loss"
    low, high = validation_scores["intervals"]["kept"][name].values()
    return low is None or low <= validation_scores["untuned"][name] <= high


def plan_folds(
    folds: Folds, predictions: Predictions | None, seed: int, *, add_folds: bool
) -> tuple[ScoredFold, ...]:
    """List the folds to score, which have disjoint test rows. This predicts nothing.

    Args:
        folds: The splits of selection, which come first in the result.
        predictions: The selected model's predictions for `folds.validation`, if there are any.
        seed: Seeds the further splits.
        add_folds: Whether to hold out the rows that `folds` only trains on, too.
    """
    rng = np.random.default_rng(seed)
    table = folds.table
    # Given validation rows serve every fold.
    splits = list({split.test_indices.tobytes(): split for split in folds.splits}.values())
    planned = []
    if predictions is not None:
        for split in splits:
            positions = np.searchsorted(folds.validation_indices, split.test_indices)
            planned.append(ScoredFold(*split, predictions[positions]))
        splits = []
    # Earlier periods have shorter contexts, and so would understate the model.
    if add_folds and table.times is None and len(folds.validation) < MAX_PREDICTED_ROWS:
        splits += _split_remaining_rows(folds, rng)
    for train_indices, test_indices in splits:
        remaining_count = MAX_PREDICTED_ROWS - sum(len(fold.test_indices) for fold in planned)
        if len(test_indices) and remaining_count > 0:
            order = permute_with_class_coverage(table.strata[test_indices], rng)
            planned.append(ScoredFold(train_indices, test_indices[order[:MAX_PREDICTED_ROWS]]))
    return tuple(planned)


def predict_folds(predictor: Predictor, folds: Sequence[ScoredFold]) -> tuple[ScoredFold, ...]:
    """Fill in the missing predictions of `folds`, with the untuned form of `predictor`."""
    table = predictor.context

    def predict_fold(fold: ScoredFold) -> ScoredFold:
        if fold.predictions is not None:
            return fold
        training = table.take(fold.train_indices)
        untuned = Predictor.from_base_model(predictor.base, training, predictor.options)
        untuned = replace(untuned, shared_row_count=len(table))
        return fold._replace(predictions=untuned.predict_for_scoring(table.take(fold.test_indices)))

    return tuple(map(predict_fold, track_progress(folds, "folds")))


def concatenate_folds(table: Table, folds: Sequence[ScoredFold]) -> tuple[Table, Predictions]:
    """Return the test rows of the predicted `folds` of `table`, and their predictions."""
    indices = np.concatenate([fold.test_indices for fold in folds])
    return table.take(indices), np.vstack([np.asarray(fold.predictions) for fold in folds])


def _split_remaining_rows(folds: Folds, rng: np.random.Generator) -> list[Split]:
    all_indices = np.arange(len(folds.table))
    remaining = np.setdiff1d(all_indices, folds.validation_indices)
    fold_count = round(FOLD_COUNT * len(remaining) / len(all_indices))
    if fold_count < 2:
        return []
    return [
        Split(np.setdiff1d(all_indices, remaining[test_indices]), remaining[test_indices])
        for _, test_indices in make_kfold_splits(folds.table.take(remaining), fold_count, rng)
    ]
