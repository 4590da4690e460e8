"""`python -m experiments.generator_benchmark`"""

import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from joblib import cpu_count
from sklearn.datasets import make_classification

from jaxft.cli import run_command
from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.labeled_frame import read_labeled_frame
from jaxft.data.schema import Schema
from jaxft.data.table import Table
from jaxft.generators.base import FitRequest
from jaxft.generators.mixed import Mixed
from jaxft.generators.parallel import FIT_ERRORS, map_in_parallel
from jaxft.generators.registry import get_generator
from jaxft.generators.sampling import Preprocessor
from jaxft.generators.scm import SCM
from jaxft.generators.scm.discovery import EdgeFrequencies
from jaxft.generators.scm.generator import sample_dag
from jaxft.generators.scm.mechanisms import NodeData
from jaxft.generators.search_spaces import choose_option

ROW_COUNT = 600
FEATURE_COUNT = 20
EPISODE_COUNT = 1200
BATCH_SIZE = 4


@dataclass(frozen=True)
class Options:
    """Time 1,200 episodes from a fitted generator, against the paper's refit for every four."""

    generator: Literal["mixed", "scm"]
    refits: int = EPISODE_COUNT // BATCH_SIZE
    """How many of the paper's 300 refits to run; the time of fewer is scaled up."""
    data: Path | None = None
    """A CSV to take 600 rows from. Default: scikit-learn's make_classification."""
    target: str = "class"


def run_benchmark(options: Options) -> None:
    table = _load_table(options)
    row_count, feature_count = table.x.shape
    shape = EpisodeShape(row_count=row_count, feature_count=feature_count, class_count=10)
    print(f"{options.generator}: {row_count} rows x {feature_count} features, {cpu_count()} cores")
    # First, so that its time includes starting the workers.
    sampling_seconds = _time_sampling(options, table, shape)
    refitting_seconds = _time_refitting(options, table)
    print(f"Fitting once is {refitting_seconds / sampling_seconds:.1f}x faster")


def _time_sampling(options: Options, table: Table, shape: EpisodeShape) -> float:
    start_time = time.perf_counter()
    sampler = get_generator(options.generator).fit(table, FitRequest(rows=shape.row_count))
    batches = Episodes(sampler, shape, seed=0).to_dataset(BATCH_SIZE)
    end_times = []
    for index in range(EPISODE_COUNT // BATCH_SIZE):
        _ = batches[index]
        end_times.append(time.perf_counter() - start_time)
    rate = (EPISODE_COUNT - BATCH_SIZE) / (end_times[-1] - end_times[0])
    print(f"Fitting once: first batch after {end_times[0]:.1f} s, all after {end_times[-1]:.1f} s")
    print(f"  then {rate:.0f} episodes a second on one thread")
    return end_times[-1]


def _time_refitting(options: Options, table: Table) -> float:
    """Estimate the seconds for all refits, on every core and without splitting into episodes."""
    start_time = time.perf_counter()
    rng = np.random.default_rng(1)
    if options.generator == "mixed":
        refit = partial(_refit_mixed, table)
    else:
        data = NodeData.from_preprocessor(Preprocessor.from_table(table, rng))
        refit = partial(_refit_scm, data, SCM().discover_edges(data, rng, jobs=-1)[0])
    setup_seconds = time.perf_counter() - start_time
    success_count = sum(map_in_parallel([refit] * options.refits, rng, jobs=-1))
    refit_seconds = time.perf_counter() - start_time - setup_seconds
    total_seconds = setup_seconds + refit_seconds * EPISODE_COUNT / BATCH_SIZE / options.refits
    print(
        f"Refitting: {options.refits} refits in {refit_seconds:.1f} s ({success_count} succeeded)"
    )
    print(f"  so {total_seconds:.0f} s for all")
    return total_seconds


def _load_table(options: Options) -> Table:
    if options.data:
        rows = read_labeled_frame(options.data, options.target, FinetuneConfig(), ReadOptions())
        table = Schema.infer(rows, FinetuneConfig(), "classification").encode(rows)
        return table.take(np.random.default_rng(0).permutation(len(table))[:ROW_COUNT])
    x, y = make_classification(
        ROW_COUNT, FEATURE_COUNT, n_informative=8, n_redundant=4, random_state=0
    )[:2]
    return Table(np.asarray(x), np.asarray(y), np.zeros(FEATURE_COUNT, bool))


def _refit_mixed(table: Table, rng: np.random.Generator) -> bool:
    request = FitRequest(rows=len(table), seed=int(rng.integers(2**32)), jobs=1)
    return bool(
        Mixed(mixtures=1, classifiers=1).fit(table, replace(request, lifelike=False)).tables
    )


def _refit_scm(data: NodeData, frequencies: EdgeFrequencies, rng: np.random.Generator) -> bool:
    """Assign, fit and sample with DoWhy on a new graph. Return whether that succeeded."""
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    frame = pd.DataFrame(data.to_dowhy_array(tuple(range(len(frequencies))))).infer_objects()
    # DoWhy declares a protocol for graphs that NetworkX's stubs do not match.
    model = gcm.StructuralCausalModel(sample_dag(frequencies, rng))  # pyright: ignore[reportArgumentType]
    try:
        gcm.auto.assign_causal_mechanisms(
            model, frame, gcm.auto.AssignmentQuality[choose_option(SCM.qualities, rng)]
        )
        gcm.fit(model, frame)
        gcm.draw_samples(model, BATCH_SIZE * len(frame))
    except FIT_ERRORS:
        return False
    return True


if __name__ == "__main__":
    run_command(Options, run_benchmark)
