"""A model in an Orbax directory: named arrays, with versioned JSON metadata."""

from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from jaxft.checkpoints.converters import BACKBONES
from jaxft.checkpoints.format_v1 import migrate_backbone_config
from jaxft.checkpoints.integrity import check_finite
from jaxft.checkpoints.mapping import check_tensors
from jaxft.checkpoints.orbax_io import (
    METADATA_FILE,
    flatten_tree,
    read_orbax_directory,
    read_orbax_metadata,
    write_orbax_directory,
)
from jaxft.config import TuningDefaults
from jaxft.errors import InputError
from jaxft.models.base import Params, get_param_shapes
from jaxft.models.model import Model
from jaxft.storage import check_keys, report_corruption, write_atomically


def get_delta_key(member_index: int) -> str:
    """Return the name under which a run stores the parameter delta of a member."""
    return f"offset_{member_index}"


def save_model(model: Model, directory: str | PathLike[str]) -> None:
    """Save `model` atomically in a new `directory`, which `load_model` and `--model` then take."""
    directory = Path(directory)
    if directory.exists():
        raise InputError(f"{directory} exists already.")
    with write_atomically(directory) as temporary_directory:
        write_model(model, temporary_directory, run_arrays={}, run_metadata={})


def write_model(
    model: Model, directory: Path, *, run_arrays: dict[str, Params], run_metadata: dict[str, Any]
) -> None:
    """Write to a temporary `directory` and read it back, so that it is safe to rename."""
    metadata = {
        "backbone": model.backbone.name,
        "config": asdict(model.backbone),
        "defaults": asdict(model.defaults),
    }
    bin_edges = {} if model.borders is None else {"borders": model.borders}
    tree = {"weights": model.params} | bin_edges | run_arrays
    write_orbax_directory(directory, tree, metadata | run_metadata)
    read_model(directory)


def read_model(directory: Path) -> tuple[Model, dict[str, Params], dict[str, Any]]:
    """Return the model, the directory's other arrays, and its metadata."""
    if not (directory / METADATA_FILE).is_file():
        raise InputError(f"{directory} cannot be read as a jaxft model: it has no {METADATA_FILE}.")
    with report_corruption(directory):
        arrays, metadata = read_orbax_directory(directory)
        check_keys(metadata, ["format_version"])
        # A run's context has NaN for missing values.
        check_finite(flatten_tree(arrays | {"context": {}}))
        config = metadata["config"]
        if metadata["format_version"] == 1:
            config = migrate_backbone_config(config)
        backbone = BACKBONES[metadata["backbone"]](**config)
        # A missing size would silently take its default.
        check_keys(config, asdict(backbone))
        defaults = TuningDefaults(**metadata["defaults"])
        bin_edges = None if backbone.max_classes else arrays.pop("borders")
        model = Model(backbone, arrays.pop("weights"), defaults, bin_edges)
        check_tensors(model.params, get_param_shapes(backbone))
    return model, arrays, metadata


def has_metadata_key(directory: Path, key: str) -> bool:
    """Check that `directory` is a saved model with `key` in its metadata. No array is read."""
    if not (directory / METADATA_FILE).is_file():
        return False
    try:
        return {"format_version", key} <= read_orbax_metadata(directory).keys()
    except ValueError:
        return False
