"""The student: a small MLP on a piecewise-linear encoding of each column."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxft.data.table import Features

NUMERIC_BIN_COUNT = 12
MAX_CATEGORY_BIN_COUNT = 64
# A wide table has fewer bins in each column.
MAX_TOTAL_BIN_COUNT = 2048
HIDDEN_DIMS = (128, 64)
STEP_COUNT = 3000
BATCH_SIZE = 256
LEARNING_RATE = 1e-2
WEIGHT_DECAY = 0.05

# The kernel and the bias of each dense layer.
Layers = list[tuple[Array, Array]]


class Encoding(NamedTuple):
    """Gives each bin a value that rises from 0 to 1 across it, and flags the missing values.

    A value beyond a column's outer bins has the encoding of their edge.
    """

    # The feature of each bin.
    indices: Int[np.ndarray, " bins"]
    lows: Float[np.ndarray, " bins"]
    widths: Float[np.ndarray, " bins"]
    fill_values: Float[np.ndarray, " features"]

    @classmethod
    def from_rows(cls, x: Features, categorical: Bool[np.ndarray, " features"]) -> Self:
        """Place the edges of the bins at the quantiles of each column of `x`."""
        max_bin_count = max(1, MAX_TOTAL_BIN_COUNT // x.shape[1])
        edges = []
        fill_values = []
        for column, is_categorical in zip(x.T, categorical, strict=True):
            observed = column[np.isfinite(column)] if np.isfinite(column).any() else np.zeros(1)
            fill_values.append(np.median(observed))
            bin_count = MAX_CATEGORY_BIN_COUNT if is_categorical else NUMERIC_BIN_COUNT
            levels = np.linspace(0, 1, min(bin_count, max_bin_count) + 1)
            distinct = np.unique(observed)
            # Rare values of a discrete column get bins of their own.
            values = distinct if is_categorical or len(distinct) <= len(levels) else observed
            edges.append(np.unique(np.quantile(values, levels, method="nearest")))
        return cls(
            np.repeat(np.arange(len(edges)), [len(each) - 1 for each in edges]),
            np.concatenate([each[:-1] for each in edges]),
            np.concatenate([np.diff(each) for each in edges]),
            np.array(fill_values),
        )

    def apply(self, x: Features) -> Float[np.ndarray, "rows bins+features"]:
        """Encode `x`, which has NaN for missing values."""
        is_missing = np.isnan(x)
        filled = np.where(is_missing, self.fill_values, x)
        ramps = np.clip((filled[:, self.indices] - self.lows) / self.widths, 0, 1)
        return np.hstack([ramps, is_missing], dtype=np.float32)


def apply_layers(
    layers: Layers, inputs: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    """Return the logits or, for a regression, the standardized mean."""
    for kernel, bias in layers[:-1]:
        inputs = jax.nn.relu(inputs @ kernel + bias)
    kernel, bias = layers[-1]
    return inputs @ kernel + bias


def train_layers(
    inputs: Float[np.ndarray, "rows inputs"],
    targets: Float[np.ndarray, "rows outputs"],
    rng: np.random.Generator,
) -> Layers:
    """Fit class probabilities by cross-entropy, or one standardized column by squared error."""
    dims = (inputs.shape[1], *HIDDEN_DIMS, targets.shape[1])
    initial = [
        (rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), np.zeros(fan_out))
        for fan_in, fan_out in pairwise(dims)
    ]
    batches = rng.integers(len(inputs), size=(STEP_COUNT, BATCH_SIZE))
    mean = inputs.mean(axis=0)
    with jax.enable_x64(False):
        (kernel, bias), *others = jax.device_get(
            _run_steps(initial, inputs - mean, targets, batches)
        )
    # Centered inputs train faster. The first bias absorbs their mean.
    return [(kernel, bias - mean @ kernel), *others]


@jax.jit
def _run_steps(
    layers: Layers,
    inputs: Float[Array, "rows inputs"],
    targets: Float[Array, "rows outputs"],
    batches: Int[Array, "steps batch"],
) -> Layers:
    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, STEP_COUNT // 20, STEP_COUNT)
    optimizer = optax.adamw(schedule, b2=0.99, weight_decay=WEIGHT_DECAY)
    loss_function = optax.l2_loss if targets.shape[1] == 1 else optax.softmax_cross_entropy

    def compute_loss(indices: Int[Array, " batch"], layers: Layers) -> Array:
        return jnp.mean(loss_function(apply_layers(layers, inputs[indices]), targets[indices]))

    def take_step(state: tuple, indices: Int[Array, " batch"]) -> tuple[tuple, None]:
        layers, opt_state = state
        gradients = jax.grad(partial(compute_loss, indices))(layers)
        updates, opt_state = optimizer.update(gradients, opt_state, layers)
        return (optax.apply_updates(layers, updates), opt_state), None

    (layers, _), _ = jax.lax.scan(take_step, (layers, optimizer.init(layers)), batches)
    return layers
