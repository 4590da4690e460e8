"""The format version and the checksums of saved data.

The checksum is CRC-32: it detects accidental corruption, and is faster than reading the data.
"""

import json
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxft.storage import NewerFormatError

FORMAT_VERSION = 2
CHUNK_BYTES = 2**20

NamedArrays = Mapping[str, Shaped[np.ndarray, "..."]]


def add_checksum(metadata: dict[str, Any], arrays: NamedArrays | None = None) -> dict[str, Any]:
    """Return `metadata` with `format_version`, and a `checksum` of itself and of `arrays`."""
    # The reader sees lists for tuples, and strings for other keys.
    versioned = json.loads(json.dumps(metadata | {"format_version": FORMAT_VERSION}))
    return versioned | {"checksum": _compute_checksum(versioned, arrays or {})}


def check_format_version(version: object, path: Path) -> None:
    """Raise ValueError for an invalid `version`, and `NewerFormatError` for an unsupported one."""
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format_version={version}, which needs a newer jaxft. This one reads "
            f"versions up to {FORMAT_VERSION}."
        )


def verify_checksum(stored: dict[str, Any], arrays: NamedArrays | None = None) -> dict[str, Any]:
    """Return `stored` without its checksum, or raise ValueError. Version 1 has no checksum."""
    metadata = {key: value for key, value in stored.items() if key != "checksum"}
    is_unchecked = "checksum" not in stored and stored.get("format_version", 1) == 1
    if not is_unchecked and stored["checksum"] != _compute_checksum(metadata, arrays or {}):
        raise ValueError("its content does not match its checksum")
    return metadata


def check_finite(arrays: NamedArrays) -> None:
    """Raise ValueError if an array has a NaN or an infinity."""
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"the array {name!r} has values that are not finite")


def compute_file_checksum(path: Path) -> str:
    """Return the CRC-32 of a file in hexadecimal."""
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _compute_checksum(metadata: dict[str, Any], arrays: NamedArrays) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(arrays):
        array = arrays[name]
        checksum = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"{checksum:08x}"
