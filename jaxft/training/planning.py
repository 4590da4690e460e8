"""Adapting a recipe to the table and the hardware: episode shape, precision and validation."""

import logging
import math
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from jaxft import runtime
from jaxft.config import Precision, Recipe
from jaxft.data.episodes import EpisodeShape
from jaxft.data.splits import Folds
from jaxft.errors import InputError, format_option
from jaxft.models.attention import attend, attend_packed, attend_to_prefix
from jaxft.models.base import (
    Architecture,
    Backbone,
    ComputeConfig,
    ComputeDtype,
    get_param_shapes,
    jit_highest_precision,
)
from jaxft.models.model import Model
from jaxft.training.losses import make_episode_loss
from jaxft.training.optimizers import make_schedule_free_adamw
from jaxft.training.packing import PackedParams, accept_packed_params
from jaxft.training.step import FusedTrainStep, LossFunction

# Episodes do not shrink below this size.
MIN_EPISODE_ROWS = 16
# Episodes that cannot shrink may exceed their memory budget by this factor.
MEMORY_BUDGET_TOLERANCE = 1.5
# The FLOPs of a validation, as a fraction of those of the steps between two validations.
MAX_VALIDATION_FRACTION = 0.08
MIN_VALIDATION_COUNT = 2
# Copies of the parameters on a device: for each fold's member, and temporary ones during a step.
MEMBER_COPY_COUNT = 5
STEP_COPY_COUNT = 2
# A few times the relative rounding error of bfloat16.
FUSED_ATTENTION_TOLERANCE = 0.03


def check_parameter_memory(config: Architecture, member_count: int, recipe: Recipe) -> None:
    """Raise `InputError` unless the train states of `member_count` members fit on each device."""
    param_bytes = _count_param_bytes(config)
    required_bytes = param_bytes * (MEMBER_COPY_COUNT * member_count + STEP_COPY_COUNT)
    available_bytes = runtime.get_memory_per_training_device(recipe.episodes_per_step, param_bytes)
    if required_bytes > available_bytes:
        advice = "Use a smaller model"
        if member_count > 1:
            advice = f"Use fewer folds than {format_option('folds', member_count)}"
        raise InputError(
            f"Fine-tuning this model takes {required_bytes / 1e9:.1f} GB on each device, and each "
            f"has {available_bytes / 1e9:.1f} GB. {advice} or, on a CPU, fewer devices: set "
            "JAX_NUM_CPU_DEVICES=1."
        )


def choose_episode_shape(
    backbone: Backbone, row_count: int, feature_count: int, recipe: Recipe
) -> EpisodeShape:
    """Return the largest episode shape that the training rows, `recipe` and the memory allow.

    Raises:
        InputError: If the episodes do not fit in memory and `recipe` cannot shrink them.
    """
    row_bytes = backbone.estimate_costs(row_count, feature_count).remat_gradient_bytes
    row_capacity = _get_memory_budget(backbone, recipe) // row_bytes
    if recipe.max_episode_rows:
        row_count = max(MIN_EPISODE_ROWS, min(row_count, recipe.max_episode_rows, row_capacity))
    max_row_count = int(MEMORY_BUDGET_TOLERANCE * row_capacity)
    if row_count > max_row_count:
        raise InputError(
            f"Episodes of {row_count} rows and {feature_count} features do not fit in memory, "
            f"which holds {max_row_count} rows. Use fewer rows or columns; the default recipe "
            "shrinks episodes."
        )
    return EpisodeShape(
        row_count=row_count,
        feature_count=backbone.get_padded_feature_count(feature_count),
        class_count=backbone.max_classes,
    )


def choose_compute_config(backbone: Backbone, shape: EpisodeShape, recipe: Recipe) -> ComputeConfig:
    """Return the fastest config with which episodes of `shape` fit in memory."""
    costs = backbone.estimate_costs(shape.context_row_count, shape.feature_count)
    # With a detached context, only the queries are rematerialized, and scanning costs no time.
    scan_layers = recipe.detach_context or should_remat(
        backbone, shape.row_count * costs.gradient_bytes, recipe
    )
    return replace(choose_fastest_config(backbone, recipe.precision), scan_layers=scan_layers)


def choose_fastest_config(backbone: Backbone, precision: Precision) -> ComputeConfig:
    """Return the fastest dtype and attention kernel on this hardware, regardless of memory."""
    compute_dtype = choose_compute_dtype(backbone.embed_dim, precision)
    config = ComputeConfig(compute_dtype=compute_dtype)
    implementation = runtime.get_device_profile().attention_implementation
    if compute_dtype == "bfloat16" and implementation:
        fused_config = replace(config, attention_implementation=implementation)
        if is_fused_attention_accurate(fused_config, backbone.embed_dim // backbone.num_heads):
            return fused_config
    return config


def choose_compute_dtype(embed_dim: int, precision: Precision) -> ComputeDtype:
    """Resolve `precision="auto"` for a network of size `embed_dim` on this hardware."""
    if precision != "auto":
        return precision
    return "bfloat16" if runtime.has_fast_bfloat16(embed_dim) else "float32"


def should_remat(config: Architecture, gradient_bytes: int, recipe: Recipe) -> bool:
    """Check whether an example that stores `gradient_bytes` needs rematerialization."""
    max_stored_bytes = runtime.get_device_profile().max_stored_bytes
    return gradient_bytes > min(_get_memory_budget(config, recipe), max_stored_bytes)


def adjust_validation_interval(
    recipe: Recipe, backbone: Backbone, shape: EpisodeShape, folds: Folds, context_rows: int
) -> Recipe:
    """Return `recipe` with a `validate_every` that bounds the time spent on validation.

    The cost of a validation grows with the table, whereas `max_episode_rows` caps that of a step.
    """
    if recipe.max_episode_rows is None:
        return recipe
    context_row_count = min(folds.min_training_row_count, context_rows)
    validation_row_count = context_row_count + len(folds.splits[0].test_indices)
    validation_costs = backbone.estimate_costs(context_row_count, shape.feature_count)
    validation_flops = validation_row_count * validation_costs.flops
    episode_costs = backbone.estimate_costs(shape.context_row_count, shape.feature_count)
    gradient_row_count = shape.query_row_count if recipe.detach_context else shape.row_count
    pass_count = recipe.episodes_per_step * (shape.row_count + 2 * gradient_row_count)
    step_flops = pass_count * episode_costs.flops
    training_flops = recipe.validate_every * step_flops
    multiplier = math.ceil(validation_flops / (MAX_VALIDATION_FRACTION * training_flops))
    if steps := recipe.planned_steps or recipe.steps:
        max_multiplier = steps // (MIN_VALIDATION_COUNT * recipe.validate_every)
        multiplier = min(multiplier, max(1, max_multiplier))
    if multiplier == 1:
        return recipe
    interval = multiplier * recipe.validate_every
    # Early stopping must not depend on one noisy validation.
    patience = max(recipe.patience, 2 * interval) if recipe.patience else recipe.patience
    return replace(recipe, validate_every=interval, patience=patience)


def make_episode_step(
    model: Model, compute_config: ComputeConfig, recipe: Recipe
) -> FusedTrainStep:
    """Create the compiled train step of a fine-tune, whose state has `PackedParams`."""
    loss_fn = make_episode_loss(
        model.backbone, compute_config, detach_context=recipe.detach_context
    )
    return make_recipe_step(accept_packed_params(loss_fn), PackedParams.pack(model.params), recipe)


def make_recipe_step(loss_fn: LossFunction, params: PyTree, recipe: Recipe) -> FusedTrainStep:
    """Create the compiled train step with the optimizer and batch size of `recipe`."""
    optimizer = make_schedule_free_adamw(
        recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        max_gradient_norm=recipe.max_gradient_norm,
    )
    return FusedTrainStep(
        loss_fn,
        optimizer,
        params,
        batch_size=recipe.episodes_per_step,
        max_steps=recipe.steps_per_call,
    )


def _get_memory_budget(config: Architecture, recipe: Recipe) -> int:
    return runtime.get_memory_per_episode(recipe.episodes_per_step, _count_param_bytes(config))


def _count_param_bytes(config: Architecture) -> int:
    return 4 * sum(map(math.prod, get_param_shapes(config).values()))


@cache
def is_fused_attention_accurate(compute_config: ComputeConfig, head_dim: int) -> bool:
    """Check that the fused kernel runs here, and matches float32 in its outputs and gradients."""
    rng = np.random.default_rng(0)
    # The shape is (episodes, heads, rows, head_dim), with fewer queries than keys.
    query, key, value = (
        rng.normal(size=(2, 3, row_count, head_dim)).astype("f4") for row_count in (24, 64, 64)
    )
    key_mask = jnp.arange(64) < np.array([[41], [64]])

    @jit_highest_precision
    def compute_outputs_and_gradients(config: ComputeConfig) -> tuple:
        attend_batch = jax.vmap(partial(_attend_across_and_within_rows, config))
        outputs, vjp = jax.vjp(partial(attend_batch, key_mask=key_mask), query, key, value)
        return *outputs, *vjp(outputs)

    try:
        fused_arrays = jax.block_until_ready(compute_outputs_and_gradients(compute_config))
    except Exception as error:  # Unsupported GPUs and cuDNN builds raise many types of error.
        logging.getLogger(__name__).info(
            "%s attention is off: %r", compute_config.attention_implementation, error
        )
        return False
    expected_arrays = compute_outputs_and_gradients(ComputeConfig())
    return all(
        optax.tree.norm(actual - expected) < FUSED_ATTENTION_TOLERANCE * optax.tree.norm(expected)
        for actual, expected in zip(fused_arrays, expected_arrays, strict=True)
    )


def _attend_across_and_within_rows(
    config: ComputeConfig, query: Array, key: Array, value: Array, key_mask: Array
) -> tuple[Array, Array]:
    """Attend to all keys, as across rows, and to the first five, as within a row."""
    long_output = attend_to_prefix(query, key, value, key_mask, config)
    short_mask = jnp.arange(5) != 3
    query, key, value = (array[:, :5] for array in (query, key, value))
    if config.attention_implementation is None:
        return long_output, attend(query, key, value, short_mask, config)
    query, key, value = (array.swapaxes(0, 1)[:, :, None] for array in (query, key, value))
    short_output = attend_packed(query, key, value, short_mask, config)
    return long_output, short_output[:, :, 0].swapaxes(0, 1)
