"""The train step and the optimizer, against PyTorch and across compute configs and devices."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import batched, islice
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxft import (
    ComputeConfig,
    FusedTrainStep,
    compute_episode_loss,
    init_train_state,
    load_model,
    make_schedule_free_adamw,
    make_train_step,
    runtime,
)
from jaxft.checkpoints.converters import to_checkpoint
from jaxft.training.losses import make_episode_loss
from jaxft.training.optimizers import get_eval_delta
from tests.gradients import FLOAT32_CONFIG, compute_loss_and_gradients
from tests.tables import make_episodes, make_numeric_table

EPISODE = make_episodes(make_numeric_table(70))(0)
MAX_STEPS = 5


@pytest.fixture(scope="module")
def model(tiny_checkpoint):
    return load_model(tiny_checkpoint)


@pytest.fixture(scope="module")
def float32_loss_and_gradients(model):
    return compute_loss_and_gradients(model, EPISODE)


def get_torch_inputs(episode):
    return episode.x_context, episode.y_context, episode.x_query, episode.y_query


def to_state_dict(model, params):
    return to_checkpoint(replace(model, params=jax.device_get(params)))["state_dict"]


def compute_relative_error(actual, expected):
    actual_values, expected_values = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual_values - expected_values) / np.linalg.norm(expected_values)


def make_batches(step_count):
    """The episodes need no padding, and have the padded shape of the estimators' tests."""
    episodes = make_episodes(make_numeric_table(200, feature_count=4), row_count=120)
    return list(islice(episodes.to_dataset(4), step_count))


def make_step(model, loss_fn=None, learning_rate=1e-3, **options):
    return FusedTrainStep(
        loss_fn or make_episode_loss(model.backbone, FLOAT32_CONFIG),
        make_schedule_free_adamw(learning_rate, **options),
        model.params,
        batch_size=4,
        max_steps=MAX_STEPS,
    )


def run_steps(step, batches, steps_per_call=MAX_STEPS):
    """Train from the initial state. Return the final state and each step's loss."""
    state = step.init_state()
    losses = []
    for chunk in batched(batches, steps_per_call, strict=True):
        state, chunk_losses = step.run_steps(state, chunk)
        losses += chunk_losses
    return state, losses


def compute_linear_loss(params, gradient):
    return (params * gradient).sum()


def apply_gradients(optimizer, params, gradients):
    """Take a step for each gradient. Return the final state and the last step's metrics."""
    train_step = jax.jit(make_train_step(compute_linear_loss, optimizer))
    state = init_train_state(jnp.array(params), optimizer)
    for gradient in gradients:
        state, metrics = train_step(state, np.array([gradient], np.float32))
    return state, metrics


@pytest.mark.parametrize(
    ("sizes", "row_count"),
    [
        pytest.param({}, 80, id="official", marks=pytest.mark.slow),
        # Enough rows for attention to loop over the heads.
        pytest.param(
            {"embed_dim": 128, "num_heads": 4, "num_layers": 2, "group_size": 1},
            400,
            id="embed_dim_128",
        ),
    ],
)
def test_gradients_match_pytorch(sizes, row_count, tmp_path):
    from convert import reference, torch_trainer
    from convert.random_checkpoint import write_random_checkpoint

    checkpoint = write_random_checkpoint(tmp_path / "random.ckpt", **sizes)
    model = load_model(checkpoint)
    network = reference.load_network(checkpoint)
    table = make_numeric_table(row_count)
    table.x[::7, 1] = np.nan
    table.x[3::11, 2] = np.inf
    table.x[:, 3] = 1
    episode = make_episodes(table)(0)

    loss, gradients = compute_loss_and_gradients(model, episode)
    batch = (array[None] for array in get_torch_inputs(episode))
    expected_loss = torch_trainer.compute_batch_loss(network, *batch)
    expected_loss.backward()

    assert loss == pytest.approx(expected_loss.item(), abs=1e-5)
    gradients = to_state_dict(model, gradients)
    for key, parameter in network.module.named_parameters():
        assert compute_relative_error(gradients[key], parameter.grad.numpy()) < 1e-4, key


def test_padding_changes_neither_loss_nor_gradients(model, float32_loss_and_gradients):
    padded_episode = EPISODE._replace(
        x_context=np.pad(EPISODE.x_context, ((0, 11), (0, 4)), constant_values=np.nan),
        y_context=np.pad(EPISODE.y_context, (0, 11), constant_values=9),
        x_query=np.pad(EPISODE.x_query, ((0, 3), (0, 4))),
        y_query=np.pad(EPISODE.y_query, ((0, 3), (0, 0))),
        query_outputs=np.pad(EPISODE.query_outputs, ((0, 3), (0, 0))),
    )
    loss, gradients = compute_loss_and_gradients(model, padded_episode)
    expected_loss, expected_gradients = float32_loss_and_gradients

    assert float(loss) == pytest.approx(float(expected_loss), abs=1e-6)
    assert compute_relative_error(gradients, expected_gradients) < 1e-5
    absent_class_gradients = gradients["head_out.kernel"][:, 3:]
    assert not absent_class_gradients.any()


@pytest.mark.parametrize(("weight_decay", "max_gradient_norm"), [(0.01, 1.0), (20.0, 0.05)])
def test_twenty_steps_match_pytorch_schedulefree(
    weight_decay, max_gradient_norm, model, tiny_checkpoint
):
    from convert.torch_trainer import TorchTrainer

    batches = make_batches(20)
    step = make_step(model, weight_decay=weight_decay, max_gradient_norm=max_gradient_norm)
    state, losses = run_steps(step, batches)
    torch_trainer = TorchTrainer(tiny_checkpoint, (1e-3, weight_decay, max_gradient_norm))
    expected_losses = [torch_trainer.step(*get_torch_inputs(batch)) for batch in batches]
    np.testing.assert_allclose(losses, expected_losses, atol=1e-4)

    torch_trainer.optimizer.eval()
    base = to_state_dict(model, model.params)
    torch_params = torch_trainer.network.module.state_dict()
    expected_delta = {key: value.numpy() - base[key] for key, value in torch_params.items()}
    eval_delta = to_state_dict(model, get_eval_delta(state))
    training_delta = to_state_dict(model, state.opt_state.delta)
    assert compute_relative_error(eval_delta, expected_delta) < 1e-3
    assert compute_relative_error(training_delta, expected_delta) > 1e-2


def test_weight_decay_applies_to_base_plus_delta():
    optimizer = make_schedule_free_adamw(0.1, weight_decay=5.0)
    state, _ = apply_gradients(optimizer, [2.0, -4.0], [[0, 0]])
    np.testing.assert_allclose(get_eval_delta(state), [-1, 2], rtol=1e-6)


def test_tiny_learning_rate_is_exact_on_large_params():
    optimizer = make_schedule_free_adamw(1e-7, weight_decay=0.0)
    state, _ = apply_gradients(optimizer, [100.0], [[1]] * 9)
    # Each step changes z by the learning rate, and the evaluation parameters are the mean of z.
    np.testing.assert_allclose(get_eval_delta(state), [-5e-7], rtol=1e-4)


def test_non_finite_gradient_leaves_params_and_optimizer_unchanged():
    optimizer = optax.adam(0.1)
    expected, _ = apply_gradients(optimizer, [1.0], [[1]])
    state, metrics = apply_gradients(optimizer, [1.0], [[1], [np.inf]])
    assert np.isnan(metrics["loss"])
    assert state.step == 2
    np.testing.assert_equal(*jax.device_get((state._replace(step=1), expected)))


def test_step_updates_every_parameter_and_donates_state(model):
    step = make_step(model, weight_decay=0.0)
    initial_state = step.init_state()
    state, _ = step.run_steps(initial_state, make_batches(1))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(initial_state))
    assert all(delta.any() for delta in jax.device_get(get_eval_delta(state)).values())


def test_result_is_independent_of_steps_per_call(model):
    batches = make_batches(4)
    fused = run_steps(make_step(model), batches, steps_per_call=4)
    separate = run_steps(make_step(model), batches, steps_per_call=1)
    np.testing.assert_equal(*jax.device_get((fused, separate)))


def use_accelerator_profile(monkeypatch):
    mesh = runtime.make_batch_mesh(1, 0)
    monkeypatch.setattr(runtime, "get_device_profile", lambda: runtime.ACCELERATOR)
    monkeypatch.setattr(runtime, "make_batch_mesh", lambda *_: mesh)


def test_batched_step_on_one_device_matches_sharded_step(model, monkeypatch):
    batches = make_batches(5)
    expected_state, expected_losses = run_steps(make_step(model), batches)
    use_accelerator_profile(monkeypatch)
    # A new loss function is traced again, and so reads the patched profile.
    state, losses = run_steps(make_step(model, partial(compute_episode_loss, model)), batches)
    assert len(state.step.devices()) == 1
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5)
    assert compute_relative_error(get_eval_delta(state), get_eval_delta(expected_state)) < 1e-3


@pytest.mark.parametrize(
    "compute_config",
    [
        pytest.param(FLOAT32_CONFIG, id="float32", marks=pytest.mark.slow),
        pytest.param(ComputeConfig(compute_dtype="bfloat16", scan_layers=True), id="bfloat16"),
    ],
)
def test_train_step_lowers_for_cuda(compute_config, model, monkeypatch):
    use_accelerator_profile(monkeypatch)
    optimizer = make_schedule_free_adamw(1e-3)
    loss_fn = partial(compute_episode_loss, model.replace(compute_config=compute_config))
    state = init_train_state(model.params, optimizer)
    traced = jax.jit(make_train_step(loss_fn, optimizer)).trace(state, make_batches(1)[0])
    module = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("bf16" in module) == (compute_config.compute_dtype == "bfloat16")


@pytest.mark.parametrize(
    ("compute_config", "profile_changes", "min_error", "max_error"),
    [
        pytest.param(ComputeConfig(scan_layers=True), {}, 0, 1e-5, id="scan_layers"),
        pytest.param(ComputeConfig(attention_implementation="xla"), {}, 0, 1e-5, id="fused"),
        # The chunk sizes divide no axis, so the last chunk of each loop is padded.
        pytest.param(
            FLOAT32_CONFIG,
            {
                "max_scores_per_head": 900,
                "min_query_chunk_size": 1,
                "max_mlp_activation_size": 1500,
            },
            0,
            1e-5,
            id="chunked",
        ),
        # bfloat16 has 8 significant bits, so each operand has a relative error of up to 0.4%.
        pytest.param(ComputeConfig(compute_dtype="bfloat16"), {}, 1e-4, 2e-2, id="bfloat16"),
        pytest.param(
            ComputeConfig(compute_dtype="bfloat16", attention_implementation="xla"),
            {},
            1e-4,
            2e-2,
            id="fused_bfloat16",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_compute_config_preserves_gradients(
    compute_config,
    profile_changes,
    min_error,
    max_error,
    model,
    float32_loss_and_gradients,
    monkeypatch,
):
    expected_loss, expected_gradients = float32_loss_and_gradients
    profile = runtime.CPU._replace(**profile_changes)
    monkeypatch.setattr(runtime, "get_device_profile", lambda: profile)
    loss, gradients = compute_loss_and_gradients(model, EPISODE, compute_config)

    assert float(loss) == pytest.approx(float(expected_loss), rel=max_error)
    assert min_error <= compute_relative_error(gradients, expected_gradients) < max_error


@pytest.mark.slow
def test_training_in_bfloat16_stays_close_to_float32():
    model = load_model("mini")

    def train(compute_dtype):
        loss_fn = make_episode_loss(model.backbone, ComputeConfig(compute_dtype=compute_dtype))
        step = make_step(model, loss_fn, model.defaults.learning_rate)
        state, losses = run_steps(step, make_batches(20))
        return get_eval_delta(state), losses

    expected_delta, expected_losses = train("float32")
    delta, losses = train("bfloat16")
    np.testing.assert_allclose(losses, expected_losses, atol=0.02)
    assert 0 < compute_relative_error(delta, expected_delta) < 0.2


FOUR_DEVICE_PROGRAM = """
import sys
import numpy as np
from jaxft import load_model, runtime
from jaxft.training.optimizers import get_eval_delta
from tests.training.test_step import compute_relative_error, make_batches, make_step, run_steps

model = load_model(sys.argv[1])
state, losses = run_steps(make_step(model), make_batches(5))
assert len(state.step.devices()) == 4
mesh = runtime.make_batch_mesh(1, 0)
runtime.make_batch_mesh = lambda *_: mesh
expected_state, expected_losses = run_steps(make_step(model), make_batches(5))
assert len(expected_state.step.devices()) == 1
assert np.abs(np.subtract(losses, expected_losses)).max() < 1e-5
assert compute_relative_error(get_eval_delta(state), get_eval_delta(expected_state)) < 1e-3
"""


@pytest.mark.slow
def test_step_on_four_devices_matches_one_device(tiny_checkpoint):
    subprocess.run(
        [sys.executable, "-c", FOUR_DEVICE_PROGRAM, tiny_checkpoint],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
