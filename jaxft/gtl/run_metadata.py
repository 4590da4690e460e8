"""`jaxft.json`: a GTL run's metrics, verdict and task, and the checksums of the model's files."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxft.checkpoints.integrity import (
    add_checksum,
    check_format_version,
    compute_file_checksum,
    verify_checksum,
)
from jaxft.checkpoints.run_layout import GTL_METADATA_FILE
from jaxft.gtl.task import PredictionTask
from jaxft.storage import RESTORE_ADVICE, check_keys, read_json, report_corruption


class RunMetadata(NamedTuple):
    metrics: dict[str, Any]
    # None for a run on several tables.
    task: PredictionTask | None
    # None for a run of release 0.1.0.
    verdict: dict[str, Any] | None
    # By file name. Empty in format version 1.
    file_checksums: dict[str, str]


def write_run_metadata(
    model_directory: Path,
    metrics: dict[str, Any],
    task: PredictionTask | None,
    verdict: dict[str, Any],
) -> None:
    """Write `jaxft.json` to a temporary `model_directory` whose other files are complete."""
    content: dict[str, object] = {"metrics": metrics, "verdict": verdict}
    if task is not None:
        content["task"] = task.to_json()
    content["file_checksums"] = {
        path.name: compute_file_checksum(path) for path in model_directory.iterdir()
    }
    text = json.dumps(add_checksum(content))
    (model_directory / GTL_METADATA_FILE).write_text(text, encoding="utf-8")


def read_run_metadata(model_directory: Path) -> RunMetadata:
    """Read and validate the `jaxft.json` in `model_directory`."""
    path = model_directory / GTL_METADATA_FILE
    stored = read_json(path, RESTORE_ADVICE)
    with report_corruption(path):
        check_format_version(stored["format_version"], path)
        content = verify_checksum(stored)
        # Version 1 has no checksum, so check every key that a reader uses.
        if metrics := content["metrics"]:
            check_keys(metrics, ["conditions", "ended_by", "history"])
            for record in metrics["history"]:
                check_keys(record, ["validation_loss"])
        elif metrics != {}:
            raise ValueError(f"it has metrics={metrics!r}")
        task = PredictionTask.from_json(content["task"]) if "task" in content else None
        return RunMetadata(metrics, task, content.get("verdict"), content.get("file_checksums", {}))


def verify_model_files(model_directory: Path) -> None:
    """Raise `CorruptDataError` unless each file matches its checksum in `jaxft.json`."""
    for name, checksum in read_run_metadata(model_directory).file_checksums.items():
        path = model_directory / name
        with report_corruption(path):
            if not path.is_file():
                raise ValueError("it is missing")
            if compute_file_checksum(path) != checksum:
                raise ValueError(f"its content does not match its checksum in {GTL_METADATA_FILE}")
