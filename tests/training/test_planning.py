from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from jaxft import FinetunedClassifier, InputError, init_train_state, make_train_step, runtime
from jaxft.config import PAPER, FinetuneConfig, TuningDefaults, resolve_recipe
from jaxft.data.splits import Folds
from jaxft.models.base import ComputeConfig, get_param_shapes
from jaxft.models.tabpfn_v2 import TabPFNv2Config
from jaxft.training import planning
from jaxft.training.losses import make_episode_loss
from tests.tables import make_episodes, make_numeric_table

BACKBONE = TabPFNv2Config()
DEFAULT = resolve_recipe(FinetuneConfig(), TuningDefaults())


@pytest.fixture(autouse=True)
def memory_budget(monkeypatch):
    monkeypatch.setattr(runtime, "get_memory_per_episode", lambda *_: 6 * 10**9)


def choose_config(recipe, row_count=400, feature_count=10):
    shape = planning.choose_episode_shape(BACKBONE, row_count, feature_count, recipe)
    return planning.choose_compute_config(BACKBONE, shape, recipe)


@pytest.mark.parametrize(
    ("capability", "compute_dtype"),
    [("7.5", "float32"), ("8.0", "bfloat16"), ("12.0", "bfloat16"), ("gfx90a", "float32")],
)
def test_auto_precision_is_bfloat16_from_ampere(capability, compute_dtype, monkeypatch):
    device = SimpleNamespace(compute_capability=capability)
    stub_jax = SimpleNamespace(default_backend=lambda: "gpu", local_devices=lambda: [device])
    monkeypatch.setattr(runtime, "jax", stub_jax)
    # cuDNN cannot run on a CPU, which `is_fused_attention_accurate` must detect.
    has_cudnn = compute_dtype == "bfloat16" and jax.default_backend() == "gpu"
    assert choose_config(DEFAULT) == ComputeConfig(
        compute_dtype=compute_dtype,
        scan_layers=True,
        attention_implementation="cudnn" if has_cudnn else None,
    )
    assert choose_config(PAPER) == ComputeConfig()


def test_fused_attention_is_chosen_only_if_accurate(monkeypatch):
    profile = runtime.ACCELERATOR._replace(attention_implementation="xla")
    monkeypatch.setattr(runtime, "get_device_profile", lambda: profile)
    uncached_check = planning.is_fused_attention_accurate.__wrapped__
    monkeypatch.setattr(planning, "is_fused_attention_accurate", uncached_check)
    recipe = replace(DEFAULT, precision="bfloat16")
    assert choose_config(recipe).attention_implementation == "xla"

    # This kernel ignores the sequence lengths and the scale.
    kernel = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *arrays, **_: kernel(*arrays))
    assert choose_config(recipe).attention_implementation is None


@pytest.mark.parametrize(
    ("scan_layers", "detach_context"), [(False, False), (True, False), (True, True)]
)
def test_train_step_traces_with_cudnn_attention(scan_layers, detach_context, monkeypatch):
    """On a GPU, an error in tracing would only cause a fallback, which no test would notice."""
    # JAX has no public way to trace cuDNN's rules without a GPU.
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(f"{module}.check_compute_capability", lambda _: True)
    monkeypatch.setattr(f"{module}.is_cuda_compute_capability_equal", lambda _: False)
    monkeypatch.setattr(runtime, "get_device_profile", lambda: runtime.ACCELERATOR)
    backbone = TabPFNv2Config(num_layers=2)
    params = {name: np.zeros(shape, "f4") for name, shape in get_param_shapes(backbone).items()}
    compute_config = ComputeConfig(
        compute_dtype="bfloat16", attention_implementation="cudnn", scan_layers=scan_layers
    )
    optimizer = optax.sgd(0.1)
    state = jax.eval_shape(partial(init_train_state, optimizer=optimizer), params)
    loss_fn = make_episode_loss(backbone, compute_config, detach_context=detach_context)
    train_step = make_train_step(loss_fn, optimizer)
    batch = make_episodes(make_numeric_table()).to_dataset(2)[0]

    jaxpr, (new_state, _) = jax.make_jaxpr(train_step, return_shape=True)(state, batch)

    assert "dot_product_attention_bwd" in str(jaxpr)
    assert {name: array.dtype for name, array in new_state.params.items()} == dict.fromkeys(
        params, np.float32
    )


def test_large_episodes_are_rematerialized():
    exact = replace(DEFAULT, detach_context=False)
    assert choose_config(DEFAULT, 100, 5).scan_layers
    assert not choose_config(exact, 10_000, 20).scan_layers
    assert choose_config(PAPER, 10_000, 20).scan_layers
    assert choose_config(exact, 600, 500).scan_layers


def test_only_default_recipe_shrinks_episodes(monkeypatch):
    assert planning.choose_episode_shape(BACKBONE, 10_000, 20, PAPER).row_count == 10_000
    monkeypatch.setattr(runtime, "get_memory_per_episode", lambda *_: 2 * 10**9)
    assert 100 < planning.choose_episode_shape(BACKBONE, 600, 500, DEFAULT).row_count < 512
    with pytest.raises(InputError, match="600 rows and 500 features do not fit in memory"):
        planning.choose_episode_shape(BACKBONE, 600, 500, PAPER)


def test_fit_rejects_folds_whose_parameters_exceed_memory(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(runtime, "get_memory_per_training_device", lambda *_: 10**6)
    table = make_numeric_table()
    with pytest.raises(InputError, match=r"GB on each device.*fewer folds than folds=5"):
        FinetunedClassifier(tiny_checkpoint, folds=5).fit(table.x, table.y)


def test_default_steps_grow_with_rows_and_given_values_are_exact():
    def resolve(row_count=0, **options):
        return resolve_recipe(
            FinetuneConfig(**options), TuningDefaults(steps=40), row_count=row_count
        )

    assert (resolve().planned_steps, resolve().steps) == (40, 200)
    assert resolve(200_000).planned_steps == 2 * resolve(100_000).planned_steps > 80
    assert (resolve(steps=50).planned_steps, resolve(steps=50).steps) == (None, 50)
    assert resolve().calibrate_learning_rate
    assert not resolve(learning_rate=1e-4).calibrate_learning_rate
    assert not resolve(recipe="paper").calibrate_learning_rate


def test_validation_interval_grows_with_table():
    def get_interval(row_count, recipe):
        folds = Folds.from_table(make_numeric_table(row_count), 1, np.random.default_rng(0))
        shape = planning.choose_episode_shape(BACKBONE, folds.min_training_row_count, 5, recipe)
        return planning.adjust_validation_interval(
            recipe, BACKBONE, shape, folds, 10_000
        ).validate_every

    assert get_interval(400, DEFAULT) == 10
    assert 10 < get_interval(5000, DEFAULT) < get_interval(10_000, DEFAULT)
    assert get_interval(10_000, replace(DEFAULT, planned_steps=100)) == 50
    assert get_interval(10_000, PAPER) == 1
