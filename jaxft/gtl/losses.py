"""The losses of a pack: the paper's, and that of its answers alone."""

from functools import cache, partial

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxft.gtl.packing import Pack
from jaxft.models.base import ComputeConfig, Params, merge_params
from jaxft.models.llama import (
    PADDING_SEGMENT,
    SHARED_SEGMENT,
    HiddenStates,
    Layout,
    Llama,
    LlamaConfig,
)
from jaxft.training.step import Loss, LossFunction


def compute_pack_loss(
    config: LlamaConfig,
    compute_config: ComputeConfig,
    params: Params,
    pack: Pack,
    answer_tokens: tuple[int, ...] | None = None,
) -> Loss:
    """Run the model on `pack`. The loss is the paper's or, given `answer_tokens`, the answers'."""
    llama = merge_params(config, compute_config, params)
    states, _ = llama(jnp.asarray(pack.tokens), pack.layout)
    if answer_tokens is None:
        return compute_paper_loss(llama, states, pack)
    digits = jnp.array(answer_tokens)
    return compute_answer_loss(llama.logits(states, digits), digits, pack)


def compute_paper_loss(llama: Llama, states: HiddenStates, pack: Pack) -> Loss:
    """Add the cross-entropy of the values and answers, and the number head's squared error."""
    target_indices = jnp.asarray(pack.target_indices)
    logits = llama.logits(states[target_indices - 1])
    targets = jnp.asarray(pack.tokens)[target_indices]
    token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    is_number = jnp.isfinite(pack.numbers)
    errors = (llama.number_head(states)[:, 0] - jnp.nan_to_num(pack.numbers)) * is_number
    return token_losses @ pack.target_weights + errors @ errors / jnp.maximum(is_number.sum(), 1)


def compute_answer_loss(
    logits: Float[Array, "tokens digits"], digits: Int[Array, " digits"], pack: Pack
) -> Loss:
    """Return the mean cross-entropy of the rows' answers, among the tokens `digits` alone."""
    labels = jnp.roll(pack.tokens, -1)[:, None] == digits
    losses = optax.softmax_cross_entropy(logits, labels.astype(logits.dtype))
    return losses.mean(where=mask_answer_inputs(pack.layout))


def mask_answer_inputs(layout: Layout) -> Bool[Array, " tokens"]:
    """Mask the last token but one of each row, whose next token is the answer."""
    segments = jnp.append(layout.segments, PADDING_SEGMENT)
    return jnp.roll((segments[:-1] > SHARED_SEGMENT) & (segments[:-1] != segments[1:]), -1)


@cache
def make_pack_loss(
    config: LlamaConfig, compute_config: ComputeConfig, answer_tokens: tuple[int, ...] | None
) -> LossFunction:
    """Return the same function for equal arguments, so that their compiled step is reused."""
    return partial(compute_pack_loss, config, compute_config, answer_tokens=answer_tokens)
