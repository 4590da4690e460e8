"""`python -m experiments.speed`"""

from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

from experiments.speed.commands import benchmark_commands, benchmark_demo
from experiments.speed.end_to_end import benchmark_overhead, benchmark_startup
from experiments.speed.prediction import (
    benchmark_bulk_prediction,
    benchmark_repeated_prediction,
    benchmark_single_row,
)
from experiments.speed.processes import run_in_subprocess
from experiments.speed.steps import benchmark_steps
from experiments.speed.tables import benchmark_tables
from experiments.speed.whole_fit import benchmark_whole_fits
from jaxft.cli import run_command

Architecture = Literal["tabpfn-v2", "tabicl-v1", "tabicl-v2", "tabdpt-1.1", "tabdpt-1.3"]
BenchmarkName = Literal[
    "fits",
    "untuned",
    "demo",
    "steps",
    "prediction",
    "one-row",
    "many-rows",
    "tables",
    "overhead",
    "start",
    "commands",
]


@dataclass(frozen=True)
class Options:
    """Time jaxft beside its peers, on mini or on random weights at the official size."""

    model: Architecture = "tabpfn-v2"
    """For any other than the default, only the steps are timed."""
    parts: tuple[BenchmarkName, ...] = get_args(BenchmarkName)
    """The benchmarks to run."""
    data: Path | None = None
    """A directory whose subdirectories have the tables as NAME.csv. fits and untuned need it."""
    tables: Literal["chosen", "unseen"] = "chosen"
    """Their set of tables."""
    shapes: tuple[str, ...] = ("150x4", "250x13", "460x8", "600x20", "600x60", "3000x12")
    """Rows x features of an episode, from small to large. A fifth of the rows are queries."""
    episodes: int = 2
    """Episodes in a step."""
    repeats: int = 2
    """Timings of each step, of which the fastest is reported."""
    bfloat16: bool | None = None
    """Whether to time jaxft and PyTorch in bfloat16 too. Default: if the hardware has it."""
    peers: bool = True
    """Whether to time PyTorch's steps."""
    torch_compile: bool = True
    """Whether those include compiled ones, which take minutes to compile."""


def run_benchmarks(options: Options) -> None:
    with TemporaryDirectory() as directory:
        checkpoint = run_in_subprocess(_write_checkpoint, Path(directory), options.model)
        device, has_bfloat16 = run_in_subprocess(_describe_hardware)
        print(device, *(f"{name} {version(name)}" for name in ("jax", "torch", "tabpfn")), sep="; ")
        whole_fits = partial(benchmark_whole_fits, options.data, options.tables, "mini")
        benchmarks = {
            "fits": partial(whole_fits, is_tuned=True),
            "untuned": partial(whole_fits, is_tuned=False),
            "demo": benchmark_demo,
            "steps": partial(
                benchmark_steps,
                checkpoint,
                options.shapes,
                options.episodes,
                options.repeats,
                include_bfloat16=has_bfloat16 if options.bfloat16 is None else options.bfloat16,
                include_torch=options.peers,
                include_compiled=options.torch_compile,
            ),
            "prediction": partial(benchmark_repeated_prediction, checkpoint),
            "one-row": benchmark_single_row,
            "many-rows": benchmark_bulk_prediction,
            "tables": benchmark_tables,
            "overhead": benchmark_overhead,
            "start": partial(benchmark_startup, checkpoint),
            "commands": benchmark_commands,
        }
        names = options.parts if options.model == Options.model else ["steps"]
        for name in names:
            benchmarks[name]()


def _write_checkpoint(directory: Path, model: Architecture) -> Path:
    from convert.random_checkpoint import write_random_checkpoint
    from convert.random_references import write_random_reference

    if model == Options.model:
        return write_random_checkpoint(directory / "random.ckpt")
    return write_random_reference(directory, model)


def _describe_hardware() -> tuple[str, bool]:
    from jaxft import runtime
    from jaxft.models.tabpfn_v2 import TabPFNv2Config

    runtime.configure_runtime()
    return runtime.describe_device(), runtime.has_fast_bfloat16(TabPFNv2Config.embed_dim)


if __name__ == "__main__":
    run_command(Options, run_benchmarks)
