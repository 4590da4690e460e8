"""`python -m jaxft.compare`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from jaxft.cli import run_command
from jaxft.config import MAX_FILE_ROWS, MAX_TRAINING_FILE_ROWS, FinetuneConfig, ReadOptions, Task
from jaxft.errors import InputError


@dataclass(kw_only=True)
class ComparisonOptions:
    data: Path
    """The table, as CSV, TSV, Parquet, xlsx or ARFF."""
    target: str
    """The column to predict."""
    task: Task = "classification"
    """The type of the target."""
    out: Path = Path("contest")
    """The output directory. Running again with the same directory resumes."""
    generators: tuple[str, ...] = ("raw", "augment", "mixed", "scm", "teacher")
    """Names, blends such as raw:1+scm:3, or module.Class."""
    splits: int = 5
    """How many of the five folds to run."""
    max_rows: int | None = None
    """Use a stratified sample of about this many rows; the paper uses 1000."""
    scheduler: str | None = None
    """The address of a Dask scheduler to run the trials on."""


@dataclass
class Options(ReadOptions, FinetuneConfig, ComparisonOptions):
    """Compare generators, the untuned model and two classical baselines on the same folds."""

    generator: tyro.conf.Suppress[Any] = None


def compare(options: Options) -> None:
    """Run the comparison, write its files to `options.out`, and print its results."""
    # Imported here, so that --help and input errors do not wait for the libraries.
    from jaxft.data.labeled_frame import read_labeled_frame

    config = options.validate()
    if options.max_rows is not None and options.max_rows < 1:
        raise InputError(f"--max-rows must be positive, not {options.max_rows}.")
    max_file_rows = MAX_TRAINING_FILE_ROWS if options.max_rows is None else MAX_FILE_ROWS
    rows = read_labeled_frame(options.data, options.target, config, options, max_file_rows)
    if options.max_rows is not None and options.max_rows < len(rows.y):
        rows = rows.sample(options.max_rows, config, options.task)

    from jaxft.comparison.results import print_results
    from jaxft.comparison.runner import run_comparison
    from jaxft.comparison.trials import OUTPUT_FILES

    results = run_comparison(
        rows,
        options.generators,
        config,
        options.task,
        options.out,
        splits=options.splits,
        scheduler=options.scheduler,
    )
    print_results(results)
    print(f"Wrote {', '.join(OUTPUT_FILES)} to {options.out}.")


if __name__ == "__main__":
    run_command(Options, compare)
