"""`jaxft evaluate`: score a saved run on a table file of new labeled rows."""

from dataclasses import dataclass
from pathlib import Path

from jaxft.cli import run_command
from jaxft.run_input import LabeledFileOptions, RunOptions, open_run, read_test_rows


@dataclass
class EvaluateOptions(RunOptions):
    data: Path
    """Labeled rows that the run has not seen, as CSV, TSV, Parquet, xlsx or ARFF."""
    importance: bool = False
    """Also measure how much the model relies on each column, by permuting its values."""
    record: bool = False
    """Store the results as the run's held-out scores, and rewrite its report."""


@dataclass
class Options(LabeledFileOptions, EvaluateOptions):
    """Score a fine-tuned model on new labeled rows."""


def evaluate(options: Options) -> None:
    """Run the command."""
    # Imported here, so that --help starts quickly.
    from jaxft.checkpoints.run_layout import REPORT
    from jaxft.finetuning.assessment import add_importance, evaluate_run
    from jaxft.finetuning.saved_run import save_run
    from jaxft.report.text import format_test_summary
    from jaxft.training.progress import ProgressDisplay

    run = open_run(options.run)
    table = read_test_rows(options.data, run, options)
    display = ProgressDisplay(verbose=True)
    with display.show_phase("Evaluating"):
        run.verdict["test"] = evaluate_run(run, table)
    if options.importance:
        with display.show_phase("Measuring importance"):
            add_importance(run, table, seed=0)
    print(format_test_summary(run.metrics, with_importance=options.importance))
    if options.record:
        save_run(run, options.run, overwrite=True)
        print(f"\nRecorded in {options.run}. The report is {options.run / REPORT}.")


if __name__ == "__main__":
    run_command(Options, evaluate)
