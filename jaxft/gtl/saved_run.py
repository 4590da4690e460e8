"""A GTL run's directory: `model/` is a Hugging Face model, plus `jaxft.json`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxft.checkpoints.run_layout import (
    CHECKPOINTS,
    GTL_METADATA_FILE,
    check_creatable,
    get_model_directory,
    make_run_exists_error,
    replace_model_directory,
)
from jaxft.errors import InputError, format_option
from jaxft.gtl.language_model import LanguageModel, load_language_model
from jaxft.gtl.run_metadata import read_run_metadata, write_run_metadata
from jaxft.gtl.task import PredictionTask
from jaxft.gtl.verdict import Reference, make_unvalidated_verdict
from jaxft.storage import report_corruption
from jaxft.training.loop import StopReason
from jaxft.training.run_directory import RunFormat


@dataclass(frozen=True, eq=False)
class GTLRun:
    """The result of a fit.

    Attributes:
        model: The language model, with the selected weights.
        metrics: The keys `conditions`, `ended_by` and `history`, or none without training.
        verdict: The selected model, the reason for it, and its scores.
        task: The table's prompt template, or None after training on several tables.
        reference: What held-out rows compare this run with. It is not saved.
    """

    model: LanguageModel
    metrics: dict[str, Any]
    verdict: dict[str, Any]
    task: PredictionTask | None = None
    reference: Reference | None = None

    @property
    def stop_reason(self) -> StopReason | None:
        return StopReason(self.metrics["ended_by"]) if self.metrics else None

    def get_task(self) -> PredictionTask:
        """Return `task`, or raise `InputError` if the run has none."""
        if self.task is None:
            raise InputError(
                "This run was trained on many tables. To predict one of them, pass its table "
                f"metadata as {format_option('meta')}."
            )
        return self.task


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains a saved GTL run."""
    return (get_model_directory(directory) / GTL_METADATA_FILE).is_file()


def resolve_model_directory(model: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return the model directory if `model` is a run directory, and otherwise `model`."""
    return get_model_directory(Path(model)) if is_run_directory(Path(model)) else model


def check_destination(directory: Path, *, overwrite: bool) -> None:
    """Raise `InputError` unless a run may be saved in `directory`."""
    check_creatable(directory)
    model_directory = get_model_directory(directory)
    if model_directory.exists() and not is_run_directory(directory):
        raise InputError(f"{model_directory} exists, and is not from jaxft.gtl.")
    if is_run_directory(directory) and not overwrite:
        raise make_run_exists_error(directory)


def save_run(run: GTLRun, directory: Path, *, overwrite: bool) -> None:
    """Write `run` to `directory` atomically, after verifying that its parameters read back."""
    check_destination(directory, overwrite=overwrite)
    with replace_model_directory(directory) as temporary_directory:
        run.model.write(temporary_directory)
        write_run_metadata(temporary_directory, run.metrics, run.task, run.verdict)
        with report_corruption(temporary_directory):
            for name, value in load_language_model(temporary_directory).params.items():
                if not np.array_equal(value, run.model.params[name]):
                    raise ValueError(f"the parameter {name!r} differs")


def load_run(directory: Path) -> GTLRun:
    """Read the run that `save_run` wrote to `directory`."""
    if not is_run_directory(directory):
        hint = " Finish it with --resume." if (directory / CHECKPOINTS).is_dir() else ""
        raise InputError(f"{directory} is not a run of jaxft.gtl.{hint}")
    model_directory = get_model_directory(directory)
    metadata = read_run_metadata(model_directory)
    verdict = metadata.verdict or make_unvalidated_verdict(metadata.metrics)
    return GTLRun(load_language_model(model_directory), metadata.metrics, verdict, metadata.task)


def _read_metrics(directory: Path) -> dict[str, Any] | None:
    if not is_run_directory(directory):
        return None
    return read_run_metadata(get_model_directory(directory)).metrics


RUN_FORMAT = RunFormat(check_destination, _read_metrics)
