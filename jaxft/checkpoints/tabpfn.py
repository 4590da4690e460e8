"""The converter of TabPFN v2's checkpoints, which have two key layouts.

The official files use the "fused" layout (`transformer_encoder.layers.N…`, with q, k and v in
one tensor). `tabpfn.model_loading.save_tabpfn_model` writes the "split" one (`blocks.N…`).
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxft.checkpoints.mapping import (
    KeyMapping,
    Source,
    StateDict,
    check_num_heads,
    read_params,
    read_sizes,
    to_torch_config,
)
from jaxft.config import Task
from jaxft.errors import InputError
from jaxft.models.model import Model
from jaxft.models.tabpfn_v2 import TabPFNv2Config

BACKBONES = (TabPFNv2Config,)
CONFIG_KEYS = {
    "embed_dim": "emsize",
    "num_heads": "nhead",
    "num_layers": "nlayers",
    "group_size": "features_per_group",
    "max_classes": "max_num_classes",
    "num_bins": "num_buckets",
    "column_seed": "seed",
}
BIN_EDGES_KEY = "criterion.borders"
# `tabpfn` requires these running losses, which change no prediction.
BIN_LOSSES_KEY = "criterion.losses_per_bucket"

SPLIT_MAPPING = KeyMapping(
    {
        "embed_features": "feature_group_embedder",
        "embed_target": "target_embedder",
        "embed_column": "feature_positional_embedding_embeddings",
        "head_hidden": "output_projection.0",
        "head_out": "output_projection.2",
        "features": "per_sample_attention_between_features",
        "rows": "per_column_attention_between_cells",
        "query": "q_projection",
        "key": "k_projection",
        "value": "v_projection",
        "out": "out_projection",
        "up": "mlp.0",
        "down": "mlp.2",
    }
)
FUSED_MAPPING = KeyMapping(
    {
        "embed_features": "encoder.5.layer",
        "embed_target": "y_encoder.2.layer",
        "embed_column": "feature_positional_embedding_embeddings",
        "head_hidden": "decoder_dict.standard.0",
        "head_out": "decoder_dict.standard.2",
        "blocks": "transformer_encoder.layers",
        "features": "self_attn_between_features",
        "rows": "self_attn_between_items",
        "up": "mlp.linear1",
        "down": "mlp.linear2",
    }
)
FUSED_PROJECTIONS = "query", "key", "value"


def is_supported_checkpoint(checkpoint: Mapping[str, Any]) -> bool:
    """Accept any checkpoint with a config, so this converter must be tried last."""
    return isinstance(checkpoint.get("config"), Mapping)


def from_checkpoint(checkpoint: Mapping[str, Any], task: Task | None) -> Model:
    """Convert a checkpoint in either layout. Its config determines the task."""
    config = _read_config(checkpoint)
    state_dict = checkpoint["state_dict"]
    if any(str(key).startswith("transformer_encoder.") for key in state_dict):
        sources = {
            name: _get_fused_source(source, config.num_heads, state_dict)
            for name, source in FUSED_MAPPING.get_sources(config).items()
        }
    else:
        sources = SPLIT_MAPPING.get_sources(config)
    if not config.num_bins:
        return Model(config, read_params(state_dict, sources, {}))
    buffer_shapes = {BIN_EDGES_KEY: (config.num_bins + 1,), BIN_LOSSES_KEY: (config.num_bins,)}
    params = read_params(state_dict, sources, buffer_shapes)
    return Model(config, params, borders=_read_bin_edges(state_dict[BIN_EDGES_KEY]))


def to_checkpoint(model: Model) -> dict[str, Any]:
    """Return a checkpoint in the split layout."""
    state_dict = SPLIT_MAPPING.to_state_dict(model.params)
    if model.borders is not None:
        state_dict[BIN_EDGES_KEY] = model.borders
        state_dict[BIN_LOSSES_KEY] = np.zeros_like(model.borders[1:])
    return {
        "state_dict": state_dict,
        "config": to_torch_config(model.backbone, CONFIG_KEYS),
        "architecture_name": model.backbone.name,
    }


def _read_bin_edges(tensor: np.ndarray) -> np.ndarray:
    bin_edges = np.array(tensor, np.float32)
    widths = np.diff(bin_edges)
    if not (np.isfinite(bin_edges).all() and widths.min() >= 0 and widths[[0, -1]].min() > 0):
        raise InputError(f"Its {BIN_EDGES_KEY} are not finite and in ascending order.")
    return bin_edges


def _read_config(checkpoint: Mapping[str, Any]) -> TabPFNv2Config:
    torch_config = dict(checkpoint["config"])
    architecture = checkpoint.get("architecture_name", TabPFNv2Config.name)
    if architecture != TabPFNv2Config.name:
        raise InputError(f"Its architecture is {architecture!r}; only TabPFN v2 is supported.")
    if torch_config.get("two_sets_of_queries"):
        raise InputError("It sets 'two_sets_of_queries', which is not supported.")
    # A classifier's config has an unused number of bins. A regressor's is required.
    num_bins = torch_config.pop(CONFIG_KEYS["num_bins"], None)
    if torch_config.get(CONFIG_KEYS["max_classes"]) == 0:
        torch_config[CONFIG_KEYS["num_bins"]] = num_bins
    minimums = {"column_seed": 0, "max_classes": 0, "num_bins": 2}
    config = TabPFNv2Config(**read_sizes(torch_config, CONFIG_KEYS, minimums))
    check_num_heads(config.embed_dim, config.num_heads)
    return config


def _get_fused_source(source: Source, num_heads: int, state_dict: StateDict) -> Source:
    """Adapt `source`: attention tensors have a head axis, and an encoder's index varies by file."""
    *path, layer, _ = source.key.split(".")
    prefix = ".".join(path)
    shape = source.shape
    heads_shape = num_heads, shape[0] // num_heads, shape[0]
    if layer == "out":
        return Source(f"{prefix}._w_out", heads_shape, lambda tensor: tensor.reshape(shape))
    if layer in FUSED_PROJECTIONS:
        index = FUSED_PROJECTIONS.index(layer)
        return Source(
            f"{prefix}._w_qkv", (3, *heads_shape), lambda qkv: qkv[index].reshape(shape).T
        )
    pattern = re.sub(r"encoder\.\d\.layer", r"encoder.\\d+.layer", source.key)
    matching_keys = (key for key in state_dict if re.fullmatch(pattern, str(key)))
    return source._replace(key=next(matching_keys, source.key))
