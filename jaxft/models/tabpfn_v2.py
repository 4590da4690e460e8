"""The TabPFN v2 network.

A table is a grid of cells, stored as (columns, rows, embed_dim). Each column is a group of
features, and the target is the last. Context rows come first, then queries.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxft.data.scalers import ScalerFactory, fit_min_max_scaler
from jaxft.models.attention import attend, attend_fused, attend_packed, attend_to_prefix
from jaxft.models.base import ComputeConfig, Context, CostEstimate
from jaxft.models.layers import (
    Attention,
    KVCache,
    LayerCache,
    Linear,
    Projection,
    apply_blocks,
    apply_in_chunks,
    gelu,
    layer_norm,
    merge_heads,
    split_heads,
)

MLP_RATIO = 4
NAN_FLAG = -2.0
POSITIVE_INFINITY_FLAG = 2.0
NEGATIVE_INFINITY_FLAG = 4.0
Z_SCORE_LIMIT = 100.0
# PyTorch turns uniform samples into normal ones in blocks of this size.
RANDN_BLOCK_SIZE = 16
# The vectors of size embed_dim that a gradient stores for each cell and block, at most.
STORED_VECTOR_COUNT = 24
# The vectors that the backward pass of one block needs for each cell: 27, and a margin.
WORKING_VECTOR_COUNT = 34

Cells = Float[Array, "columns rows embed_dim"]
# The last block computes only the cells that the head reads.
OutputCells = Float[Array, "_columns _rows embed_dim"]


@dataclass(frozen=True, kw_only=True)
class TabPFNv2Config:
    """The `Backbone` of TabPFN v2. The defaults are the official classifier's."""

    embed_dim: int = 192
    num_heads: int = 6
    num_layers: int = 12
    # The number of features in a cell.
    group_size: int = 2
    # A regressor has max_classes=0, and a classifier num_bins=0.
    max_classes: int = 10
    num_bins: int = 0
    # The seed of the column positional embeddings.
    column_seed: int = 0

    name: ClassVar[str] = "tabpfn_v2"
    max_rows: ClassVar[int] = 10_000
    temperature: ClassVar[float] = 0.9
    predicts_quantiles: ClassVar[bool] = False
    hash_format: ClassVar[str] = (
        "TabPFNv2Config(width={embed_dim!r}, heads={num_heads!r}, layers={num_layers!r}, "
        "group_size={group_size!r}, max_classes={max_classes!r}, bars={num_bins!r}, "
        "column_seed={column_seed!r})"
    )

    @property
    def num_outputs(self) -> int:
        return self.max_classes or self.num_bins

    @property
    def scaling(self) -> ScalerFactory:
        return fit_min_max_scaler

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        return TabPFNv2(self, compute_config, rngs=rngs)

    def get_padded_feature_count(self, feature_count: int) -> int:
        return feature_count + -feature_count % self.group_size

    def count_groups[Count: (int, Array)](self, feature_count: Count) -> Count:
        """Return the number of feature groups. `feature_count` may be traced."""
        return -(-feature_count // self.group_size)

    def estimate_costs(self, context_row_count: int, feature_count: int) -> CostEstimate:
        column_count = self.get_padded_feature_count(feature_count) // self.group_size + 1
        row_bytes = 4 * self.embed_dim * column_count
        products_per_channel = 16 * self.embed_dim + 2 * (context_row_count + column_count)
        return CostEstimate(
            flops=2 * self.num_layers * column_count * self.embed_dim * products_per_channel,
            activation_size=self.embed_dim * column_count,
            gradient_bytes=row_bytes * STORED_VECTOR_COUNT * self.num_layers,
            remat_gradient_bytes=row_bytes * (WORKING_VECTOR_COUNT + self.num_layers),
            kv_cache_bytes=2 * self.num_layers * row_bytes // self.num_heads,
        )


class TabPFNv2(nnx.Module):
    """Embeds each cell, alternates attention over features and rows, and decodes the target."""

    def __init__(
        self, config: TabPFNv2Config, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        embed_dim = config.embed_dim
        self.config = config
        self.compute_config = compute_config
        self.embed_features = Linear(2 * config.group_size, embed_dim, use_bias=False, rngs=rngs)
        self.embed_target = Linear(2, embed_dim, rngs=rngs)
        self.embed_column = Linear(embed_dim // 4, embed_dim, rngs=rngs)
        self.blocks = nnx.List(
            Block(embed_dim, config.num_heads, compute_config, rngs=rngs)
            for _ in range(config.num_layers)
        )
        self.head_hidden = Linear(embed_dim, MLP_RATIO * embed_dim, rngs=rngs)
        self.head_out = Linear(MLP_RATIO * embed_dim, config.num_outputs, rngs=rngs)

    def __call__(
        self, context: Context, x_query: Float[Array, "queries features"], kv_cache: KVCache | None
    ) -> tuple[Float[Array, "queries outputs"], KVCache]:
        config = self.config
        if config.max_classes:
            targets = encode_class_targets(context, len(x_query), config.max_classes)
        else:
            targets = encode_regression_targets(context, len(x_query))
        column_embeddings = make_column_embeddings(
            config.column_seed,
            config.count_groups(x_query.shape[1]),
            config.embed_dim // 4,
            config.count_groups(context.feature_count),
        )
        hidden, kv_cache = self.encode(
            context, x_query, self.embed_target(targets), column_embeddings, kv_cache
        )
        return self.head_out(gelu(self.head_hidden(hidden))), kv_cache

    def encode(
        self,
        context: Context,
        x_query: Float[Array, "queries features"],
        target_cells: Float[Array, "rows embed_dim"],
        column_embeddings: Float[Array, "groups channels"],
        kv_cache: KVCache | None,
    ) -> tuple[Float[Array, "queries embed_dim"], KVCache]:
        """Apply the trunk, which is the same for both tasks. Return the queries' target cells."""
        x = jnp.concatenate([context.x, x_query])
        context_mask = jnp.pad(context.row_mask, (0, len(x_query)))
        features = encode_features(x, context_mask, context.feature_count, self.config.group_size)
        feature_cells = (
            self.embed_features(features) + self.embed_column(column_embeddings)[:, None]
        )
        cells = jnp.concatenate([feature_cells, target_cells[None]])
        cells = cells.astype(self.compute_config.activation_dtype)
        if kv_cache:
            cells = cells[:, len(context.x) :]
        group_mask = jnp.arange(len(features)) < self.config.count_groups(context.feature_count)
        masks = Masks(jnp.append(group_mask, True), context.row_mask)
        cells, kv_cache = apply_blocks(
            self.blocks, cells, masks, kv_cache, scan_layers=self.compute_config.scan_layers
        )
        return cells[0].astype(feature_cells.dtype), kv_cache


class Masks(NamedTuple):
    """True for the columns and the context rows that are not padding."""

    columns: Bool[Array, " columns"]
    context: Bool[Array, " context"]


class Block(nnx.Module):
    """Attention over features, attention over rows and an MLP, each followed by a layer norm."""

    def __init__(
        self, embed_dim: int, num_heads: int, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        mlp_dim = MLP_RATIO * embed_dim
        self.features = FeatureAttention(embed_dim, num_heads, compute_config, rngs=rngs)
        self.rows = RowAttention(embed_dim, num_heads, compute_config, rngs=rngs)
        self.up = Projection(embed_dim, mlp_dim, compute_config.compute_dtype, rngs=rngs)
        self.down = Projection(mlp_dim, embed_dim, compute_config.compute_dtype, rngs=rngs)

    # Jitted, so that blocks of one shape are traced once.
    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, cells: Cells, masks: Masks, layer_cache: LayerCache | None, *, is_last: bool
    ) -> tuple[OutputCells, LayerCache]:
        cells = self.features(cells, masks.columns, target_only=is_last)
        cells, layer_cache = self.rows(cells, masks.context, layer_cache, queries_only=is_last)
        updates = apply_in_chunks(lambda chunk: self.down(gelu(self.up(chunk))), cells)
        return layer_norm(cells + updates), layer_cache


class FeatureAttention(Attention):
    """Cells attend to the cells of their row."""

    def __call__(
        self, cells: Cells, column_mask: Bool[Array, " columns"], *, target_only: bool
    ) -> OutputCells:
        query_cells = cells[-1:] if target_only else cells
        projections = self.query(query_cells), self.key(cells), self.value(cells)
        query, key, value = (_add_head_axis(array, self.num_heads) for array in projections)
        if self.compute_config.attention_implementation:
            output = attend_packed(query, key, value, column_mask, self.compute_config)
        else:
            query, key, value = (
                jax.lax.collapse(array, 1, 3).swapaxes(0, 1) for array in (query, key, value)
            )
            output = attend(query, key, value, column_mask, self.compute_config).swapaxes(0, 1)
        return layer_norm(query_cells + self.out(output.reshape(query_cells.shape)))


class RowAttention(Attention):
    """Cells attend to the context's cells in their column."""

    def __call__(
        self,
        cells: Cells,
        row_mask: Bool[Array, " context"],
        layer_cache: LayerCache | None,
        *,
        queries_only: bool,
    ) -> tuple[OutputCells, LayerCache]:
        """With `layer_cache`, all the cells are queries."""
        column_count, _, embed_dim = cells.shape
        head_dim = embed_dim // self.num_heads

        def attend_queries(query_cells: Array, layer_cache: LayerCache) -> Array:
            # Multi-query attention: all query heads use key/value head 0, so fold the head axis
            # into the query axis: (columns, queries * num_heads, head_dim).
            query = self.query(query_cells).reshape(column_count, -1, head_dim)
            output = attend_to_prefix(query, *layer_cache, row_mask, self.compute_config)
            return output.reshape(query_cells.shape)

        if layer_cache:
            return layer_norm(cells + self.out(attend_queries(cells, layer_cache))), layer_cache

        context_cells, query_cells = jnp.split(cells, [len(row_mask)], axis=1)
        key = self.key(context_cells)
        value = self.value(context_cells)
        layer_cache = LayerCache(key[..., :head_dim], value[..., :head_dim])
        if queries_only:
            output = attend_queries(query_cells, layer_cache)
            return layer_norm(query_cells + self.out(output)), layer_cache

        projections = self.query(context_cells), key, value
        if self.compute_config.attention_implementation:
            query, key, value = (_add_head_axis(array, self.num_heads) for array in projections)
            output = attend_fused(query, key, value, row_mask, self.compute_config)
            output = output.reshape(context_cells.shape)
        else:
            query, key, value = (split_heads(array, self.num_heads) for array in projections)
            output = attend(query, key, value, row_mask, self.compute_config)
            output = merge_heads(output, self.num_heads)
        output = jnp.concatenate([output, attend_queries(query_cells, layer_cache)], axis=1)
        return layer_norm(cells + self.out(output)), layer_cache


def _add_head_axis(cells: Cells, num_heads: int) -> Float[Array, "columns rows heads head_dim"]:
    return cells.reshape(*cells.shape[:2], num_heads, -1)


def encode_features(
    x: Float[Array, "rows features"],
    context_mask: Bool[Array, " rows"],
    feature_count: Int[Array, ""],
    group_size: int,
) -> Float[Array, "groups rows inputs"]:
    """Return the z-scores of each feature group, followed by its missing-value flags.

    Args:
        x: The context rows, then the queries.
        context_mask: The rows from which statistics are computed.
        feature_count: The number of features that are not padding.
        group_size: The number of features in a group.
    """
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % group_size)))
    x = jnp.where(jnp.arange(x.shape[1]) < feature_count, x, 0)
    x = x.reshape(len(x), -1, group_size)
    context_mask = context_mask[:, None, None]

    # Constant features become zeros at the end of their group. A NaN counts as variation.
    is_varying = jnp.any(x != x[0], axis=0, where=context_mask)
    order = jnp.argsort(~is_varying, axis=-1, stable=True)
    x = jnp.take_along_axis(jnp.where(is_varying, x, 0), order[None], axis=-1)

    flags = (
        jnp.isnan(x) * NAN_FLAG
        + jnp.isposinf(x) * POSITIVE_INFINITY_FLAG
        + jnp.isneginf(x) * NEGATIVE_INFINITY_FLAG
    )
    return jnp.concatenate([_standardize_groups(x, context_mask), flags], axis=-1).swapaxes(0, 1)


def _standardize_groups(
    x: Float[Array, "rows groups group_size"], context_mask: Bool[Array, "rows 1 1"]
) -> Float[Array, "rows groups group_size"]:
    """Return mean-imputed z-scores, scaled so that each group has the variance of a full one."""
    is_finite = jnp.isfinite(x)
    observed = is_finite & context_mask
    mean = x.sum(axis=0, where=observed) / jnp.maximum(observed.sum(axis=0), 1)
    centered = jnp.where(is_finite, x - mean, 0)
    sum_of_squares = (centered * centered).sum(axis=0, where=context_mask)
    variance = sum_of_squares / jnp.maximum(context_mask.sum() - 1, 1)
    z_scores = centered / (jnp.sqrt(variance) + jnp.finfo(jnp.float32).eps)

    # From the range, not the variance, which the rounding error of the mean can make positive.
    maximum = x.max(axis=0, where=observed, initial=-jnp.inf)
    is_varying = maximum > x.min(axis=0, where=observed, initial=jnp.inf)
    scale = jnp.sqrt(x.shape[-1] / jnp.maximum(is_varying.sum(axis=-1, keepdims=True), 1))
    return jnp.where(is_varying, jnp.clip(z_scores, -Z_SCORE_LIMIT, Z_SCORE_LIMIT) * scale, 0)


def encode_class_targets(
    context: Context, query_count: int, max_classes: int
) -> Float[Array, "rows 2"]:
    """Return for each row its label's rank among the context's, and a missing-label flag."""
    # A query gets the rank of the mean label. In integers: a float mean can round past a class.
    label_sum = context.y.sum(where=context.row_mask)
    is_below_mean = jnp.arange(max_classes) * context.row_count < label_sum
    ranks = context.compute_class_ranks(max_classes).astype(jnp.float32)
    return _append_queries(ranks, context.count_present_classes(is_below_mean), query_count)


def encode_regression_targets(context: Context, query_count: int) -> Float[Array, "rows 2"]:
    """Return for each row its target, or for a query the mean target, and a missing-target flag."""
    return _append_queries(context.y, context.y.mean(where=context.row_mask), query_count)


def _append_queries(
    targets: Float[Array, " context"], fill_value: Array, query_count: int
) -> Float[Array, "rows 2"]:
    context_rows = jnp.stack([targets, jnp.zeros_like(targets)], axis=1)
    query_rows = jnp.tile(jnp.array([fill_value, NAN_FLAG]), (query_count, 1))
    return jnp.concatenate([context_rows, query_rows], dtype=jnp.float32)


def make_column_embeddings(
    seed: int, padded_group_count: int, channel_count: int, group_count: Int[Array, ""]
) -> Float[Array, "groups channels"]:
    """Return the random positional embeddings of `group_count` groups, with padding."""
    shape = padded_group_count, channel_count
    size = padded_group_count * channel_count
    if channel_count % RANDN_BLOCK_SIZE == 0:
        return jnp.asarray(torch_randn(seed, size).reshape(shape))
    # A sample that ends inside a block is not a prefix of a longer one, so each count has its own.
    samples = np.zeros((padded_group_count, size), np.float32)
    for count in range(1, padded_group_count + 1):
        samples[count - 1, : count * channel_count] = torch_randn(seed, count * channel_count)
    return jnp.asarray(samples)[group_count - 1].reshape(shape)


def torch_randn(seed: int, size: int) -> Float[np.ndarray, " size"]:
    """Reproduce `torch.randn(size)` on a CPU after `torch.manual_seed(seed)`."""
    block_size = RANDN_BLOCK_SIZE
    # NumPy's legacy generator is the same Mersenne Twister, seeded the same way.
    words = np.random.RandomState(seed).randint(2**32, size=size + 2 * block_size, dtype=np.uint32)
    if size < block_size:
        # Short samples are drawn in pairs, from 53-bit uniforms of two words each.
        high, low = words[: 2 * block_size].astype(np.uint64).reshape(-1, 2).T
        angle_uniform, radius_uniform = (((high << 32 | low) % 2**53) / 2**53).reshape(-1, 2).T
        return _box_muller(radius_uniform, angle_uniform)[:size]
    uniform = (words % 2**24) / 2**24
    normal = np.empty(size, np.float32)
    aligned_size = size - size % block_size
    blocks = uniform[:aligned_size].reshape(-1, 2, block_size // 2)
    normal[:aligned_size] = _box_muller(*blocks.swapaxes(0, 1))
    if aligned_size < size:
        normal[-block_size:] = _box_muller(*uniform[size : size + block_size].reshape(2, 1, -1))
    return normal


def _box_muller(
    radius_uniform: Float[np.ndarray, " *pairs"], angle_uniform: Float[np.ndarray, " *pairs"]
) -> Float[np.ndarray, " size"]:
    """Return each block's cosine terms, followed by its sine terms."""
    radius = np.sqrt(-2 * np.log1p(-radius_uniform))
    angle = 2 * np.pi * angle_uniform
    pairs = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return pairs.astype(np.float32).ravel()
