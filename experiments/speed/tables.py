"""Time reading a file and encoding its columns, at two sizes."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from experiments.speed.processes import make_random_rows, measure_seconds, run_in_subprocess

ROW_COUNTS = 1000, 10_000
NUMERIC_COLUMN_COUNT = 16
REPEAT_COUNT = 3
WRITERS = {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}


def benchmark_tables() -> None:
    """Print the time for each file format and size."""
    print(f"\nReading and encoding {ROW_COUNTS[0]:,} and {ROW_COUNTS[1]:,} rows of 20 columns")
    for suffix in WRITERS:
        small, large = (run_in_subprocess(_time_reading, suffix, count) for count in ROW_COUNTS)
        print(f"  {suffix:<8}{small:6.2f} s {large:6.2f} s  {large / small:.1f}x", flush=True)


def _time_reading(suffix: str, row_count: int) -> float:
    from jaxft.config import FinetuneConfig, ReadOptions
    from jaxft.data.labeled_frame import read_labeled_frame
    from jaxft.data.schema import Schema

    def read_and_encode(path: Path) -> None:
        rows = read_labeled_frame(path, "y", FinetuneConfig(), ReadOptions())
        Schema.infer(rows, FinetuneConfig(), "classification").encode(rows)

    x, y = make_random_rows(row_count, NUMERIC_COLUMN_COUNT)
    frame = pd.DataFrame(x).add_prefix("x")
    frame = frame.assign(
        id=[f"C{index}" for index in range(row_count)],
        day=pd.date_range("2000-01-01", periods=row_count),
        plan=np.resize(["basic", "plus", "none"], row_count),
        y=y,
    )
    with TemporaryDirectory() as directory:
        path = Path(directory, f"table.{suffix}")
        getattr(frame, WRITERS[suffix])(path, index=False)
        return min(measure_seconds(lambda: read_and_encode(path))[0] for _ in range(REPEAT_COUNT))
