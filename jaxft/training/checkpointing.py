"""Checkpoints, from which training resumes after a crash, an interrupt or a time limit."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from filelock import FileLock, Timeout
from jaxtyping import PyTree

from jaxft.checkpoints import format_v1
from jaxft.checkpoints.integrity import add_checksum, check_format_version, verify_checksum
from jaxft.checkpoints.orbax_io import (
    STEP_PREFIX,
    ArrayTree,
    read_orbax_directory,
    save_orbax_step,
    write_orbax_directory,
)
from jaxft.checkpoints.run_layout import FINGERPRINT_FILE
from jaxft.errors import InputError, format_items
from jaxft.storage import (
    DELETE_ADVICE,
    TEMPORARY_PREFIX,
    Fingerprint,
    WriteError,
    check_fingerprint,
    delete_temporary_directories,
    extend_fingerprint,
    read_json,
    report_corruption,
    report_write_error,
    write_atomically,
    write_json,
)
from jaxft.training.packing import pack_tree_like, unpack_tree

LOCK_FILE = "lock"
ORBAX_TEMPORARY_PATTERN = f"{STEP_PREFIX}_*.orbax-checkpoint-tmp*"
# The interval between two checkpoints, as a multiple of the time that the first took to save.
SAVE_INTERVAL_FACTOR = 30


class StepMetrics(NamedTuple):
    """One record of a run's history. Step 0 has only the initial validation loss."""

    step: int
    seconds: float
    # The mean over the steps since the last record.
    train_loss: float | None
    validation_loss: float | None


class BestStep(NamedTuple):
    """The step with the highest validation score."""

    step: int
    score: float
    snapshot: PyTree


class Checkpoint[State](NamedTuple):
    """Everything that `run_training` needs to resume."""

    state: State
    # The last record's step is also the position in the dataset.
    history: list[StepMetrics]
    best: BestStep | None


class Checkpointer:
    """Keeps the latest step of one run in `directory`, with the state's arrays stored by name."""

    def __init__(self, directory: str | PathLike[str]) -> None:
        self.directory = Path(directory)
        self._next_save_time = 0.0
        self._fingerprint: Fingerprint | None = None
        self._has_reported_write_error = False

    @property
    def is_due(self) -> bool:
        """Whether the interval since the last save has elapsed."""
        return time.monotonic() >= self._next_save_time

    def save(self, checkpoint: Checkpoint) -> None:
        """Save `checkpoint` and delete earlier ones. A failed write only prints a warning."""
        start_time = time.monotonic()
        best = checkpoint.best
        arrays = {"train_state": _get_named_leaves(unpack_tree(checkpoint.state))}
        if best and best.snapshot is not None:
            arrays["snapshot"] = best.snapshot
        metadata = {"history": checkpoint.history, "best": best and (best.step, best.score)}
        step = checkpoint.history[-1].step
        if step not in self._list_steps():
            with self._tolerate_write_error(), report_write_error(self.directory):
                self._write_fingerprint()
                try:
                    save_orbax_step(self.directory, step, arrays, metadata)
                finally:
                    self._delete_stale_steps()
        end_time = time.monotonic()
        self._next_save_time = end_time + SAVE_INTERVAL_FACTOR * (end_time - start_time)

    def restore_latest[State](self, template: State) -> Checkpoint[State] | None:
        """Restore the latest checkpoint, if any, with the structure and devices of `template`."""
        steps = self._list_steps()
        if not steps:
            return None
        path = steps[max(steps)]
        unpacked = unpack_tree(template)
        expected = _get_named_leaves(unpacked)
        with report_corruption(path, DELETE_ADVICE):
            arrays, metadata = read_orbax_directory(path)
            if "format_version" not in metadata:
                arrays, metadata = format_v1.migrate_checkpoint(arrays, metadata, expected)
            stored = arrays["train_state"]
            history = [StepMetrics(*record) for record in metadata["history"]]
            best = None
            if metadata["best"]:
                step, score = metadata["best"]
                best = BestStep(step, score, arrays.get("snapshot"))
        _check_same_arrays(stored, expected, path)
        state = jax.tree.unflatten(
            jax.tree.structure(unpacked), [stored[name] for name in expected]
        )
        state = jax.tree.map(
            lambda array, leaf: jax.device_put(array, getattr(leaf, "sharding", None)),
            pack_tree_like(template, state),
            template,
        )
        return Checkpoint(state, history, best)

    def save_entry(self, name: str, arrays: ArrayTree, metadata: dict[str, Any]) -> None:
        """Save data that is constant throughout the run, in the subdirectory `name`."""
        with self._tolerate_write_error():
            self._write_fingerprint()
            with write_atomically(self.directory / name) as temporary_directory:
                write_orbax_directory(temporary_directory, arrays, metadata)

    def has_steps(self) -> bool:
        """Return whether the directory has a checkpoint to resume from."""
        return bool(self._list_steps())

    def has_fingerprint(self) -> bool:
        """Return whether a run has stored its fingerprint in the directory."""
        return (self.directory / FINGERPRINT_FILE).exists()

    def read_fingerprint(self) -> Fingerprint | None:
        """Return the stored fingerprint with its `format_version`, or None if there is none."""
        if not self.has_fingerprint():
            return None
        path = self.directory / FINGERPRINT_FILE
        advice = f"Delete {self.directory} to train from the start."
        stored = read_json(path, advice)
        with report_corruption(path, advice):
            check_format_version(stored["format_version"], path)
            return verify_checksum(stored)

    @contextmanager
    def bind_fingerprint(
        self, fingerprint: Fingerprint, *, is_extensible: bool = False
    ) -> Iterator[None]:
        """Store `fingerprint`, or require that the stored one matches it.

        If `is_extensible`, it may have more steps than the stored one, which it then replaces.
        """
        if (stored := self.read_fingerprint()) is not None:
            extended = extend_fingerprint(stored, fingerprint) if is_extensible else stored
            check_fingerprint(extended, fingerprint, self.directory, "a run")
            if extended != stored:
                write_json(self.directory / FINGERPRINT_FILE, add_checksum(fingerprint))
        self._fingerprint = fingerprint
        with self._tolerate_write_error():
            self._write_fingerprint()
        try:
            yield
        except Exception:
            # A fit that failed before its first step must not block the corrected one.
            if not self.has_steps():
                self.delete_all()
            raise

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Reject a directory that has other files, or that another run is using."""
        if not self.has_fingerprint() and self._list_entries():
            raise InputError(f"{self.directory} holds files that are not a run's checkpoints.")
        new_parents = [path for path in self.directory.parents if not path.exists()]
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.directory / LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {self.directory}.") from None
        with lock:
            delete_temporary_directories(self.directory)
            try:
                yield
            finally:
                if not self.has_fingerprint():
                    shutil.rmtree(self.directory, ignore_errors=True)
                    # `rmdir` fails on a directory that the run has written to.
                    with suppress(OSError):
                        for path in new_parents:
                            path.rmdir()

    def delete_all(self) -> None:
        """Delete the run's entries. Each is renamed first, so none is ever left incomplete."""
        if not self.has_fingerprint():
            return
        delete_temporary_directories(self.directory)
        for path in filter(Path.is_dir, self._list_entries()):
            path.rename(self.directory / f"{TEMPORARY_PREFIX}{path.name}")
        delete_temporary_directories(self.directory)
        (self.directory / FINGERPRINT_FILE).unlink()

    def _list_entries(self) -> list[Path]:
        paths = self.directory.glob("*")
        return [
            path
            for path in paths
            if path.name != LOCK_FILE and not path.name.startswith(TEMPORARY_PREFIX)
        ]

    def _list_steps(self) -> dict[int, Path]:
        return {
            int(suffix): path
            for prefix in (format_v1.STEP_PREFIX, f"{STEP_PREFIX}_")
            for path in self.directory.glob(f"{prefix}*")
            if (suffix := path.name.removeprefix(prefix)).isdigit()
        }

    def _delete_stale_steps(self) -> None:
        """Delete what Orbax does not: a failed write, and a superseded step of version 1."""
        steps = self._list_steps()
        stale_paths = [path for step, path in steps.items() if step < max(steps)]
        for path in (*stale_paths, *self.directory.glob(ORBAX_TEMPORARY_PATTERN)):
            shutil.rmtree(path, ignore_errors=True)

    def _write_fingerprint(self) -> None:
        """Write the fingerprint if it is absent, as an earlier attempt may have failed."""
        if self._fingerprint is not None and not self.has_fingerprint():
            write_json(self.directory / FINGERPRINT_FILE, add_checksum(self._fingerprint))

    @contextmanager
    def _tolerate_write_error(self) -> Iterator[None]:
        try:
            yield
        except WriteError as error:
            if not self._has_reported_write_error:
                message = "Training continues without this checkpoint."
                print(f"warning: {error} {message}", file=sys.stderr)
            self._has_reported_write_error = True


def _get_named_leaves(state: PyTree) -> dict[str, PyTree]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _check_same_arrays(stored: ArrayTree, expected: ArrayTree, path: Path) -> None:
    names = [
        name
        for name in sorted(stored.keys() | expected.keys())
        if name not in stored
        or name not in expected
        or np.shape(stored[name]) != np.shape(expected[name])
    ]
    if names:
        raise InputError(
            f"{path} is from another model or optimizer: the arrays {format_items(names)} differ "
            "in name or shape. Use another directory."
        )
