"""Initial weights: a trained pair of models, grown without a change to the classifier's outputs.

From random weights, most of a small budget goes into learning to carry labels from the context to
the queries. The added heads, hidden units and blocks start with output kernels of zero.
"""

import numpy as np
from flax import nnx
from jaxtyping import Float

from experiments.pretrain.network import BIN_BASIS, BIN_EDGES, JointConfig
from jaxft.errors import InputError
from jaxft.models.base import ComputeConfig, Params, get_named_leaves
from jaxft.models.model import Model
from jaxft.models.tabpfn_v2 import TabPFNv2Config

# The layers whose outputs are cells, and those whose inputs are not.
CELL_OUTPUT_LAYERS = (
    "embed_features",
    "embed_column",
    "embed_target",
    "embed_regression_target",
    "out",
    "down",
)
HEAD_OUTPUT_LAYERS = ("head_out", "second")
# The regressor's layers, by their names in the joint network.
REGRESSOR_LAYERS = {
    "embed_regression_target": "embed_target",
    "regression_head.first": "head_hidden",
    "regression_head.second": "head_out",
}


def grow_joint_weights(
    config: JointConfig, classifier: Model, regressor: Model, seed: int
) -> Params:
    """The trunk is that of `classifier`. `regressor` gives only its target embedding and head."""
    target = config.classifier
    source = _check_source(classifier, target)
    inherited = _join_params(classifier, regressor)
    # Block 0 stays first, as only normalized cells pass unchanged through an added block.
    positions = np.linspace(0, target.num_layers - 1, source.num_layers).round().astype(int)
    source_blocks = {str(position): str(index) for index, position in enumerate(positions)}
    isometry = _sample_isometry(source.embed_dim, target.embed_dim, np.random.default_rng(seed))
    # Layer normalization makes a cell's length the square root of its width.
    scale = np.sqrt(target.embed_dim / source.embed_dim)

    weights = {}
    leaves = get_named_leaves(nnx.state(config.build(ComputeConfig(), nnx.Rngs(seed))))
    for name, (_, leaf) in leaves.items():
        parts = name.split(".")
        layer, kind = parts[-2:]
        reads_cells = layer not in CELL_OUTPUT_LAYERS + HEAD_OUTPUT_LAYERS
        weights[name] = np.array(leaf[...]) * reads_cells
        if parts[0] == "blocks":
            if parts[1] not in source_blocks:
                continue
            parts[1] = source_blocks[parts[1]]
        array = inherited[".".join(parts)]
        if layer in CELL_OUTPUT_LAYERS:
            array = array @ isometry * scale
        elif reads_cells and kind == "kernel":
            array = isometry.T @ array / scale
        weights[name][tuple(map(slice, array.shape))] = array
    return weights


def _check_source(classifier: Model, target: TabPFNv2Config) -> TabPFNv2Config:
    source = classifier.backbone
    if not (
        isinstance(source, TabPFNv2Config)
        and source.embed_dim * target.num_heads == target.embed_dim * source.num_heads
        and source.embed_dim <= target.embed_dim
        and source.num_layers <= target.num_layers
    ):
        raise InputError(
            "--initial must be a TabPFN v2 model with at most this --width and --layers, and with "
            f"heads of {target.embed_dim // target.num_heads} channels. It is {source}."
        )
    return source


def _join_params(classifier: Model, regressor: Model) -> Params:
    params = dict(classifier.params)
    projection = _make_bin_projection(np.asarray(regressor.borders))
    for joint_layer, layer in REGRESSOR_LAYERS.items():
        for kind in ("kernel", "bias"):
            array = regressor.params[f"{layer}.{kind}"]
            params[f"{joint_layer}.{kind}"] = array @ projection if layer == "head_out" else array
    # A wider bin holds more probability at the same density.
    log_widths = np.log(np.diff(BIN_EDGES)) @ np.linalg.pinv(BIN_BASIS)
    source_log_widths = np.log(np.diff(np.asarray(regressor.borders))) @ projection
    temperature = regressor.backbone.temperature
    params["regression_head.second.bias"] += temperature * (log_widths - source_log_widths)
    return params


def _make_bin_projection(edges: Float[np.ndarray, " edges"]) -> Float[np.ndarray, "bins functions"]:
    """Interpolate values over the bins between `edges`, and express them in `BIN_BASIS`."""
    source_centers, centers = ((each[1:] + each[:-1]) / 2 for each in (edges, BIN_EDGES))
    interpolation = [np.interp(centers, source_centers, row) for row in np.eye(len(edges) - 1)]
    return interpolation @ np.linalg.pinv(BIN_BASIS)


def _sample_isometry(
    source_width: int, width: int, rng: np.random.Generator
) -> Float[np.ndarray, "source_width width"]:
    """It maps constant cells to constant cells, and so commutes with centering."""
    source_basis, basis = (
        np.linalg.qr(np.c_[np.ones(size), rng.normal(size=(size, source_width - 1))]).Q
        for size in (source_width, width)
    )
    return source_basis @ basis.T
