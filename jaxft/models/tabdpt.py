"""TabDPT 1.1 and 1.3, in which a row is one token made from a fixed number of features."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Real

from jaxft.data.scalers import ScalerFactory, fit_tabdpt_scaler
from jaxft.models.attention import KeyMask, attend_to_prefix
from jaxft.models.base import ComputeConfig, Context, CostEstimate
from jaxft.models.layers import (
    Attention,
    KVCache,
    LayerCache,
    LayerNorm,
    Linear,
    Mlp,
    Projection,
    apply_blocks,
    gelu,
    layer_norm,
    merge_heads,
    split_heads,
)

# The vectors of size embed_dim, and of size mlp_dim, that a gradient stores for each row and block.
STORED_VECTOR_COUNT = 16
STORED_MLP_VECTOR_COUNT = 5

Rows = Float[Array, "rows features"]
CellMask = Bool[Array, "rows features"]
Statistic = Float[Array, " features"]
Tokens = Float[Array, "_rows embed_dim"]


@dataclass(frozen=True, kw_only=True)
class TabDPTConfig:
    """What the `Backbone`s of both versions have in common."""

    embed_dim: int
    num_heads: int
    num_layers: int
    mlp_dim: int
    max_features: int

    max_rows: ClassVar[int] = 10_000
    # Features are clipped at this number of standard deviations.
    clip_threshold: ClassVar[int]
    # The number of (embed_dim, mlp_dim) matrices in a block.
    mlp_matrix_count: ClassVar[int]

    @property
    def scaling(self) -> ScalerFactory:
        return partial(fit_tabdpt_scaler, max_features=self.max_features)

    def get_padded_feature_count(self, feature_count: int) -> int:
        return self.max_features

    def estimate_costs(self, context_row_count: int, feature_count: int) -> CostEstimate:
        products_per_channel = (
            4 * self.embed_dim + self.mlp_matrix_count * self.mlp_dim + 2 * context_row_count
        )
        block_bytes = 4 * (
            STORED_VECTOR_COUNT * self.embed_dim + STORED_MLP_VECTOR_COUNT * self.mlp_dim
        )
        return CostEstimate(
            flops=2 * self.num_layers * self.embed_dim * products_per_channel,
            activation_size=self.embed_dim,
            gradient_bytes=self.num_layers * block_bytes,
            remat_gradient_bytes=3 * block_bytes + 4 * self.num_layers * self.embed_dim,
            kv_cache_bytes=8 * self.num_layers * self.embed_dim,
        )


def encode_features(
    context: Context, x_query: Float[Array, "queries features"], clip_threshold: int
) -> Rows:
    """Clip, standardize and clip again the context and the queries, by the context's statistics."""
    x = jnp.concatenate([context.x, x_query])
    x = jnp.where(jnp.arange(x.shape[1]) < context.feature_count, x, 0)
    observed = jnp.isfinite(x) & jnp.pad(context.row_mask, (0, len(x_query)))[:, None]
    x = _clip_outliers(x, observed, clip_threshold)
    mean, std = _compute_mean_and_std(x, observed)
    return jnp.nan_to_num(_clip_outliers((x - mean) / (std + 1e-6), observed, clip_threshold))


def _clip_outliers(x: Rows, observed: CellMask, threshold: int) -> Rows:
    """As in `tabdpt`, the std is recomputed without the outliers, and the mean is not."""
    mean, std = _compute_mean_and_std(x, observed)
    inlier_mask = observed & (jnp.abs(x - mean) <= threshold * std)
    limit = threshold * _compute_mean_and_std(x, inlier_mask)[1]
    return jnp.clip(x, mean - limit, mean + limit)


def _compute_mean_and_std(x: Rows, mask: CellMask) -> tuple[Statistic, Statistic]:
    return x.mean(axis=0, where=mask), x.std(axis=0, where=mask, ddof=1)


@dataclass(frozen=True, kw_only=True)
class TabDPT11Config(TabDPTConfig):
    """The `Backbone` of TabDPT 1.1. The defaults are the released model's."""

    embed_dim: int = 768
    num_heads: int = 8
    num_layers: int = 16
    mlp_dim: int = 1536
    max_features: int = 100
    max_classes: int = 10

    name: ClassVar[str] = "tabdpt_1_1"
    temperature: ClassVar[float] = 0.8
    predicts_quantiles: ClassVar[bool] = False
    clip_threshold: ClassVar[int] = 4
    mlp_matrix_count: ClassVar[int] = 2
    hash_format: ClassVar[str] = (
        "TabDPT11Config(width={embed_dim!r}, heads={num_heads!r}, layers={num_layers!r}, "
        "hidden={mlp_dim!r}, max_features={max_features!r}, max_classes={max_classes!r})"
    )

    @property
    def num_outputs(self) -> int:
        return self.max_classes

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        return TabDPT11(self, compute_config, rngs=rngs)


class TabDPT11(nnx.Module):
    """A transformer over rows, in which each context row's label is added to its embedding."""

    def __init__(
        self, config: TabDPT11Config, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.compute_config = compute_config
        self.embed_features = Linear(config.max_features, config.embed_dim, rngs=rngs)
        self.embed_label = Linear(1, config.embed_dim, rngs=rngs)
        self.blocks = nnx.List(
            TabDPT11Block(config, compute_config, rngs=rngs) for _ in range(config.num_layers)
        )
        # The last output is for regression. It is unused, but converting back needs it.
        self.head = Mlp(config.embed_dim, config.mlp_dim, config.max_classes + 1, rngs=rngs)

    def __call__(
        self, context: Context, x_query: Float[Array, "queries features"], kv_cache: KVCache | None
    ) -> tuple[Float[Array, "queries outputs"], KVCache]:
        x = encode_features(context, x_query, self.config.clip_threshold)
        rows = self.embed_features(x[len(context.x) :] if kv_cache else x)
        rows *= jax.lax.rsqrt((rows * rows).mean(axis=1, keepdims=True) + 1e-20)
        if not kv_cache:
            labels = context.compute_class_ranks(self.config.max_classes).astype(jnp.float32)
            rows = rows.at[: len(context.x)].add(self.embed_label(labels[:, None]))
        scan_layers = self.compute_config.scan_layers and not kv_cache
        rows, kv_cache = apply_blocks(
            self.blocks, rows, context.row_mask, kv_cache, scan_layers=scan_layers
        )
        return self.head(rows)[:, :-1], kv_cache


class TabDPT11Block(Attention):
    """A pre-norm block with normalized queries and keys, in which rows attend to the context."""

    def __init__(
        self, config: TabDPT11Config, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        embed_dim = config.embed_dim
        head_dim = embed_dim // config.num_heads
        dtype = compute_config.compute_dtype
        super().__init__(embed_dim, config.num_heads, compute_config, rngs=rngs)
        self.attention_norm = LayerNorm(embed_dim)
        self.feed_forward_norm = LayerNorm(embed_dim)
        self.query_norm = LayerNorm(head_dim)
        self.key_norm = LayerNorm(head_dim)
        self.up = Projection(embed_dim, config.mlp_dim, dtype, use_bias=True, rngs=rngs)
        self.down = Projection(config.mlp_dim, embed_dim, dtype, use_bias=True, rngs=rngs)

    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, rows: Tokens, row_mask: KeyMask, layer_cache: LayerCache | None, *, is_last: bool
    ) -> tuple[Tokens, LayerCache]:
        start = len(row_mask) if is_last and not layer_cache else 0
        normalized = self.attention_norm(rows)
        layer_cache = layer_cache or self._project_keys_values(normalized[: len(row_mask)])
        query = self.query_norm(split_heads(self.query(normalized[start:]), self.num_heads))
        output = attend_to_prefix(query, *layer_cache, row_mask, self.compute_config)
        rows = rows[start:] + self.out(merge_heads(output, self.num_heads)[0])
        return rows + self.down(gelu(self.up(self.feed_forward_norm(rows)))), layer_cache

    def _project_keys_values(self, normalized: Tokens) -> LayerCache:
        key = split_heads(self.key(normalized), self.num_heads)
        value = split_heads(self.value(normalized), self.num_heads)
        return LayerCache(self.key_norm(key), value)


@dataclass(frozen=True, kw_only=True)
class TabDPT13Config(TabDPTConfig):
    """The `Backbone` of TabDPT 1.3. The default sizes are the released model's."""

    embed_dim: int = 512
    num_heads: int = 8
    num_layers: int = 32
    mlp_dim: int = 512
    max_features: int = 128
    label_dim: int = 128
    # Learned rows that precede the context.
    num_register_tokens: int = 64
    num_classes: int = 16
    num_bins: int = 2048
    min_bin_edge: float = -10.0
    max_bin_edge: float = 10.0
    # Between these lengths, attention logits are multiplied by
    # 1 + logit_scale_slope * log(length / min_context_length).
    min_context_length: float = 1.0
    max_context_length: float = 1.0
    logit_scale_slope: float = 0.0
    is_regression: bool = False

    name: ClassVar[str] = "tabdpt_1_3"
    temperature: ClassVar[float] = 1.0
    predicts_quantiles: ClassVar[bool] = False
    clip_threshold: ClassVar[int] = 8
    mlp_matrix_count: ClassVar[int] = 3
    hash_format: ClassVar[str] = (
        "TabDPT13Config(width={embed_dim!r}, heads={num_heads!r}, layers={num_layers!r}, "
        "hidden={mlp_dim!r}, max_features={max_features!r}, label_width={label_dim!r}, "
        "leading_rows={num_register_tokens!r}, classes={num_classes!r}, bars={num_bins!r}, "
        "lowest_border={min_bin_edge!r}, highest_border={max_bin_edge!r}, "
        "sharpens_from={min_context_length!r}, sharpens_until={max_context_length!r}, "
        "sharpening={logit_scale_slope!r}, regresses={is_regression!r})"
    )

    @property
    def max_classes(self) -> int:
        return 0 if self.is_regression else self.num_classes

    @property
    def num_outputs(self) -> int:
        return self.max_classes or self.num_bins

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        return TabDPT13(self, compute_config, rngs=rngs)


class BlockInputs(NamedTuple):
    targets: Real[Array, " context"]
    # Covers the register tokens and the context.
    key_mask: KeyMask
    logit_scale: Float[Array, ""]


class TabDPT13(nnx.Module):
    """A transformer over rows, whose head has the logits of both the classes and the bins."""

    def __init__(
        self, config: TabDPT13Config, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.compute_config = compute_config
        self.embed_features = Linear(config.max_features, config.embed_dim, rngs=rngs)
        if config.num_register_tokens:
            # The register tokens, under the name that saved models store.
            self.leading_rows = nnx.Param(jnp.zeros((config.num_register_tokens, config.embed_dim)))
        self.blocks = nnx.List(
            TabDPT13Block(config, compute_config, rngs=rngs) for _ in range(config.num_layers)
        )
        output_count = config.num_classes + config.num_bins
        self.head = Mlp(config.embed_dim, config.mlp_dim, output_count, rngs=rngs)

    def __call__(
        self, context: Context, x_query: Float[Array, "queries features"], kv_cache: KVCache | None
    ) -> tuple[Float[Array, "queries outputs"], KVCache]:
        config = self.config
        x = encode_features(context, x_query, config.clip_threshold)
        rows = layer_norm(self.embed_features(x[len(context.x) :] if kv_cache else x))
        if config.num_register_tokens and not kv_cache:
            rows = jnp.concatenate([self.leading_rows[...], rows])
        scan_layers = self.compute_config.scan_layers and not kv_cache
        rows, kv_cache = apply_blocks(
            self.blocks, rows, self._make_block_inputs(context), kv_cache, scan_layers=scan_layers
        )
        class_logits, bin_logits = jnp.split(self.head(rows), [config.num_classes], axis=1)
        return bin_logits if config.is_regression else class_logits, kv_cache

    def _make_block_inputs(self, context: Context) -> BlockInputs:
        config = self.config
        y = context.y if config.is_regression else context.compute_class_ranks(config.num_classes)
        key_count = context.row_count + config.num_register_tokens
        length_ratio = jnp.minimum(key_count, config.max_context_length) / config.min_context_length
        return BlockInputs(
            targets=jnp.where(context.row_mask, y, 0),
            key_mask=jnp.append(jnp.ones(config.num_register_tokens, bool), context.row_mask),
            logit_scale=1 + config.logit_scale_slope * jnp.log(length_ratio).clip(0),
        )


class TabDPT13Block(Attention):
    """Gated attention and a SwiGLU MLP. Each block embeds the targets, for its values only."""

    def __init__(
        self, config: TabDPT13Config, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        embed_dim = config.embed_dim
        label_dim = config.label_dim
        head_dim = embed_dim // config.num_heads
        dtype = compute_config.compute_dtype
        super().__init__(
            embed_dim, config.num_heads, compute_config, extra_value_features=label_dim, rngs=rngs
        )
        self.is_regression = config.is_regression
        self.embed_class = nnx.Embed(config.num_classes, label_dim, rngs=rngs)
        self.embed_number = Mlp(1, label_dim, label_dim, rngs=rngs)
        self.attention_norm = LayerNorm(embed_dim)
        self.feed_forward_norm = LayerNorm(embed_dim)
        self.query_norm = nnx.RMSNorm(head_dim, epsilon=1e-8, rngs=rngs)
        self.key_norm = nnx.RMSNorm(head_dim, epsilon=1e-8, rngs=rngs)
        # XLA's CPU backend cannot multiply so narrow a matrix in bfloat16.
        self.head_gate = Projection(embed_dim, config.num_heads, "float32", rngs=rngs)
        self.up_gate = Projection(embed_dim, config.mlp_dim, dtype, rngs=rngs)
        self.up = Projection(embed_dim, config.mlp_dim, dtype, rngs=rngs)
        self.down = Projection(config.mlp_dim, embed_dim, dtype, rngs=rngs)

    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, rows: Tokens, inputs: BlockInputs, layer_cache: LayerCache | None, *, is_last: bool
    ) -> tuple[Tokens, LayerCache]:
        targets, key_mask, logit_scale = inputs
        start = len(key_mask) if is_last and not layer_cache else 0
        normalized = self.attention_norm(rows)
        layer_cache = layer_cache or self._project_keys_values(normalized[: len(key_mask)], targets)
        query = self.query(normalized[start:])
        scaled_query = self.query_norm(split_heads(query, self.num_heads)) * logit_scale
        output = attend_to_prefix(scaled_query, *layer_cache, key_mask, self.compute_config)
        output *= jax.nn.sigmoid(self.head_gate(query)).T[..., None]
        rows = rows[start:] + self.out(merge_heads(output, self.num_heads)[0])
        normalized = self.feed_forward_norm(rows)
        hidden = jax.nn.silu(self.up_gate(normalized)) * self.up(normalized)
        return rows + self.down(hidden), layer_cache

    def _project_keys_values(
        self, normalized: Tokens, targets: Real[Array, " context"]
    ) -> LayerCache:
        if self.is_regression:
            labels = layer_norm(self.embed_number(targets[:, None]))
        else:
            labels = self.embed_class(targets)
        # The register tokens have no label.
        labels = jnp.pad(labels, ((len(normalized) - len(labels), 0), (0, 0)))
        value = self.value(jnp.concatenate([normalized, labels], axis=1))
        key = self.key_norm(split_heads(self.key(normalized), self.num_heads))
        return LayerCache(key, split_heads(value, self.num_heads))
