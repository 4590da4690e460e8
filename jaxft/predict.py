"""`jaxft predict`: predict the rows of a table file with a saved run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxft.cli import run_command
from jaxft.config import QUANTILES
from jaxft.run_input import FileFormatOptions, RunOptions, log, open_run

WARNING_COLUMN = "input_warning"


@dataclass
class PredictOptions(RunOptions):
    data: Path
    """The rows to predict, as CSV, TSV, Parquet, xlsx or ARFF. Columns are matched by name."""
    out: Path = Path("predictions.csv")
    """The CSV, TSV or Parquet file for each row's prediction, and probabilities or quantiles."""
    keep: tuple[str, ...] = ()
    """Columns to copy into the output, such as an id."""
    quantiles: tuple[float, ...] = QUANTILES
    """The quantiles that a regression adds."""


@dataclass
class Options(FileFormatOptions, PredictOptions):
    """Predict each row of a table with a fine-tuned model."""


def predict(options: Options) -> None:
    """Run the command."""
    # Imported here, so that --help starts quickly.
    from jaxft import runtime
    from jaxft.checkpoints.run_layout import check_outside_runs
    from jaxft.data.io import read_table
    from jaxft.data.output import check_writable, make_class_columns, write_predictions
    from jaxft.data.unusual import encode_new_rows
    from jaxft.training.progress import ProgressDisplay

    check_writable(options.out, options.data)
    check_outside_runs(options.out)
    run = open_run(options.run)
    frame = read_table(options.data, options, column=run.schema.features[0].name)
    schema = run.schema.adapt_to_file(frame, options)
    x, unusual = encode_new_rows(frame, schema, run.usual_ranges)
    log(f"Device: {runtime.describe_device()}.")
    warning_columns = {}
    if message := unusual.format_message():
        log(f"{message} The column {WARNING_COLUMN} marks them.")
        warning_columns[WARNING_COLUMN] = unusual.format_rows()

    def predict_columns() -> dict[str, Any]:
        if run.decision and schema.target.classes is not None:
            probabilities = run.predictor.predict_points(x)
            predicted = run.decision.predict_classes(probabilities)
            return make_class_columns(probabilities, schema.target.classes, predicted)
        names = ["prediction", *(f"quantile_{level:g}" for level in options.quantiles)]
        columns = run.predictor.predict_mean_and_quantiles(x, options.quantiles).T
        return dict(zip(names, columns, strict=True))

    with ProgressDisplay(verbose=True).show_phase("Predicting"):
        write_predictions(
            frame, lambda: predict_columns() | warning_columns, options.keep, options.out
        )


if __name__ == "__main__":
    run_command(Options, predict)
