"""The scikit-learn estimator for GTL."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxft.data.frames import to_frame
from jaxft.data.labeled_frame import LabeledFrame, TrainingConventions
from jaxft.data.parsing import ParseOptions
from jaxft.data.table import Probabilities
from jaxft.gtl.config import GTLConfig
from jaxft.gtl.inputs import prepare_inputs
from jaxft.gtl.pipeline import fit_table, fit_zero_shot
from jaxft.gtl.saved_run import GTLRun, load_run, save_run
from jaxft.gtl.scoring import predict_probabilities
from jaxft.gtl.task import PredictionTask
from jaxft.gtl.verdict import format_run_summary, score_held_out_rows
from jaxft.runtime import configure_runtime
from jaxft.training.checkpointing import Checkpointer
from jaxft.training.loop import StopReason

PathLike = str | os.PathLike[str]


class GTLClassifier(ClassifierMixin, GTLConfig, BaseEstimator):
    """Classifies rows by the meaning of their columns, from few labeled rows or none.

    The arguments are the fields of `jaxft.gtl.config.GTLConfig`.

    Attributes:
        classes_: The sorted classes, whatever the order of the answers in the prompt.
        meta_: The table metadata in use, as a JSON value.
        metrics_: The fingerprint, stop reason and history of training; empty without training.
        verdict_: The selected model, the reason for it, and its scores.
    """

    def fit(self, X: Any = None, y: Any = None, *, checkpoints: PathLike | None = None) -> Self:
        """Select demonstrations, train for `steps` steps, and keep the best validated step.

        On Ctrl-C, the estimator is fitted with the best step so far, and the exception is raised.

        Args:
            X: Features of shape (rows, features). Omit `X` and `y` for zero-shot prediction.
            y: Class labels of shape (rows,).
            checkpoints: A directory in which training saves its progress, in order to resume.
        """
        rows = None
        if X is not None or y is not None:
            rows = LabeledFrame.from_xy(X, y, self.to_data_config())
        configure_runtime()
        checkpointer = None if checkpoints is None else Checkpointer(checkpoints)
        with checkpointer.acquire_lock() if checkpointer else nullcontext():
            inputs = prepare_inputs(self, checkpointer=checkpointer)
            run = fit_zero_shot(inputs) if rows is None else fit_table(inputs, rows)
        self._set_run(run)
        if run.stop_reason == StopReason.INTERRUPTED:
            raise KeyboardInterrupt
        return self

    def predict_proba(self, X: Any) -> Probabilities:
        """Return probabilities of shape (rows, classes), in the order of `classes_`."""
        task = self._get_task()
        configure_runtime()
        return predict_probabilities(self.model_, task, to_frame(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row, of shape (rows,)."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def evaluate(self, X: Any, y: Any, *, record: bool = False) -> dict[str, Any]:
        """Score the selected model, the untuned one and two baselines on held-out rows.

        Args:
            X: Shape (rows, features). Rows that `fit` has seen are rejected.
            y: Class labels of shape (rows,).
            record: Whether to store the scores as `verdict_["test"]`, which `save` then writes.

        Returns:
            The scores with their confidence intervals, as JSON values.
        """
        task = self._get_task()
        conventions = TrainingConventions.from_labels(self.classes_, task.parse_options)
        rows = LabeledFrame.from_xy(X, y, self.to_data_config(), training=conventions)
        configure_runtime()
        scores = score_held_out_rows(self.model_, task, self.verdict_, self.reference_, rows)
        if record:
            self.verdict_["test"] = scores
        return scores

    def summary(self) -> str:
        """Format the model's scores and the effect of tuning, as the command prints them."""
        check_is_fitted(self, "task_")
        return format_run_summary(self.metrics_, self.verdict_)

    def prompts(self, X: Any) -> list[str]:
        """Return each row's prompt, assuming that all the demonstrations fit in `max_tokens`."""
        return self._get_task().format_prompts(to_frame(X))

    def save(self, directory: PathLike, *, overwrite: bool = False) -> None:
        """Write a self-contained run to `directory`. It includes the demonstrations' text."""
        task = self._get_task()
        run = GTLRun(self.model_, self.metrics_, self.verdict_, task)
        save_run(run, Path(directory), overwrite=overwrite)

    @classmethod
    def load(cls, directory: PathLike) -> Self:
        """Load a run that `save` wrote, or that the train command fitted to one table."""
        run = load_run(Path(directory))
        task = run.get_task()
        classifier = cls(os.fspath(directory), task.metadata.to_json(), max_tokens=task.max_tokens)
        classifier._set_run(run)
        return classifier

    @property
    def classes_(self) -> np.ndarray:
        return self.task_.sorted_classes

    @property
    def meta_(self) -> dict[str, Any]:
        return self.task_.metadata.to_json()

    @property
    def parse_options_(self) -> ParseOptions:
        return self.task_.parse_options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _set_run(self, run: GTLRun) -> None:
        self.task_ = run.get_task()
        self.model_ = run.model
        self.metrics_ = run.metrics
        self.verdict_ = run.verdict
        self.reference_ = run.reference

    def _get_task(self) -> PredictionTask:
        check_is_fitted(self, "task_")
        # `max_tokens` may be changed after fitting.
        return replace(self.task_, max_tokens=int(self.max_tokens))
