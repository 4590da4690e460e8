"""Time prediction through the estimators."""

from functools import partial
from pathlib import Path

import numpy as np

from experiments.speed.processes import (
    get_peak_gigabytes,
    make_random_rows,
    measure_seconds,
    run_in_subprocess,
)

# Shapes are (rows, features).
CONTEXT_SHAPE = 1000, 20
QUERY_COUNT = 100
REPEAT_COUNT = 5
SINGLE_ROW_CONTEXT_SHAPE = 400, 5
BULK_CONTEXT_SHAPE = 300, 8
BULK_QUERY_COUNTS = 10_000, 100_000


def benchmark_repeated_prediction(checkpoint: Path) -> None:
    """Print the time of `predict_proba` with a warm KV cache, for jaxft and `tabpfn`."""
    print(f"\nRepeated predict_proba of {QUERY_COUNT} rows, on a context of {CONTEXT_SHAPE}")
    timings = {}
    for tool in ("jaxft", "tabpfn"):
        first_seconds, timings[tool] = run_in_subprocess(
            _time_repeated_prediction, checkpoint, tool
        )
        print(f"  {tool:<8}{timings[tool]:8.3f} s  fit and first call {first_seconds:.0f} s")
    print(f"  Speed-up: {timings['tabpfn'] / timings['jaxft']:.2f}x", flush=True)


def benchmark_single_row() -> None:
    """Print the time of `predict_proba` for one row and for many, with a warm KV cache."""
    one, many = run_in_subprocess(_time_single_row)
    print(
        f"\nmini on a context of {SINGLE_ROW_CONTEXT_SHAPE}: one row {1e3 * one:.0f} ms, "
        f"{QUERY_COUNT} rows {1e3 * many:.0f} ms; ratio {one / many:.2f}"
    )


def benchmark_bulk_prediction() -> None:
    """Print the time and memory for many queries. The official size would take about an hour."""
    print(f"\nPredicting many rows with mini, on a context of {BULK_CONTEXT_SHAPE}", flush=True)
    for query_count in BULK_QUERY_COUNTS:
        seconds, gigabytes = run_in_subprocess(_time_bulk_prediction, query_count)
        print(f"  {query_count:>7,} rows {seconds:8.1f} s  {gigabytes:5.2f} GB", flush=True)


def _time_repeated_prediction(checkpoint: Path, tool: str) -> tuple[float, float]:
    """Return the seconds of the fit with the first call, and the median of the later calls."""
    if tool == "jaxft":
        from jaxft import FinetunedClassifier

        classifier = FinetunedClassifier(model=checkpoint, steps=0, verbose=False)
    else:
        from tabpfn import TabPFNClassifier

        classifier = TabPFNClassifier(model_path=checkpoint, fit_mode="fit_with_cache")
    x, y = make_random_rows(*CONTEXT_SHAPE)
    seeds = range(1, REPEAT_COUNT + 2)
    queries = [make_random_rows(QUERY_COUNT, x.shape[1], seed)[0] for seed in seeds]
    first_seconds, _ = measure_seconds(lambda: classifier.fit(x, y).predict_proba(queries.pop()))
    seconds = [measure_seconds(partial(classifier.predict_proba, rows))[0] for rows in queries]
    return first_seconds, float(np.median(seconds))


def _time_single_row() -> list[float]:
    from jaxft import FinetunedClassifier

    classifier = FinetunedClassifier(model="mini", steps=0, verbose=False)
    classifier.fit(*make_random_rows(*SINGLE_ROW_CONTEXT_SHAPE))
    x, _ = make_random_rows(QUERY_COUNT, SINGLE_ROW_CONTEXT_SHAPE[1], seed=1)
    calls = [partial(classifier.predict_proba, rows) for rows in (x[:1], x)] * 4 * REPEAT_COUNT
    seconds = [measure_seconds(call)[0] for call in calls]
    return np.median(np.reshape(seconds, (-1, 2)), axis=0).tolist()


def _time_bulk_prediction(query_count: int) -> tuple[float, float]:
    from jaxft import FinetunedClassifier

    classifier = FinetunedClassifier(model="mini", steps=0, verbose=False)
    x, _ = make_random_rows(query_count, BULK_CONTEXT_SHAPE[1], seed=1)
    classifier.fit(*make_random_rows(*BULK_CONTEXT_SHAPE)).predict_proba(x[:1])
    seconds, _ = measure_seconds(lambda: classifier.predict_proba(x))
    return seconds, get_peak_gigabytes()
