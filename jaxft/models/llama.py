"""A LLaMA-type decoder over a pack: several concatenated sequences with a shared prefix."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxft.models.base import ComputeConfig
from jaxft.models.layers import (
    KVCache,
    LayerCache,
    Projection,
    apply_blocks,
    apply_rotary_embedding,
    compute_rotary_frequencies,
    matmul_float32,
    merge_heads,
    split_heads,
)

# The segment ID of the prefix that every sequence continues.
SHARED_SEGMENT = 0
PADDING_SEGMENT = -1
# Causal attention runs in chunks of queries, each of which skips the keys after it.
QUERY_CHUNK_SIZE = 256

HiddenStates = Float[Array, "_tokens embed_dim"]


class Layout(NamedTuple):
    """A token attends to the earlier tokens of its own segment and of the shared segment."""

    positions: Int[Array | np.ndarray, " tokens"]
    segments: Int[Array | np.ndarray, " tokens"]


class Prefix(NamedTuple):
    """The KV cache of a shared segment, and the mask of its tokens that are not padding."""

    kv_cache: KVCache
    mask: Bool[Array | np.ndarray, " prefix"]


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    """The `Architecture` of a decoder with grouped-query attention, RMSNorm and SwiGLU."""

    vocab_size: int
    embed_dim: int
    mlp_dim: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_tokens: int
    rotary_base: float
    norm_epsilon: float
    tie_word_embeddings: bool

    # As `Backbone.hash_format`.
    hash_format: ClassVar[str] = (
        "LlamaConfig(vocabulary={vocab_size!r}, width={embed_dim!r}, hidden={mlp_dim!r}, "
        "layers={num_layers!r}, heads={num_heads!r}, key_heads={num_kv_heads!r}, "
        "channels={head_dim!r}, max_tokens={max_tokens!r}, rotary_base={rotary_base!r}, "
        "norm_epsilon={norm_epsilon!r}, tied={tie_word_embeddings!r})"
    )

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        return Llama(self, compute_config, rngs=rngs)

    def estimate_gradient_bytes(self, token_count: int) -> int:
        """Estimate the memory that the gradient of a pack of `token_count` tokens stores."""
        values_per_token = 12 * self.embed_dim + 4 * self.mlp_dim + self.num_heads * token_count
        return 4 * self.num_layers * token_count * values_per_token


class Llama(nnx.Module):
    """The decoder, with a language-model head and an auxiliary regression head."""

    def __init__(
        self, config: LlamaConfig, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.compute_config = compute_config
        self.embed = nnx.Embed(config.vocab_size, config.embed_dim, rngs=rngs)
        self.blocks = nnx.List(
            Block(config, compute_config, rngs=rngs) for _ in range(config.num_layers)
        )
        self.final_norm = nnx.RMSNorm(config.embed_dim, epsilon=config.norm_epsilon, rngs=rngs)
        if not config.tie_word_embeddings:
            self.unembed = nnx.Embed(config.vocab_size, config.embed_dim, rngs=rngs)
        # Predicts a number's value from the hidden state of its last token, in training only.
        self.number_head = Projection(config.embed_dim, 1, "float32", rngs=rngs)

    def __call__(
        self, tokens: Int[Array, " tokens"], layout: Layout, prefix: Prefix | None = None
    ) -> tuple[HiddenStates, KVCache]:
        """Return the final hidden states, and the KV cache of `tokens` without `prefix`."""
        states, kv_cache = self.apply_blocks(self.embed(tokens), layout, prefix)
        return self.final_norm(states), kv_cache

    def apply_blocks(
        self, states: HiddenStates, layout: Layout, prefix: Prefix | None = None
    ) -> tuple[HiddenStates, KVCache]:
        """Apply the decoder blocks alone, without the embedding and the final norm."""
        positions, segments = map(jnp.asarray, layout)
        attention_mask = jnp.tril((segments[:, None] == segments) | (segments == SHARED_SEGMENT))
        if prefix:
            attention_mask = jnp.hstack([jnp.tile(prefix.mask, (len(states), 1)), attention_mask])
        frequencies = compute_rotary_frequencies(self.config.rotary_base, self.config.head_dim)
        return apply_blocks(
            self.blocks,
            states,
            BlockInputs(positions[:, None] * frequencies, attention_mask),
            prefix.kv_cache if prefix else None,
            scan_layers=self.compute_config.scan_layers,
        )

    def logits(
        self, states: HiddenStates, token_ids: Int[Array, " selected"] | None = None
    ) -> Float[Array, "_tokens _vocabulary"]:
        """Compute the next token's logits, for `token_ids` or else the whole vocabulary."""
        layer = self.embed if self.config.tie_word_embeddings else self.unembed
        embedding = layer.embedding[...]
        if token_ids is not None:
            embedding = embedding[token_ids]
        return matmul_float32(states, embedding.T, "float32")


class BlockInputs(NamedTuple):
    angles: Float[Array, "tokens pairs"]
    # The prefix's keys come first, then the pack's.
    attention_mask: Bool[Array, "tokens keys"]


class Block(nnx.Module):
    """A pre-norm decoder block."""

    def __init__(
        self, config: LlamaConfig, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        embed_dim = config.embed_dim
        make_projection = partial(Projection, compute_dtype=compute_config.compute_dtype, rngs=rngs)
        self.num_heads = config.num_heads
        self.num_kv_heads = config.num_kv_heads
        self.attention_norm = nnx.RMSNorm(embed_dim, epsilon=config.norm_epsilon, rngs=rngs)
        self.feed_forward_norm = nnx.RMSNorm(embed_dim, epsilon=config.norm_epsilon, rngs=rngs)
        self.query = make_projection(embed_dim, config.num_heads * config.head_dim)
        self.key = make_projection(embed_dim, config.num_kv_heads * config.head_dim)
        self.value = make_projection(embed_dim, config.num_kv_heads * config.head_dim)
        self.out = make_projection(config.num_heads * config.head_dim, embed_dim)
        self.up_gate = make_projection(embed_dim, config.mlp_dim)
        self.up = make_projection(embed_dim, config.mlp_dim)
        self.down = make_projection(config.mlp_dim, embed_dim)

    @partial(jax.jit, static_argnames="is_last")
    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, states: HiddenStates, inputs: BlockInputs, prefix: LayerCache | None, *, is_last: bool
    ) -> tuple[HiddenStates, LayerCache]:
        angles, attention_mask = inputs
        normalized = self.attention_norm(states)
        query = apply_rotary_embedding(split_heads(self.query(normalized), self.num_heads), angles)
        key = apply_rotary_embedding(split_heads(self.key(normalized), self.num_kv_heads), angles)
        value = split_heads(self.value(normalized), self.num_kv_heads)
        layer_cache = LayerCache(key, value)
        if prefix:
            key = jnp.concatenate([prefix.key, key], axis=1)
            value = jnp.concatenate([prefix.value, value], axis=1)
        output = _attend_causally(query, key, value, attention_mask)
        states += self.out(merge_heads(output, self.num_heads)[0])
        normalized = self.feed_forward_norm(states)
        hidden = jax.nn.silu(self.up_gate(normalized)) * self.up(normalized)
        return states + self.down(hidden), layer_cache


def _attend_causally(
    query: Float[Array, "heads tokens head_dim"],
    key: Float[Array, "kv_heads keys head_dim"],
    value: Float[Array, "kv_heads keys head_dim"],
    attention_mask: Bool[Array, "tokens keys"],
) -> Float[Array, "heads tokens head_dim"]:
    num_heads, token_count, head_dim = query.shape
    num_kv_heads = len(key)
    outputs = []
    for start in range(0, token_count, QUERY_CHUNK_SIZE):
        end = min(token_count, start + QUERY_CHUNK_SIZE)
        key_count = key.shape[1] - token_count + end
        # Grouped-query attention: fold the heads that share a key head into the query axis.
        chunk = query[:, start:end].reshape(num_kv_heads, -1, head_dim) * head_dim**-0.5
        scores = jnp.einsum("hkc,hqc->hkq", key[:, :key_count], chunk)
        mask = jnp.tile(attention_mask[start:end, :key_count].T, num_heads // num_kv_heads)
        scores = jnp.where(mask, scores, -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=1, keepdims=True)))
        output = jnp.einsum("hkc,hkq->hcq", value[:, :key_count], weights)
        output /= weights.sum(axis=1, keepdims=True)
        outputs.append(output.swapaxes(1, 2).reshape(num_heads, -1, head_dim))
    return jnp.concatenate(outputs, axis=1)
