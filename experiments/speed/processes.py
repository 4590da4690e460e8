"""Each measurement runs in a subprocess, for its own peak memory and exclusive use of a GPU.

This package therefore imports JAX and PyTorch only inside the functions that a subprocess runs.
"""

import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from joblib.externals.loky import ProcessPoolExecutor
from sklearn.datasets import make_classification


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a new process, and return its result."""
    with ProcessPoolExecutor(max_workers=1) as pool:
        return pool.submit(function, *arguments).result()


def measure_seconds[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Call `function`, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def get_peak_gigabytes() -> float:
    """Return the peak resident memory of this process."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def make_random_rows(
    row_count: int, feature_count: int, seed: int = 0
) -> tuple[Float[np.ndarray, "rows features"], Int[np.ndarray, " rows"]]:
    """Return normal features, and noisy binary labels that depend on the first three."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, feature_count))
    return x, (x[:, 0] * x[:, 1] + x[:, 2] + rng.normal(size=row_count) > 0).astype(int)


def make_random_frame(row_count: int, feature_count: int, class_count: int) -> pd.DataFrame:
    """Return a classification problem whose last column, y, is the target."""
    x, y, *_ = make_classification(
        row_count,
        feature_count,
        n_informative=min(8, feature_count - 2),
        n_classes=class_count,
        random_state=0,
    )
    return pd.DataFrame(x).add_prefix("x").assign(y=y)
