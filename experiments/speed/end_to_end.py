"""Time a fit's generator beside the rest, and the command's start-up."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from experiments.speed.processes import (
    make_random_frame,
    make_random_rows,
    measure_seconds,
    run_in_subprocess,
)

# Rows, features and classes, up to the limits.
OVERHEAD_SHAPES = (400, 8, 2), (3000, 12, 3), (800, 10, 100), (200, 500, 2)
# The first run fills the compilation cache, and the second pads to the same shape.
STARTUP_SHAPES = (190, 4), (200, 4)
FINETUNE_COMMAND = sys.executable, "-m", "jaxft.finetune"


def benchmark_overhead() -> None:
    """Print a default fit's seconds by activity. The short steps of `mini` are the worst case."""
    print("\nA default fit of mini, in seconds, once compiled", flush=True)
    for shape in OVERHEAD_SHAPES:
        total, activities = run_in_subprocess(_time_default_fit, *shape)
        breakdown = ", ".join(f"{name} {seconds:.1f}" for name, seconds in activities.items())
        share = activities["generator"] / total
        print(f"  {shape}: {total:.1f} ({breakdown}). The generator takes {share:.0%}", flush=True)


def benchmark_startup(checkpoint: Path) -> None:
    """Print the seconds until --help ends, and until the first step does."""
    print("\nSeconds from starting the command", flush=True)
    seconds, _ = measure_seconds(
        lambda: subprocess.run([*FINETUNE_COMMAND, "--help"], capture_output=True, check=True)
    )
    print(f"  to the end of --help: {seconds:.2f}")
    for name, model in (("mini", "mini"), ("the official size", str(checkpoint))):
        with TemporaryDirectory() as directory:
            cold, warm = (_time_first_step(model, Path(directory), *s) for s in STARTUP_SHAPES)
        print(f"  to the end of step 1 with {name}: {cold:.1f}, then {warm:.1f}", flush=True)


def _time_default_fit(*shape: int) -> tuple[float, dict[str, float]]:
    from jaxft import FinetunedClassifier

    x = make_random_frame(*shape)
    y = x.pop("y")
    FinetunedClassifier(model="mini", steps=1, verbose=False).fit(x, y)
    classifier = FinetunedClassifier(model="mini", verbose=False)
    seconds, _ = measure_seconds(lambda: classifier.fit(x, y))
    return seconds, classifier.metrics_["seconds"]


def _time_first_step(model: str, directory: Path, row_count: int, feature_count: int) -> float:
    x, y = make_random_rows(row_count, feature_count)
    pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(directory / "table.csv", index=False)
    flags = "--data table.csv --target y --generator raw --steps 1 --overwrite --no-verbose"
    command = [*FINETUNE_COMMAND, *flags.split(), "--model", model, "--callback", "builtins.print"]
    environment = {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache"), "PYTHONUNBUFFERED": "1"}
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        lines = process.stdout or ()
        [seconds] = [time.perf_counter() - start_time for line in lines if "'step': 1," in line]
    return seconds
