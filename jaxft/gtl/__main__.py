"""`python -m jaxft.gtl draft|train|predict`

The commands import the library inside their functions, so that --help does not wait for it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from jaxft.cli import run_command
from jaxft.config import MAX_TRAINING_FILE_ROWS, ReadOptions
from jaxft.errors import InputError
from jaxft.gtl.config import DraftConfig, GTLConfig, ParseConfig

if TYPE_CHECKING:
    from jaxft.gtl.inputs import GTLInputs
    from jaxft.gtl.saved_run import GTLRun


@dataclass(kw_only=True)
class DraftOptions(ReadOptions, DraftConfig):
    """Draft a table's metadata from its columns, for you to edit."""

    data: Path
    """The table, as CSV, TSV, Parquet, xlsx or ARFF."""
    target: str
    """The column to predict."""
    out: Path = Path("meta.json")
    """The JSON file to create."""


@dataclass(kw_only=True)
class RunOptions:
    data: Path
    """One table, or a directory of tables. Then --meta is a directory of NAME.json files."""
    target: str | None = None
    """The column to predict. Default for a directory: each table's last column."""
    shots: int | None = None
    """Use only this many rows of a single table, balanced by class."""
    test: Path | None = None
    """A labeled table that training and selection never see, for an unbiased score."""
    holdout: float | None = None
    """The fraction of a single table's rows to hold out for that score."""
    validation_tables: tuple[str, ...] | None = None
    """Tables of a directory that are not trained on, to validate on. Default: a fifth of them."""
    out: Path = Path("run")
    """The run directory."""
    resume: bool = False
    """Continue the run in --out, if it was killed, interrupted or reached its time limit."""
    overwrite: bool = False
    """Replace the run in --out."""


@dataclass(kw_only=True)
class TrainOptions(ReadOptions, GTLConfig, RunOptions):
    """Fit a classifier to one table, or train a model on a directory of tables."""


@dataclass(kw_only=True)
class PredictOptions(ReadOptions, ParseConfig):
    """Predict each row of a table."""

    run: tyro.conf.Positional[str]
    """A directory that train wrote. With --meta, any model's name or directory."""
    data: Path
    """The table to predict."""
    out: Path = Path("predictions.csv")
    """The file to write."""
    keep: tuple[str, ...] = ()
    """Columns to copy into the output, such as an id."""
    meta: Path | None = None
    """The table metadata, to predict without any labeled rows."""


def run_draft(options: DraftOptions) -> None:
    """Write the metadata that is inferred from `options.data` to `options.out`."""
    from jaxft.data.labeled_frame import read_labeled_frame
    from jaxft.gtl.serialization import resolve_metadata
    from jaxft.storage import write_text_atomically

    if options.out.exists():
        raise InputError(f"{options.out} exists already. Choose another --out.")
    data_config = options.to_data_config()
    rows = read_labeled_frame(
        options.data, options.target, data_config, options, MAX_TRAINING_FILE_ROWS
    )
    metadata, messages = resolve_metadata(rows, data_config, None)
    text = json.dumps(metadata.to_json(), indent=2, ensure_ascii=False)
    write_text_atomically(options.out, text + "\n")
    print(*messages, f"Wrote {options.out}. Edit its subjects, values and prompts.", sep="\n")


def run_train(options: TrainOptions) -> None:
    """Fit one table or a corpus, and save the run to `options.out`."""
    from jaxft.gtl.inputs import prepare_inputs
    from jaxft.gtl.saved_run import RUN_FORMAT, save_run
    from jaxft.gtl.verdict import format_run_summary
    from jaxft.runtime import configure_runtime
    from jaxft.training.loop import StopReason
    from jaxft.training.run_directory import RunDirectory

    config = options.validate()
    if options.resume and not options.steps:
        raise InputError("--resume continues training, so it needs the run's --steps.")
    # Read the data first, so that an error in it leaves the run directory unchanged.
    fit = _make_corpus_fit(options) if options.data.is_dir() else _make_table_fit(options)
    configure_runtime()
    directory = RunDirectory(
        path=options.out, run_format=RUN_FORMAT, resume=options.resume, overwrite=options.overwrite
    )
    with directory.open():
        run = fit(prepare_inputs(config, directory=directory))
        save_run(run, options.out, overwrite=True)
        print(format_run_summary(run.metrics, run.verdict))
        print(f"Saved to {options.out}.")
        directory.finish(run.stop_reason)
    if run.stop_reason == StopReason.INTERRUPTED:
        raise KeyboardInterrupt


def _make_corpus_fit(options: TrainOptions) -> Callable[[GTLInputs], GTLRun]:
    from jaxft.gtl.corpus import fit_corpus, read_corpus

    if not options.steps or options.shots is not None:
        raise InputError("Training on a directory of tables needs --steps, and takes no --shots.")
    if options.test or options.holdout is not None or options.objective == "head":
        raise InputError("--test, --holdout and --objective head apply only to a single table.")
    metadata_directory = Path(options.meta or options.data)
    if not metadata_directory.is_dir():
        raise InputError(
            f"With a directory of tables, --meta must be a directory, not {metadata_directory}."
        )
    tables = read_corpus(options.data, options.target, options.to_data_config(), options)
    return partial(
        fit_corpus,
        tables=tables,
        metadata_directory=metadata_directory,
        validation_names=options.validation_tables,
    )


def _make_table_fit(options: TrainOptions) -> Callable[[GTLInputs], GTLRun]:
    from jaxft.data.labeled_frame import read_labeled_frame
    from jaxft.gtl.pipeline import fit_table

    if options.target is None:
        raise InputError("A table needs --target, the column to predict.")
    if options.validation_tables is not None:
        raise InputError("--validation-tables applies only to a directory of tables.")
    if options.test and options.holdout is not None:
        raise InputError("Give --test or --holdout, not both.")
    config = options.to_data_config()
    rows = read_labeled_frame(options.data, options.target, config, options, MAX_TRAINING_FILE_ROWS)
    test = None
    if options.test:
        read_options = replace(options, skip_lines=())
        test = read_labeled_frame(
            options.test, options.target, config, read_options, training=rows.conventions
        )
    return partial(fit_table, rows=rows, shots=options.shots, test=test, holdout=options.holdout)


def run_predict(options: PredictOptions) -> None:
    """Write the predictions for `options.data` to `options.out`."""
    from jaxft.checkpoints.run_layout import check_outside_runs
    from jaxft.data.io import read_table
    from jaxft.data.output import check_writable, make_class_columns, write_predictions
    from jaxft.data.parsing import ParseOptions
    from jaxft.gtl.inputs import prepare_inputs
    from jaxft.gtl.pipeline import fit_zero_shot
    from jaxft.gtl.saved_run import load_run
    from jaxft.gtl.scoring import predict_probabilities
    from jaxft.runtime import configure_runtime

    check_writable(options.out, options.data)
    check_outside_runs(options.out)
    configure_runtime()
    if options.meta:
        run = fit_zero_shot(prepare_inputs(GTLConfig(options.run, options.meta)))
    else:
        run = load_run(Path(options.run))
    parse_options = run.get_task().parse_options.merge_options(ParseOptions.from_config(options))
    features = run.get_task().metadata.features
    frame = read_table(options.data, options, column=features[0].name)
    names = [feature.name for feature in features if feature.type != "cat"]
    task = replace(run.get_task(), parse_options=parse_options.adapt_to_file(frame, names))
    write_predictions(
        frame,
        lambda: make_class_columns(
            predict_probabilities(run.model, task, frame), task.sorted_classes
        ),
        options.keep,
        options.out,
    )


Command = (
    Annotated[DraftOptions, tyro.conf.subcommand("draft")]
    | Annotated[TrainOptions, tyro.conf.subcommand("train")]
    | Annotated[PredictOptions, tyro.conf.subcommand("predict")]
)


def _run_subcommand(options: Command) -> None:
    match options:
        case DraftOptions():
            run_draft(options)
        case TrainOptions():
            run_train(options)
        case PredictOptions():
            run_predict(options)


def main(arguments: list[str] | None = None, program_name: str | None = None) -> None:
    """Run the subcommand in `arguments`, by default those of the process."""
    run_command(Command, _run_subcommand, arguments, program_name)  # pyright: ignore[reportArgumentType]


if __name__ == "__main__":
    main()
