"""The registry of backbones, each with the converter of its PyTorch checkpoints."""

from collections.abc import Mapping
from typing import Any

from jaxft.checkpoints import shared_trunk, tabdpt, tabicl, tabpfn
from jaxft.config import Task
from jaxft.errors import InputError
from jaxft.models.model import Model

# The first converter that supports a checkpoint reads it.
CONVERTERS = tabdpt, tabicl, tabpfn
BACKBONES = {
    backbone.name: backbone for converter in CONVERTERS for backbone in converter.BACKBONES
}


def from_checkpoint(checkpoint: object, task: Task | None = None) -> Model:
    """Convert the content of a checkpoint file. `task` applies to a file that serves both tasks."""
    if isinstance(checkpoint, Mapping) and isinstance(checkpoint.get("state_dict"), Mapping):
        if shared_trunk.is_supported_checkpoint(checkpoint):
            return shared_trunk.from_checkpoint(checkpoint, task)
        for converter in CONVERTERS:
            if converter.is_supported_checkpoint(checkpoint):
                return converter.from_checkpoint(checkpoint, task)
    raise InputError(
        "It is not a checkpoint of TabPFN v2, TabICL, or TabDPT 1.1 or 1.3, which has a "
        "'state_dict' and a config."
    )


def to_checkpoint(model: Model) -> dict[str, Any]:
    """Return the checkpoint that the backbone's PyTorch package loads, with NumPy tensors."""
    for converter in CONVERTERS:
        if isinstance(model.backbone, converter.BACKBONES):
            return converter.to_checkpoint(model)
    raise InputError(f"The backbone {model.backbone.name!r} has no converter.")
