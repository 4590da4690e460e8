"""Time each command from start to end, on tables that are large in different ways."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.speed.processes import make_random_frame, measure_seconds

# Rows, features and classes.
TABLE_SHAPES = (200, 6, 2), (5000, 15, 2), (400, 150, 2), (1000, 10, 50)
TUNING_FLAGS = "--model mini --data table.csv --target y --steps 10"
DEMO_COMMAND = "-m jaxft.finetune --generator mixed"
SYNTHESIS_SCRIPT = (
    "import jaxft, pandas; x = pandas.read_csv('table.csv'); y = x.pop('y'); "
    "jaxft.fit_generator('{}', x, y).sample(10_000)"
)
COMMANDS = {
    "finetune": f"-m jaxft.finetune {TUNING_FLAGS}",
    "predict": "-m jaxft.predict run --data table.csv",
    "compare": f"-m jaxft.compare {TUNING_FLAGS} --generators augment --splits 1",
    **{name: f'-c "{SYNTHESIS_SCRIPT.format(name)}"' for name in ("mixed", "scm")},
}


def benchmark_commands() -> None:
    """Print the seconds of each command on each table."""
    print("\nSeconds for each command with mini, from an empty compilation cache", flush=True)
    for row_count, feature_count, class_count in TABLE_SHAPES:
        with TemporaryDirectory() as directory:
            frame = make_random_frame(row_count, feature_count, class_count)
            frame.to_csv(Path(directory, "table.csv"), index=False)
            print(f"  {row_count} x {feature_count}, {class_count} classes:", end="")
            for name, command in COMMANDS.items():
                print(f"  {name} {_time_command(command, Path(directory)):.0f}", end="", flush=True)
            print()


def benchmark_demo() -> None:
    """Print the seconds of the README's demo."""
    with TemporaryDirectory() as directory:
        cold, warm = (_time_command(DEMO_COMMAND, Path(directory)) for _ in range(2))
    print(f"\nThe demo: {cold:.1f} s from an empty compilation cache, then {warm:.1f} s")


def _time_command(command: str, directory: Path) -> float:
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache")}
    arguments = [sys.executable, *shlex.split(command)]
    seconds, process = measure_seconds(
        lambda: subprocess.run(
            arguments, cwd=directory, env=environment, capture_output=True, text=True
        )
    )
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{process.stderr}")
    return seconds
