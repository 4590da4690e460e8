"""The functional API, with Optax, Grain and JAX's transformations."""

import functools
import itertools
import subprocess
import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxft
from tests.tables import make_churn_frame, make_numeric_table, make_price_data

TABLE = make_numeric_table(60, feature_count=3)


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return jaxft.load_model(tiny_checkpoint)


def test_custom_loop_trains_and_saves(model, small_generators, tmp_path):
    x_context = TABLE.x[:40]
    y_context = TABLE.y[:40]
    x_query = TABLE.x[40:]
    context = jaxft.make_context(x_context, y_context)
    logits = model.apply(model.params, context, x_query)
    kv_cache = model.prefill(model.params, context)
    cached_logits = model.apply(model.params, context, x_query, kv_cache=kv_cache)
    np.testing.assert_allclose(cached_logits, logits, atol=1e-5)
    np.testing.assert_allclose(
        logits[:, :3], model.logits(x_context, y_context, x_query), atol=1e-5
    )

    batches = jaxft.make_episode_dataset(
        TABLE.x, TABLE.y, model=model, generator="mixed", batch_size=4, seed=0
    )
    loss_fn = functools.partial(jaxft.compute_episode_loss, model)
    optimizer = jaxft.make_schedule_free_adamw(3e-3)
    train_step = jax.jit(jaxft.make_train_step(loss_fn, optimizer))
    state = jaxft.init_train_state(model.params, optimizer)
    losses = []
    for batch in itertools.islice(batches, 100):
        state, metrics = train_step(state, batch)
        losses.append(float(metrics["loss"]))
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])

    params = jaxft.get_eval_params(state)
    jaxft.save_model(model.replace(params=params), str(tmp_path / "tuned"))
    np.testing.assert_equal(jaxft.load_model(tmp_path / "tuned").params, jax.device_get(params))


def test_apply_composes_with_jit_grad_and_vmap(model):
    x = jnp.asarray(TABLE.x.reshape(2, 30, 3), jnp.float32).at[0, 3, 1].set(jnp.nan)
    y = jnp.asarray(TABLE.y.reshape(2, 30))

    def compute_margin(params, x, y):
        logits = model.apply(params, jaxft.make_context(x[:20], y[:20]), x[20:])
        return (logits[:, 0] - logits[:, 1]).sum()

    differentiate = jax.jit(jax.vmap(jax.value_and_grad(compute_margin, 1), (None, 0, 0)))
    _, gradients = differentiate(model.params, x, y)
    assert np.isfinite(gradients).all()
    direction = np.random.default_rng(1).normal(size=x.shape).astype("f4")
    above, _ = differentiate(model.params, x + 1e-2 * direction, y)
    below, _ = differentiate(model.params, x - 1e-2 * direction, y)
    expected = (gradients * direction).sum(axis=(1, 2))
    np.testing.assert_allclose((above - below) / 2e-2, expected, rtol=0.03)


OPTIMIZERS = {
    "adamw": optax.adamw(0.1),
    "schedule": optax.sgd(optax.cosine_decay_schedule(0.3, 200), momentum=0.5),
    "accumulation": optax.MultiSteps(optax.sgd(0.2), 2),
    "line search": optax.lbfgs(),
    "schedule-free": optax.contrib.schedule_free_adamw(0.2, warmup_steps=5),
    "chained": optax.chain(optax.zero_nans(), jaxft.make_schedule_free_adamw(0.2)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_minimizes_any_loss(name):
    optimizer = OPTIMIZERS[name]

    def compute_loss(params, example):
        return jnp.square(params["w"] - example["target"]).sum()

    train_step = jax.jit(jaxft.make_train_step(compute_loss, optimizer), donate_argnums=0)
    initial = {"w": jnp.zeros(2)}
    state = jaxft.init_train_state(initial, optimizer)
    for _ in range(200):
        state, _ = train_step(state, {"target": np.array([[0, -2], [2, 0]], "f4")})
    np.testing.assert_allclose(jaxft.get_eval_params(state)["w"], [1, -1], atol=0.03)
    assert state.step == 200
    assert not initial["w"].is_deleted()


def test_datasets_of_several_tables_mix(model):
    frame = make_churn_frame()
    datasets = [
        jaxft.make_episode_dataset(x, y, model=model, row_count=50, feature_count=6, batch_size=2)
        for x, y in ((frame.drop(columns="churn"), frame.churn), (make_numeric_table().x, TABLE.y))
    ]
    batches = list(itertools.islice(grain.MapDataset.mix(datasets, [1, 3]), 8))
    assert len({tuple(array.shape for array in batch) for batch in batches}) == 1
    assert sorted(batch.features[0] for batch in batches) == [3] * 2 + [5] * 6
    np.testing.assert_equal(datasets[0][10**9], datasets[0][10**9])
    with pytest.raises(jaxft.InputError, match="feature_count is 2, but X has 3"):
        jaxft.make_episode_dataset(TABLE.x, TABLE.y, model=model, feature_count=2)


def test_estimator_takes_optimizer_options_and_a_run_as_model(tiny_regressor, tmp_path):
    x, y = make_price_data(160)
    options = {"generator": "raw", "steps": 5, "learning_rate": 5e-3, "fallback": False}
    regressor = jaxft.FinetunedRegressor(tiny_regressor, weight_decay=0, batch_size=4, **options)
    regressor.fit(x, y).save(tmp_path / "run")
    assert regressor.metrics_["recipe"]["weight_decay"] == 0
    base = jaxft.load_model(tiny_regressor).params
    tuned = jaxft.load_model(tmp_path / "run").params
    delta = regressor.run_.predictor.members[0].delta
    np.testing.assert_equal(tuned, {name: base[name] + delta[name] for name in base})
    assert all(change.any() for change in delta.values())

    restarted = jaxft.FinetunedRegressor(tmp_path / "run", steps=0, batch_size=2).fit(x, y)
    np.testing.assert_equal(restarted.run_.predictor.base.params, tuned)
    assert restarted.metrics_["recipe"]["episodes_per_step"] == 2

    new_x, new_y = make_price_data(160, seed=3)
    restarted.fit(new_x, new_y)
    with pytest.raises(jaxft.InputError, match="160 test rows are training rows of the run"):
        restarted.evaluate(x, y)


HOST_PROGRAM = """
import logging, random, sys
import jax, numpy as np

jax.config.update("jax_enable_x64", True)
random.seed(0)
def get_state():
    return dict(jax.config.values), random.getstate(), logging.root.handlers[:], logging.root.level
before = get_state()

import jaxft
from jaxft.gtl import GTLClassifier
model = jaxft.load_model(sys.argv[1])
classifier = jaxft.FinetunedClassifier(sys.argv[1], "raw", steps=2, fallback=False, verbose=False)
assert get_state() == before

x = np.random.default_rng(0).normal(size=(120, 3))
classifier.fit(x, x[:, 0] > 0).save(sys.argv[2])
assert classifier.verdict_["best_step"] == 2
assert jax.config.jax_enable_x64
assert get_state()[2:] == before[2:]
np.testing.assert_array_equal(jaxft.load(sys.argv[2]).predict_proba(x), classifier.predict_proba(x))

optimizer = jaxft.make_schedule_free_adamw(1e-3)
train_step = jaxft.make_train_step(lambda p, e: jaxft.compute_episode_loss(model, p, e), optimizer)
state = jaxft.init_train_state(model.params, optimizer)
batch = jaxft.make_episode_dataset(x, x[:, 0] > 0, model=model)[0]
new_state, _ = jax.eval_shape(train_step, state, batch)
assert jax.tree.map(lambda a: a.dtype, new_state) == jax.tree.map(lambda a: a.dtype, state)
"""


def test_host_program_keeps_its_global_state_and_may_enable_x64(tiny_models, tmp_path):
    model_directory = tiny_models / "classification"
    subprocess.run(
        [sys.executable, "-c", HOST_PROGRAM, model_directory, tmp_path / "run"], check=True
    )
