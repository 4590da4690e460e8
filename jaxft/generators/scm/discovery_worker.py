"""The process that runs causal-learn. It reads pickled runs and writes an edge matrix for each."""

import faulthandler
import pickle
import sys
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from causallearn.graph.GeneralGraph import GeneralGraph
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.search.ConstraintBased.PC import pc
from causallearn.utils.cit import CIT, CIT_Base, register_ci_test

from jaxft.generators.parallel import limit_threads_and_warnings
from jaxft.generators.scm.discovery import DiscoveryRun, Edges

# A few hundred rows cannot support tests that condition on more columns.
MAX_CONDITIONING_SET_SIZE = 3
ARROWHEAD = 1
TEST_NAME = "limited"


class TooManyTestsError(Exception):
    """A run has reached its `max_tests`."""


class LimitedTest(CIT_Base):
    """A conditional independence test that raises after `max_tests` calls."""

    def __init__(self, data: np.ndarray, *, test: str, max_tests: int) -> None:
        self._test = cast(Callable[[int, int, object], float], CIT(data, test))
        self._remaining_count = max_tests
        self.method = test

    def __call__(self, X: int, Y: int, condition_set: object = None) -> float:
        self._remaining_count -= 1
        if self._remaining_count < 0:
            raise TooManyTestsError
        return self._test(X, Y, condition_set)


def discover_edges(run: DiscoveryRun) -> Edges:
    """Return the edges among the run's nodes, dropping the first half until `max_tests` suffice."""
    try:
        return _run_algorithm(run)
    except TooManyTestsError:
        return discover_edges(run._replace(data=run.data[:, run.data.shape[1] // 2 :]))


def _run_algorithm(run: DiscoveryRun) -> Edges:
    """Return an adjacency matrix that has each undirected edge in both directions."""
    # causal-learn passes unknown keyword arguments on to the test.
    options: dict[str, Any] = {"test": run.test, "max_tests": run.max_tests, "show_progress": False}
    if run.algorithm == "pc":
        graph = pc(run.data, run.alpha, TEST_NAME, max_k=MAX_CONDITIONING_SET_SIZE, **options).G
    else:
        graph, _ = fci(run.data, TEST_NAME, run.alpha, depth=MAX_CONDITIONING_SET_SIZE, **options)
    # Element [i, j] is the endpoint type at node i of the edge between i and j.
    endpoints = cast(GeneralGraph, graph).graph
    is_incoming = endpoints == ARROWHEAD
    return (endpoints != 0) & (~is_incoming | is_incoming.T)


def main() -> None:
    register_ci_test(TEST_NAME, LimitedTest)
    timeout, runs = pickle.load(sys.stdin.buffer)
    output = sys.stdout.buffer
    # FCI prints its edges.
    sys.stdout = sys.stderr
    for run in runs:
        # This watchdog is a native thread, so it ends the process even inside a library call.
        faulthandler.dump_traceback_later(timeout, exit=True)
        try:
            with limit_threads_and_warnings():
                edges = discover_edges(run)
        except Exception:  # causal-learn rejects data with many exception types, even assertions.
            edges = None
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(edges, output)
        output.flush()


if __name__ == "__main__":
    main()
