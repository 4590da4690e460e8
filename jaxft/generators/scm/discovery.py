"""Causal discovery: many runs of PC and FCI, each with a timeout, as edge frequencies."""

import math
import os
import pickle
import subprocess
import sys
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from tempfile import TemporaryFile
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from joblib import effective_n_jobs

from jaxft.errors import InputError
from jaxft.generators.sampling import discretize
from jaxft.generators.search_spaces import choose_option
from jaxft.progress import track_progress

MAX_FEATURES_PER_RUN = 50
ALGORITHMS = ("pc", "fci")
INDEPENDENCE_TESTS = ("fisherz", "chisq", "gsq")
# With more bins, contingency tables are mostly empty.
NUMERIC_BIN_COUNT = 4
CATEGORICAL_BIN_COUNT = 6
# Fisher's test inverts a correlation matrix, which collinear or constant columns make singular.
JITTER_STD = 1e-3
# A dense graph takes millions of tests. Unlike a timeout, a limit on their count is reproducible.
TESTS_PER_PAIR = {"fisherz": 100, "chisq": 25, "gsq": 25}
MIN_PAIR_COUNT = 200
WORKER_MODULE = "jaxft.generators.scm.discovery_worker"

# The features, then the target. Numeric columns are standardized.
Nodes = Float[np.ndarray, "rows nodes"]
# Element [i, j] describes the edge from node i to node j.
Edges = Bool[np.ndarray, "nodes nodes"]
EdgeFrequencies = Float[np.ndarray, "nodes nodes"]


class DiscoveryRun(NamedTuple):
    algorithm: str
    test: str
    alpha: float
    # The indices of features in random order, then of the target.
    nodes: Int[np.ndarray, " selected"]
    data: Float[np.ndarray, "rows selected"]
    max_tests: int


class DiscoveryResult(NamedTuple):
    status: Literal["finished", "failed", "timed_out"]
    # Among the last `len(edges)` nodes of the run. None unless it finished.
    edges: Edges | None = None


def sample_runs(
    data: Nodes, categorical: Bool[np.ndarray, " nodes"], run_count: int, rng: np.random.Generator
) -> list[DiscoveryRun]:
    """Return `run_count` random configurations of discovery, each with its columns of `data`."""
    binned_columns = []
    for values, is_categorical in zip(data.T, categorical, strict=True):
        bin_count = CATEGORICAL_BIN_COUNT if is_categorical else NUMERIC_BIN_COUNT
        binned_columns.append(discretize(values, bin_count, categorical=is_categorical))
    binned = np.column_stack(binned_columns)
    jittered = rng.normal(data, JITTER_STD)
    target_index = data.shape[1] - 1

    def sample_run() -> DiscoveryRun:
        nodes = np.append(rng.permutation(target_index)[:MAX_FEATURES_PER_RUN], target_index)
        test = choose_option(INDEPENDENCE_TESTS, rng)
        return DiscoveryRun(
            algorithm=choose_option(ALGORITHMS, rng),
            test=test,
            alpha=rng.uniform(0.01, 0.1),
            nodes=nodes,
            data=(jittered if test == "fisherz" else binned)[:, nodes],
            max_tests=TESTS_PER_PAIR[test] * max(MIN_PAIR_COUNT, math.comb(len(nodes), 2)),
        )

    return [sample_run() for _ in range(run_count)]


def compute_edge_frequencies(
    runs: list[DiscoveryRun], node_count: int, timeout: float, jobs: int
) -> tuple[EdgeFrequencies, dict[str, int]]:
    """Execute `runs` in `jobs` processes, with a `timeout` in seconds for each run.

    Returns:
        For each edge, the fraction of the finished runs with both its nodes that found it; and the
        number of runs by status.
    """
    worker_count = min(effective_n_jobs(jobs), len(runs))
    edge_counts = np.zeros((node_count, node_count))
    trial_counts = np.zeros((node_count, node_count))
    status_counts = Counter[str]()
    with ExitStack() as stack:
        workers = [_run_worker(runs[index::worker_count], timeout) for index in range(worker_count)]
        for worker in workers:
            next(stack.enter_context(closing(worker)))
        for index, run in enumerate(track_progress(runs, "discovering graphs")):
            status, edges = next(filter(None, workers[index % worker_count]))
            status_counts[status] += 1
            if edges is not None:
                nodes = run.nodes[-len(edges) :]
                edge_counts[np.ix_(nodes, nodes)] += edges
                trial_counts[np.ix_(nodes, nodes)] += 1
                status_counts["narrowed"] += int(len(nodes) < len(run.nodes))
    if not status_counts["finished"]:
        raise InputError(
            f"No run of causal discovery finished within seconds_per_run={timeout}: "
            f"{dict(status_counts)}."
        )
    counts = {f"runs_{status}": count for status, count in status_counts.items()}
    return edge_counts / np.maximum(trial_counts, 1), counts


def _run_worker(runs: list[DiscoveryRun], timeout: float) -> Generator[DiscoveryResult | None]:
    """Yield the result of each of `runs`, and None whenever a process has started.

    A timeout ends the process, and a new one continues. This uses `subprocess` because a Dask
    worker may not start `multiprocessing` children.
    """
    command = [sys.executable, "-m", WORKER_MODULE]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    while runs:
        with TemporaryFile() as stdin, TemporaryFile() as stderr, ExitStack() as stack:
            pickle.dump((timeout, runs), stdin)
            stdin.seek(0)
            process = subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, env=environment
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            yield None
            with suppress(EOFError):
                while process.stdout:
                    edges = pickle.load(process.stdout)
                    runs = runs[1:]
                    yield DiscoveryResult("failed" if edges is None else "finished", edges)
            process.wait()
            stderr.seek(0)
            messages = stderr.read().decode()
        if runs:
            if "Timeout (" not in messages:
                raise RuntimeError(f"Causal discovery crashed:\n{messages}")
            runs = runs[1:]
            yield DiscoveryResult("timed_out")
