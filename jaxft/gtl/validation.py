"""Scoring a language model on validation rows, and choosing between it and the untuned one."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxft.config import Recipe
from jaxft.data.columns import Target
from jaxft.data.table import Probabilities, Table, pad_to_shape
from jaxft.finetuning.evaluation import compare_predictions, serialize_interval
from jaxft.finetuning.selection import Selection, compute_selection_score, select_ensemble_weight
from jaxft.gtl.labeled_rows import LabeledRows, make_label_table
from jaxft.gtl.language_model import LanguageModel
from jaxft.gtl.scoring import DroppedDemonstrationsWarning, predict_answers
from jaxft.gtl.task import PredictionTask
from jaxft.metrics import (
    RowScores,
    compute_paired_interval,
    compute_proportion_interval,
    compute_row_aucs,
    log_loss,
)
from jaxft.training.loop import Validation

# The keys of a verdict's scores: on the tables of training, and on tables that it never sees.
OWN_TABLES = "validation"
NEW_TABLES = "new_tables"
SET_DESCRIPTIONS = {OWN_TABLES: "the validation rows", NEW_TABLES: "the tables not trained on"}

# By the key of a validation set.
SetPredictions = Mapping[str, Probabilities]


@contextmanager
def ignore_dropped_demonstrations() -> Iterator[None]:
    """Validation chooses its own demonstrations, so the user cannot act on the warning."""
    with warnings.catch_warnings(action="ignore", category=DroppedDemonstrationsWarning):
        yield


@dataclass(frozen=True, eq=False)
class ValidationSet:
    """The validation rows of one or more tables, whose `task` is the tuned model's prompt."""

    parts: Sequence[LabeledRows]
    untuned_tasks: Sequence[PredictionTask]

    @property
    def table(self) -> Table:
        if len(self.parts) == 1:
            return self.parts[0].label_table
        return make_label_table(np.concatenate([part.answers for part in self.parts]))

    def predict(self, model: LanguageModel, *, is_tuned: bool) -> Probabilities:
        """Concatenate the tables' probabilities, with zeros for the digits that one lacks."""
        with ignore_dropped_demonstrations():
            predictions = [
                predict_answers(model, part.task if is_tuned else task, part.frame)
                for part, task in zip(self.parts, self.untuned_tasks, strict=True)
            ]
        class_count = max(array.shape[1] for array in predictions)
        return np.vstack([pad_to_shape(array, len(array), class_count) for array in predictions])

    def compute_row_aucs(self, predictions: Probabilities) -> RowScores:
        """Rank rows only within their table. A table with one class has no scores."""
        offsets = np.cumsum([len(part) for part in self.parts])[:-1]
        pairs = zip(np.split(predictions, offsets), self.parts, strict=True)
        scores = np.concatenate([compute_row_aucs(array, part.answers) for array, part in pairs])
        return scores[np.isfinite(scores)]

    def compare(
        self, untuned: Probabilities, tuned: Probabilities, weight: float
    ) -> dict[str, Any]:
        """Return the main path's comparison, with the AUC of several tables taken within each."""
        is_pooled = len(self.parts) > 1
        digits = Target("answer", np.arange(untuned.shape[1]))
        target = digits if is_pooled else self.parts[0].target
        scores = compare_predictions(
            untuned, tuned, weight, self.table, target, floor=-np.inf, used_for_selection=True
        )
        aucs = {"untuned": self.compute_row_aucs(untuned), "tuned": self.compute_row_aucs(tuned)}
        if is_pooled:
            aucs["kept"] = aucs["tuned" if weight else "untuned"]
            for model, row_aucs in aucs.items():
                interval = serialize_interval(compute_proportion_interval(row_aucs))
                scores[model]["auc"] = interval.pop("mean")
                scores["intervals"][model]["auc"] = interval
            scores["change"]["auc"] = dict.fromkeys(("mean", "low", "high"))
            if len(aucs["kept"]):
                change = compute_paired_interval(aucs["kept"], aucs["untuned"])
                scores["change"]["auc"] = serialize_interval(change)
            # A digit means another class in each table.
            del scores["class_counts"], scores["unscored_classes"]
        return scores


@dataclass(frozen=True, eq=False)
class Validator:
    """The main path's selection by log-loss, which here must not cost anything else.

    An untuned model is so poorly calibrated that training lowers its log-loss even when it ranks
    the rows worse. So the AUC must not fall, nor the log-loss rise on tables not trained on.
    """

    sets: Mapping[str, ValidationSet]
    untuned: SetPredictions
    recipe: Recipe

    @classmethod
    def from_model(
        cls, sets: Mapping[str, ValidationSet], model: LanguageModel, recipe: Recipe
    ) -> Self:
        """Use the predictions of `model` as the untuned ones."""
        return cls(
            sets, {key: rows.predict(model, is_tuned=False) for key, rows in sets.items()}, recipe
        )

    def compute_loss(self, predictions: SetPredictions) -> float:
        """Return the log-loss on the validation rows of the tables of training."""
        return log_loss(predictions[OWN_TABLES], self.sets[OWN_TABLES].table.y)

    def validate(self, tuned: SetPredictions, params: Mapping[str, np.ndarray]) -> Validation:
        """Score one step. If the fallback would reject it, the score is not positive."""
        if not all(np.isfinite(array).all() for array in tuned.values()):
            return Validation(np.nan)
        score = compute_selection_score(*self._get_selection_arguments(tuned))
        if regressions := self._find_regressions(tuned):
            score = min(score, *regressions.values())
        snapshot = {"predictions": dict(tuned), "params": dict(params)}
        return Validation(self.compute_loss(tuned), score, snapshot)

    def select(self, tuned: SetPredictions) -> Selection:
        """Choose the tuned model or the untuned one. A run stores one model, so none is blended."""
        selection = select_ensemble_weight(*self._get_selection_arguments(tuned))
        if selection.tuned_share and (regressions := self._find_regressions(tuned)):
            return Selection(0.0, f"tuning {next(iter(regressions))}")
        return selection

    def compare(self, tuned: SetPredictions, weight: float) -> dict[str, Any]:
        """Return the verdict's scores of each set."""
        return {
            key: rows.compare(self.untuned[key], tuned[key], weight)
            for key, rows in self.sets.items()
        }

    def _get_selection_arguments(
        self, tuned: SetPredictions
    ) -> tuple[Probabilities, Probabilities, Table, Recipe]:
        return self.untuned[OWN_TABLES], tuned[OWN_TABLES], self.sets[OWN_TABLES].table, self.recipe

    def _find_regressions(self, tuned: SetPredictions) -> dict[str, float]:
        """Return the negative gains that trigger the fallback, by their description."""
        gains = {}
        for key, rows in self.sets.items() if self.recipe.fallback else ():
            untuned = self.untuned[key]
            changes = rows.compute_row_aucs(tuned[key]) - rows.compute_row_aucs(untuned)
            # Rounded, as equal AUCs can be sums of different row scores.
            auc_gain = round(changes.sum() / max(1, len(changes)), 9)
            gains[f"lowered the AUC on {SET_DESCRIPTIONS[key]}"] = auc_gain
            loss_gain = log_loss(untuned, rows.table.y) - log_loss(tuned[key], rows.table.y)
            gains[f"raised the log-loss on {SET_DESCRIPTIONS[key]}"] = loss_gain
        return {description: gain for description, gain in gains.items() if gain < 0}
