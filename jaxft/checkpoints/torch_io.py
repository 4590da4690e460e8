"""PyTorch's zip checkpoints, read without running their pickles, and safetensors files."""

import io
import json
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Shaped
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxft.errors import InputError

STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": ml_dtypes.bfloat16.__name__,
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
DTYPE_NAME = re.compile(r"bool|(b?float|b?complex|q?u?int|bits)\d\w*")


def read_torch_file(path: Path) -> Any:
    """Return the saved object, with read-only NumPy arrays for its tensors.

    A `torch.Size` becomes a tuple, and a dtype or a device its name.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            return _ArrayUnpickler(archive).load()
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path} is truncated, corrupt or not a file from PyTorch 1.6 or later ({error})."
        ) from error
    except Exception as error:  # A corrupt pickle can raise nearly anything.
        raise InputError(f"{path} cannot be read as a PyTorch checkpoint: {error}") from error


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers, and rejects every other global."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        pickles = [name for name in archive.namelist() if PurePosixPath(name).name == "data.pkl"]
        if len(pickles) != 1:
            raise pickle.UnpicklingError("the archive does not hold one data.pkl")
        super().__init__(io.BytesIO(archive.read(pickles[0])))
        self._archive = archive
        self._root = pickles[0].removesuffix("data.pkl")
        self._storages: dict[str, bytes] = {}
        byte_order = f"{self._root}byteorder"
        if byte_order in archive.namelist() and archive.read(byte_order) != b"little":
            raise pickle.UnpicklingError("it was saved on a big-endian machine")

    def find_class(self, module: str, name: str) -> Any:
        # Return new function objects, because a pickle can set attributes on them.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _make_strided_view(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in STORAGE_DTYPES:
                return STORAGE_DTYPES[name]
            case "torch", "Size":
                return lambda dimensions: tuple(dimensions)
            case "torch", "device":
                return lambda *arguments: ":".join(map(str, arguments))
            case "torch", _ if DTYPE_NAME.fullmatch(name):
                return f"torch.{name}"
            case "collections", "Counter":
                return lambda counts: Counter(dict(counts))
            # Pickle's protocol 2, PyTorch's default, has no opcode for the types below.
            case "builtins" | "__builtin__", "set" | "frozenset":
                return lambda items=(): (set if name == "set" else frozenset)(items)
            case "builtins" | "__builtin__", "complex":
                return lambda real, imaginary: complex(real, imaginary)
            case "builtins" | "__builtin__", "bytes" | "bytearray":
                # A memoryview rejects an integer, for which `bytes` would allocate that much.
                return lambda content=b"": bytes(memoryview(content))
            case "_codecs", "encode":
                return lambda text, _encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(
            f"it refers to {module}.{name}, and only tensors and plain containers are read"
        )

    def persistent_load(self, pid: tuple[str, str, str, str, int]) -> np.ndarray:
        _, dtype, key, _device, size = pid
        if dtype not in STORAGE_DTYPES.values():
            raise pickle.UnpicklingError(f"a storage has the unknown type {dtype!r}")
        if key not in self._storages:
            self._storages[key] = self._archive.read(f"{self._root}data/{key}")
        return np.frombuffer(self._storages[key], dtype, count=size)


def _make_strided_view(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    # Unlike `as_strided`, this constructor rejects a view that is out of bounds.
    buffer = storage.view(np.uint8)
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, buffer, offset * storage.itemsize, byte_strides)


def read_safetensors(path: Path) -> dict[str, Any]:
    """Return a checkpoint: the tensors as its `state_dict`, and the config from the header."""
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        json_keys = header.keys() & {"config", "architecture_name", "cfg", "defaults"}
        return {"state_dict": tensors} | {key: json.loads(header[key]) for key in json_keys}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as a safetensors checkpoint: {error}") from error


def write_safetensors(checkpoint: dict[str, Any], path: Path) -> None:
    """Write the `state_dict` of `checkpoint`, with its other entries as JSON in the header."""
    header = {key: json.dumps(value) for key, value in checkpoint.items() if key != "state_dict"}
    write_tensors(checkpoint["state_dict"], path, header)


def write_tensors(
    tensors: dict[str, Shaped[np.ndarray, ...]], path: Path, header: dict[str, str]
) -> None:
    """Write a safetensors file. A failure raises OSError, as in other writers."""
    try:
        save_file(tensors, path, metadata=header)
    except SafetensorError as error:
        raise OSError(str(error)) from error
