from contextlib import closing, nullcontext
from functools import partial
from operator import itemgetter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier

from experiments.pretrain import __main__ as command
from experiments.pretrain import curriculum, training
from experiments.pretrain.curriculum import BatchShape, Curriculum
from experiments.pretrain.initial_weights import grow_joint_weights
from experiments.pretrain.network import (
    REGRESSION_LOSS_WEIGHT,
    JointConfig,
    compute_joint_loss,
    split_by_task,
    stack_params,
)
from experiments.pretrain.prior import FAMILIES, Prior
from jaxft import (
    FinetunedClassifier,
    FinetunedRegressor,
    FusedTrainStep,
    InputError,
    compute_episode_loss,
    load_model,
)
from jaxft.cli import run_command
from jaxft.data.preprocessing import View
from jaxft.models.base import ComputeConfig, Context, merge_params
from jaxft.models.tabpfn_v2 import TabPFNv2Config, torch_randn
from tests.tables import make_numeric_table

CONFIG = JointConfig(TabPFNv2Config(embed_dim=64, num_heads=4, num_layers=3))
SHAPE = BatchShape(context_rows=32, query_rows=16, min_features=3, max_features=4, batch_size=8)


@pytest.fixture(scope="module")
def initial_models(tiny_checkpoint, tiny_regressor):
    return load_model(tiny_checkpoint), load_model(tiny_regressor)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_prior_covers_missing_values_categories_and_class_counts(task):
    tables = [Prior(task, 1, 100).sample(np.random.default_rng(i), 100) for i in range(300)]
    assert all(np.isfinite(t.y).all() and np.ptp(t.y) > 0 for t in tables)
    assert not any(np.isinf(table.x).any() for table in tables)
    assert 0.1 < np.mean([np.isnan(table.x).any() for table in tables]) < 0.3
    assert {0, 1} <= {table.categorical.mean() for table in tables}
    assert {table.is_regression for table in tables} == {task == "regression"}
    if task == "classification":
        assert {len(set(table.y)) for table in tables} == set(range(2, 11))


def test_prior_counts_the_columns_of_a_derived_view():
    view = View(300)
    prior = Prior("classification", 9, 12, view)
    tables = [prior.sample(np.random.default_rng(seed), 60) for seed in range(40)]
    assert {view.fit(table).context.shape[1] for table in tables} == {9, 10, 11, 12}


def test_prior_rejects_a_derived_view_that_cannot_fit():
    with pytest.raises(ValueError, match="max_features >= 3, not 2"):
        Prior("classification", 1, 2, View(300))


def test_most_prior_tables_are_learnable_and_few_are_separable():
    def compute_accuracies(seed):
        table = Prior("classification", 3, 12).sample(np.random.default_rng(seed), 400)
        forest = ExtraTreesClassifier(20, random_state=0).fit(table.x[:300], table.y[:300])
        return forest.score(table.x[300:], table.y[300:]), np.bincount(table.y).max() / 400

    accuracy, baseline = np.transpose([compute_accuracies(seed) for seed in range(60)])
    assert np.mean(accuracy > baseline + 0.05) > 0.7
    assert np.mean(accuracy > 0.98) < 0.2


@pytest.mark.parametrize("sample_table", FAMILIES["classification"])
def test_soft_labels_are_calibrated(sample_table):
    rng = np.random.default_rng(0)
    tables = [sample_table(500, 6, "classification", rng) for _ in range(40)]
    confidence = np.concatenate([table.probabilities.max(axis=1) for table in tables])
    is_correct = np.concatenate([table.probabilities.argmax(axis=1) == table.y for table in tables])
    # The standard error of 20,000 rows is at most 0.004.
    assert is_correct.mean() == pytest.approx(confidence.mean(), abs=0.015)


def test_curriculum_samples_larger_tables_later():
    rng = np.random.default_rng(0)
    first, last = (
        [Curriculum(CONFIG, 100, seed=0).sample_shape(call, rng) for _ in range(2000)]
        for call in (0, 99)
    )
    assert np.mean(last, axis=0)[0] > 1.5 * np.mean(first, axis=0)[0]
    assert set(last) == set(curriculum.SHAPES)


def test_growth_preserves_the_classifier(initial_models):
    classifier, _ = initial_models
    grown = merge_params(CONFIG, ComputeConfig(), grow_joint_weights(CONFIG, *initial_models, 0))
    rng = np.random.default_rng(0)
    examples = (Curriculum(CONFIG, 1, seed=0).sample_episode(SHAPE, rng) for _ in range(20))
    example = next(each for each in examples if not each.is_regression)
    example.column_vectors[:, :8] = torch_randn(0, 16).reshape(2, 8)
    episode = example.episode
    context = Context(*map(jnp.asarray, episode[:4]))._replace(y=jnp.int32(episode.y_context))

    actual, _ = grown.compute_logits(example)

    expected = classifier.apply(classifier.params, context, episode.x_query)
    assert np.std(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_growth_to_the_same_size_preserves_a_shared_trunk_regressor(initial_models):
    weights = grow_joint_weights(CONFIG, *initial_models, seed=0)
    models = split_by_task(CONFIG, stack_params(CONFIG, weights))
    regrown = stack_params(CONFIG, grow_joint_weights(CONFIG, *models.values(), seed=1))
    x = np.random.default_rng(0).normal(size=(40, 3))
    actual, expected = (
        each["regression"].logits(x[:30], x[:30, 0], x[30:])
        for each in (split_by_task(CONFIG, regrown), models)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("size", [(16, 1, 2), (64, 2, 2), (32, 2, 1)])
def test_growth_rejects_a_smaller_network_or_other_heads(size, initial_models):
    embed_dim, num_heads, num_layers = size
    target = TabPFNv2Config(embed_dim=embed_dim, num_heads=num_heads, num_layers=num_layers)
    with pytest.raises(InputError, match="--initial must be"):
        grow_joint_weights(JointConfig(target), *initial_models, seed=0)


def test_joint_loss_equals_library_loss_of_split_models(initial_models):
    rng = np.random.default_rng(0)
    params = stack_params(CONFIG, grow_joint_weights(CONFIG, *initial_models, seed=0))
    params = {name: w + rng.normal(0, 0.03, w.shape).astype("f4") for name, w in params.items()}
    models = split_by_task(CONFIG, params)
    examples = [Curriculum(CONFIG, 1, seed=0).sample_episode(SHAPE, rng) for _ in range(20)]
    assert len({example.column_vectors.tobytes() for example in examples}) == len(examples)
    compute_loss = jax.jit(partial(compute_joint_loss, CONFIG, ComputeConfig()))

    for task, weight in (("classification", 1), ("regression", REGRESSION_LOSS_WEIGHT)):
        example = next(e for e in examples if e.is_regression == (task == "regression"))
        episode = example.episode
        if task == "classification":
            episode = episode._replace(y_context=episode.y_context.astype(np.int32))
        model = models[task]
        expected = jax.jit(partial(compute_episode_loss, model))(model.params, episode)
        vectors = torch_randn(0, 32).reshape(2, 16)
        actual = compute_loss(params, example._replace(column_vectors=vectors))
        assert float(actual) == pytest.approx(weight * float(expected), rel=1e-5)


@pytest.fixture
def single_shape(monkeypatch):
    for module in (curriculum, training):
        monkeypatch.setattr(module, "SHAPES", {SHAPE: (1, 1)})


def test_step_batches_equal_the_curriculum_in_any_order(single_shape):
    calls = Curriculum(CONFIG, 3, seed=0)
    expected = [calls(call)[1] for call in range(3)]
    with closing(training.StepBatches(calls, worker_count=0)) as get_batch:
        for index in (5, 7, 8, 16, 23, 0):
            call, position = divmod(index, curriculum.STEPS_PER_CALL)
            shape, batch = get_batch(index)
            assert shape == SHAPE
            np.testing.assert_equal(batch, jax.tree.map(itemgetter(position), expected[call]))


@pytest.mark.parametrize(
    ("skipped_steps", "is_diverged"), [(range(3, 10), False), ([15], False), (range(3, 11), True)]
)
def test_pretraining_tolerates_seven_skipped_steps(
    skipped_steps, is_diverged, single_shape, stub_models, tmp_path, monkeypatch
):
    def run_steps(self, state, batches):
        steps = range(int(state.step), int(state.step) + len(batches))
        losses = [np.nan if step in skipped_steps else 1.0 for step in steps]
        return state._replace(step=state.step + len(batches)), losses

    monkeypatch.setattr(FusedTrainStep, "run_steps", run_steps)
    monkeypatch.setattr(FusedTrainStep, "lower", lambda *_: SimpleNamespace(compile=lambda: None))
    options = command.Options(out=tmp_path, steps=16, width=32, heads=2, layers=2)
    with pytest.raises(InputError, match="diverged") if is_diverged else nullcontext():
        command.train(options)
    assert (tmp_path / "step-16.safetensors").exists() != is_diverged


@pytest.mark.slow
def test_training_learns_both_tasks_and_resumes_exactly(
    single_shape, stub_models, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "WARMUP_STEPS", 20)

    def train(name, flags=""):
        common = f"--out {tmp_path / name} --steps 240 --width 48 --heads 3 --layers 3 {flags}"
        run_command(command.Options, command.train, common.split())
        return tmp_path / name / "step-240.safetensors"

    uninterrupted = train("uninterrupted")
    table = make_numeric_table(200, feature_count=2, class_count=2)
    classifier = FinetunedClassifier(uninterrupted, steps=0).fit(table.x[:40], table.y[:40])
    assert classifier.score(table.x[40:], table.y[40:]) > 0.8
    y = table.x[:, 0]
    regressor = FinetunedRegressor(uninterrupted, steps=0, include=["0"]).fit(table.x[:40], y[:40])
    assert regressor.score(table.x[40:], y[40:]) > 0.5

    assert not train("paused", "--minutes 1e-9").exists()
    np.testing.assert_equal(load_model(train("paused")).params, load_model(uninterrupted).params)
