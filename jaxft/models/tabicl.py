"""TabICL. Versions 1 and 1.1 share one network, and version 2 and its regressor are its variants.

Three stages follow each other: attention within each column embeds the cells, attention within
each row pools them into CLS tokens, and attention between rows predicts the queries' targets.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxft.data.scalers import ScalerFactory, fit_tabicl_scaler
from jaxft.models.attention import KeyMask, Queries, attend, attend_to_prefix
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
    apply_in_chunks,
    apply_rotary_embedding,
    compute_rotary_frequencies,
    gelu,
    merge_heads,
    split_heads,
)

QUERY_SCALING_MLP_DIM = 64
# The vectors of a layer's size that a gradient stores for each token and layer.
STORED_VECTOR_COUNT = 20
# The vectors that the backward pass of one layer needs for each token.
WORKING_VECTOR_COUNT = 40

Tokens = Float[Array, "_groups _tokens embed_dim"]


@dataclass(frozen=True, kw_only=True)
class TabICLConfig:
    """The `Backbone` of TabICL's classifiers. The defaults are version 2's."""

    cell_dim: int = 128
    num_column_layers: int = 3
    num_column_heads: int = 8
    num_inducing_points: int = 128
    num_feature_layers: int = 3
    num_feature_heads: int = 8
    num_cls_tokens: int = 4
    num_layers: int = 12
    num_heads: int = 8
    mlp_ratio: int = 2
    max_classes: int = 10
    rotary_base: float = 100_000.0
    rotary_interleaved: bool = True
    # A cell embeds the features at circular offsets 1, 2, 4 and so on. With 0, its own feature.
    feature_group_size: int = 3
    # Whether the context's labels are added to its cells.
    target_aware: bool = True
    # Whether the column blocks output a scale and a shift for the cell's value, or its embedding.
    affine_cells: bool = False
    column_query_scaling: bool = True
    row_query_scaling: bool = True

    name: ClassVar[str] = "tabicl"
    max_rows: ClassVar[int] = 10_000
    temperature: ClassVar[float] = 0.9
    predicts_quantiles: ClassVar[bool] = False
    hash_format: ClassVar[str] = (
        "TabICLConfig(cell_width={cell_dim!r}, column_layers={num_column_layers!r}, "
        "column_heads={num_column_heads!r}, inducing_vectors={num_inducing_points!r}, "
        "feature_layers={num_feature_layers!r}, feature_heads={num_feature_heads!r}, "
        "summary_tokens={num_cls_tokens!r}, layers={num_layers!r}, heads={num_heads!r}, "
        "expansion={mlp_ratio!r}, max_classes={max_classes!r}, rotary_base={rotary_base!r}, "
        "rotary_interleaved={rotary_interleaved!r}, neighbours={feature_group_size!r}, "
        "cells_see_labels={target_aware!r}, affine_cells={affine_cells!r}, "
        "column_query_scaling={column_query_scaling!r}, row_query_scaling={row_query_scaling!r})"
    )

    @property
    def embed_dim(self) -> int:
        return self.cell_dim * self.num_cls_tokens

    @property
    def num_outputs(self) -> int:
        return self.max_classes

    @property
    def use_norm_bias(self) -> bool:
        return True

    @property
    def scaling(self) -> ScalerFactory:
        return fit_tabicl_scaler

    @property
    def rotary_frequencies(self) -> Float[np.ndarray, " pairs"]:
        return compute_rotary_frequencies(self.rotary_base, self.cell_dim // self.num_feature_heads)

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        return TabICL(self, compute_config, rngs=rngs)

    def get_padded_feature_count(self, feature_count: int) -> int:
        return feature_count

    def estimate_costs(self, context_row_count: int, feature_count: int) -> CostEstimate:
        row_token_count = feature_count + self.num_cls_tokens
        matrix_count = 4 + 2 * self.mlp_ratio
        # The inducing points are extra tokens in each column, amortized over the rows.
        inducing_count = feature_count * self.num_inducing_points / context_row_count
        column_token_count = feature_count + inducing_count
        stages = (
            (
                self.num_column_layers,
                column_token_count,
                self.cell_dim,
                2 * self.num_inducing_points,
            ),
            (self.num_feature_layers, row_token_count, self.cell_dim, row_token_count),
            (self.num_layers, 1, self.embed_dim, context_row_count),
        )
        flops = sum(
            2 * layer_count * token_count * dim * (matrix_count * dim + 2 * key_count)
            for layer_count, token_count, dim, key_count in stages
        )
        total_bytes = 4 * sum(
            layer_count * token_count * dim for layer_count, token_count, dim, _ in stages
        )
        max_layer_bytes = 4 * max(token_count * dim for _, token_count, dim, _ in stages)
        column_cache_size = self.num_column_layers * inducing_count * self.cell_dim
        return CostEstimate(
            flops=round(flops),
            # The row blocks need large query batches, or reading their parameters dominates.
            activation_size=max(self.embed_dim, row_token_count * self.cell_dim // 4),
            gradient_bytes=round(STORED_VECTOR_COUNT * total_bytes),
            remat_gradient_bytes=round(2 * WORKING_VECTOR_COUNT * max_layer_bytes + total_bytes),
            kv_cache_bytes=round(8 * (column_cache_size + self.num_layers * self.embed_dim)),
        )


@dataclass(frozen=True, kw_only=True)
class TabICLRegressorConfig(TabICLConfig):
    """The `Backbone` of TabICL's regressor, which reads z-scores and predicts their quantiles."""

    max_classes: int = 0
    num_quantiles: int = 999
    bias_free_norms: bool = True

    name: ClassVar[str] = "tabicl_regressor"
    temperature: ClassVar[float] = 1.0
    predicts_quantiles: ClassVar[bool] = True
    hash_format: ClassVar[str] = (
        TabICLConfig.hash_format
        + ", num_quantiles={num_quantiles!r}, bias_free_norms={bias_free_norms!r}"
    )

    @property
    def num_outputs(self) -> int:
        return self.num_quantiles

    @property
    def use_norm_bias(self) -> bool:
        return not self.bias_free_norms


class TabICL(nnx.Module):
    """The three stages and the output head. The KV cache covers the first and the last."""

    def __init__(
        self, config: TabICLConfig, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.compute_config = compute_config
        cell_dim = config.cell_dim
        embed_dim = config.embed_dim
        label_dim = config.max_classes or 1
        make_norm = partial(LayerNorm, use_bias=config.use_norm_bias)

        self.embed_cell = Linear(config.feature_group_size or 1, cell_dim, rngs=rngs)
        if config.target_aware:
            self.embed_cell_label = Linear(label_dim, cell_dim, rngs=rngs)
        column_config = LayerConfig(
            cell_dim,
            config.num_column_heads,
            config.mlp_ratio,
            config.use_norm_bias,
            config.column_query_scaling,
        )
        self.columns = nnx.List(
            ColumnBlock(column_config, config.num_inducing_points, compute_config, rngs=rngs)
            for _ in range(config.num_column_layers)
        )
        if config.affine_cells:
            self.gain = Linear(cell_dim, cell_dim, rngs=rngs)
            self.gain_norm = make_norm(cell_dim)
            self.shift = Linear(cell_dim, cell_dim, rngs=rngs)
            self.shift_norm = make_norm(cell_dim)

        # The CLS tokens.
        self.summary = nnx.Param(jnp.zeros((config.num_cls_tokens, cell_dim)))
        self.features = nnx.List(
            FeatureBlock(config, compute_config, rngs=rngs)
            for _ in range(config.num_feature_layers)
        )
        self.summary_norm = make_norm(cell_dim)

        self.embed_label = Linear(label_dim, embed_dim, rngs=rngs)
        row_config = LayerConfig(
            embed_dim,
            config.num_heads,
            config.mlp_ratio,
            config.use_norm_bias,
            config.row_query_scaling,
        )
        self.rows = nnx.List(
            RowBlock(row_config, compute_config, rngs=rngs) for _ in range(config.num_layers)
        )
        self.final_norm = make_norm(embed_dim)
        self.head = Mlp(embed_dim, 2 * embed_dim, config.num_outputs, rngs=rngs)

    def __call__(
        self,
        context: Context,
        x_query: Float[Array, "queries features"],
        kv_cache: tuple[KVCache, KVCache] | None,
    ) -> tuple[Float[Array, "queries outputs"], tuple[KVCache, KVCache]]:
        config = self.config
        row_mask = context.row_mask
        column_cache, row_cache = kv_cache or (None, None)
        # For one batch of queries, stacking the parameters for a scan costs too much.
        scan_layers = self.compute_config.scan_layers and not kv_cache
        if kv_cache:
            x = x_query
            labels = None
        else:
            x = jnp.concatenate([jnp.where(row_mask[:, None], context.x, 0), x_query])
            labels = self._encode_labels(context)
        feature_mask = jnp.arange(x.shape[1]) < context.feature_count
        x = jnp.where(feature_mask & jnp.isfinite(x), x, 0)
        values = self._group_features(x, context.feature_count)

        cells = self.embed_cell(values)
        if labels is not None and config.target_aware:
            cells = _add_labels(cells, self.embed_cell_label(labels))
        cells, column_cache = apply_blocks(
            self.columns, cells, row_mask, column_cache, scan_layers=scan_layers
        )
        if config.affine_cells:
            cells = values * self.gain_norm(self.gain(cells)) + self.shift_norm(self.shift(cells))

        rows = self._embed_rows(cells, feature_mask, scan_layers)[None]
        if labels is not None:
            rows = _add_labels(rows, self.embed_label(labels))
        rows, row_cache = apply_blocks(
            self.rows, rows, row_mask, row_cache, scan_layers=scan_layers
        )
        return self.head(self.final_norm(rows[0])), (column_cache, row_cache)

    def _encode_labels(self, context: Context) -> Float[Array, "context label_dim"]:
        if class_count := self.config.max_classes:
            return jax.nn.one_hot(context.compute_class_ranks(class_count), class_count)
        return jnp.where(context.row_mask, context.y, 0)[:, None]

    def _group_features(
        self, x: Float[Array, "rows features"], feature_count: Int[Array, ""]
    ) -> Float[Array, "features rows inputs"]:
        group_size = self.config.feature_group_size
        offsets = 2 ** np.arange(group_size) if group_size else np.zeros(1, int)
        return x[:, (jnp.arange(x.shape[1])[:, None] + offsets) % feature_count].swapaxes(0, 1)

    def _embed_rows(
        self,
        cells: Float[Array, "features rows cell_dim"],
        feature_mask: Bool[Array, " features"],
        scan_layers: bool,
    ) -> Float[Array, "rows embed_dim"]:
        row_count = cells.shape[1]
        cls_tokens = jnp.tile(self.summary[...], (row_count, 1, 1))
        tokens = jnp.concatenate([cls_tokens, cells.swapaxes(0, 1)], axis=1)
        angles = jnp.arange(tokens.shape[1])[:, None] * self.config.rotary_frequencies
        mask = jnp.append(jnp.ones(self.config.num_cls_tokens, bool), feature_mask)
        tokens, _ = apply_blocks(
            self.features, tokens, Positions(angles, mask), None, scan_layers=scan_layers
        )
        return self.summary_norm(tokens).reshape(row_count, -1)


def _add_labels(
    tokens: Float[Array, "groups rows embed_dim"], labels: Float[Array, "context embed_dim"]
) -> Float[Array, "groups rows embed_dim"]:
    return tokens + jnp.pad(labels, ((0, tokens.shape[1] - len(labels)), (0, 0)))


class LayerConfig(NamedTuple):
    embed_dim: int
    num_heads: int
    mlp_ratio: int
    use_norm_bias: bool
    use_query_scaling: bool = False


class QueryScaling(nnx.Module):
    """Scalable softmax: scales each query by functions of the key count and of the query."""

    def __init__(self, embed_dim: int, num_heads: int, *, rngs: nnx.Rngs) -> None:
        head_dim = embed_dim // num_heads
        self.by_length = Mlp(1, QUERY_SCALING_MLP_DIM, embed_dim, rngs=rngs)
        self.by_query = Mlp(head_dim, QUERY_SCALING_MLP_DIM, head_dim, rngs=rngs)

    def __call__(self, query: Queries, key_mask: KeyMask) -> Queries:
        scale = self.by_length(jnp.log(key_mask.sum(keepdims=True, dtype=jnp.float32)))
        return query * scale.reshape(len(query), 1, -1) * (1 + jnp.tanh(self.by_query(query)))


class Layer(Attention):
    """The steps of a pre-norm transformer layer, which the three kinds of block combine."""

    def __init__(
        self, config: LayerConfig, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        embed_dim, num_heads, mlp_ratio, use_norm_bias, use_query_scaling = config
        dtype = compute_config.compute_dtype
        super().__init__(embed_dim, num_heads, compute_config, use_bias=True, rngs=rngs)
        self.attention_norm = LayerNorm(embed_dim, use_bias=use_norm_bias)
        self.feed_forward_norm = LayerNorm(embed_dim, use_bias=use_norm_bias)
        self.up = Projection(embed_dim, mlp_ratio * embed_dim, dtype, use_bias=True, rngs=rngs)
        self.down = Projection(mlp_ratio * embed_dim, embed_dim, dtype, use_bias=True, rngs=rngs)
        self.scaling = QueryScaling(embed_dim, num_heads, rngs=rngs) if use_query_scaling else None

    def project_keys_values(self, normalized: Tokens) -> LayerCache:
        key = split_heads(self.key(normalized), self.num_heads)
        value = split_heads(self.value(normalized), self.num_heads)
        return LayerCache(key, value)

    def project_query(self, normalized: Tokens, key_mask: KeyMask) -> Queries:
        query = split_heads(self.query(normalized), self.num_heads)
        return self.scaling(query, key_mask) if self.scaling else query

    def apply_output_and_mlp(
        self, tokens: Tokens, attention_output: Queries, *, use_chunks: bool = False
    ) -> Tokens:
        def apply_mlp(tokens: Array) -> Array:
            return self.down(gelu(self.up(self.feed_forward_norm(tokens))))

        tokens = tokens + self.out(merge_heads(attention_output, self.num_heads))
        return tokens + (apply_in_chunks(apply_mlp, tokens) if use_chunks else apply_mlp(tokens))


class ColumnBlock(nnx.Module):
    """In each column, inducing points attend to the context's cells, and every cell to them."""

    def __init__(
        self,
        config: LayerConfig,
        num_inducing_points: int,
        compute_config: ComputeConfig,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.inducing = nnx.Param(jnp.zeros((num_inducing_points, config.embed_dim)))
        self.gather = Layer(config, compute_config, rngs=rngs)
        self.scatter = Layer(config._replace(use_query_scaling=False), compute_config, rngs=rngs)

    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, cells: Tokens, row_mask: KeyMask, layer_cache: LayerCache | None, *, is_last: bool
    ) -> tuple[Tokens, LayerCache]:
        layer = self.scatter
        layer_cache = layer_cache or self._compute_layer_cache(cells, row_mask)
        key_mask = jnp.ones(layer_cache.key.shape[1], bool)
        query = layer.project_query(layer.attention_norm(cells), key_mask)
        output = attend(query, *layer_cache, key_mask, layer.compute_config)
        return layer.apply_output_and_mlp(cells, output, use_chunks=True), layer_cache

    def _compute_layer_cache(self, cells: Tokens, row_mask: KeyMask) -> LayerCache:
        layer = self.gather
        inducing = self.inducing[...][None]
        keys_values = layer.project_keys_values(layer.attention_norm(cells[:, : len(row_mask)]))
        query = layer.project_query(layer.attention_norm(inducing), row_mask)
        query = jnp.tile(query, (len(cells), 1, 1))
        output = attend(query, *keys_values, row_mask, layer.compute_config)
        inducing = layer.apply_output_and_mlp(inducing, output)
        return self.scatter.project_keys_values(self.scatter.attention_norm(inducing))


class Positions(NamedTuple):
    """The rotary angles and the padding mask of a row's tokens."""

    angles: Float[Array, "tokens pairs"]
    mask: Bool[Array, " tokens"]


class FeatureBlock(Layer):
    """The tokens of a row attend to each other. The last block outputs only the CLS tokens."""

    def __init__(
        self, config: TabICLConfig, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        layer_config = LayerConfig(
            config.cell_dim, config.num_feature_heads, config.mlp_ratio, config.use_norm_bias
        )
        super().__init__(layer_config, compute_config, rngs=rngs)
        self.num_cls_tokens = config.num_cls_tokens
        self.rotary_interleaved = config.rotary_interleaved

    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, tokens: Tokens, positions: Positions, layer_cache: None, *, is_last: bool
    ) -> tuple[Tokens, None]:
        angles, mask = positions
        normalized = self.attention_norm(tokens)
        key, value = self.project_keys_values(normalized)
        query_count = self.num_cls_tokens if is_last else len(mask)
        query = self.project_query(normalized[:, :query_count], mask)
        rotate = partial(apply_rotary_embedding, interleaved=self.rotary_interleaved)
        query = rotate(query, angles[:query_count])
        output = attend(query, rotate(key, angles), value, mask, self.compute_config)
        return self.apply_output_and_mlp(tokens[:, :query_count], output, use_chunks=True), None


class RowBlock(Layer):
    """Rows attend to the context's rows. With `layer_cache`, all the rows are queries."""

    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, rows: Tokens, row_mask: KeyMask, layer_cache: LayerCache | None, *, is_last: bool
    ) -> tuple[Tokens, LayerCache]:
        start = len(row_mask) if is_last and not layer_cache else 0
        normalized = self.attention_norm(rows)
        layer_cache = layer_cache or self.project_keys_values(normalized[:, : len(row_mask)])
        query = self.project_query(normalized[:, start:], row_mask)
        output = attend_to_prefix(query, *layer_cache, row_mask, self.compute_config)
        return self.apply_output_and_mlp(rows[:, start:], output), layer_cache
