"""Orbax directories: a tree of NumPy arrays and JSON metadata, with a checksum of both."""

import gc
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import jax
import numpy as np
from etils import epath

from jaxft.checkpoints.integrity import (
    NamedArrays,
    add_checksum,
    check_format_version,
    verify_checksum,
)
from jaxft.host import preserve_host_state, preserve_logging

with preserve_host_state():
    from orbax.checkpoint import v1 as orbax

STEP_PREFIX = "step"
METADATA_FILE = "_CHECKPOINT_METADATA"
MANIFEST_FILE = "manifest.ocdbt"
# When one array fails, the operations on the others fail in the background within this time.
FAILURE_DRAIN_SECONDS = 0.5

# Arrays, or dicts of them, by name.
ArrayTree = dict[str, Any]


class OrbaxError(ValueError):
    """Any failure of Orbax, which has no common error type."""


class _LiteralPath(type(epath.Path())):
    """`epath.Path.glob` treats the directory's own name as a pattern. `pathlib` does not."""

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / path.relative_to(self) for path in Path(self).glob(pattern))


def write_orbax_directory(directory: Path, tree: ArrayTree, metadata: dict[str, Any]) -> None:
    """Create `directory`. A failure raises OSError and leaves files, so use a temporary path."""
    _save_tree(partial(orbax.save, str(directory.resolve())), tree, metadata)
    _clear_commit_markers(directory)


def save_orbax_step(directory: Path, step: int, tree: ArrayTree, metadata: dict[str, Any]) -> None:
    """Create `directory/step_N` atomically, then delete earlier steps. A failure raises OSError."""

    def save_step(tree: ArrayTree, *, custom_metadata: dict[str, Any]) -> None:
        with orbax.training.Checkpointer(
            _LiteralPath(directory.resolve()),
            preservation_policy=orbax.training.preservation_policies.LatestN(1),
            step_name_format=orbax.path.step.standard_name_format(step_prefix=STEP_PREFIX),
            cleanup_tmp_directories=True,
        ) as checkpointer:
            checkpointer.save(step, tree, force=True, custom_metadata=custom_metadata)

    _save_tree(save_step, tree, metadata)
    _clear_commit_markers(directory / f"{STEP_PREFIX}_{step}")


def _save_tree(save: Callable[..., object], tree: ArrayTree, metadata: dict[str, Any]) -> None:
    # NumPy arrays carry no device, so the directory opens on any machine.
    tree = jax.tree.map(np.asarray, tree)
    try:
        _call_orbax(partial(save, tree, custom_metadata=add_checksum(metadata, flatten_tree(tree))))
    except OrbaxError as error:
        raise OSError(str(error)) from None


def _clear_commit_markers(directory: Path) -> None:
    """Orbax writes the absolute path, with the user's name, into a file that need only exist."""
    for marker in directory.rglob("commit_success.txt"):
        marker.write_text("")


def read_orbax_directory(directory: Path) -> tuple[ArrayTree, dict[str, Any]]:
    """Return the verified arrays and metadata. Call it within `report_corruption`."""
    metadata = read_orbax_metadata(directory)
    # The checkpoints of version 1 state their version in conditions.json alone.
    version = metadata.get("format_version", 1)
    check_format_version(version, directory)
    is_unmerged = version == 1 and not (directory / "state" / MANIFEST_FILE).exists()
    tree = _load_unmerged_tree(directory) if is_unmerged else _load_tree(directory)
    return tree, verify_checksum(metadata, flatten_tree(tree))


def read_orbax_metadata(directory: Path) -> dict[str, Any]:
    """Return the metadata without verifying it, or raise ValueError."""
    stored = _call_orbax(partial(orbax.checkpointables_metadata, str(directory.resolve())))
    if not isinstance(stored.custom_metadata, dict):
        raise ValueError(f"its {METADATA_FILE} is missing or unreadable")
    return stored.custom_metadata


def flatten_tree(tree: ArrayTree) -> NamedArrays:
    """Return the arrays of `tree` by their slash-separated paths."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(array)
        for path, array in jax.tree.leaves_with_path(tree)
    }


def _load_tree(directory: Path) -> ArrayTree:
    tree = _call_orbax(partial(orbax.load, str(directory.resolve())))
    if not isinstance(tree, dict):
        raise ValueError("it has no named arrays")
    return tree


def _load_unmerged_tree(directory: Path) -> ArrayTree:
    """Load what jaxft 0.1.0 saved under a path with square brackets.

    Orbax's glob missed the database that it had written to, and never merged it into the top-level
    one. That database is complete, so it can serve as the top-level one in a copy.
    """
    database = directory / "state" / "ocdbt.process_0"
    if not (database / MANIFEST_FILE).exists():
        raise ValueError(f"it has no state/{MANIFEST_FILE}")
    with TemporaryDirectory() as temporary_directory:
        copy = Path(temporary_directory, "copy")
        shutil.copytree(directory, copy, ignore=shutil.ignore_patterns(database.name))
        shutil.copytree(database, copy / "state", dirs_exist_ok=True)
        return _load_tree(copy)


def _call_orbax[Result](function: Callable[[], Result]) -> Result:
    """Call `function`, and turn a failure into one OrbaxError instead of a log for each array."""
    context = orbax.Context()
    context.file.path_class = _LiteralPath
    with ExitStack() as stack, preserve_logging():
        _silence_background_errors(stack)
        try:
            with context:
                return function()
        except Exception as error:
            reason = _format_reason(error)
        time.sleep(FAILURE_DRAIN_SECONDS)
        # asyncio logs a failed task when it is collected, which the traceback would postpone.
        gc.collect()
    raise OrbaxError(reason)


def _silence_background_errors(stack: ExitStack) -> None:
    """Drop the logs of Orbax and TensorStore until `stack` closes."""
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        # TensorStore delivers each pending result to an event loop that Orbax has closed.
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    def reject_record(_: logging.LogRecord) -> bool:
        return False

    sys.unraisablehook = report_unraisable
    stack.callback(setattr, sys, "unraisablehook", previous_hook)
    for logger in map(logging.getLogger, ("absl", "asyncio")):
        logger.addFilter(reject_record)
        stack.callback(logger.removeFilter, reject_record)


def _format_reason(error: Exception) -> str:
    # TensorStore appends its whole configuration, and any errno, as [key='value'] pairs.
    if match := re.search(r"(?:os_error_code='|\[Errno )(\d+)", str(error)):
        return os.strerror(int(match[1]))
    return re.split(r" \[\w+(?:\[\d+\])?='|\n", str(error))[0] or type(error).__name__
