import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from tabpfn import TabPFNClassifier
from tabpfn.checkpoint import save_as_safetensors
from tabpfn.model_loading import save_tabpfn_model

from convert import check_parity, reference, to_flax, to_torch
from convert.random_checkpoint import write_random_checkpoint
from jaxft import InputError, load_model
from jaxft.checkpoints import saved_model
from jaxft.cli import run_command
from tests.tables import make_numeric_table


def assert_same_model(actual, expected):
    assert actual.backbone == expected.backbone
    np.testing.assert_equal(actual.params, expected.params)


@pytest.fixture(scope="module")
def split_checkpoint(tiny_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("split") / "split.ckpt"
    table = make_numeric_table()
    classifier = TabPFNClassifier(model_path=tiny_checkpoint, device="cpu", n_estimators=1)
    save_tabpfn_model(classifier.fit(table.x, table.y), path)
    return path


def test_fused_and_split_layouts_give_same_model(tiny_checkpoint, split_checkpoint):
    assert "blocks.0.mlp.0.weight" in torch.load(split_checkpoint)["state_dict"]
    assert_same_model(load_model(split_checkpoint), load_model(tiny_checkpoint))


def test_fused_layout_accepts_any_encoder_index(tiny_checkpoint, tmp_path):
    moved = write_random_checkpoint(
        tmp_path / "6.ckpt", embed_dim=32, num_heads=2, num_layers=2, encoder_index=6
    )
    assert_same_model(load_model(moved), load_model(tiny_checkpoint))


def test_half_precision_files_of_both_formats_agree(tiny_checkpoint, tmp_path):
    checkpoint = torch.load(tiny_checkpoint)
    checkpoint["state_dict"] = {
        key: tensor.bfloat16() for key, tensor in checkpoint["state_dict"].items()
    }
    torch.save(checkpoint, tmp_path / "half.ckpt")
    save_as_safetensors(checkpoint, tmp_path / "half.safetensors")
    assert_same_model(load_model(tmp_path / "half.safetensors"), load_model(tmp_path / "half.ckpt"))


@pytest.mark.parametrize("name", ["restored.safetensors", "restored.ckpt"])
def test_checkpoint_conversion_round_trip(name, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_command(to_flax.Options, to_flax.convert, [str(tiny_checkpoint), "flax", "--steps", "7"])
    run_command(to_torch.Options, to_torch.convert, ["flax", name])

    assert load_model("flax").defaults.steps == 7
    assert_same_model(load_model(name), load_model(tiny_checkpoint))
    restored, original = (
        reference.load_network(path) for path in (tmp_path / name, tiny_checkpoint)
    )
    torch.testing.assert_close(
        restored.module.state_dict(), original.module.state_dict(), rtol=0, atol=0
    )
    table = make_numeric_table()
    actual, expected = (
        TabPFNClassifier(model_path=path, device="cpu", n_estimators=1, random_state=0)
        .fit(table.x, table.y)
        .predict_proba(table.x)
        for path in (tmp_path / name, tiny_checkpoint)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert actual.std(axis=0).min() > 1e-3


def test_check_parity_passes_on_converted_directory(tiny_checkpoint, tmp_path, capsys):
    saved_model.save_model(load_model(tiny_checkpoint), tmp_path / "model")
    run_command(check_parity.Options, check_parity.check_parity, [str(tmp_path / "model")])
    assert "Passed" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_check_parity_script_passes_on_embedded_model(task, default_xla_flags, tmp_path):
    command = [sys.executable, check_parity.__file__, "mini", "--task", task]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Passed" in process.stdout


def test_check_parity_fails_for_different_parameters(tiny_checkpoint, monkeypatch):
    model = load_model(tiny_checkpoint)
    model.params["blocks.0.rows.key.kernel"] *= 1.05
    monkeypatch.setattr(check_parity, "load_model", lambda *_: model)
    with pytest.raises(SystemExit, match="1"):
        run_command(check_parity.Options, check_parity.check_parity, [str(tiny_checkpoint)])


@pytest.mark.parametrize("error", ["Missing", "Unexpected", "wrong shape"])
@pytest.mark.parametrize(
    ("layout", "key"),
    [
        ("tiny_checkpoint", "transformer_encoder.layers.1.self_attn_between_items._w_qkv"),
        ("split_checkpoint", "blocks.1.mlp.0.weight"),
    ],
)
def test_load_model_names_invalid_tensor(layout, key, error, request, tmp_path):
    checkpoint = torch.load(request.getfixturevalue(layout))
    tensors = checkpoint["state_dict"]
    if error == "Missing":
        del tensors[key]
    elif error == "Unexpected":
        key = key.replace(".1.", ".2.")
        tensors[key] = torch.ones(1)
    else:
        tensors[key] = tensors[key].mT
    torch.save(checkpoint, tmp_path / "invalid.ckpt")
    with pytest.raises(InputError, match=f"{error}.*{re.escape(key)}"):
        load_model(tmp_path / "invalid.ckpt")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_num_classes": 0}, "criterion.borders"),
        ({"two_sets_of_queries": True}, "two_sets_of_queries"),
        ({"nhead": 5}, "embed_dim=32 is not divisible by num_heads=5"),
        ({"nlayers": "2"}, "nlayers"),
    ],
)
def test_load_model_rejects_unsupported_config(config, message, tmp_path):
    path = write_random_checkpoint(
        tmp_path / "unsupported.ckpt", embed_dim=32, num_heads=2, num_layers=2, **config
    )
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_load_model_rejects_corrupt_or_newer_directory(tiny_checkpoint, tmp_path, monkeypatch):
    saved_model.save_model(load_model(tiny_checkpoint), tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr("jaxft.checkpoints.integrity.FORMAT_VERSION", 1)
        with pytest.raises(InputError, match="newer jaxft"):
            load_model(tmp_path / "model")
    shutil.rmtree(tmp_path / "model" / "state")
    with pytest.raises(InputError, match="model is corrupt"):
        load_model(tmp_path / "model")


def test_unknown_model_error_lists_model_names():
    with pytest.raises(InputError, match=r"'tabpfn-v9'.*'mini'"):
        load_model("tabpfn-v9")
