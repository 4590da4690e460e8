"""The flags and the file reading that the commands on a saved run share."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from jaxft.config import DecimalSeparator, FinetuneConfig, ReadOptions

# The library is imported inside the functions, so that --help starts quickly.
if TYPE_CHECKING:
    from jaxft.data.table import Table
    from jaxft.finetuning.saved_run import Run


@dataclass(kw_only=True)
class FileFormatOptions(ReadOptions):
    decimal: DecimalSeparator = None
    """The decimal separator of numbers like 1.234,5 or 1,234.5. Default: as in training."""
    date_format: tuple[str, ...] = ()
    """The formats of dates, such as %d/%m/%Y. Default: as in training."""
    missing: tuple[str, ...] = ()
    """Strings that denote a missing value, in addition to those of training."""


@dataclass(kw_only=True)
class LabeledFileOptions(FileFormatOptions):
    target: str | None = None
    """The column of --data with the true values. Default: as in training."""
    detect_leakage: bool = True
    """Reject --data if it has rows, groups or times that the run has seen."""


@dataclass
class RunOptions:
    run: tyro.conf.Positional[Path]
    """The run directory that finetune wrote."""


def open_run(path: Path) -> Run:
    """Configure the runtime, and load the run at `path`."""
    from jaxft.finetuning.saved_run import load_run
    from jaxft.runtime import configure_runtime

    configure_runtime()
    return load_run(path)


def read_test_rows(path: Path, run: Run, options: LabeledFileOptions) -> Table:
    """Read and encode labeled rows that `run` has not seen. Notes go to standard error."""
    from jaxft.data.io import read_table
    from jaxft.data.labeled_frame import convert_file_table
    from jaxft.finetuning.new_rows import encode_test_rows, make_test_config

    target = options.target or run.schema.target.name
    frame = read_table(path, options, column=target)
    run = replace(run, schema=run.schema.adapt_to_file(frame, options))
    config = FinetuneConfig(**run.metrics["settings"])
    config.detect_leakage &= options.detect_leakage
    test_config = make_test_config(config, frame.columns)
    rows = convert_file_table(frame, path, target, test_config, options, run.schema.conventions)
    for note in rows.notes:
        log(note)
    table, unusual = encode_test_rows(run, config, rows, log)
    log(unusual.format_message())
    return table


def log(message: str) -> None:
    """Print `message` to standard error, unless it is empty."""
    if message:
        print(message, file=sys.stderr)
