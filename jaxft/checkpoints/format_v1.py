"""Migrations from format version 1 to plain dictionaries of the current format.

The defaults of the options that version 1 lacks are `VERSION_1_OPTIONS` in `jaxft.config`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxft.checkpoints.integrity import check_finite
from jaxft.checkpoints.orbax_io import ArrayTree

STEP_PREFIX = "step-"
BACKBONE_FIELDS = {
    "width": "embed_dim",
    "heads": "num_heads",
    "layers": "num_layers",
    "hidden": "mlp_dim",
    "bars": "num_bins",
    "cell_width": "cell_dim",
    "column_layers": "num_column_layers",
    "column_heads": "num_column_heads",
    "inducing_vectors": "num_inducing_points",
    "feature_layers": "num_feature_layers",
    "feature_heads": "num_feature_heads",
    "summary_tokens": "num_cls_tokens",
    "expansion": "mlp_ratio",
    "neighbours": "feature_group_size",
    "cells_see_labels": "target_aware",
    "label_width": "label_dim",
    "leading_rows": "num_register_tokens",
    "classes": "num_classes",
    "lowest_border": "min_bin_edge",
    "highest_border": "max_bin_edge",
    "sharpens_from": "min_context_length",
    "sharpens_until": "max_context_length",
    "sharpening": "logit_scale_slope",
    "regresses": "is_regression",
}
SAMPLER_TAGS = {
    "jaxft.data.table.Table": "table",
    "jaxft.generators.augment.Augment": "augment",
    "jaxft.generators.augment.AugmentBank": "augment_sampler",
    "jaxft.generators.blend.BlendBank": "blend_sampler",
    "jaxft.generators.protocol.TableBank": "table_sampler",
    "jaxft.generators.scm.generator.SCMBank": "scm_sampler",
}
SAMPLER_FIELDS = {"banks": "samplers", "shares": "probabilities"}
# The defaults of `Teacher` in a fingerprint: now, and in version 1.
TEACHER_DEFAULTS = {
    "Teacher(mixtures=0,": "Teacher(mixtures=12,",
    "classifiers=0, picks": "classifiers=20, picks",
}
# The optimizer's leaves had no names. In this order, these lie between the delta and its moments.
OPTIMIZER_SCALARS = ("b1", "weight_sum", "step_count", "max_lr", "base_optimizer_state.0.count")


def migrate_backbone_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the stored fields of a backbone's config."""
    return {BACKBONE_FIELDS.get(key, key): value for key, value in config.items()}


def get_generator_name(current_name: str) -> str:
    """Return the name in a version 1 fingerprint of the generator that has `current_name` now."""
    for current, stored in TEACHER_DEFAULTS.items():
        current_name = current_name.replace(current, stored)
    return current_name


def migrate_samplers(value: Any) -> Any:
    """Replace the class paths and field names in the metadata of serialized samplers."""
    if isinstance(value, list):
        return list(map(migrate_samplers, value))
    if not isinstance(value, dict) or "items" not in value:
        return value
    items = {key: migrate_samplers(item) for key, item in value["items"].items()}
    if "class" not in value:
        return {"items": items}
    fields = {SAMPLER_FIELDS.get(key, key): item for key, item in items.items()}
    return {"tag": SAMPLER_TAGS[value["class"]], "items": fields}


def migrate_checkpoint(
    arrays: ArrayTree, metadata: dict[str, Any], initial_state: Mapping[str, Any]
) -> tuple[ArrayTree, dict[str, Any]]:
    """Migrate the checkpoint of one step of fine-tuning or GTL.

    Args:
        arrays: The stored arrays, by index.
        metadata: The stored metadata.
        initial_state: The named leaves of the state at step 0, which has the base parameters.

    Returns:
        The arrays and the metadata, as the current format stores them.
    """
    # Version 1 has no checksum.
    check_finite(arrays)
    loop_state = _resolve_arrays(metadata["value"], arrays)
    state = dict(initial_state)
    if isinstance(loop_state, list):
        history, leaves = loop_state
        state |= _name_leaves(leaves, initial_state, "", history[-1][0])
        return {"train_state": state}, {"history": history, "best": None}

    fields = "step", "seconds", "train_loss", "validation_loss"
    history = [[record[name] for name in fields] for record in loop_state["history"]]
    for index, leaves in enumerate(loop_state["trainers"]):
        state |= _name_leaves(leaves, initial_state, f"{index}.", history[-1][0])
    best = loop_state["best"]
    if best is None:
        return {"train_state": state}, {"history": history, "best": None}
    deltas = {str(index): member["offset"] for index, member in enumerate(best["members"])}
    snapshot = {"predictions": best["validation"], "deltas": deltas}
    migrated = {"history": history, "best": [best["step"], best["merit"]]}
    return {"train_state": state, "snapshot": snapshot}, migrated


def _name_leaves(
    leaves: list[np.ndarray], initial_state: Mapping[str, Any], prefix: str, step: int
) -> dict[str, np.ndarray]:
    params_prefix = f"{prefix}params."
    # JAX flattens a dict in the order of its sorted keys: blocks 0, 1, 10, 11, 2.
    names = sorted(
        key.removeprefix(params_prefix) for key in initial_state if key.startswith(params_prefix)
    )
    inner = f"{prefix}opt_state.inner.schedule_free"
    keys = [
        *(f"{prefix}opt_state.delta.{name}" for name in names),
        *(f"{inner}.{scalar}" for scalar in OPTIMIZER_SCALARS),
        *(f"{inner}.base_optimizer_state.0.nu.{name}" for name in names),
        *(f"{inner}.z.{name}" for name in names),
    ]
    named = dict(zip(keys, leaves, strict=True))
    for name in names:
        base = np.asarray(initial_state[params_prefix + name])
        named[params_prefix + name] = base + named[f"{prefix}opt_state.delta.{name}"]
    return named | {f"{prefix}step": np.array(step, np.int32)}


def _resolve_arrays(value: Any, arrays: ArrayTree) -> Any:
    if isinstance(value, list):
        return [_resolve_arrays(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.asarray(arrays[value["array"]])
    return {key: _resolve_arrays(item, arrays) for key, item in value["items"].items()}
