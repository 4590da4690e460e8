"""A command's output directory: starting, resuming, overwriting and finishing a run in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from jaxft.checkpoints.run_layout import CHECKPOINTS
from jaxft.errors import InputError
from jaxft.storage import Fingerprint, check_fingerprint, extend_fingerprint, list_differences
from jaxft.training.checkpointing import Checkpointer
from jaxft.training.loop import RESUMABLE_STOP_REASONS, StopReason


class RunFormat(NamedTuple):
    """How one kind of saved run is recognized."""

    # Raises InputError unless a run can be saved in the directory, given `overwrite`.
    check_destination: Callable[..., None]
    # Returns the metrics of the run that is saved in the directory, or None.
    read_metrics: Callable[[Path], dict[str, Any] | None]
    # Whether resuming with more steps extends a finished run.
    is_extensible: bool = False


@dataclass(frozen=True, kw_only=True)
class RunDirectory:
    """Applies `--resume` and `--overwrite` to the directory `path`."""

    path: Path
    run_format: RunFormat
    resume: bool
    overwrite: bool

    @cached_property
    def checkpointer(self) -> Checkpointer:
        """The checkpoints of an unfinished run."""
        return Checkpointer(self.path / CHECKPOINTS)

    def read_fingerprint(self) -> Fingerprint | None:
        """Return the fingerprint of the run to resume, if there is one."""
        if not self.resume:
            return None
        return self.checkpointer.read_fingerprint() or (self._saved_metrics or {}).get("conditions")

    @contextmanager
    def open(self) -> Iterator[None]:
        """Check and lock the directory, and delete its checkpoints unless they are resumed."""
        may_replace = self.resume or self.overwrite
        if self.checkpointer.has_fingerprint() and not (may_replace or self._is_extensible):
            raise InputError(
                f"{self.path} holds an unfinished run. Continue it with --resume, start again with "
                "--overwrite, or choose another directory."
            )
        self.run_format.check_destination(self.path, overwrite=may_replace)
        with self.checkpointer.acquire_lock():
            if not self.resume:
                self.checkpointer.delete_all()
            yield

    def has_finished(self, fingerprint: Fingerprint) -> bool:
        """Return whether the run to resume is complete. Reject one with another fingerprint."""
        if self._saved_metrics is None:
            return False
        stored = self._saved_metrics.get("conditions", {})
        is_extensible = self.run_format.is_extensible
        extended = extend_fingerprint(stored, fingerprint) if is_extensible else stored
        check_fingerprint(extended, fingerprint, self.path, "a run")
        # A paused run that has lost its checkpoints starts again.
        is_paused = self._saved_metrics.get("ended_by") in RESUMABLE_STOP_REASONS
        return extended == stored and not is_paused

    def get_extended_step(self, fingerprint: Fingerprint) -> int:
        """Return the last step of the saved run that `fingerprint` extends, or 0 without one."""
        if self.overwrite or not self.resume:
            return 0
        metrics = self.run_format.read_metrics(self.path) or {}
        extended = extend_fingerprint(metrics.get("conditions", {}), fingerprint)
        if list_differences(extended, fingerprint) or "history" not in metrics:
            return 0
        return metrics["history"][-1]["step"]

    def finish(self, stop_reason: str | None) -> None:
        """After saving, print how to resume, or delete checkpoints that nothing can continue."""
        if stop_reason in RESUMABLE_STOP_REASONS:
            print("To continue training, run the same command with --resume.")
        elif not (stop_reason == StopReason.STEPS and self.run_format.is_extensible):
            self.checkpointer.delete_all()

    @cached_property
    def _saved_metrics(self) -> dict[str, Any] | None:
        """The metrics of the saved run, if it is the one to resume."""
        has_checkpoints = self.checkpointer.has_fingerprint()
        if not self.resume or self.overwrite or (has_checkpoints and not self._is_extensible):
            return None
        return self.run_format.read_metrics(self.path)

    @cached_property
    def _is_extensible(self) -> bool:
        """Whether the checkpoints are those of the saved run, which took all its steps."""
        if not self.run_format.is_extensible:
            return False
        try:
            metrics = self.run_format.read_metrics(self.path) or {}
            stored = self.checkpointer.read_fingerprint() or {}
        except InputError:
            return False
        is_same_run = metrics.get("conditions", {}).items() <= stored.items()
        is_complete = metrics.get("ended_by") == StopReason.STEPS
        return is_same_run and is_complete
