"""The library's TabPFN v2 trunk under a classification head and a regression head."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxft.config import Task, TuningDefaults
from jaxft.data.episodes import Episode
from jaxft.models.base import ComputeConfig, Context, Params, merge_params
from jaxft.models.layers import Linear, Mlp, gelu
from jaxft.models.model import Model
from jaxft.models.tabpfn_v2 import (
    MLP_RATIO,
    TabPFNv2,
    TabPFNv2Config,
    encode_class_targets,
    encode_regression_targets,
)
from jaxft.training.losses import compute_cross_entropy
from jaxft.training.step import Loss

BIN_COUNT = 200
# As z-scores, to ±10. A bin is 0.02 wide in the middle, and 0.1 wide at ±3.
BIN_EDGES = 0.7 * np.sinh(np.linspace(-3.35, 3.35, BIN_COUNT + 1, dtype=np.float32))
# A histogram's cross-entropy has a larger and noisier gradient than that of soft class labels.
REGRESSION_LOSS_WEIGHT = 0.5
# Those of `mini`, which is about as small.
TUNING_DEFAULTS = TuningDefaults(learning_rate=6e-4, steps=40, episodes_per_step=2, patience=20)
# The kernels of a block that have the same shape. Stacked, they make a few large Muon updates.
STACKS = {
    "attention": [
        f"{axis}.{projection}"
        for axis in ("features", "rows")
        for projection in ("query", "key", "value", "out")
    ],
    "up": ["up"],
    "down": ["down"],
}


def make_bin_basis() -> Float[np.ndarray, "functions bins"]:
    """Gaussian bumps of three widths and single bins, so that neighbouring bins share gradients."""
    positions = np.linspace(0, 1, BIN_COUNT)
    bumps = [
        height * np.exp(-(((positions - np.linspace(0, 1, count)[:, None]) * (count - 1)) ** 2))
        for count, height in ((8, 1.0), (24, 0.8), (72, 0.5))
    ]
    return np.vstack([*bumps, 0.2 * np.eye(BIN_COUNT)], dtype=np.float32)


BIN_BASIS = make_bin_basis()


class JointEpisode(NamedTuple):
    episode: Episode
    is_regression: Bool[np.ndarray, " *batch"]
    # New for each episode, as `tabpfn` draws other vectors on CUDA than on a CPU.
    column_vectors: Float[np.ndarray, "*batch groups channels"]


@dataclass(frozen=True)
class JointConfig:
    classifier: TabPFNv2Config

    def build(self, compute_config: ComputeConfig, rngs: nnx.Rngs) -> nnx.Module:
        return JointNetwork(self.classifier, compute_config, rngs=rngs)


class JointNetwork(TabPFNv2):
    def __init__(
        self, config: TabPFNv2Config, compute_config: ComputeConfig, *, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, compute_config, rngs=rngs)
        width = config.embed_dim
        self.embed_regression_target = Linear(2, width, rngs=rngs)
        self.regression_head = Mlp(width, MLP_RATIO * width, len(BIN_BASIS), rngs=rngs)

    def compute_logits(
        self, example: JointEpisode
    ) -> tuple[Float[Array, "queries classes"], Float[Array, "queries bins"]]:
        """Only the logits of the episode's own task have a meaning."""
        context = Context(*map(jnp.asarray, example.episode[:4]))
        x_query = jnp.asarray(example.episode.x_query)
        labeled = context._replace(y=context.y.astype(jnp.int32))
        target_cells = jnp.where(
            example.is_regression,
            self.embed_regression_target(encode_regression_targets(context, len(x_query))),
            self.embed_target(encode_class_targets(labeled, len(x_query), self.config.max_classes)),
        )
        vectors = jnp.asarray(example.column_vectors)
        hidden, _ = self.encode(context, x_query, target_cells, vectors, None)
        class_logits = self.head_out(gelu(self.head_hidden(hidden)))
        return class_logits, self.regression_head(hidden) @ BIN_BASIS


def compute_joint_loss(
    config: JointConfig, compute_config: ComputeConfig, params: Params, example: JointEpisode
) -> Loss:
    """The library's loss for the episode's task. `params` are stacked."""
    joint = merge_params(config, compute_config, unstack_params(config, params))
    class_logits, bin_logits = joint.compute_logits(example)
    episode = example.episode
    temperature = config.classifier.temperature
    # Each head also sees the other task's episodes, so it must get no targets from them.
    class_episode = episode._replace(
        y_query=episode.y_query * ~example.is_regression,
        query_outputs=episode.query_outputs * ~example.is_regression,
    )
    bin_episode = episode._replace(y_query=episode.y_query * example.is_regression)
    class_loss = compute_cross_entropy(class_logits / temperature, class_episode, has_classes=True)
    bin_loss = compute_cross_entropy(bin_logits / temperature, bin_episode, has_classes=False)
    return class_loss + REGRESSION_LOSS_WEIGHT * bin_loss


def stack_params(config: JointConfig, weights: Params) -> Params:
    stacks = {
        stack: np.stack([weights[name] for name in _get_kernel_names(config, stack)])
        for stack in STACKS
    }
    return stacks | {name: w for name, w in weights.items() if not name.startswith("blocks.")}


def unstack_params(config: JointConfig, params: Params) -> Params:
    weights = {name: array for name, array in params.items() if name not in STACKS}
    for stack in STACKS:
        names = _get_kernel_names(config, stack)
        weights |= dict(zip(names, jnp.unstack(params[stack]), strict=True))
    return weights


def split_by_task(config: JointConfig, params: Params) -> dict[Task, Model]:
    """Ordinary TabPFN v2 models, which differ only in their target embedding and head."""
    weights = {name: np.asarray(array) for name, array in unstack_params(config, params).items()}
    regression = {}
    for leaf in ("kernel", "bias"):
        regression |= {
            f"embed_target.{leaf}": weights.pop(f"embed_regression_target.{leaf}"),
            f"head_hidden.{leaf}": weights.pop(f"regression_head.first.{leaf}"),
            f"head_out.{leaf}": weights.pop(f"regression_head.second.{leaf}") @ BIN_BASIS,
        }
    regressor = replace(config.classifier, max_classes=0, num_bins=BIN_COUNT)
    return {
        "classification": Model(config.classifier, weights, TUNING_DEFAULTS),
        "regression": Model(regressor, weights | regression, TUNING_DEFAULTS, borders=BIN_EDGES),
    }


def _get_kernel_names(config: JointConfig, stack: str) -> list[str]:
    blocks = range(config.classifier.num_layers)
    return [f"blocks.{block}.{layer}.kernel" for block in blocks for layer in STACKS[stack]]
