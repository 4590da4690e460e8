"""The converter of TabICL's checkpoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxft.checkpoints.mapping import (
    FusedSlice,
    KeyMapping,
    check_num_heads,
    read_params,
    read_sizes,
    to_torch_config,
)
from jaxft.config import Task
from jaxft.data.quantiles import BIN_EDGES
from jaxft.errors import InputError
from jaxft.models.model import Model
from jaxft.models.tabicl import TabICLConfig, TabICLRegressorConfig

BACKBONES = TabICLConfig, TabICLRegressorConfig
SIZE_KEYS = {
    "cell_dim": "embed_dim",
    "num_column_layers": "col_num_blocks",
    "num_column_heads": "col_nhead",
    "num_inducing_points": "col_num_inds",
    "num_feature_layers": "row_num_blocks",
    "num_feature_heads": "row_nhead",
    "num_cls_tokens": "row_num_cls",
    "num_layers": "icl_num_blocks",
    "num_heads": "icl_nhead",
    "mlp_ratio": "ff_factor",
    "max_classes": "max_classes",
    "feature_group_size": "col_feature_group_size",
}
REGRESSOR_SIZE_KEYS = {"num_quantiles": "num_quantiles"}
MIN_SIZES = {"max_classes": 0, "num_quantiles": 2}
FLAG_KEYS = {
    "rotary_interleaved": "row_rope_interleaved",
    "target_aware": "col_target_aware",
    "affine_cells": "col_affine",
    "column_query_scaling": "col_ssmax",
    "row_query_scaling": "icl_ssmax",
}
QUERY_SCALINGS = True, False, "none", "qassmax-mlp-elementwise"
# No released model has any other value.
SUPPORTED_VALUES = {
    "activation": ("gelu",),
    "norm_first": (True,),
    "col_feature_group": (True, False, "same"),
    "col_ssmax": QUERY_SCALINGS,
    "icl_ssmax": QUERY_SCALINGS,
}
CLASSIFIER_SUPPORTED_VALUES = SUPPORTED_VALUES | {"bias_free_ln": (False,)}
# Files from before version 2 have none of its flags, and have a tensor that it lacks.
VERSION_1_KEY = "col_embedder.out_w.weight"
VERSION_1_CONFIG = {
    "col_affine": True,
    "col_nhead": 4,
    "icl_nhead": 4,
    **dict.fromkeys(("col_feature_group", "col_target_aware", "col_ssmax", "icl_ssmax"), False),
}
# A parameter that is never trained.
FREQUENCIES_KEY = "row_interactor.tf_row.rope.freqs"

KEY_MAPPING = KeyMapping(
    {
        "embed_cell": "col_embedder.in_linear",
        "embed_cell_label": "col_embedder.y_encoder",
        "columns": "col_embedder.tf_col.blocks",
        "inducing": "ind_vectors",
        "gather": "multihead_attn1",
        "scatter": "multihead_attn2",
        "gain": "col_embedder.out_w",
        "gain_norm": "col_embedder.ln_w",
        "shift": "col_embedder.out_b",
        "shift_norm": "col_embedder.ln_b",
        "summary": "row_interactor.cls_tokens",
        "features": "row_interactor.tf_row.blocks",
        "summary_norm": "row_interactor.out_ln",
        "embed_label": "icl_predictor.y_encoder",
        "rows": "icl_predictor.tf_icl.blocks",
        "final_norm": "icl_predictor.ln",
        "head": "icl_predictor.decoder",
        "query": FusedSlice("attn.in_proj", 0, slice_count=3),
        "key": FusedSlice("attn.in_proj", 1, slice_count=3),
        "value": FusedSlice("attn.in_proj", 2, slice_count=3),
        "out": "attn.out_proj",
        "scaling": "attn.ssmax_layer",
        "by_length": "base_mlp",
        "by_query": "query_mlp",
        "attention_norm": "norm1",
        "feed_forward_norm": "norm2",
        "up": "linear1",
        "down": "linear2",
        "first": "0",
        "second": "2",
    },
    rewrite=lambda key: key.replace("in_proj.", "in_proj_"),
)


def is_supported_checkpoint(checkpoint: Mapping[str, Any]) -> bool:
    """Recognize a checkpoint by its column embedder."""
    return any(str(key).startswith("col_embedder.") for key in checkpoint["state_dict"])


def from_checkpoint(checkpoint: Mapping[str, Any], task: Task | None) -> Model:
    """Convert a classifier's checkpoint of version 1, 1.1 or 2, or the regressor's."""
    state_dict = checkpoint["state_dict"]
    torch_config = dict(checkpoint.get("config", {}))
    if VERSION_1_KEY in state_dict and "col_affine" not in torch_config:
        torch_config = VERSION_1_CONFIG | torch_config
    config = _read_config(torch_config)
    frequencies = config.rotary_frequencies
    params = read_params(
        state_dict, KEY_MAPPING.get_sources(config), {FREQUENCIES_KEY: frequencies.shape}
    )
    # The tolerance allows for files in half precision.
    if not np.allclose(
        state_dict[FREQUENCIES_KEY].astype(np.float32), frequencies, rtol=0.01, atol=1e-7
    ):
        raise InputError(f"Its {FREQUENCIES_KEY} do not match its row_rope_base.")
    return Model(config, params, borders=BIN_EDGES if config.predicts_quantiles else None)


def to_checkpoint(model: Model) -> dict[str, Any]:
    """Return a checkpoint whose config has every flag of version 2."""
    config = model.backbone
    assert isinstance(config, TabICLConfig)
    torch_config = to_torch_config(config, SIZE_KEYS | FLAG_KEYS) | {
        "col_feature_group": config.feature_group_size > 0,
        "col_feature_group_size": config.feature_group_size or 1,
        "row_rope_base": config.rotary_base,
    }
    if isinstance(config, TabICLRegressorConfig):
        torch_config |= to_torch_config(config, REGRESSOR_SIZE_KEYS)
        torch_config["bias_free_ln"] = config.bias_free_norms
    state_dict = KEY_MAPPING.to_state_dict(model.params) | {
        FREQUENCIES_KEY: config.rotary_frequencies
    }
    return {"state_dict": state_dict, "config": torch_config}


def _read_config(torch_config: dict[str, Any]) -> TabICLConfig:
    is_regressor = torch_config.get("max_classes") == 0
    supported_values = SUPPORTED_VALUES if is_regressor else CLASSIFIER_SUPPORTED_VALUES
    for key, values in supported_values.items():
        if torch_config.get(key, values[0]) not in values:
            raise InputError(f"Its config has {key}={torch_config[key]!r}, which is not supported.")
    fields = read_sizes(torch_config, SIZE_KEYS, MIN_SIZES)
    for field, key in FLAG_KEYS.items():
        if key in torch_config:
            fields[field] = torch_config[key] not in (False, "none")
    if not torch_config.get("col_feature_group", True):
        fields["feature_group_size"] = 0
    rotary_base = float(torch_config.get("row_rope_base", TabICLConfig.rotary_base))
    if is_regressor:
        fields |= read_sizes(torch_config, REGRESSOR_SIZE_KEYS, MIN_SIZES)
        fields["bias_free_norms"] = bool(torch_config.get("bias_free_ln"))
    config_type = TabICLRegressorConfig if is_regressor else TabICLConfig
    config = config_type(**fields, rotary_base=rotary_base)
    check_num_heads(config.cell_dim, config.num_column_heads)
    check_num_heads(config.cell_dim, config.num_feature_heads)
    check_num_heads(config.embed_dim, config.num_heads)
    return config
