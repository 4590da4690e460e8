"""The converter of the checkpoints of TabDPT 1.1 and 1.3."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxft.checkpoints.mapping import (
    FusedSlice,
    KeyMapping,
    StateDict,
    check_num_heads,
    read_params,
    read_sizes,
    to_torch_config,
)
from jaxft.config import Task
from jaxft.errors import InputError
from jaxft.models.model import Model
from jaxft.models.tabdpt import TabDPT11Config, TabDPT13Config

BACKBONES = TabDPT11Config, TabDPT13Config
SIZE_KEYS = {
    "embed_dim": "emsize",
    "num_heads": "nhead",
    "num_layers": "nlayers",
    "max_features": "max_num_features",
}
SIZE_KEYS_1_1 = SIZE_KEYS | {"max_classes": "max_num_classes"}
SIZE_KEYS_1_3 = SIZE_KEYS | {
    "mlp_dim": "ff_dim",
    "label_dim": "y_encoder_dim",
    "num_register_tokens": "n_thinking_rows",
    "num_classes": "max_num_classes",
    "num_bins": "regression_bin_count",
}
BIN_EDGE_KEYS = {"min_bin_edge": "regression_bin_min", "max_bin_edge": "regression_bin_max"}
LENGTH_KEYS = {"min_context_length": "min_eval_context", "max_context_length": "max_eval_context"}
# Each block has a copy of these, which overrides the config.
BUFFER_KEYS = {
    "min_context_length": "n0",
    "max_context_length": "max_len_f",
    "logit_scale_slope": "kappa",
}
# `tabdpt` reads these, and they change nothing.
UNUSED_CONFIG = {"enc_cell_dim": 0, "num_col_attn_layers": 0}
# The width of an outer bin is the scale of its tail. With the inner bins' width, one outlier would
# dominate a table's log-loss.
OUTER_EDGE_SCALE = 1.25

COMMON_RENAMES = {
    "embed_features": "encoder",
    "blocks": "transformer_encoder",
    "query": "q_proj",
    "out": "out_proj",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
    "attention_norm": "attn_norm",
    "feed_forward_norm": "ff_norm",
    "first": "0",
    "second": "2",
}
KEY_MAPPING_1_1 = KeyMapping(
    {
        **COMMON_RENAMES,
        "embed_label": "y_encoder",
        "key": FusedSlice("kv_proj", 0, slice_count=2),
        "value": FusedSlice("kv_proj", 1, slice_count=2),
        "up": "ff.0",
        "down": "ff.2",
    }
)
KEY_MAPPING_1_3 = KeyMapping(
    {
        **COMMON_RENAMES,
        "leading_rows": "thinking_embed",
        "embed_class": "cls_y_encoders",
        "embed_number": "reg_y_encoders",
        "key": "k_proj",
        "value": "v_proj",
        "head_gate": "q_gate",
        "up_gate": FusedSlice("ff.up", 0, slice_count=2),
        "up": FusedSlice("ff.up", 1, slice_count=2),
        "down": "ff.down",
    },
    rewrite=lambda key: re.sub(r"transformer_encoder\.(\d+)\.(\w+_y_encoders)", r"\2.\1", key),
)


def is_supported_checkpoint(checkpoint: Mapping[str, Any]) -> bool:
    """Recognize a checkpoint by its `cfg`."""
    return isinstance(checkpoint.get("cfg"), Mapping)


def from_checkpoint(checkpoint: Mapping[str, Any], task: Task | None) -> Model:
    """Convert a checkpoint. For version 1.3, `task` selects the classifier or the regressor."""
    # `torch.compile` and wrapper modules add these prefixes.
    state_dict = {
        re.sub(r"_orig_mod\.|model\.", "", key): tensor
        for key, tensor in checkpoint["state_dict"].items()
    }
    torch_config = checkpoint["cfg"].get("model", {})
    if "cls_y_encoders.0.weight" in state_dict:
        return _convert_version_1_3(state_dict, torch_config, task)
    if "transformer_encoder.0.kv_proj.weight" in state_dict:
        return _convert_version_1_1(state_dict, torch_config)
    raise InputError("It is a TabDPT checkpoint, but not of the supported versions 1.1 and 1.3.")


def to_checkpoint(model: Model) -> dict[str, Any]:
    """Return a checkpoint for the model's version of `tabdpt`."""
    config = model.backbone
    if isinstance(config, TabDPT11Config):
        state_dict = KEY_MAPPING_1_1.to_state_dict(model.params)
        torch_config = to_torch_config(config, SIZE_KEYS_1_1)
        torch_config["nhid_factor"] = config.mlp_dim // config.embed_dim
    else:
        assert isinstance(config, TabDPT13Config)
        state_dict = KEY_MAPPING_1_3.to_state_dict(model.params) | {
            key: np.array(getattr(config, field), np.float32)
            for key, field in _get_buffer_fields(config.num_layers).items()
        }
        torch_config = to_torch_config(config, SIZE_KEYS_1_3 | BIN_EDGE_KEYS | LENGTH_KEYS)
        torch_config |= UNUSED_CONFIG
    return {
        "state_dict": state_dict,
        "cfg": {"model": torch_config, "training": {"dropout": 0.0}, "env": {"device": "cpu"}},
    }


def _convert_version_1_1(state_dict: StateDict, torch_config: Mapping[str, Any]) -> Model:
    sizes = read_sizes(torch_config, SIZE_KEYS_1_1 | {"mlp_ratio": "nhid_factor"})
    mlp_dim = sizes.pop("mlp_ratio", 2) * sizes.get("embed_dim", TabDPT11Config.embed_dim)
    config = TabDPT11Config(**sizes, mlp_dim=mlp_dim)
    check_num_heads(config.embed_dim, config.num_heads)
    return Model(config, read_params(state_dict, KEY_MAPPING_1_1.get_sources(config), {}))


def _convert_version_1_3(
    state_dict: StateDict, torch_config: Mapping[str, Any], task: Task | None
) -> Model:
    fields = read_sizes(torch_config, SIZE_KEYS_1_3, {"num_register_tokens": 0, "num_bins": 2})
    for field, key in BIN_EDGE_KEYS.items():
        if key in torch_config:
            fields[field] = float(torch_config[key])
    config = TabDPT13Config(**fields)
    check_num_heads(config.embed_dim, config.num_heads)
    buffer_fields = _get_buffer_fields(config.num_layers)
    sources = KEY_MAPPING_1_3.get_sources(config)
    params = read_params(state_dict, sources, dict.fromkeys(buffer_fields, ()))
    for key, field in buffer_fields.items():
        value = float(state_dict[key])
        if fields.setdefault(field, value) != value:
            raise InputError(f"Its blocks differ in {BUFFER_KEYS[field]}, which is not supported.")
    min_length, max_length = map(torch_config.get, LENGTH_KEYS.values())
    if min_length is not None and min_length == max_length:
        fields["logit_scale_slope"] = 0.0
    config = TabDPT13Config(**fields, is_regression=task == "regression")
    if not config.is_regression:
        return Model(config, params)
    edges = np.linspace(config.min_bin_edge, config.max_bin_edge, config.num_bins + 1, dtype="f4")
    edges[[0, -1]] *= OUTER_EDGE_SCALE
    return Model(config, params, borders=edges)


def _get_buffer_fields(num_layers: int) -> dict[str, str]:
    """Return the config field that each buffer sets, by the buffer's key."""
    return {
        f"transformer_encoder.{index}.{key}": field
        for index in range(num_layers)
        for field, key in BUFFER_KEYS.items()
    }
