"""The SCM generator, which synthesizes one table for each sampled causal graph."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec

import networkx as nx
import numpy as np

from jaxft.data.table import Table
from jaxft.errors import InputError, check_positive, format_items
from jaxft.generators.base import EPISODES_PER_TABLE, FitRequest, TableSampler, add_missing_classes
from jaxft.generators.parallel import map_in_parallel
from jaxft.generators.sampling import MAX_DISCRETE_VALUES, Preprocessor, match_data_support
from jaxft.generators.scm.discovery import EdgeFrequencies, compute_edge_frequencies, sample_runs
from jaxft.generators.scm.mechanisms import MechanismKey, NodeData, fit_mechanisms, sample_nodes
from jaxft.generators.search_spaces import choose_option

QUALITIES = ("GOOD", "BETTER", "BEST")
# A plain `pip install dowhy` gives 0.8, the last release whose metadata allows Python 3.14.
DOWHY_VERSION = "0.14"


@dataclass(frozen=True, eq=False, kw_only=True)
class SCMSampler(TableSampler):
    # The nodes are the features, then the target.
    edge_frequencies: EdgeFrequencies


@dataclass(frozen=True, kw_only=True)
class SCM:
    """Samples structural causal models that are fitted to the training rows.

    Attributes:
        discovery_runs: The number of runs of causal discovery.
        seconds_per_run: The timeout of each run.
        graphs: The number of graphs to sample, and so of synthetic tables.
        qualities: DoWhy's assignment qualities. Each graph uses one; BEST needs AutoGluon.
    """

    discovery_runs: int = 12
    seconds_per_run: float = 20.0
    graphs: int = 8
    qualities: tuple[str, ...] = ("GOOD", "BETTER")

    def fit(self, table: Table, request: FitRequest) -> SCMSampler:
        """Discover graphs on `table`, fit their mechanisms, and return a sampler of their rows."""
        self._check_options()
        rng = np.random.default_rng(request.seed)
        preprocessor = Preprocessor.from_table(table, rng)
        real = preprocessor.table
        data = NodeData.from_preprocessor(preprocessor)

        frequencies, counts = self.discover_edges(data, rng, request.jobs)
        graphs = [
            _sample_graph(frequencies, data, choose_option(self.qualities, rng), rng)
            for _ in range(self.graphs)
        ]
        mechanisms = _fit_distinct_mechanisms(graphs, data, rng, request.jobs)
        row_count = EPISODES_PER_TABLE * request.rows
        functions = [
            partial(sample_nodes, data, {key: mechanisms[key] for key in graph}, row_count)
            for graph in graphs
        ]

        tables = []
        for nodes in map_in_parallel(functions, rng, request.jobs):
            x = np.where(real.categorical, nodes[:, :-1], preprocessor.unstandardize(nodes[:, :-1]))
            if request.lifelike:
                x = match_data_support(x, real, rng)
            y = preprocessor.unstandardize_target(nodes[:, -1], match_support=request.lifelike)
            tables.append(add_missing_classes(Table(x, y, real.categorical), real))
        counts |= {"mechanisms_used": sum(map(len, graphs)), "mechanisms_fitted": len(mechanisms)}
        return SCMSampler(tuple(tables), counts, edge_frequencies=frequencies)

    def discover_edges(
        self, data: NodeData, rng: np.random.Generator, jobs: int
    ) -> tuple[EdgeFrequencies, dict[str, int]]:
        """Return the edge frequencies, of shape (nodes, nodes), and the run counts by status."""
        runs = sample_runs(data.values, data.categorical, self.discovery_runs, rng)
        return compute_edge_frequencies(runs, len(data.categorical), self.seconds_per_run, jobs)

    def _check_options(self) -> None:
        if not self.qualities or not set(self.qualities) <= set(QUALITIES):
            raise InputError(
                f"The qualities of scm must be among {format_items(QUALITIES)}, "
                f"not {self.qualities!r}."
            )
        versions = [distribution.version for distribution in distributions(name="dowhy")]
        if not any(version.startswith(DOWHY_VERSION) for version in versions):
            raise InputError(
                f"scm needs DoWhy {DOWHY_VERSION}: "
                f'pip install --ignore-requires-python "dowhy=={DOWHY_VERSION}.*"'
            )
        if "BEST" in self.qualities and not find_spec("autogluon"):
            raise InputError("The quality BEST needs AutoGluon: pip install autogluon.tabular")
        check_positive(self)


def sample_dag(frequencies: EdgeFrequencies, rng: np.random.Generator) -> nx.DiGraph:
    """Sample each edge with its frequency as the probability, and skip those that close a cycle."""
    is_sampled = rng.random(frequencies.shape) < frequencies
    directed_edges = sorted(
        rng.permutation(np.argwhere(is_sampled & ~is_sampled.T)).tolist(),
        key=lambda edge: -frequencies[*edge],
    )

    # Orient undirected edges away from a random root, which adds no unnecessary collider.
    undirected = nx.from_numpy_array(is_sampled & is_sampled.T)
    depths: dict[int, int] = {}
    for root in rng.permutation(len(is_sampled)).tolist():
        if root not in depths:
            depths |= nx.single_source_shortest_path_length(undirected, root)
    outward_edges = [sorted(edge, key=depths.__getitem__) for edge in undirected.edges]
    inward_edges = [edge[::-1] for edge in outward_edges]

    dag = nx.empty_graph(len(is_sampled), create_using=nx.DiGraph)
    for parent, child in directed_edges + outward_edges + inward_edges:
        if not nx.has_path(dag, child, parent):
            dag.add_edge(parent, child)
    return dag


def _sample_graph(
    frequencies: EdgeFrequencies, data: NodeData, quality: str, rng: np.random.Generator
) -> list[MechanismKey]:
    """Sample a DAG, and return the keys of its mechanisms in topological order."""
    distinct_counts = np.array([len(np.unique(values)) for values in data.values.T])
    # A classifier of many categories is slow and inaccurate, so such a feature gets no parents.
    is_high_cardinality = data.categorical & (distinct_counts > MAX_DISCRETE_VALUES)
    # The target needs parents, whatever its number of classes.
    is_high_cardinality[-1] = False
    can_have_parents = (distinct_counts > 1) & ~is_high_cardinality
    dag = sample_dag(frequencies * can_have_parents, rng)
    nodes = [node for node in nx.topological_sort(dag) if dag.pred[node]]
    return [MechanismKey(node, tuple(sorted(dag.pred[node])), quality) for node in nodes]


def _fit_distinct_mechanisms(
    graphs: list[list[MechanismKey]], data: NodeData, rng: np.random.Generator, jobs: int
) -> dict[MechanismKey, bytes]:
    groups = defaultdict(list)
    for key, _ in Counter(key for graph in graphs for key in graph).most_common():
        groups[key.quality, key.node].append(key)
    # BETTER sorts before GOOD, so the slow fits start first.
    functions = [partial(fit_mechanisms, data, groups[group]) for group in sorted(groups)]
    mechanisms = {}
    for group_mechanisms in map_in_parallel(functions, rng, jobs):
        mechanisms |= group_mechanisms
    return mechanisms
