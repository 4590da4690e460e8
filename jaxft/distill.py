"""`jaxft distill`: train a small student on a saved run, and save it as ONNX."""

from dataclasses import dataclass
from pathlib import Path

from jaxft.cli import run_command
from jaxft.distillation.config import DistillConfig
from jaxft.run_input import LabeledFileOptions, RunOptions, open_run, read_test_rows


@dataclass
class DistillOptions(RunOptions):
    out: Path = Path("student")
    """The directory to create, for model.onnx, columns.json and serve.py."""
    data: Path | None = None
    """Labeled rows that the run has not seen, on which to compare the student with it."""


@dataclass
class Options(LabeledFileOptions, DistillConfig, DistillOptions):
    """Train a small network to imitate a run, for a service that has only ONNX Runtime."""


def distill(options: Options) -> None:
    """Run the command."""
    # Imported here, so that --help starts quickly.
    from jaxft.distillation.pipeline import run_distillation
    from jaxft.distillation.student import check_new_directory
    from jaxft.training.progress import ProgressDisplay

    config = options.validate()
    check_new_directory(options.out)
    run = open_run(options.run)
    test = read_test_rows(options.data, run, options) if options.data else None
    with ProgressDisplay(verbose=True).show_phase("Distilling"):
        student = run_distillation(run, config, test)
    print(student.summary())
    student.save(options.out)
    print(f"\nSaved to {options.out}. To serve it: python {options.out / 'serve.py'}")


if __name__ == "__main__":
    run_command(Options, distill)
