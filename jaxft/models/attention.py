"""Attention in chunks, which stores no scores for the gradient, and its fused alternatives."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxft import runtime
from jaxft.models.base import ComputeConfig, ComputeDtype
from jaxft.models.layers import matmul_float32, split_into_chunks

Queries = Float[Array, "heads queries head_dim"]
Keys = Float[Array, "heads keys head_dim"]
KeyMask = Bool[Array, " keys"]

# The number of tokens in one tile of a fused kernel.
TILE_LENGTH = 128
# The maximum number of sequences that `attend_packed` puts in one tile.
MAX_PACKED_SEQUENCES = 16
# Added to a score, to make its softmax weight exactly zero.
MASKED_SCORE = -(2.0**20)


def attend(
    query: Queries, key: Keys, value: Keys, key_mask: KeyMask, compute_config: ComputeConfig
) -> Queries:
    """Compute scaled dot-product attention over the keys in `key_mask`, which must have key 0."""
    # Masked keys repeat key 0, so the maximum score can be found without masking the scores.
    key = jnp.where(key_mask[:, None], key, key[:, :1])
    scaled_query = query * query.shape[-1] ** -0.5
    return _attend(compute_config.compute_dtype, scaled_query, key, value, key_mask)


def attend_to_prefix(
    query: Queries, key: Keys, value: Keys, key_mask: KeyMask, compute_config: ComputeConfig
) -> Queries:
    """Compute `attend` for a `key_mask` that selects a prefix, which cuDNN supports."""
    if compute_config.attention_implementation is None:
        return attend(query, key, value, key_mask, compute_config)
    output = attend_fused(
        query[:, :, None], key[:, :, None], value[:, :, None], key_mask, compute_config
    )
    return output[:, :, 0]


def attend_fused(
    query: Float[Array, "batch queries heads head_dim"],
    key: Float[Array, "batch keys heads head_dim"],
    value: Float[Array, "batch keys heads head_dim"],
    key_mask: KeyMask,
    compute_config: ComputeConfig,
) -> Float[Array, "batch queries heads head_dim"]:
    """Compute `attend_to_prefix` in the fused kernel's layout, which needs no transpose."""
    key_lengths = jnp.full(len(key), key_mask.sum(), jnp.int32)
    output = jax.nn.dot_product_attention(
        _pad_to_even(query, axis=1).astype(compute_config.compute_dtype),
        _pad_to_even(key, axis=1).astype(compute_config.compute_dtype),
        _pad_to_even(value, axis=1).astype(compute_config.compute_dtype),
        # Under vmap, JAX's rule for cuDNN needs both lengths to be batched.
        query_seq_lengths=0 * key_lengths + query.shape[1],
        key_value_seq_lengths=key_lengths,
        implementation=compute_config.attention_implementation,
    )
    return output[:, : query.shape[1]].astype(query.dtype)


def attend_packed(
    query: Float[Array, "queries sequences heads head_dim"],
    key: Float[Array, "keys sequences heads head_dim"],
    value: Float[Array, "keys sequences heads head_dim"],
    key_mask: KeyMask,
    compute_config: ComputeConfig,
) -> Float[Array, "queries sequences heads head_dim"]:
    """Compute fused attention within each of many short sequences, several to a tile.

    Extra channels carry the mask: a query has the one-hot code of its sequence, and a key has
    `MASKED_SCORE` for every sequence but its own. That needs no bias, whose gradient cuDNN would
    compute.
    """
    query_count, sequence_count, _, head_dim = query.shape
    dtype = compute_config.compute_dtype
    pack_size = runtime.find_largest_divisor(
        sequence_count, min(MAX_PACKED_SEQUENCES, TILE_LENGTH // len(key))
    )
    if pack_size % 2:
        query, key, value, key_mask = map(_pad_to_even, (query, key, value, key_mask))
    # cuDNN requires a multiple of 8 channels.
    codes = jnp.eye(pack_size, pack_size + -pack_size % 8, dtype=bool)

    def pack_sequences(array: Array, extra_channels: Array) -> Array:
        array = array.reshape(len(array), pack_size, -1, head_dim).astype(dtype)
        extra_shape = *array.shape[:-1], codes.shape[1]
        extra = jnp.broadcast_to(extra_channels[..., None, :].astype(dtype), extra_shape)
        return jax.lax.collapse(jnp.concatenate([array, extra], axis=-1), 0, 2)[None]

    output = jax.nn.dot_product_attention(
        pack_sequences(query, codes),
        pack_sequences(key, jnp.where(codes & key_mask[:, None, None], 0, MASKED_SCORE)),
        pack_sequences(value, jnp.zeros_like(codes)),
        scale=head_dim**-0.5,
        implementation=compute_config.attention_implementation,
    )
    return output[..., :head_dim].reshape(query.shape)[:query_count].astype(query.dtype)


def _pad_to_even(array: Array, axis: int = 0) -> Array:
    """JAX refuses to differentiate cuDNN's attention over an odd number of tokens."""
    padding = [(0, size % 2 * (index == axis)) for index, size in enumerate(array.shape)]
    return jnp.pad(array, padding)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    compute_dtype: ComputeDtype, query: Queries, key: Keys, value: Keys, key_mask: KeyMask
) -> Queries:
    return _attend_forward(compute_dtype, query, key, value, key_mask)[0]


def _attend_forward(
    compute_dtype: ComputeDtype, query: Queries, key: Keys, value: Keys, key_mask: KeyMask
) -> tuple[Queries, tuple]:
    def attend_chunk(key: Array, value: Array, query: Array) -> tuple[tuple, tuple]:
        # With shape (keys, queries), the sums over the keys vectorize along the queries.
        scores = matmul_float32(key, query.T, compute_dtype)
        max_score = scores.max(axis=0)
        weights = jnp.where(key_mask[:, None], jnp.exp(scores - max_score), 0)
        total = weights.sum(axis=0)
        output = (matmul_float32(value.T, weights, compute_dtype) / total).T
        return (), (output, max_score + jnp.log(total))

    query, key, value = (array.astype(compute_dtype) for array in (query, key, value))
    _, (output, logsumexp) = _map_chunks(attend_chunk, key, value, query)
    return output, (query, key, value, key_mask, output, logsumexp)


def _attend_backward(
    compute_dtype: ComputeDtype, residuals: tuple, d_output: Queries
) -> tuple[Queries, Keys, Keys, None]:
    query, key, value, key_mask, output, logsumexp = residuals
    dot = partial(matmul_float32, compute_dtype=compute_dtype)

    def differentiate_chunk(
        key: Array, value: Array, query: Array, d_output: Array, logsumexp: Array, d_mean: Array
    ) -> tuple[tuple, Array]:
        # With scores of shape (keys, queries), two of the three products need no transpose.
        weights = jnp.where(key_mask[:, None], jnp.exp(dot(key, query.T) - logsumexp), 0)
        d_scores = weights * (dot(value, d_output.T) - d_mean)
        return (dot(d_scores, query), dot(weights, d_output)), dot(key.T, d_scores).T

    d_mean = (d_output * output).sum(axis=-1)
    (d_key, d_value), d_query = _map_chunks(
        differentiate_chunk, key, value, query, d_output, logsumexp, d_mean
    )
    return d_query, d_key, d_value, None


_attend.defvjp(_attend_forward, _attend_backward)


def _map_chunks(
    function: Callable[..., tuple], key: Array, value: Array, *query_arrays: Array
) -> PyTree:
    """Map `function` over batches of heads, or over chunks of one large head's queries.

    `function` returns a pair: arrays to sum over the chunks, and arrays with a row for each query.
    """
    profile = runtime.get_device_profile()
    head_count, query_count = query_arrays[0].shape[:2]
    key_count = key.shape[1]
    max_chunk_size = max(profile.min_query_chunk_size, profile.max_scores_per_head // key_count)
    chunk_size = runtime.compute_chunk_size(query_count, max_chunk_size)

    def map_head(key: Array, value: Array, *query_arrays: Array) -> PyTree:
        if chunk_size == query_count:
            return function(key, value, *query_arrays)

        def add_chunk(total: PyTree, chunk: list[Array]) -> tuple[PyTree, PyTree]:
            sums, rows = function(key, value, *chunk)
            return jax.tree.map(jnp.add, total, sums), rows

        # A padded query has a gradient of zero, and so adds nothing to the sums.
        chunks = [split_into_chunks(array, chunk_size) for array in query_arrays]
        sums, _ = jax.eval_shape(function, key, value, *(array[0] for array in chunks))
        total, rows = jax.lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, sums), chunks)
        return total, jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2)[:query_count], rows)

    max_batch_size = profile.max_score_count // (chunk_size * key_count)
    batch_size = runtime.find_largest_divisor(head_count, max_batch_size)
    if batch_size == head_count:
        return jax.vmap(map_head)(key, value, *query_arrays)
    return jax.lax.map(
        lambda arrays: map_head(*arrays),
        (key, value, *query_arrays),
        batch_size=batch_size if batch_size > 1 else None,
    )
