"""Convert a model to a file that its own PyTorch package loads."""

import io
from dataclasses import dataclass
from pathlib import Path

import tyro

from jaxft import InputError, load_model
from jaxft.checkpoints.converters import to_checkpoint
from jaxft.checkpoints.torch_io import write_safetensors
from jaxft.cli import run_command
from jaxft.models.model import Model
from jaxft.storage import write_atomically


@dataclass(frozen=True)
class Options:
    """Convert a model to a file that its own PyTorch package loads."""

    model: tyro.conf.Positional[str]
    """A model's name, a converted directory or a run. For a run with its notices, use export.py."""
    out: tyro.conf.Positional[Path]
    """The file to create: safetensors for that suffix, else PyTorch's format, which needs torch.
    tabpfn reads both, tabicl only the second, and tabdpt only the first."""


def convert(options: Options) -> None:
    """Write the checkpoint and print its path."""
    if options.out.exists():
        raise InputError(f"{options.out} exists already.")
    write_checkpoint(load_model(options.model), options.out)
    print(f"Wrote {options.out}.")


def write_checkpoint(model: Model, path: Path) -> None:
    """Write `model` atomically, in the format that the suffix of `path` selects."""
    checkpoint = to_checkpoint(model)
    if path.suffix == ".safetensors":
        with write_atomically(path) as temporary_path:
            write_safetensors(checkpoint, temporary_path)
        return
    try:
        import torch
    except ImportError:
        raise InputError("Install the torch extra, or end the name with .safetensors.") from None
    tensors = {key: torch.from_numpy(array) for key, array in checkpoint["state_dict"].items()}
    # On a full disk, torch.save raises a RuntimeError that does not name the cause.
    buffer = io.BytesIO()
    torch.save(checkpoint | {"state_dict": tensors}, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


if __name__ == "__main__":
    run_command(Options, convert)
