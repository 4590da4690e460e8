"""The loss of an episode, for classification and regression alike."""

from functools import cache, partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxft.data.episodes import Episode
from jaxft.data.quantiles import BIN_MEANS, get_quantile_levels
from jaxft.models.base import Backbone, ComputeConfig, Context, Params
from jaxft.models.model import Model
from jaxft.training.step import Loss, LossFunction


def compute_episode_loss(
    model: Model, params: Params, episode: Episode, *, detach_context: bool = False
) -> Loss:
    """Compute the mean loss of an episode's queries, given its context.

    Args:
        model: The network. Its own `params` are not used.
        params: The parameters to differentiate.
        episode: One episode, without a batch axis.
        detach_context: Whether to compute the context's keys and values without a gradient. The
            loss is the same, and its approximate gradient takes about half the time.

    Returns:
        The cross-entropy at the backbone's softmax temperature or, if the backbone predicts
        quantiles, the pinball loss.
    """
    context = get_episode_context(episode)
    kv_cache = model.prefill(jax.lax.stop_gradient(params), context) if detach_context else None
    outputs = model.apply(params, context, episode.x_query, kv_cache=kv_cache)
    if model.backbone.predicts_quantiles:
        return compute_pinball_loss(outputs, episode)
    has_classes = model.task == "classification"
    return compute_cross_entropy(
        outputs / model.backbone.temperature, episode, has_classes=has_classes
    )


def get_episode_context(episode: Episode) -> Context:
    """Return the context of one episode, with the counts that mark its padding."""
    fields = episode.x_context, episode.y_context, episode.context_rows, episode.features
    return Context(*map(jnp.asarray, fields))


def compute_cross_entropy(
    logits: Float[Array, "queries outputs"], episode: Episode, *, has_classes: bool
) -> Loss:
    """Compute the mean cross-entropy of the queries of `episode` that are not padding.

    With `has_classes`, the softmax excludes the classes that are absent from the context.
    """
    is_present = None
    if has_classes:
        context = get_episode_context(episode)
        is_present = jnp.arange(logits.shape[1]) <= context.y.max(where=context.row_mask, initial=0)
    log_softmax = jax.nn.log_softmax(logits, where=is_present)
    log_probabilities = jnp.take_along_axis(log_softmax, episode.query_outputs, axis=1)
    targets = jnp.asarray(episode.y_query)
    total = -(targets * jnp.where(targets > 0, log_probabilities, 0)).sum()
    return total / jnp.maximum(targets.sum(), 1)


def compute_pinball_loss(quantiles: Float[Array, "queries outputs"], episode: Episode) -> Loss:
    """Compute the mean pinball loss over the levels and the queries that are not padding.

    A query's loss is the expectation under its target distribution, with each bin at its mean.
    """
    levels = jnp.asarray(get_quantile_levels(quantiles.shape[1]), jnp.float32)
    targets = jnp.asarray(BIN_MEANS, jnp.float32)[episode.query_outputs]
    errors = targets[:, :, None] - quantiles[:, None, :]
    losses = (errors * jnp.where(errors < 0, levels - 1, levels)).mean(axis=-1)
    weights = jnp.asarray(episode.y_query)
    return (weights * losses).sum() / jnp.maximum(weights.sum(), 1)


@cache
def make_episode_loss(
    backbone: Backbone, compute_config: ComputeConfig, *, detach_context: bool = False
) -> LossFunction:
    """Create the loss function of an episode. It is cached, so that its step compiles once."""
    model = Model(backbone, {}, compute_config=compute_config)
    return partial(compute_episode_loss, model, detach_context=detach_context)
