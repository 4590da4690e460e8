"""Atomic writes, JSON files, fingerprints, and errors for unwritable or corrupt data."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from jaxft.config import VERSION_1_OPTIONS, VERSION_1_RECIPE
from jaxft.errors import InputError

TEMPORARY_PREFIX = ".saving-"
RESTORE_ADVICE = "Restore it from a backup, or create it again."
DELETE_ADVICE = "Delete it to continue."
# The values of a fingerprint that are hashes, which a message does not print.
HASHED_KEYS = ("data", "folds", "model")

# The JSON values on which a result depends, by name.
Fingerprint = dict[str, Any]


class WriteError(OSError):
    """A failed write. The message names the destination, not the temporary path."""


class CorruptDataError(InputError):
    """Saved data that is incomplete or has changed since it was written."""


class NewerFormatError(InputError):
    """Saved data whose `format_version` this version of jaxft cannot read."""


@contextmanager
def report_corruption(path: Path, advice: str = RESTORE_ADVICE) -> Iterator[None]:
    """Convert the errors of parsing the data at `path` to one `CorruptDataError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        if isinstance(error, CorruptDataError | NewerFormatError):
            raise
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise CorruptDataError(f"{path} is corrupt: {reason.rstrip('.')}. {advice}") from error


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield an unused path with the name and file system of `path`, and delete it afterwards.

    Raises:
        WriteError: If writing to the yielded path, or reading it back, fails.
    """
    with report_write_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # After a failure, Orbax's threads can still be creating files here.
        with TemporaryDirectory(
            dir=path.parent, prefix=TEMPORARY_PREFIX, ignore_cleanup_errors=True
        ) as temporary_directory:
            yield Path(temporary_directory, path.name)


@contextmanager
def report_write_error(path: Path) -> Iterator[None]:
    """Convert a failure to write `path`, or to read it back, to one `WriteError`."""
    try:
        yield
    except CorruptDataError as error:
        reason = f"the data cannot be read back ({error.__cause__})"
        raise WriteError(f"Cannot write {path}: {reason}.") from error
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise WriteError(f"Cannot write {path}: {reason}.") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or directory, which becomes `path` on success."""
    if path.is_char_device() or path.is_fifo():
        # A rename would replace the device, such as /dev/stdout, with a file.
        yield path
        return
    destination = path.resolve() if path.is_symlink() else path
    with stage_output(destination) as temporary_path:
        yield temporary_path
        if destination.is_file():
            shutil.copymode(destination, temporary_path)
        temporary_path.replace(destination)


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` as UTF-8. After a failure, `path` is unchanged."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def delete_temporary_directories(directory: Path) -> None:
    """Delete the temporary directories that killed processes left in `directory`."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def compute_hash(*values: object) -> str:
    """Return the SHA-256 of bytes, of arrays' shapes and bytes, and of other values' `repr`."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(repr(value.shape).encode() + value.tobytes())
        elif isinstance(value, bytes):
            hasher.update(value)
        else:
            hasher.update(repr(value).encode())
    return hasher.hexdigest()


def check_fingerprint(
    stored: Fingerprint, current: Fingerprint, directory: Path, work: str
) -> None:
    """Raise `InputError` unless the `work` in `directory` has the fingerprint `current`."""
    if differences := list_differences(stored, current):
        raise InputError(
            f"{directory} holds {work} with other {', '.join(differences)}. Repeat its data and "
            "settings to resume it, or choose another directory."
        )


def list_differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Describe each value of `current` that `stored` does not have."""
    current = json.loads(json.dumps(current))
    stored = VERSION_1_OPTIONS | VERSION_1_RECIPE | {"include": []} | stored
    return [
        repr(key) if key in HASHED_KEYS else f"{key!r} ({stored.get(key)!r}, now {value!r})"
        for key, value in current.items()
        if stored.get(key) != value
    ]


def extend_fingerprint(stored: Fingerprint, current: Fingerprint) -> Fingerprint:
    """Return `stored` with the stopping rule of `current`, if that allows more steps."""
    stored_steps = stored.get("planned_steps") or stored.get("steps") or math.inf
    if (current["steps"] or 0) <= stored_steps:
        return stored
    return stored | {key: current[key] for key in ("steps", "planned_steps", "patience")}


def read_json(path: Path, advice: str = DELETE_ADVICE) -> dict[str, Any]:
    """Read a JSON object, or raise a `CorruptDataError` that ends with `advice`."""
    with report_corruption(path, advice):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` as JSON, atomically."""
    write_text_atomically(path, json.dumps(content))


def check_keys(content: Mapping[str, object], required_keys: Iterable[str]) -> None:
    """Raise KeyError for the first missing key, for `report_corruption` to report."""
    for key in required_keys:
        if key not in content:
            raise KeyError(key)
