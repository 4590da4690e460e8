"""The scikit-learn estimators: adapters over `run_finetuning`."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxft import runtime
from jaxft.config import QUANTILES, FinetuneConfig, Task
from jaxft.data.frames import to_frame
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.table import Features, Table
from jaxft.data.unusual import encode_new_rows
from jaxft.distillation.config import DistillConfig
from jaxft.errors import InputError
from jaxft.finetuning.assessment import (
    add_estimate,
    check_decision,
    evaluate_run,
    serialize_importance,
    set_decision,
)
from jaxft.finetuning.decision import Decision
from jaxft.finetuning.decision_config import DecisionConfig
from jaxft.finetuning.export import export_run
from jaxft.finetuning.importance import PREDICTIONS_PER_COLUMN, compute_importance
from jaxft.finetuning.inputs import prepare_inputs
from jaxft.finetuning.new_rows import encode_test_rows, make_test_config
from jaxft.finetuning.pipeline import run_finetuning
from jaxft.finetuning.saved_run import Run, load_run, save_run
from jaxft.report.text import format_summary
from jaxft.training.checkpointing import Checkpointer
from jaxft.training.progress import ProgressDisplay

if TYPE_CHECKING:
    from jaxft.distillation.student import Student

PathLike = str | os.PathLike[str]


class FinetunedEstimator(FinetuneConfig, BaseEstimator):
    """A tabular foundation model, fine-tuned on episodes from a generator fitted to the table.

    The arguments are the fields of `jaxft.config.FinetuneConfig` and, for a classifier, of
    `jaxft.finetuning.decision_config.DecisionConfig`. After `fit`, `verdict_` has the selected
    model and its scores, and `metrics_` has the content of `metrics.json`.
    """

    task: ClassVar[Task]

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        checkpoints: PathLike | None = None,
    ) -> Self:
        """Fine-tune on `X` and `y`, and select the ensemble on validation rows.

        Args:
            X: A DataFrame or an array of shape (rows, features).
            y: The targets, of shape (rows,).
            groups: Shape (rows,). Rows with the same value stay on one side of every split.
            X_val: Validation rows. Default: a quarter of `X`, or each of `folds` in turn.
            y_val: The targets of `X_val`.
            checkpoints: A directory in which to save progress, and from which to resume.

        Raises:
            KeyboardInterrupt: After Ctrl-C, once the estimator has the best model so far.
        """
        config = self.validate()
        decision_config = self._get_decision_config()
        if (X_val is None) != (y_val is None):
            raise InputError("Give both X_val and y_val, or neither.")
        runtime.configure_runtime()
        rows = LabeledFrame.from_xy(X, y, config, groups)
        validation = None
        if X_val is not None:
            validation = LabeledFrame.from_xy(X_val, y_val, config, training=rows.conventions)
        checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
        stored = checkpointer.read_fingerprint() if checkpointer else None
        inputs = prepare_inputs(config, self.task, rows, validation, stored=stored)
        check_decision(decision_config, inputs)
        with checkpointer.acquire_lock() if checkpointer else nullcontext():
            result = run_finetuning(inputs, checkpointer)
        with self._show_phase("Choosing the threshold"):
            self._set_run(set_decision(result.to_run(add_folds=X_val is None), decision_config))
        if result.is_interrupted:
            raise KeyboardInterrupt
        return self

    def evaluate(
        self, X: Any, y: Any, *, groups: Any = None, record: bool = False
    ) -> dict[str, Any]:
        """Score the selected predictor, the untuned one and two baselines on held-out rows.

        Args:
            X: Shape (rows, features). Rows that `fit` has seen are rejected.
            y: The targets, of shape (rows,).
            groups: Shape (rows,). Confidence intervals are clustered by these values.
            record: Whether to store the scores as `verdict_["test"]`, which `save` then writes.

        Returns:
            The scores with their confidence intervals, and those of their differences, as JSON
            values.
        """
        table = self._encode_test_rows(X, y, groups)
        with self._show_phase("Evaluating"):
            scores = evaluate_run(self.run_, table)
        if record:
            self.verdict_["test"] = scores
        return scores

    def compute_feature_importance(
        self,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        max_rows: int = PREDICTIONS_PER_COLUMN,
        record: bool = False,
    ) -> pd.DataFrame:
        """Measure how much the log-loss or RMSE rises when a column's values are permuted.

        Args:
            X: Shape (rows, features). Rows that `fit` has seen are rejected.
            y: The targets, of shape (rows,).
            groups: Shape (rows,). Confidence intervals are clustered by these values.
            max_rows: Of more rows, a random sample is used.
            record: Whether to store the result as `verdict_["importance"]`, for the report.

        Returns:
            A row for each column that `fit` received, in decreasing `importance`, with the bounds
            `low` and `high` of its 95% interval.
        """
        table = self._encode_test_rows(X, y, groups)
        run = self.run_
        seed = self.validate().draw_seed()
        with self._show_phase("Measuring importance"):
            importance = compute_importance(run.predictor, run.schema, table, seed, max_rows)
        if record:
            self.verdict_["importance"] = serialize_importance(importance, is_test=True)
        return importance

    def distill(
        self,
        X: Any = None,
        y: Any = None,
        *,
        groups: Any = None,
        row_count: int | None = None,
        random_state: int = DistillConfig.random_state,
    ) -> Student:
        """Train a small network to imitate this estimator, for fast scoring with ONNX Runtime.

        Args:
            X: Rows that `fit` has not seen, on which to compare the two. They are not trained on.
            y: The targets of `X`.
            groups: Shape (rows,). Confidence intervals are clustered by these values.
            row_count: The number of synthetic rows that this estimator labels for the student.
                Default: twice its training rows, from 8,192 to 50,000.
            random_state: Seeds those rows and the student's training.
        """
        # Imported here, so that a fit does not wait for ONNX.
        from jaxft.distillation.pipeline import run_distillation

        config = DistillConfig(row_count=row_count, random_state=random_state).validate()
        if (X is None) != (y is None):
            raise InputError("Give both X and y, or neither.")
        test = None if X is None else self._encode_test_rows(X, y, groups)
        with self._show_phase("Distilling"):
            return run_distillation(self._get_run_for_prediction(), config, test)

    def summary(self) -> str:
        """Format the model's scores and the effect of tuning, as the command prints them.

        The first call of this method or `save` cross-validates, for `verdict_["estimate"]`.
        """
        return format_summary(self._get_run_with_estimate().metrics)

    def save(self, directory: PathLike, *, overwrite: bool = False) -> None:
        """Write a self-contained run directory, which includes the training rows."""
        save_run(self._get_run_with_estimate(), Path(directory), overwrite=overwrite)

    def export(self, directory: PathLike) -> None:
        """Write the first tuned member, or the base network, for `tabpfn`, with the rows."""
        export_run(self._get_run(), Path(directory))

    @property
    def verdict_(self) -> dict[str, Any]:
        """The selected model, the reason for it, and its scores."""
        return self.metrics_["verdict"]

    @property
    def metrics_(self) -> dict[str, Any]:
        """The content of the run's `metrics.json`."""
        return self._get_run().metrics

    @property
    def n_features_in_(self) -> int:
        """The number of columns that `fit` received."""
        return len(self._get_run().schema.columns)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _set_run(self, run: Run) -> None:
        self.run_ = run
        # Not a property, because shap assigns to it.
        vars(self).pop("feature_names_in_", None)
        if run.schema.named:
            names = [column.name for column in run.schema.columns]
            self.feature_names_in_ = np.array(names, object)

    def _get_run(self) -> Run:
        check_is_fitted(self, "run_")
        return self.run_

    def _get_run_for_prediction(self) -> Run:
        run = self._get_run()
        # `configure_runtime` takes a fifth of the time of predicting one row.
        if not run.predictor.is_prefilled:
            runtime.configure_runtime()
        return run

    def _get_run_with_estimate(self) -> Run:
        # Not part of `fit`, where it would slow every fit of a search or a cross-validation.
        if "estimate" not in self.verdict_ and self.run_.folds:
            with self._show_phase("Cross-validating"):
                self.run_ = add_estimate(self._get_run_for_prediction())
        return self.run_

    def _get_decision_config(self) -> DecisionConfig:
        return DecisionConfig()

    def _encode_rows(self, X: Any) -> Features:
        x, unusual = encode_new_rows(X, self.run_.schema, self.run_.usual_ranges)
        unusual.warn()
        return x

    def _encode_test_rows(self, X: Any, y: Any, groups: Any) -> Table:
        run = self._get_run_for_prediction()
        config = self.validate()
        test_config = make_test_config(config, to_frame(X).columns)
        rows = LabeledFrame.from_xy(X, y, test_config, groups, training=run.schema.conventions)
        log = ProgressDisplay(verbose=config.verbose).log
        table, unusual = encode_test_rows(run, config, rows, log)
        unusual.warn()
        return table

    def _predict_points(self, X: Any) -> np.ndarray:
        run = self._get_run_for_prediction()
        with self._show_phase("Predicting"):
            return run.predictor.predict_points(self._encode_rows(X))

    def _show_phase(self, name: str) -> AbstractContextManager[None]:
        return ProgressDisplay(verbose=self.verbose).show_phase(name)


@dataclass(eq=False, repr=False)
class FinetunedClassifier(ClassifierMixin, DecisionConfig, FinetunedEstimator):
    __doc__ = FinetunedEstimator.__doc__
    task = "classification"

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        """Predict class probabilities, with the columns in the order of `classes_`."""
        return self._predict_points(X)

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's class: by `threshold_` or, without one, the most probable."""
        return self.classes_[self._get_decision().predict_classes(self.predict_proba(X))]

    @property
    def threshold_(self) -> float | None:
        """The probability from which the positive class is predicted, if there is one."""
        return self._get_decision().threshold

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the order of the columns of `predict_proba`."""
        return np.asarray(self._get_run().schema.target.classes)

    def _get_decision(self) -> Decision:
        decision = self._get_run().decision
        assert decision is not None
        return decision

    def _get_decision_config(self) -> DecisionConfig:
        return self.validate_decision()


class FinetunedRegressor(RegressorMixin, FinetunedEstimator):
    __doc__ = FinetunedEstimator.__doc__
    task = "regression"

    def predict(self, X: Any) -> Float[np.ndarray, " rows"]:
        """Predict the mean of each row's distribution."""
        return self._predict_points(X)

    def predict_quantiles(
        self, X: Any, quantiles: Sequence[float] = QUANTILES
    ) -> Float[np.ndarray, "rows quantiles"]:
        """Predict each row's quantiles, at levels strictly between 0 and 1."""
        return self.predict_mean_and_quantiles(X, quantiles)[:, 1:]

    def predict_mean_and_quantiles(
        self, X: Any, quantiles: Sequence[float] = QUANTILES
    ) -> Float[np.ndarray, "rows 1+quantiles"]:
        """Return one array of shape (rows, 1 + len(quantiles)), from one pass over the rows.

        Column 0 is the mean, and the other columns follow the order of `quantiles`.
        """
        run = self._get_run_for_prediction()
        levels = np.ravel(quantiles)
        with self._show_phase("Predicting"):
            return run.predictor.predict_mean_and_quantiles(self._encode_rows(X), levels.tolist())


ESTIMATORS = {
    estimator_type.task: estimator_type
    for estimator_type in (FinetunedClassifier, FinetunedRegressor)
}


def load(directory: PathLike) -> Any:
    """Load the run in `directory`, which `save` or `jaxft finetune` wrote.

    Returns:
        A fitted `FinetunedClassifier` or `FinetunedRegressor`, according to the run's task.
    """
    run = load_run(Path(directory))
    estimator = ESTIMATORS[run.schema.task]()
    options = run.metrics["settings"] | run.verdict.get("decision", {}).get("options", {})
    for name, value in options.items():
        # JSON has no tuples.
        setattr(estimator, name, tuple(value) if isinstance(value, list) else value)
    estimator._set_run(run)
    return estimator
