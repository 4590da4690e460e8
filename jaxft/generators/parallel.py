"""Fitting many small models in parallel, reproducibly and without warnings."""

import atexit
import gc
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial
from typing import cast

import numpy as np
from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController

from jaxft.progress import track_progress
from jaxft.signals import ignore_sigint

# Raised by scikit-learn for hyperparameters that do not suit the data. LinAlgError is a ValueError.
FIT_ERRORS = (ValueError, ArithmeticError)


def map_in_parallel[Result](
    functions: Sequence[Callable[[np.random.Generator], Result]],
    rng: np.random.Generator,
    jobs: int,
) -> list[Result]:
    """Call `functions` in `jobs` processes (joblib's `n_jobs`), and return the results in order.

    Each gets its own child of `rng`, so that no result depends on `jobs`.
    """
    if not functions:
        return []
    pairs = zip(functions, rng.spawn(len(functions)), strict=True)
    calls = [delayed(_call_with_limits)(partial(function, child)) for function, child in pairs]
    # Durations differ by a factor of 100, so batching would leave workers idle.
    parallel = Parallel(n_jobs=jobs, batch_size=1, return_as="generator", initializer=_init_worker)  # pyright: ignore[reportArgumentType]
    # After a deadline, joblib warns of the cancelled calls.
    with (
        warnings.catch_warnings(action="ignore"),
        closing(cast(Generator[Result], parallel(calls))) as results,
    ):
        pairs = zip(track_progress(calls, "fitting models"), results, strict=True)
        return [result for _, result in pairs]


def _init_worker() -> None:
    ignore_sigint()
    # The parent's exit would otherwise wait for this process to collect every imported object.
    atexit.register(gc.freeze)


def _call_with_limits[Result](function: Callable[[], Result]) -> Result:
    with limit_threads_and_warnings():
        return function()


@contextmanager
def limit_threads_and_warnings() -> Iterator[None]:
    """Use one thread, for reproducible sums, and ignore warnings, such as those on convergence."""
    with warnings.catch_warnings(action="ignore"), _get_threadpool_controller().limit(limits=1):
        yield


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
