"""Random TabICL and TabDPT checkpoints, built and saved by their own packages' networks."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from convert.reference import import_tabdpt

TABICL_V1_CONFIG = {
    "col_affine": True,
    "row_rope_interleaved": True,
    "col_nhead": 4,
    "icl_nhead": 4,
    **dict.fromkeys(("col_feature_group", "col_target_aware", "col_ssmax", "icl_ssmax"), False),
}
# The sizes that give the released files' numbers of parameters. TabICL's defaults are version 2's.
OFFICIAL_CONFIGS: dict[str, dict[str, Any]] = {
    "tabicl-v1": TABICL_V1_CONFIG,
    "tabicl-v1.1": TABICL_V1_CONFIG,
    "tabicl-v2": {"row_rope_interleaved": False},
    "tabdpt-1.1": {
        "emsize": 768,
        "nhead": 8,
        "nlayers": 16,
        "nhid_factor": 2,
        "max_num_features": 100,
        "max_num_classes": 10,
    },
    "tabdpt-1.3": {
        "emsize": 512,
        "nhead": 8,
        "nlayers": 32,
        "ff_dim": 512,
        "y_encoder_dim": 128,
        "n_thinking_rows": 64,
        "max_num_features": 128,
        "max_num_classes": 16,
        "regression_bin_count": 2048,
        "regression_bin_min": -10.0,
        "regression_bin_max": 10.0,
        "min_eval_context": 64,
        "max_eval_context": 2**20,
        "enc_cell_dim": 0,
        "num_col_attn_layers": 0,
    },
    "tabicl-v2-regressor": {"max_classes": 0, "bias_free_ln": True, "row_rope_interleaved": False},
}
# The packages start some layers at zero and every norm at one, which would hide errors.
MATRIX_NOISE = 0.4
VECTOR_NOISE = 0.1


def write_random_reference(directory: Path, name: str, **sizes: Any) -> Path:
    """Write the model `name` and return its path. `sizes` override the package's config keys."""
    torch.manual_seed(list(OFFICIAL_CONFIGS).index(name))
    config = OFFICIAL_CONFIGS[name] | sizes
    if name.startswith("tabicl"):
        from tabicl._model.tabicl import TabICL

        path = directory / f"{name}.ckpt"
        torch.save({"config": config, "state_dict": _perturb_parameters(TabICL(**config))}, path)
    else:
        path = directory / f"{name}.safetensors"
        metadata = {"model": config, "training": {"dropout": 0.1}, "env": {"device": "cuda"}}
        state_dict = _perturb_parameters(_build_tabdpt(name, config))
        tensors = {f"_orig_mod.{key}": tensor for key, tensor in state_dict.items()}
        save_file(tensors, path, metadata={"cfg": json.dumps(metadata)})
    return path


def _build_tabdpt(name: str, config: dict[str, Any]) -> torch.nn.Module:
    keys = {
        "n_out": "max_num_classes",
        "nhead": "nhead",
        "ninp": "emsize",
        "nlayers": "nlayers",
        "num_features": "max_num_features",
    }
    if name == "tabdpt-1.1":
        package = import_tabdpt("tabdpt_1_1")
        mlp_dim = config["emsize"] * config["nhid_factor"]
    else:
        package = import_tabdpt("tabdpt_1_3")
        mlp_dim = config["ff_dim"]
        unrenamed_keys = "y_encoder_dim", "n_thinking_rows", "enc_cell_dim"
        keys |= {
            key: key for key in config if key in unrenamed_keys or key.startswith("regression")
        }
        keys |= {"base_len": "min_eval_context", "max_len": "max_eval_context"}
    arguments = {argument: config[key] for argument, key in keys.items()}
    return package.model.TabDPTModel(dropout=0.0, nhid=mlp_dim, **arguments)


def _perturb_parameters(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, module.parameters()):
            noise = MATRIX_NOISE * weight.shape[-1] ** -0.5 if weight.ndim > 1 else VECTOR_NOISE
            weight += noise * torch.randn_like(weight)
    return module.state_dict()
