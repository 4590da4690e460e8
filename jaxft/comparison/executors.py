"""Executing trials in this process, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxft.comparison.trials import TrialResult
from jaxft.errors import InputError

CONNECT_TIMEOUT_SECONDS = 10

# Keyed by method and fold index.
Tasks = dict[tuple[str, int], Callable[[], TrialResult]]
# Yields the results in the order of completion.
Executor = Callable[[Tasks], Iterator[TrialResult]]


@contextmanager
def open_executor(scheduler: str | None) -> Iterator[Executor]:
    """Yield an executor for the Dask scheduler at the address `scheduler`, or a local one."""
    if scheduler is None:
        yield lambda tasks: (task() for task in tasks.values())
        return
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError(
            '--scheduler needs the dask extra: pip install "dask[distributed]"'
        ) from None
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {scheduler}: {error}") from error

    def execute_on_cluster(tasks: Tasks) -> Iterator[TrialResult]:
        keys = {client.submit(task, pure=False): key for key, task in tasks.items()}
        for future in as_completed(keys, loop=client.loop):
            method, fold_index = keys[future]
            try:
                yield future.result()  # pyright: ignore[reportAttributeAccessIssue]
            except Exception as error:  # A trial catches its own errors, so its worker crashed.
                yield TrialResult.from_error(method, fold_index, error)

    with client:
        yield execute_on_cluster
