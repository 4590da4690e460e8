"""`python -m experiments.distillation_benchmark`"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd

from experiments.public_tables import read_public_table
from jaxft import UnusualInputWarning
from jaxft.cli import run_command
from jaxft.config import MAX_CLASSES, FinetuneConfig
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.estimators import ESTIMATORS

MAX_FIT_ROWS = 400
MAX_FIT_FRACTION = 0.6
MAX_TEST_ROWS = 500
# A student is timed on this many repeated test rows, and its run on fewer, for time.
STUDENT_TIMING_ROWS = 10_000
TEACHER_TIMING_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class Options:
    """The test scores and the speed of distilled students, against the runs that taught them."""

    model: str = "mini"
    data: Path = Path("data")
    """A directory whose subdirectories have the tables as NAME.csv, with the target last."""
    tables: tuple[str, ...] = ()
    """Default: all of them."""
    regression_tables: tuple[str, ...] = ("abalone", "wine-quality-white")
    """Numeric targets with so few values that they could be classes."""
    steps: int | None = 0
    """The run's steps. None is the default recipe's."""


def run_benchmark(options: Options) -> None:
    warnings.simplefilter("ignore", UnusualInputWarning)
    results = {}
    for name in options.tables or sorted(path.stem for path in options.data.glob("*/*.csv")):
        rows = read_public_table(options.data, name)
        is_regression = name in options.regression_tables or rows.y.nunique() > MAX_CLASSES
        results[name] = _measure_table(rows, options, is_regression=is_regression)
        print(name, {key: round(value, 4) for key, value in results[name].items()}, flush=True)
    print(pd.DataFrame(results).T.agg(["median", "min", "max", "count"]).T.round(4).to_string())


def _measure_table(
    rows: LabeledFrame, options: Options, *, is_regression: bool
) -> dict[str, float]:
    task = "regression" if is_regression else "classification"
    fit_fraction = min(MAX_FIT_ROWS / len(rows.y), MAX_FIT_FRACTION)
    training, test = rows.split(1 - fit_fraction, FinetuneConfig(), task)
    test = test.take(np.random.default_rng(0).permutation(len(test.y))[:MAX_TEST_ROWS])
    # Both models see the same split, so rows that it repeats favor neither.
    estimator: Any = ESTIMATORS[task](
        options.model, steps=options.steps, verbose=False, detect_leakage=False
    )
    student = estimator.fit(training.x, training.y).distill(test.x, test.y)
    scores = student.scores_
    loss = "rmse" if is_regression else "log_loss"
    result = {f"{loss} change %": 100 * (scores["student"][loss] / scores["teacher"][loss] - 1)}
    if not is_regression:
        result["auc change"] = scores["change"]["auc"]["mean"]

    frame = test.x.sample(STUDENT_TIMING_ROWS, replace=True, random_state=0)
    inputs = student.make_inputs(student.schema.encode_features(frame))
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(student.onnx_model, session_options)
    teacher_rate = _measure_rate(
        partial(estimator.predict, frame[:TEACHER_TIMING_ROWS]), TEACHER_TIMING_ROWS
    )
    onnx_rate = _measure_rate(partial(session.run, None, inputs), len(frame))
    python_rate = _measure_rate(partial(student.predict, frame), len(frame))
    return result | {
        "run rows/s": teacher_rate,
        "onnx rows/s": onnx_rate,
        "onnx speedup": onnx_rate / teacher_rate,
        "Student.predict speedup": python_rate / teacher_rate,
    }


def _measure_rate(predict: Callable[[], object], row_count: int) -> float:
    """Return the rows per second of CPU time, in a second call."""
    predict()
    start_time = time.process_time()
    predict()
    return row_count / (time.process_time() - start_time)


if __name__ == "__main__":
    run_command(Options, run_benchmark)
