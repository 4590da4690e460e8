"""Fine-tune tabular foundation models on synthetic episodes, in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxft.host import preserve_host_state

if TYPE_CHECKING:
    from jaxft.checkpoints.loading import load_model
    from jaxft.checkpoints.saved_model import save_model
    from jaxft.data.episodes import Episode
    from jaxft.data.table import Table
    from jaxft.distillation.student import Student
    from jaxft.errors import InputError, UnusualInputWarning
    from jaxft.estimators import FinetunedClassifier, FinetunedRegressor, load
    from jaxft.models.base import ComputeConfig, make_context
    from jaxft.models.model import Model
    from jaxft.runtime import configure_runtime
    from jaxft.synthesis import fit_generator, make_episode_dataset
    from jaxft.training.checkpointing import Checkpointer
    from jaxft.training.loop import StopReason, TrainingConfig, Validation, run_training
    from jaxft.training.losses import compute_episode_loss, get_episode_context
    from jaxft.training.optimizers import get_eval_params, make_schedule_free_adamw, optimize_delta
    from jaxft.training.step import FusedTrainStep, TrainState, init_train_state, make_train_step

__all__ = [
    "Checkpointer",
    "ComputeConfig",
    "Episode",
    "FinetunedClassifier",
    "FinetunedRegressor",
    "FusedTrainStep",
    "InputError",
    "Model",
    "StopReason",
    "Student",
    "Table",
    "TrainState",
    "TrainingConfig",
    "UnusualInputWarning",
    "Validation",
    "compute_episode_loss",
    "configure_runtime",
    "fit_generator",
    "get_episode_context",
    "get_eval_params",
    "init_train_state",
    "load",
    "load_model",
    "make_context",
    "make_episode_dataset",
    "make_schedule_free_adamw",
    "make_train_step",
    "optimize_delta",
    "run_training",
    "save_model",
]

_EXPORTS_BY_MODULE = {
    "checkpoints.loading": ("load_model",),
    "checkpoints.saved_model": ("save_model",),
    "data.episodes": ("Episode",),
    "data.table": ("Table",),
    "distillation.student": ("Student",),
    "errors": ("InputError", "UnusualInputWarning"),
    "estimators": ("FinetunedClassifier", "FinetunedRegressor", "load"),
    "models.base": ("ComputeConfig", "make_context"),
    "models.model": ("Model",),
    "runtime": ("configure_runtime",),
    "synthesis": ("fit_generator", "make_episode_dataset"),
    "training.checkpointing": ("Checkpointer",),
    "training.loop": ("StopReason", "TrainingConfig", "Validation", "run_training"),
    "training.losses": ("compute_episode_loss", "get_episode_context"),
    "training.optimizers": ("get_eval_params", "make_schedule_free_adamw", "optimize_delta"),
    "training.step": ("FusedTrainStep", "TrainState", "init_train_state", "make_train_step"),
}

# Flax imports Rich, which draws from `random` when it is first imported.
with preserve_host_state():
    import_module("rich.style")


def __getattr__(name: str) -> object:
    # Imported lazily, so that `--help` and the generators' worker processes do not import JAX.
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"jaxft.{module}"), name)
    raise AttributeError(f"module 'jaxft' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
