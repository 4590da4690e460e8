"""Random checkpoints in the layout of the official TabPFN v2 files.

The layout is written out independently of jaxft's key mapping, so that tests can check the mapping.
"""

from pathlib import Path

import numpy as np
import torch

# With a gain of 1, twelve random blocks give every query the same logits, which hides errors.
RESIDUAL_GAIN = 0.4
ATTENTION_GAIN = 1.3


def write_random_checkpoint(
    path: Path,
    *,
    embed_dim: int = 192,
    num_heads: int = 6,
    num_layers: int = 12,
    group_size: int = 2,
    encoder_index: int = 5,
    num_bins: int = 0,
    **extra_config: object,
) -> Path:
    """Write a classifier or, with `num_bins`, a regressor. The default sizes are official."""
    rng = np.random.default_rng(0)
    tensors = {}

    def add_tensor(key: str, shape: tuple[int, ...], gain: float = 1.0) -> None:
        tensors[key] = torch.tensor(rng.normal(0, gain * shape[-1] ** -0.5, shape).astype("f4"))

    add_tensor(f"encoder.{encoder_index}.layer.weight", (embed_dim, 2 * group_size))
    for name, out_features, in_features in (
        (f"y_encoder.{1 if num_bins else 2}.layer", embed_dim, 2),
        ("feature_positional_embedding_embeddings", embed_dim, embed_dim // 4),
        ("decoder_dict.standard.0", 4 * embed_dim, embed_dim),
        ("decoder_dict.standard.2", num_bins or 10, 4 * embed_dim),
    ):
        add_tensor(f"{name}.weight", (out_features, in_features))
        add_tensor(f"{name}.bias", (out_features,))
    heads_shape = num_heads, embed_dim // num_heads, embed_dim
    for block in (f"transformer_encoder.layers.{index}" for index in range(num_layers)):
        for axis in ("features", "items"):
            add_tensor(
                f"{block}.self_attn_between_{axis}._w_qkv", (3, *heads_shape), ATTENTION_GAIN
            )
            add_tensor(f"{block}.self_attn_between_{axis}._w_out", heads_shape, RESIDUAL_GAIN)
        add_tensor(f"{block}.mlp.linear1.weight", (4 * embed_dim, embed_dim))
        add_tensor(f"{block}.mlp.linear2.weight", (embed_dim, 4 * embed_dim), RESIDUAL_GAIN)

    sizes = {
        "emsize": embed_dim,
        "nhead": num_heads,
        "nlayers": num_layers,
        "features_per_group": group_size,
    }
    config = sizes | {"max_num_classes": 10, "num_buckets": 1000, "task_type": "multiclass"}
    if num_bins:
        # Unevenly spaced, over a range narrow enough for the tails to matter.
        tensors["criterion.borders"] = torch.linspace(-1.7, 2, num_bins + 1).sinh()
        tensors["criterion.losses_per_bucket"] = torch.zeros(num_bins)
        config |= {"max_num_classes": 0, "num_buckets": num_bins, "task_type": "regression"}
    torch.save({"state_dict": tensors, "config": config | extra_config}, path)
    return path
