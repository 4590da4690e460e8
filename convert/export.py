"""Export a run's first tuned member, or its base network, for `tabpfn`."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from jaxft import load
from jaxft.cli import run_command


@dataclass(frozen=True)
class Options:
    """Export one network of a run for tabpfn, with its settings, score and notices."""

    run: tyro.conf.Positional[Path]
    """The run directory that jaxft.finetune wrote."""
    out: tyro.conf.Positional[Path]
    """The directory to create."""


def export_run(options: Options) -> None:
    """Write the export directory and print its path."""
    load(options.run).export(options.out)
    print(f"Wrote {options.out}. Its README.md says how to use it, and under which licence.")


if __name__ == "__main__":
    run_command(Options, export_run)
