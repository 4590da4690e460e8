"""Layers that match PyTorch's, in the forms that XLA runs fastest, and stacks of blocks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jaxft import runtime
from jaxft.models.base import ComputeConfig, ComputeDtype

Activations = Float[Array, "*tokens embed_dim"]
TokenStatistic = Float[Array, "*tokens 1"]
# The caches of all blocks but the last, stacked along a first axis, and the last block's cache.
KVCache = tuple[PyTree, PyTree]

# Jitted, so that building an abstract model traces it once for each shape, not for each layer.
_init_kernel = jax.jit(nnx.initializers.lecun_normal(), static_argnums=1)


class Linear(nnx.Linear):
    """`nnx.Linear` as one 2-D product. With more axes, XLA's gradient transposes the inputs."""

    def __call__(self, inputs: Array, out_sharding: None = None) -> Array:
        outputs = super().__call__(inputs.reshape(-1, self.in_features), out_sharding)
        return outputs.reshape(*inputs.shape[:-1], self.out_features)


class Projection(nnx.Module):
    """A linear layer with operands in `compute_dtype`. Its output has its input's dtype."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        compute_dtype: ComputeDtype,
        *,
        use_bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(_init_kernel(rngs.params(), (in_features, out_features)))
        self.bias = nnx.Param(jnp.zeros(out_features)) if use_bias else None
        self.compute_dtype: ComputeDtype = compute_dtype

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        inputs = x.reshape(-1, x.shape[-1])
        if x.dtype == jnp.bfloat16:
            outputs = inputs @ self.kernel[...].astype(x.dtype)
        else:
            outputs = _project(self.compute_dtype, inputs, self.kernel[...])
        if self.bias is not None:
            outputs = outputs + self.bias[...].astype(x.dtype)
        return jnp.reshape(outputs, (*x.shape[:-1], -1))


class Mlp(nnx.Module):
    """Two float32 linear layers with a GELU between them."""

    def __init__(
        self, in_features: int, mlp_dim: int, out_features: int, *, rngs: nnx.Rngs
    ) -> None:
        self.first = Linear(in_features, mlp_dim, rngs=rngs)
        self.second = Linear(mlp_dim, out_features, rngs=rngs)

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return self.second(gelu(self.first(x)))


class LayerNorm(nnx.Module):
    """`layer_norm` with a learned scale and, with `use_bias`, a learned bias."""

    def __init__(self, embed_dim: int, *, use_bias: bool = True) -> None:
        self.scale = nnx.Param(jnp.ones(embed_dim))
        self.bias = nnx.Param(jnp.zeros(embed_dim)) if use_bias else None

    def __call__(self, x: Activations) -> Activations:
        scaled = layer_norm(x) * self.scale[...]
        return scaled if self.bias is None else scaled + self.bias[...]


class Attention(nnx.Module):
    """The four projections of multi-head attention. Subclasses define the forward pass."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        compute_config: ComputeConfig,
        *,
        use_bias: bool = False,
        extra_value_features: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        make_projection = partial(
            Projection, compute_dtype=compute_config.compute_dtype, use_bias=use_bias, rngs=rngs
        )
        self.num_heads = num_heads
        self.compute_config = compute_config
        self.query = make_projection(embed_dim, embed_dim)
        self.key = make_projection(embed_dim, embed_dim)
        self.value = make_projection(embed_dim + extra_value_features, embed_dim)
        self.out = make_projection(embed_dim, embed_dim)


class LayerCache(NamedTuple):
    """The context's keys and values in one block."""

    key: Float[Array, "*blocks heads keys head_dim"]
    value: Float[Array, "*blocks heads keys head_dim"]


def split_heads(
    tokens: Float[Array, "*groups tokens embed_dim"], num_heads: int
) -> Float[Array, "all_heads tokens head_dim"]:
    """Split the last axis into heads, and fold those into one leading axis with the groups."""
    token_count = tokens.shape[-2]
    head_dim = tokens.shape[-1] // num_heads
    heads = tokens.reshape(-1, token_count, num_heads, head_dim)
    return heads.swapaxes(1, 2).reshape(-1, token_count, head_dim)


def merge_heads(
    heads: Float[Array, "all_heads tokens head_dim"], num_heads: int
) -> Float[Array, "groups tokens embed_dim"]:
    """Invert `split_heads`."""
    _, token_count, head_dim = heads.shape
    groups = heads.reshape(-1, num_heads, token_count, head_dim)
    return groups.swapaxes(1, 2).reshape(-1, token_count, num_heads * head_dim)


def compute_rotary_frequencies(base: float, head_dim: int) -> Float[np.ndarray, " pairs"]:
    """Return the angle per position by which each pair of channels rotates."""
    return (base ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)


def apply_rotary_embedding(
    heads: Float[Array, "heads tokens head_dim"],
    angles: Float[Array, "tokens pairs"],
    *,
    interleaved: bool = False,
) -> Float[Array, "heads tokens head_dim"]:
    """Rotate pairs of channels, which are adjacent if `interleaved` and else in the two halves.

    The output is in halves either way, which changes no product of a query and a key.
    """
    first, second = (heads[..., ::2], heads[..., 1::2]) if interleaved else jnp.split(heads, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def apply_blocks(
    blocks: Sequence[Callable[..., tuple[Array, PyTree]]],
    tokens: Array,
    block_inputs: PyTree,
    kv_cache: KVCache | None,
    *,
    scan_layers: bool,
) -> tuple[Array, KVCache]:
    """Apply a stack of blocks.

    Args:
        blocks: Each is called as `block(tokens, block_inputs, layer_cache, is_last=...)`, and
            returns the tokens and its cache. The last may drop tokens that nothing reads.
        tokens: The input of the first block.
        block_inputs: What every block receives, such as masks.
        kv_cache: From an earlier call. Without it, each `layer_cache` is None.
        scan_layers: Whether to scan over all blocks but the last, rematerializing each.

    Returns:
        The last block's tokens, and the KV cache.
    """

    def apply_block(tokens: Array, layer: tuple) -> tuple[Array, PyTree]:
        block, layer_cache = layer
        return block(tokens, block_inputs, layer_cache, is_last=False)

    *inner_blocks, last_block = blocks
    inner_cache, last_cache = kv_cache or (None, None)
    if scan_layers and inner_blocks:
        layers = _stack_trees(inner_blocks), inner_cache
        tokens, inner_cache = jax.lax.scan(remat(apply_block), tokens, layers)
    elif inner_blocks:
        layer_caches = []
        for index, block in enumerate(inner_blocks):
            layer_cache = jax.tree.map(lambda stack, index=index: stack[index], inner_cache)
            tokens, layer_cache = apply_block(tokens, (block, layer_cache))
            layer_caches.append(layer_cache)
        inner_cache = _stack_trees(layer_caches)
    tokens, last_cache = last_block(tokens, block_inputs, last_cache, is_last=True)
    return tokens, (inner_cache, last_cache)


def _stack_trees(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def apply_in_chunks(mlp: Callable[[Array], Array], tokens: Activations) -> Activations:
    """Apply a per-token `mlp` in chunks that fit the CPU cache, rematerializing each.

    For a narrow network, the cache hits outweigh computing the hidden layer twice.
    """
    inputs = tokens.reshape(-1, tokens.shape[-1])
    token_count, embed_dim = inputs.shape
    max_chunk_size = runtime.get_device_profile().max_mlp_activation_size // embed_dim
    chunk_size = runtime.compute_chunk_size(token_count, max_chunk_size)
    if chunk_size == token_count:
        return mlp(inputs).reshape(tokens.shape)
    outputs = jax.lax.map(remat(mlp), split_into_chunks(inputs, chunk_size))
    return outputs.reshape(-1, embed_dim)[:token_count].reshape(tokens.shape)


def split_into_chunks(array: Array, chunk_size: int) -> Array:
    """Split the first axis into (chunks, chunk_size), padding the last chunk with zeros."""
    padding = [(0, -len(array) % chunk_size)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding).reshape(-1, chunk_size, *array.shape[1:])


def remat(loop_body: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Store only the inputs for the gradient. Outside a loop, XLA's CPU compiler undoes this."""
    return jax.checkpoint(loop_body, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]


def matmul_float32(
    left: Float[Array, "rows inner"],
    right: Float[Array, "inner columns"],
    compute_dtype: ComputeDtype,
) -> Float[Array, "rows columns"]:
    """Multiply in `compute_dtype` to a float32 result, which on a CPU is also the faster."""
    return jnp.dot(
        left.astype(compute_dtype), right.astype(compute_dtype), preferred_element_type="float32"
    )


# JAX's own gradient would multiply in float32, and round the result to the operands' dtype.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(compute_dtype: ComputeDtype, x: Array, kernel: Array) -> Array:
    return matmul_float32(x, kernel, compute_dtype)


def _project_forward(compute_dtype: ComputeDtype, x: Array, kernel: Array) -> tuple[Array, tuple]:
    x = x.astype(compute_dtype)
    kernel = kernel.astype(compute_dtype)
    return matmul_float32(x, kernel, compute_dtype), (x, kernel)


def _project_backward(
    compute_dtype: ComputeDtype, residuals: tuple, d_output: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    d_x = matmul_float32(d_output, kernel.T, compute_dtype)
    d_kernel = matmul_float32(d_output.T, x, compute_dtype).T
    return d_x, d_kernel


_project.defvjp(_project_forward, _project_backward)


@jax.custom_vjp
def gelu(x: Activations) -> Activations:
    """Compute the exact GELU, not the tanh approximation that is JAX's default."""
    return (x * _normal_cdf(_upcast(x))).astype(x.dtype)


def _gelu_forward(x: Activations) -> tuple[Activations, tuple[Activations, Activations]]:
    output = gelu(x)
    return output, (x, output)


def _gelu_backward(
    residuals: tuple[Activations, Activations], d_output: Activations
) -> tuple[Activations]:
    x, output = residuals
    if x.dtype == jnp.bfloat16:
        # On a GPU, erf is cheaper than reading the output.
        x = _upcast(x)
        cdf = _normal_cdf(x)
    else:
        # The next layer stores the output anyway, and dividing it by x is cheaper than erf.
        cdf = jnp.where(jnp.abs(x) < 1e-20, 0.5, output / x)
    density = jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return ((d_output * (cdf + x * density)).astype(d_output.dtype),)


gelu.defvjp(_gelu_forward, _gelu_backward)


@jax.custom_vjp
def layer_norm(x: Activations) -> Activations:
    """Normalize the last axis with PyTorch's epsilon, without scale or bias."""
    return _layer_norm_forward(x)[0]


def _layer_norm_forward(x: Activations) -> tuple[Activations, tuple[Activations, TokenStatistic]]:
    centered = x - _mean(_upcast(x))
    scale = jax.lax.rsqrt(_mean(centered * centered) + 1e-5)
    output = (centered * scale).astype(x.dtype)
    return output, (output, scale)


def _layer_norm_backward(
    residuals: tuple[Activations, TokenStatistic], d_output: Activations
) -> tuple[Activations]:
    output, scale = residuals
    d_output = _upcast(d_output)
    d_input = scale * (d_output - _mean(d_output) - output * _mean(d_output * output))
    return (d_input.astype(output.dtype),)


layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


def _upcast(x: Activations) -> Activations:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _normal_cdf(x: Activations) -> Activations:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


def _mean(x: Activations) -> TokenStatistic:
    return x.mean(axis=-1, keepdims=True)
