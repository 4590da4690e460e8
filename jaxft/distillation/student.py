"""A distilled model, which predicts through ONNX Runtime, and its directory."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime
import pandas as pd
from jaxtyping import Float

from jaxft.checkpoints.run_layout import check_creatable, check_outside_runs
from jaxft.data.columns import Column
from jaxft.data.schema import Schema
from jaxft.data.table import Features
from jaxft.data.unusual import Ranges, encode_new_rows
from jaxft.errors import InputError
from jaxft.finetuning.decision import Decision
from jaxft.finetuning.ensemble import PointPredictions
from jaxft.report.text import format_student_summary
from jaxft.storage import (
    RESTORE_ADVICE,
    NewerFormatError,
    compute_hash,
    read_json,
    report_corruption,
    write_atomically,
)

FORMAT_VERSION = 1
MODEL_FILE = "model.onnx"
COLUMNS_FILE = "columns.json"
SERVICE_FILE = "serve.py"
OUTPUT_NAMES = ("prediction", "probabilities", "is_unusual")
# Bounds the memory of the encoded rows.
CHUNK_ROW_COUNT = 2048


@dataclass(frozen=True, eq=False, repr=False)
class Student:
    """A small network that imitates a fitted estimator. `distill` creates it.

    Attributes:
        onnx_model: The serialized graph, which has no training rows.
        schema: Parses the columns, as in the estimator.
        usual_ranges: The range of each feature beyond which a prediction is unreliable.
        decision: The estimator's decision rule. None in a regression.
        scores_: The comparison with the estimator on real rows, as JSON values.
    """

    onnx_model: bytes
    schema: Schema
    usual_ranges: Ranges
    decision: Decision | None
    scores_: dict[str, Any]

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's class, with the estimator's threshold, or its mean."""
        points = self.predict_points(self._encode_rows(X))
        if self.decision is None:
            return points
        return self.classes_[self.decision.predict_classes(points)]

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        """Predict class probabilities, with the columns in the order of `classes_`."""
        if self.decision is None:
            raise InputError("The student of a regressor has no class probabilities.")
        return self.predict_points(self._encode_rows(X))

    @property
    def classes_(self) -> np.ndarray:
        """The class labels of a classifier's student."""
        if self.schema.target.classes is None:
            raise AttributeError("The student of a regressor has no classes.")
        return self.schema.target.classes

    def predict_points(self, x: Features) -> PointPredictions:
        """Return the class probabilities or the means of the encoded rows `x`."""
        output_name = OUTPUT_NAMES[0 if self.decision is None else 1]
        chunks = np.array_split(x, max(1, math.ceil(len(x) / CHUNK_ROW_COUNT)))
        outputs = [self._session.run([output_name], self.make_inputs(each))[0] for each in chunks]
        return np.concatenate(outputs, dtype=np.float64)  # pyright: ignore[reportArgumentType, reportCallIssue]

    def make_inputs(self, x: Features) -> dict[str, np.ndarray]:
        """Convert the encoded rows `x` to the inputs of `onnx_model`, by name."""
        features = self.schema.features
        inputs = {}
        for column, name, values in zip(features, get_input_names(features), x.T, strict=True):
            if column.kind == "category":
                categories = np.array([*map(str, column.levels), ""], object)
                values = categories[np.nan_to_num(values, nan=-1).astype(int)]
            inputs[name] = np.ascontiguousarray(values)
        return inputs

    def summary(self) -> str:
        """Format `scores_`, as the command prints them."""
        return format_student_summary(self.scores_)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Atomically create `directory` with `model.onnx`, `columns.json` and `serve.py`."""
        check_new_directory(Path(directory))
        description = json.dumps(self._describe_model(), indent=2) + "\n"
        service = files("jaxft").joinpath("assets", SERVICE_FILE).read_bytes()
        with write_atomically(Path(directory)) as temporary_directory:
            temporary_directory.mkdir()
            (temporary_directory / MODEL_FILE).write_bytes(self.onnx_model)
            (temporary_directory / COLUMNS_FILE).write_text(description)
            (temporary_directory / SERVICE_FILE).write_bytes(service)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Load the student that `save` or `jaxft distill` wrote to `directory`."""
        directory = Path(directory)
        if not (directory / MODEL_FILE).is_file():
            raise InputError(f"{directory} is not a student: it has no {MODEL_FILE}.")
        stored = read_json(directory / COLUMNS_FILE, RESTORE_ADVICE)
        onnx_model = (directory / MODEL_FILE).read_bytes()
        with report_corruption(directory):
            if stored["format_version"] > FORMAT_VERSION:
                raise NewerFormatError(f"{directory} needs a newer jaxft.")
            if compute_hash(onnx_model) != stored["model_sha256"]:
                raise ValueError(f"{MODEL_FILE} does not match its checksum")
            bounds = pd.DataFrame(stored["columns"], columns=["low", "high"], dtype=float)
            ranges = bounds.fillna({"low": -np.inf, "high": np.inf}).to_numpy()
            decision = stored["decision"] and Decision(**stored["decision"])
            schema = Schema.from_json(stored["schema"])
            return cls(onnx_model, schema, ranges, decision, stored["scores"])

    def _describe_model(self) -> dict[str, Any]:
        features = self.schema.features
        triples = zip(features, get_input_names(features), self.usual_ranges.tolist(), strict=True)
        return {
            "format_version": FORMAT_VERSION,
            "model_sha256": compute_hash(self.onnx_model),
            "target": self.schema.target.name,
            "classes": list(self.schema.target.column.levels) or None,
            "decision": self.decision and self.decision._asdict(),
            "columns": [_describe_column(*triple) for triple in triples],
            "scores": self.scores_,
            "schema": self.schema.to_json(),
        }

    def _encode_rows(self, X: Any) -> Features:
        x, unusual = encode_new_rows(X, self.schema, self.usual_ranges)
        unusual.warn()
        return x

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(self.onnx_model, providers=["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the session, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_session"}


def get_input_names(columns: Sequence[Column]) -> list[str]:
    """Name each graph input like its column, unless that name is empty or an output's."""
    names = [column.name for column in columns]
    for index, name in enumerate(names):
        while name in ("", *OUTPUT_NAMES) or (name != names[index] and name in names):
            name += "_"
        names[index] = name
    return names


def check_new_directory(directory: Path) -> None:
    """Raise `InputError` unless a student can be saved as `directory`."""
    if directory.exists():
        raise InputError(f"{directory} exists already. Choose another directory.")
    check_outside_runs(directory)
    check_creatable(directory)


def _describe_column(column: Column, input_name: str, bounds: list[float]) -> dict[str, Any]:
    description = {"name": column.name, "input": input_name, "type": column.kind}
    if column.kind == "category":
        return description | {"categories": list(map(str, column.levels))}
    # JSON has no infinity.
    low, high = (bound if math.isfinite(bound) else None for bound in bounds)
    return description | {"unit": column.unit, "low": low, "high": high}
