import pickle
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from jaxft import InputError
from jaxft.checkpoints.torch_io import read_torch_file


def assert_matches_torch_load(path):
    arrays = read_torch_file(path)
    tensors = torch.load(path, map_location="cpu")
    assert list(arrays) == list(tensors)
    for key, tensor in tensors.items():
        assert f"torch.{arrays[key].dtype}" == str(tensor.dtype)
        expected = tensor.detach().double().numpy()
        np.testing.assert_array_equal(arrays[key].astype(np.float64), expected, strict=True)


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.bool],
    ids=str,
)
def test_read_torch_file_supports_strided_and_shared_storages(dtype, tmp_path):
    base = (torch.arange(120.0).reshape(4, 5, 6) % 7 / 3).to(dtype)
    views = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3:],
        "expanded": base[2, 1].expand(3, 6),
        "scalar": base[3, 4, 5],
        "empty": base[4:],
    }
    torch.save(views, tmp_path / "views.pt")
    assert_matches_torch_load(tmp_path / "views.pt")


def test_read_torch_file_supports_parameters(tmp_path):
    layer = torch.nn.Linear(3, 2)
    torch.save(layer.state_dict(keep_vars=True), tmp_path / "layer.pt")
    assert_matches_torch_load(tmp_path / "layer.pt")


def test_read_torch_file_supports_cuda_storages(tmp_path, monkeypatch):
    # The storage's location tag is all that a GPU changes in the file.
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
    torch.save({"weight": torch.randn(3, 4)}, tmp_path / "gpu.pt")
    assert b"cuda:0" in (tmp_path / "gpu.pt").read_bytes()
    assert_matches_torch_load(tmp_path / "gpu.pt")


@pytest.mark.parametrize(
    "value",
    [{1, "a"}, set(), b"\x00\xff", bytearray(b"\xfe"), torch.Size([2, 3]), 1j, Counter("aab")],
    ids=lambda value: type(value).__name__,
)
def test_read_torch_file_supports_the_values_of_a_weights_only_load(value, tmp_path):
    torch.save({"unused": value}, tmp_path / "value.pt")
    assert read_torch_file(tmp_path / "value.pt") == torch.load(
        tmp_path / "value.pt", weights_only=True
    )


def test_read_torch_file_returns_dtypes_and_devices_as_names(tmp_path):
    dtypes = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
    values = [*dtypes, torch.device("cpu"), torch.device("cuda", 1)]
    torch.save(values, tmp_path / "values.pt")
    assert read_torch_file(tmp_path / "values.pt") == list(map(str, values))


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_read_torch_file_rejects_truncated_file(fraction, tiny_checkpoint, tmp_path):
    content = tiny_checkpoint.read_bytes()
    path = tmp_path / "partial.ckpt"
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises((RuntimeError, EOFError, OSError, pickle.UnpicklingError)):
        torch.load(path)
    with pytest.raises(InputError, match=r"partial\.ckpt is truncated"):
        read_torch_file(path)


@pytest.mark.parametrize(
    ("entry", "corrupt"),
    [
        pytest.param("data/0", lambda data: data[:-4], id="short-storage"),
        # The view's offset, pickled as the byte 77, moves past the end of the storage.
        pytest.param("data.pkl", lambda data: data.replace(b"KM", b"K\xff"), id="view-outside"),
    ],
)
def test_read_torch_file_rejects_out_of_bounds_tensor(entry, corrupt, tmp_path):
    torch.save({"tail": torch.ones(100)[77:]}, tmp_path / "valid.pt")
    with (
        zipfile.ZipFile(tmp_path / "valid.pt") as valid,
        zipfile.ZipFile(tmp_path / "invalid.pt", "w") as invalid,
    ):
        for name in valid.namelist():
            invalid.writestr(
                name, corrupt(valid.read(name)) if name.endswith(entry) else valid.read(name)
            )
    with pytest.raises(InputError, match="buffer"):
        read_torch_file(tmp_path / "invalid.pt")


def test_read_torch_file_executes_no_pickled_code(tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"config": Payload()}, tmp_path / "payload.pt")
    with pytest.raises(InputError, match="only tensors and plain containers"):
        read_torch_file(tmp_path / "payload.pt")
    assert not marker.exists()
