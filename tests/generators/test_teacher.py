from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.mixture import BayesianGaussianMixture
from sklearn.tree import DecisionTreeClassifier

from jaxft import Table, load_model
from jaxft.data.preprocessing import DEFAULT_OPTIONS
from jaxft.finetuning.ensemble import Predictor, predict_pseudo_labels
from jaxft.generators import search_spaces
from jaxft.generators.base import FitRequest
from jaxft.generators.sampling import Preprocessor, mix_neighbors
from jaxft.generators.teacher import Teacher, select_greedily
from tests.tables import make_episodes, make_numeric_table

REQUEST = FitRequest(rows=200, jobs=1)


@pytest.fixture
def fast_search_spaces(monkeypatch):
    """Sample only decision trees, and mixtures with one short initialization."""
    monkeypatch.setattr(search_spaces, "CLASSIFIERS", (DecisionTreeClassifier,))
    mixture_space = search_spaces.SEARCH_SPACES[BayesianGaussianMixture]
    monkeypatch.setitem(mixture_space, "n_init", (1,))
    monkeypatch.setitem(mixture_space, "max_iter", (20,))


def make_noisy_table(compute_probability):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 3))
    return Table(x, (rng.random(500) < compute_probability(x)).astype(int), np.zeros(3, bool))


@pytest.mark.usefixtures("fast_search_spaces")
@pytest.mark.parametrize("teacher", [Teacher(), Teacher(mixtures=3, classifiers=20)])
def test_soft_labels_estimate_true_probabilities_and_become_query_targets(teacher):
    def compute_probability(x):
        return expit(1.5 * x[:, 0])

    [table] = teacher.fit(make_noisy_table(compute_probability), REQUEST).tables
    probabilities = table.probabilities[:, 1]

    assert np.abs(probabilities - compute_probability(table.x)).mean() < 0.08
    # Hard labels are sampled from the probabilities, so some differ from their argmax.
    expected_disagreement = np.minimum(probabilities, 1 - probabilities).mean()
    disagreement = np.mean(table.y != (probabilities > 0.5))
    assert disagreement == pytest.approx(expected_disagreement, abs=0.05)
    targets = make_episodes(table, row_count=100)(0).y_query[:20]
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    assert np.abs(targets[:, 1, None] - probabilities).min(axis=1).max() < 1e-6


@pytest.mark.usefixtures("fast_search_spaces")
@pytest.mark.parametrize("is_accurate", [True, False])
def test_backbone_is_selected_only_if_accurate(is_accurate):
    def compute_probability(x):
        return expit(6 * np.sin(9 * x[:, 0]) * np.sin(9 * x[:, 1]))

    context_overlaps = []

    def predict_with_backbone(context, x):
        context_overlaps.append(np.isin(x[:, 2], context.x[:, 2]).mean())
        probabilities = compute_probability(x) if is_accurate else 1 - compute_probability(x)
        return np.c_[1 - probabilities, probabilities]

    request = replace(REQUEST, backbone=predict_with_backbone)
    sampler = Teacher().fit(make_noisy_table(compute_probability), request)
    fit_call_count = len(context_overlaps)
    sample = sampler.sample(np.random.default_rng(0), 200)

    assert context_overlaps[:3] == [0, 0, 0]
    assert len(context_overlaps) == fit_call_count
    error = np.abs(sample.probabilities[:, 1] - compute_probability(sample.x)).mean()
    if is_accurate:
        assert fit_call_count == 4
        assert sampler.counts["backbone_picks"] >= 10
        assert error < 0.05
    else:
        assert fit_call_count == 3
        assert sampler.counts["backbone_picks"] == 0
        assert error >= 0.05


def test_select_greedily_combines_complementary_candidates():
    first_class_probabilities = np.array([[0.9, 0.2], [0.2, 0.9], [0.3, 0.3]])
    out_of_fold = np.stack([first_class_probabilities, 1 - first_class_probabilities], axis=-1)
    assert select_greedily(out_of_fold, np.array([0, 0]), 12).tolist() == [6, 6, 0]


def test_fit_preserves_class_with_one_row():
    real = replace(make_numeric_table(100), y=np.repeat([0, 1, 2], [60, 1, 39]))
    [table] = Teacher().fit(real, replace(REQUEST, rows=20)).tables
    assert set(table.y) == {0, 1, 2}
    np.testing.assert_allclose(table.probabilities.sum(axis=1), 1)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_pseudo_labels_come_from_first_view_whatever_the_padding(task, tiny_models):
    model = load_model(tiny_models / task)
    context = make_numeric_table(row_count=20)
    if task == "regression":
        context = replace(context, y=context.x[:, 0])
    x = make_numeric_table(row_count=9, seed=1).x
    options = replace(DEFAULT_OPTIONS, allow_negative=True)
    untuned = Predictor.from_base_model(model, context, options)
    expected = replace(untuned, members=untuned.members[:1]).predict_points(x)
    actual = predict_pseudo_labels(model, context, x, shared_row_count=90)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_evidence_is_positive_only_if_teacher_beats_base_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))

    def predict_truth(_, x):
        probabilities = 1 / (1 + np.exp(-3 * x[:, 0]))
        return np.c_[1 - probabilities, probabilities]

    y = rng.random(200) < predict_truth(None, x)[:, 1]
    table = Table(x, y.astype(int), np.zeros(2, bool))

    def compute_evidence(backbone):
        return Teacher().fit(table, FitRequest(rows=50, backbone=backbone)).evidence

    assert compute_evidence(None) is None
    assert compute_evidence(predict_truth) < 2
    assert compute_evidence(lambda _, x: np.full((len(x), 2), 0.5)) > 30


def test_mixed_rows_are_new_and_keep_support_and_correlation():
    rng = np.random.default_rng(0)
    size = rng.normal(size=300)
    x = np.c_[size, size + rng.normal(0, 0.2, 300), rng.choice([0, 3], 300), rng.poisson(40, 300)]
    x[:60, 3] = np.nan
    real = Table(x, np.arange(300) % 2, np.array([False, False, True, False]))
    rows = mix_neighbors(Preprocessor.from_table(real, rng), 2000, rng)

    assert np.isin(rows[:, 0], size).mean() < 0.25
    assert size.min() <= rows[:, 0].min() < rows[:, 0].max() <= size.max()
    assert np.corrcoef(rows[:, :2].T)[0, 1] > 0.6
    assert set(rows[:, 2]) == {0, 3}
    assert np.isnan(rows[:, 3]).mean() == pytest.approx(0.2, abs=0.04)
    assert (np.nan_to_num(rows[:, 3]) % 1 == 0).all()
