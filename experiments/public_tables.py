"""The benchmarks' tables, which are not in the repository."""

from pathlib import Path

from jaxft.config import FinetuneConfig, ReadOptions
from jaxft.data.io import read_table
from jaxft.data.labeled_frame import LabeledFrame, read_labeled_frame
from jaxft.errors import InputError

REGRESSION_TABLES = {
    "abalone",
    "auto-mpg",
    "calhousing",
    "concrete",
    "diamonds",
    "wine-quality-white",
}


def find_public_file(directory: Path, name: str) -> Path:
    """Return the path of NAME.csv in any subdirectory of `directory`."""
    path = next(directory.glob(f"*/{name}.csv"), None)
    if path is None:
        raise InputError(f"No subdirectory of --data {directory} has {name}.csv.")
    return path


def read_public_table(directory: Path, name: str) -> LabeledFrame:
    """Read the table `name`, whose last column is the target."""
    path = find_public_file(directory, name)
    return read_labeled_frame(path, read_table(path).columns[-1], FinetuneConfig(), ReadOptions())
