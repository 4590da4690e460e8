"""Compiled float32 inference: prefill the KV cache once, then predict batches of queries."""

from functools import partial
from itertools import batched

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree, Real

from jaxft import runtime
from jaxft.data.table import pad_to_shape, round_up_to_bucket
from jaxft.models.base import (
    INFERENCE_CONFIG,
    Backbone,
    Context,
    Params,
    forward,
    jit_highest_precision,
)

Queries = Float[np.ndarray, "queries features"]
Logits = Float[np.ndarray, "queries _outputs"]

MIN_QUERY_BATCH_SIZE = 8
# Up to this many queries run unbatched, which is faster than padding them.
MAX_UNBATCHED_QUERIES = 4
# Batches dispatched to a device before their results are fetched. This bounds the memory in use.
MAX_PENDING_BATCHES = 32


class PrefilledModel:
    """A network with the KV cache of one context.

    Its batches have one of two shapes, so any number of queries shares two compiled functions.
    """

    def __init__(
        self,
        backbone: Backbone,
        params: Params,
        x: Float[np.ndarray, "context features"],
        y: Real[np.ndarray, " context"],
        device: jax.Device | None = None,  # pyright: ignore[reportInvalidTypeForm]
        min_shape: tuple[int, int] = (0, 0),
    ) -> None:
        """Prefill the KV cache of the context `x` and `y` on `device`, by default the first.

        Contexts that are padded to the same `min_shape` share their compiled functions.
        """
        row_count, feature_count = map(max, x.shape, min_shape, strict=True)
        row_count = round_up_to_bucket(row_count)
        self._feature_count = backbone.get_padded_feature_count(feature_count)
        y = y.astype(np.int32 if backbone.max_classes else np.float32)
        fields = (
            pad_to_shape(x, row_count, self._feature_count),
            pad_to_shape(y, row_count),
            *map(np.int32, x.shape),
        )
        params, fields = jax.device_put((params, fields), device or jax.local_devices()[0])
        context = Context(*fields)
        kv_cache = jax.block_until_ready(_prefill_kv_cache(backbone, params, context))
        self._compute_logits = partial(_compute_query_logits, backbone, params, context, kv_cache)
        self._output_count = len(np.unique(y)) if backbone.max_classes else backbone.num_outputs
        row_size = backbone.estimate_costs(row_count, self._feature_count).activation_size
        profile = runtime.get_device_profile()
        batch_size = min(profile.max_query_activation_size // row_size, profile.max_query_rows)
        self._batch_size = max(MIN_QUERY_BATCH_SIZE, batch_size)

    def compute_logits(self, x_query: Queries) -> Logits:
        """Return logits of shape (queries, classes of the context) or (queries, bins)."""
        is_short = len(x_query) <= min(
            MAX_UNBATCHED_QUERIES, self._batch_size // MIN_QUERY_BATCH_SIZE
        )
        size = 1 if is_short else self._batch_size
        logits = np.empty((len(x_query), self._output_count), np.float32)
        batches = (slice(start, start + size) for start in range(0, len(x_query), size))
        for group in batched(batches, MAX_PENDING_BATCHES, strict=False):
            padded = (pad_to_shape(x_query[batch], size, self._feature_count) for batch in group)
            for batch, result in zip(group, list(map(self._compute_logits, padded)), strict=True):
                logits[batch] = np.asarray(result)[: len(logits[batch]), : self._output_count]
        return logits


@jit_highest_precision
def _prefill_kv_cache(backbone: Backbone, params: Params, context: Context) -> PyTree:
    return forward(backbone, INFERENCE_CONFIG, params, context, context.x[:1])[1]


@jit_highest_precision
def _compute_query_logits(
    backbone: Backbone,
    params: Params,
    context: Context,
    kv_cache: PyTree,
    x_query: Float[Array, "queries features"],
) -> Float[Array, "queries outputs"]:
    return forward(backbone, INFERENCE_CONFIG, params, context, x_query, kv_cache)[0]
