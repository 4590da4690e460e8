from dataclasses import replace
from types import SimpleNamespace

import networkx as nx
import numpy as np
import psutil
import pytest

from jaxft import InputError, Table
from jaxft.generators.base import FitRequest
from jaxft.generators.scm import SCM, discovery, generator
from jaxft.generators.scm.generator import sample_dag
from jaxft.generators.scm.mechanisms import fit_mechanisms

A, B, C, D, COLOR, UNRELATED, TARGET = range(7)
SKELETON = {(A, C), (B, C), (C, D), (B, COLOR), (A, TARGET)}
SMALL_SCM = SCM(discovery_runs=3, qualities=("GOOD",))
SMALL_REQUEST = FitRequest(rows=500, lifelike=False, jobs=1)


@pytest.fixture(scope="module")
def table():
    """Rows from a structural causal model with the skeleton `SKELETON`."""
    rng = np.random.default_rng(0)
    row_count = 1000
    a, b, unrelated = rng.normal(size=(3, row_count))
    c = a - b + rng.normal(size=row_count)
    d = 100 + 5 * c + rng.normal(0, 8, row_count)
    color = np.digitize(b + rng.normal(size=row_count), [-0.7, 0.7])
    target = (rng.random(row_count) < 1 / (1 + np.exp(-2 * a))).astype(int)
    return Table(np.c_[a, b, c, d, color, unrelated], target, np.arange(6) == COLOR)


@pytest.fixture(scope="module")
def default_sampler(table):
    return SCM().fit(table, FitRequest(rows=500))


@pytest.fixture(scope="module")
def small_fit(table):
    """A fit in this process, with the mechanisms that it fitted and NumPy's global state."""
    fitted_keys = []

    def record_and_fit(data, keys, rng):
        fitted_keys.extend(keys)
        return fit_mechanisms(data, keys, rng)

    state_before = np.random.get_state()  # noqa: NPY002
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(generator, "fit_mechanisms", record_and_fit)
        sampler = SMALL_SCM.fit(table, SMALL_REQUEST)
    states = (state_before, np.random.get_state())  # noqa: NPY002
    return SimpleNamespace(sampler=sampler, fitted_keys=fitted_keys, global_states=states)


def get_skeleton(frequencies):
    is_adjacent = np.triu(np.maximum(frequencies, frequencies.T) > 0.5)
    return set(map(tuple, np.argwhere(is_adjacent).tolist()))


def fit_linear_coefficients(x, child, *parents):
    return np.linalg.lstsq(np.c_[x[:, parents], np.ones(len(x))], x[:, child])[0]


@pytest.mark.slow
def test_default_scm_recovers_skeleton_and_collider(default_sampler):
    frequencies = default_sampler.edge_frequencies
    assert get_skeleton(frequencies) == SKELETON
    assert frequencies[A, C] > frequencies[C, A]


@pytest.mark.slow
def test_default_scm_reproduces_conditional_means(default_sampler):
    x = np.vstack([table.x for table in default_sampler.tables])
    y = np.concatenate([table.y for table in default_sampler.tables])

    np.testing.assert_allclose(fit_linear_coefficients(x, C, A, B), [1, -1, 0], atol=0.15)
    np.testing.assert_allclose(fit_linear_coefficients(x, D, C), [5, 100], atol=0.75)
    for a in (-1, 0, 1):
        is_near = np.abs(x[:, A] - a) < 0.2
        assert y[is_near].mean() == pytest.approx(1 / (1 + np.exp(-2 * a)), abs=0.07)
    assert set(x[:, COLOR]) == {0, 1, 2}


def test_small_scm_finds_true_edges_and_reproduces_a_linear_mechanism(small_fit):
    assert get_skeleton(small_fit.sampler.edge_frequencies) >= SKELETON
    x = np.vstack([table.x for table in small_fit.sampler.tables])
    np.testing.assert_allclose(fit_linear_coefficients(x, D, C), [5, 100], atol=0.75)


def test_fit_reuses_mechanisms_across_graphs(small_fit):
    keys = small_fit.fitted_keys
    assert len(set(keys)) == len(keys) < small_fit.sampler.counts["mechanisms_used"]


def test_categories_are_valid_without_projection(small_fit):
    colors = np.concatenate([table.x[:, COLOR] for table in small_fit.sampler.tables])
    assert set(colors) == {0, 1, 2}


def test_fit_restores_global_random_state(small_fit):
    np.testing.assert_equal(*small_fit.global_states)


@pytest.mark.slow
def test_tables_do_not_depend_on_jobs(small_fit, table):
    sampler = SMALL_SCM.fit(table, replace(SMALL_REQUEST, jobs=2))
    np.testing.assert_array_equal(sampler.tables[-1].x, small_fit.sampler.tables[-1].x)


def test_sample_runs_limits_features_and_includes_target():
    rng = np.random.default_rng(0)
    runs = discovery.sample_runs(rng.normal(size=(100, 81)), np.zeros(81, bool), 60, rng)

    assert all(len(set(run.nodes)) == 51 and run.nodes[-1] == 80 for run in runs)
    assert len({node for run in runs for node in run.nodes}) == 81
    assert len({(run.algorithm, run.test) for run in runs}) == 6
    assert all(0.01 <= run.alpha <= 0.1 for run in runs)
    assert all((len(np.unique(run.data)) <= 4) == (run.test != "fisherz") for run in runs)


def test_discovery_continues_after_timeout_and_failure_and_narrows_at_max_tests():
    def make_run(algorithm, data, max_tests=10**9):
        nodes = np.arange(data.shape[1])
        return discovery.DiscoveryRun(algorithm, "fisherz", 0.1, nodes, data, max_tests)

    def make_dense_data(column_count):
        # With one latent cause of all columns, no test removes an edge, so millions are needed.
        rng = np.random.default_rng(0)
        return rng.normal(size=(1000, 1)) + rng.normal(size=(1000, column_count))

    runs = [
        make_run("pc", make_dense_data(50)),
        make_run("pc", np.full((9, 2), np.nan)),
        make_run("pc", make_dense_data(2)),
        make_run("fci", make_dense_data(16), max_tests=200),
    ]

    frequencies, counts = discovery.compute_edge_frequencies(runs, 50, timeout=2.0, jobs=1)

    assert counts == {"runs_timed_out": 1, "runs_failed": 1, "runs_finished": 2, "runs_narrowed": 1}
    assert frequencies[:2, :2].tolist() == [[0, 1], [1, 0]]
    connected_nodes = np.flatnonzero((frequencies + frequencies.T).any(axis=0))
    assert connected_nodes.tolist() == [0, 1, 12, 13, 14, 15]
    children = psutil.Process().children(recursive=True)
    assert not any(discovery.WORKER_MODULE in child.cmdline() for child in children)


def test_sample_dag_is_acyclic():
    rng = np.random.default_rng(0)
    frequencies = rng.random((8, 8)) * (1 - np.eye(8))
    frequencies[[0, 1], [1, 0]] = 0
    for _ in range(50):
        dag = sample_dag(frequencies, rng)
        assert nx.is_directed_acyclic_graph(dag)
        assert len(dag.edges) > 8
        assert not dag.to_undirected().has_edge(0, 1)


def test_sample_dag_follows_frequencies_and_adds_no_collider_to_undirected_chain():
    rng = np.random.default_rng(0)
    frequencies = np.zeros((5, 5))
    frequencies[[0, 1, 1, 2], [1, 0, 2, 1]] = 1
    frequencies[3, 4] = 0.3
    dags = [sample_dag(frequencies, rng) for _ in range(500)]
    assert np.mean([dag.has_edge(3, 4) for dag in dags]) == pytest.approx(0.3, abs=0.06)
    assert {(dag.degree[1], dag.in_degree[1]) for dag in dags} == {(2, 0), (2, 1)}


@pytest.mark.parametrize("installed", [[], [SimpleNamespace(version="0.8")]])
def test_fit_without_supported_dowhy_gives_install_command(installed, table, monkeypatch):
    monkeypatch.setattr(generator, "distributions", lambda name: installed)
    with pytest.raises(InputError, match=r"--ignore-requires-python .dowhy==0\.14"):
        SCM().fit(table, SMALL_REQUEST)


def test_best_quality_requires_autogluon(table, monkeypatch):
    monkeypatch.setattr(generator, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="AutoGluon"):
        SCM(qualities=("BEST",)).fit(table, SMALL_REQUEST)
