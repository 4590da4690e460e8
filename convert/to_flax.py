"""Convert a checkpoint to an Orbax directory."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import tyro

from jaxft import load_model
from jaxft.checkpoints.saved_model import save_model
from jaxft.cli import run_command
from jaxft.config import Task
from jaxft.errors import check_positive


@dataclass(frozen=True)
class Options:
    """Convert a checkpoint to an Orbax directory that --model accepts."""

    model: tyro.conf.Positional[str]
    """A hub name, or a PyTorch or safetensors file."""
    out: tyro.conf.Positional[Path]
    """The directory to create."""
    learning_rate: float | None = None
    """This and the next three become the directory's defaults, instead of the model's."""
    steps: int | None = None
    episodes_per_step: int | None = None
    patience: int | None = None
    task: Task | None = None
    """Which model of a name or file that has two; the default is the classifier."""


def convert(options: Options) -> None:
    """Write the Orbax directory and print the backbone's config."""
    check_positive(options, allow_zero=("patience",))
    model = load_model(options.model, options.task)
    values = {name: getattr(options, name) for name in asdict(model.defaults)}
    overrides = {name: value for name, value in values.items() if value is not None}
    save_model(replace(model, defaults=replace(model.defaults, **overrides)), options.out)
    print(f"Wrote {options.out}: {asdict(model.backbone)}")


if __name__ == "__main__":
    run_command(Options, convert)
