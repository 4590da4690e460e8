"""The files of a run directory, and replacing its model safely."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxft.checkpoints.orbax_io import METADATA_FILE
from jaxft.errors import InputError, format_option
from jaxft.storage import delete_temporary_directories, stage_output

MODEL = "model"
METRICS = "metrics.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
# In the checkpoint directory.
FINGERPRINT_FILE = "conditions.json"
# The previous model directory, while a new one replaces it.
REPLACED = ".replaced-model"
# In the model directory of a GTL run.
GTL_METADATA_FILE = "jaxft.json"


def check_creatable(directory: Path) -> None:
    """Raise an error unless `directory` can be created and written. This creates nothing."""
    ancestor = next(path for path in (directory, *directory.resolve().parents) if path.exists())
    if not ancestor.is_dir():
        raise InputError(f"{ancestor} is a file, so {directory} cannot be the run directory.")
    TemporaryDirectory(dir=ancestor).cleanup()


def make_run_exists_error(directory: Path) -> InputError:
    """Create the error for writing to a `directory` that has a run."""
    return InputError(
        f"{directory} holds a run already. Choose another directory, or pass "
        f"{format_option('overwrite', True)}."
    )


def check_outside_runs(output_path: Path) -> None:
    """Reject an `output_path` that would change the files of any run or converted model."""
    resolved_path = output_path.resolve()
    for path in (resolved_path, *resolved_path.parents):
        is_run_entry = path.name in (MODEL, CHECKPOINTS, METRICS, REPORT) and (
            _is_model_directory(get_model_directory(path.parent))
            or (path.parent / CHECKPOINTS / FINGERPRINT_FILE).is_file()
        )
        if is_run_entry or _is_model_directory(path):
            raise InputError(
                f"--out {output_path} would change {path}, which belongs to a saved run or model. "
                "Choose another path."
            )


def _is_model_directory(path: Path) -> bool:
    has_gtl_metadata = path.name in (MODEL, REPLACED) and (path / GTL_METADATA_FILE).is_file()
    return has_gtl_metadata or (path / METADATA_FILE).is_file()


@contextmanager
def replace_model_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary path for a new model, which on success replaces the run's model."""
    delete_temporary_directories(directory)
    with stage_output(directory / MODEL) as temporary_directory:
        yield temporary_directory
        _swap_model_directory(temporary_directory, directory)


def _swap_model_directory(new_directory: Path, directory: Path) -> None:
    """A rename cannot replace a non-empty directory, so the old one is renamed first."""
    if (directory / MODEL).exists():
        shutil.rmtree(directory / REPLACED, ignore_errors=True)
        (directory / MODEL).rename(directory / REPLACED)
    new_directory.rename(directory / MODEL)
    shutil.rmtree(directory / REPLACED, ignore_errors=True)


def get_model_directory(directory: Path) -> Path:
    """Return the model directory of a run: the previous one if a replacement was interrupted."""
    is_interrupted = (directory / REPLACED).exists() and not (directory / MODEL).exists()
    return directory / (REPLACED if is_interrupted else MODEL)
