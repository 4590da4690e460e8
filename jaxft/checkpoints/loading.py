"""Loading a model by its name or path."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from jaxft.checkpoints import hub
from jaxft.checkpoints.converters import from_checkpoint
from jaxft.checkpoints.run_layout import get_model_directory
from jaxft.checkpoints.saved_model import get_delta_key, read_model, save_model
from jaxft.checkpoints.torch_io import read_safetensors, read_torch_file
from jaxft.config import FinetuneConfig, Task, TuningDefaults
from jaxft.errors import InputError, format_option
from jaxft.models.model import Model
from jaxft.storage import WriteError

ASSET_DIRECTORY = Path(__file__).parents[1] / "assets"
# Each is a file that serves both tasks, or has a subdirectory for each.
EMBEDDED = {"small": ASSET_DIRECTORY / "small.safetensors", "mini": ASSET_DIRECTORY / "mini"}
MODEL_NAMES = (*hub.HUB_MODELS, *EMBEDDED)
# Changes to the defaults that `mini` stores. Those are part of its hash, which runs store.
DEFAULT_OVERRIDES = {
    ("mini", "classification"): {"learning_rate": 6e-4, "steps": 40, "patience": 20},
    ("mini", "regression"): {"learning_rate": 6e-4, "steps": 30, "patience": 20},
}
# Longer contexts cost more time than they gain in accuracy.
DEFAULT_CONTEXT_ROWS = {"small": 2048, "mini": 2048}


def load_model(model: str | os.PathLike[str] = "tabpfn-v2", task: Task | None = None) -> Model:
    """Load a model. This changes no global setting; see `configure_runtime`.

    Args:
        model: A name, a PyTorch or safetensors checkpoint, a saved model, or a run. A run gives its
            first tuned member, or its base model if that was selected.
        task: Chooses between the classifier, the default, and the regressor where there are both.

    Returns:
        The model, with float32 NumPy arrays as its parameters.
    """
    if isinstance(model, str) and model in hub.HUB_MODELS:
        converted = _load_hub_model(model, task or "classification")
        return replace(converted, defaults=hub.HUB_MODELS[model].defaults)
    loaded = _read_path(model, task)
    if task not in (None, loaded.task):
        raise InputError(
            f"The model {str(model)!r} is for {loaded.task}, and the task is {task}. Choose "
            f"another model, or use {format_option('task', loaded.task)} or the estimator for "
            f"{loaded.task}."
        )
    return loaded


def get_tuning_defaults(config: FinetuneConfig, model: Model) -> TuningDefaults:
    """Return the default hyperparameters of `model`, which was loaded from `config.model`."""
    changes = DEFAULT_OVERRIDES.get((str(config.model), model.task), {})
    return model.defaults if config.is_version_1 else replace(model.defaults, **changes)


def get_context_rows(config: FinetuneConfig, model: Model) -> int:
    """Return the most rows in one context of `model`, which was loaded from `config.model`."""
    limit = model.backbone.max_rows
    return min(config.context_rows or DEFAULT_CONTEXT_ROWS.get(str(config.model), limit), limit)


def _read_path(model: str | os.PathLike[str], task: Task | None) -> Model:
    if isinstance(model, str) and model in EMBEDDED:
        path = EMBEDDED[model]
        model = path if path.is_file() else path / (task or "classification")
    if (path := Path(model)).is_dir():
        return _read_directory(path)
    if not path.is_file():
        names = ", ".join(map(repr, MODEL_NAMES))
        raise InputError(f"The model {str(model)!r} is neither a file nor one of {names}.")
    return _read_file(path, task)


def _read_directory(directory: Path) -> Model:
    if get_model_directory(directory).is_dir():
        directory = get_model_directory(directory)
    model, run_arrays, _ = read_model(directory)
    # A run's first member, if it is tuned, has the identity view.
    return model.add_delta(run_arrays.get(get_delta_key(0)))


def _read_file(path: Path, task: Task | None) -> Model:
    checkpoint = read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    try:
        return from_checkpoint(checkpoint, task)
    except InputError as error:
        raise InputError(f"{path} cannot be converted. {error}") from None


def _load_hub_model(name: str, task: Task) -> Model:
    file = hub.fetch_checkpoint(name, task)
    directory = hub.get_conversion_directory(name, task, file)
    if directory.exists():
        try:
            return _read_directory(directory)
        except InputError:
            # It is only a cache of `file`.
            shutil.rmtree(directory, ignore_errors=True)
    model = _read_file(file, task)
    try:
        save_model(model, directory)
    except InputError, WriteError:
        if not directory.exists():  # Otherwise another process converted it first.
            raise
    return model
