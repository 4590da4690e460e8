"""The answer head: logistic regression on a frozen model's hidden states of a row's values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree
from scipy.special import softmax

from jaxft.data.splits import Split
from jaxft.data.table import Labels, Probabilities
from jaxft.training.step import Loss, TrainState, init_train_state, make_train_step

# The L2 penalty on the summed cross-entropy, for inputs whose mean squared norm is 1.
PENALTY = 0.25
# Added to each input's standard deviation, as a fraction of their root mean square. Otherwise,
# standardization would amplify the rounding errors of a constant input.
STD_FLOOR = 0.01
# Bounds the curvature of the softmax cross-entropy in its logits.
MAX_CURVATURE = 0.5

ValueStates = Float[np.ndarray, "rows inputs"]


@dataclass(frozen=True, eq=False)
class AnswerHead:
    """A linear map from a row's value states to the logits of its answers."""

    kernel: Float[np.ndarray, "inputs classes"]
    bias: Float[np.ndarray, " classes"]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(np.array(stored["kernel"], float), np.array(stored["bias"], float))

    def to_json(self) -> dict[str, Any]:
        """Return the arrays as lists."""
        return {"kernel": self.kernel.tolist(), "bias": self.bias.tolist()}

    def compute_logits(
        self, states: Float[np.ndarray, "*rows inputs"]
    ) -> Float[np.ndarray, "*rows classes"]:
        """Apply the head."""
        return states @ self.kernel + self.bias


class _Batch(NamedTuple):
    # The last input is a constant, whose weights are the bias.
    inputs: Float[Array, "*batch rows inputs"]
    answers: Int[Array, "*batch rows"]
    # The rows that each head trains on.
    masks: Bool[Array, "*batch heads rows"]


class HeadTrainer:
    """Trains one head on all the rows and one on each split's, by accelerated gradient descent.

    The loss is convex with a known curvature, which gives the step size and the momentum.
    """

    def __init__(
        self, states: ValueStates, answers: Labels, class_count: int, splits: Sequence[Split]
    ) -> None:
        """Standardization reads no label, so all the heads share that of all the rows."""
        row_count = len(answers)
        self._splits = splits
        self._states = states
        self._mean = states.mean(axis=0, dtype=float)
        std = states.std(axis=0, dtype=float)
        # The second term exceeds the states' rounding errors, in case all the rows are equal.
        scale = std + STD_FLOOR * math.sqrt(np.mean(std**2) + 1e-4 * np.mean(self._mean**2))
        self._scale = scale * max(1, np.linalg.norm(std / scale))
        inputs = ((states - self._mean) / self._scale).astype(np.float32)
        max_eigenvalue = max(1.0, float(np.linalg.eigvalsh(inputs @ inputs.T)[-1]))
        # This constant gives the bias the curvature of the steepest direction of the kernel.
        self._constant = math.sqrt(max_eigenvalue / row_count)
        inputs = np.pad(inputs, ((0, 0), (0, 1)), constant_values=self._constant)
        indices = np.arange(row_count)
        masks = [np.isin(indices, split.train_indices) for split in splits] + [indices >= 0]
        arrays = inputs, answers.astype(np.int32), np.array(masks)
        self._batch = _Batch(*(jnp.asarray(array[None]) for array in arrays))
        self._shape = len(masks), inputs.shape[1], class_count
        curvature = MAX_CURVATURE * max_eigenvalue + PENALTY
        condition_root = math.sqrt(curvature / PENALTY)
        momentum = (condition_root - 1) / (condition_root + 1)
        self._optimizer = optax.sgd(row_count / curvature, momentum, nesterov=True)
        self._train_step = jax.jit(make_train_step(_compute_loss, self._optimizer))

    def init_state(self) -> TrainState:
        """Create the state at step 0, in which all the classes are equally probable."""
        return init_train_state(jnp.zeros(self._shape, jnp.float32), self._optimizer)

    def run_step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, dict[str, Array]]:
        """Take a step on all the rows, whatever `batch` is. The loss is the mean of the heads'."""
        state, metrics = self._train_step(state, self._batch)
        return state, {"loss": metrics["loss"] / self._shape[0]}

    def get_head(self, state: TrainState, index: int = -1) -> AnswerHead:
        """Return the head of all the rows, or of the split `index`, for unstandardized states."""
        weights = np.asarray(state.params, float)[index]
        kernel = weights[:-1] / self._scale[:, None]
        return AnswerHead(kernel, self._constant * weights[-1] - self._mean @ kernel)

    def predict_out_of_fold(self, state: TrainState) -> Probabilities:
        """Predict each split's test rows with its head, and concatenate the results."""
        logits = [
            self.get_head(state, index).compute_logits(self._states[split.test_indices])
            for index, split in enumerate(self._splits)
        ]
        return softmax(np.vstack(logits), axis=1)


def _compute_loss(weights: Float[Array, "heads inputs classes"], batch: _Batch) -> Loss:
    logits = jnp.einsum("ri,hic->hrc", batch.inputs, weights)
    answers = jnp.broadcast_to(batch.answers, batch.masks.shape)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, answers)
    penalty = PENALTY / 2 * jnp.square(weights[:, :-1]).sum()
    return (losses.sum(where=batch.masks) + penalty) / len(batch.answers)
