"""A TabPFN v2 classifier and regressor in one safetensors file, their common trunk stored once."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.checkpoints.mapping import check_tensors
from jaxft.checkpoints.torch_io import write_safetensors
from jaxft.config import Task, TuningDefaults
from jaxft.errors import InputError
from jaxft.models.base import get_param_shapes
from jaxft.models.model import Model
from jaxft.models.tabpfn_v2 import TabPFNv2Config

ARCHITECTURE_NAME = "tabpfn_v2_shared_trunk"
TRUNK_PREFIX = "trunk"
BIN_EDGES_KEY = "bin_edges"


def write_shared_trunk(models: Mapping[Task, Model], path: Path) -> None:
    """Write the parameters in float16, under the keys `trunk/NAME` and `TASK/NAME`."""
    tensors = {BIN_EDGES_KEY: models["regression"].borders}
    for task, model in models.items():
        for name, array in model.params.items():
            is_shared = all(np.array_equal(array, other.params[name]) for other in models.values())
            tensors[f"{TRUNK_PREFIX if is_shared else task}/{name}"] = array.astype(
                np.float16, order="C"
            )
    header = {
        "architecture_name": ARCHITECTURE_NAME,
        "config": {task: asdict(model.backbone) for task, model in models.items()},
        "defaults": {task: asdict(model.defaults) for task, model in models.items()},
    }
    write_safetensors({"state_dict": tensors} | header, path)


def is_supported_checkpoint(checkpoint: Mapping[str, Any]) -> bool:
    """Recognize the content of a file from `write_shared_trunk`."""
    return checkpoint.get("architecture_name") == ARCHITECTURE_NAME


def from_checkpoint(checkpoint: Mapping[str, Any], task: Task | None) -> Model:
    """Return the model for `task`, by default the classifier, with float32 parameters."""
    task = task or "classification"
    tensors = checkpoint["state_dict"]
    try:
        backbone = TabPFNv2Config(**checkpoint["config"][task])
        defaults = TuningDefaults(**checkpoint["defaults"][task])
        bin_edges = tensors[BIN_EDGES_KEY] if task == "regression" else None
    except (KeyError, TypeError) as error:
        raise InputError(f"It has no valid model for {task}: {error!r}.") from error
    params = {
        key.partition("/")[2]: array.astype(np.float32)
        for key, array in tensors.items()
        if key.startswith((f"{TRUNK_PREFIX}/", f"{task}/"))
    }
    check_tensors(params, get_param_shapes(backbone))
    return Model(backbone, params, defaults, borders=bin_edges)
