"""Corrupt saved work gives one error that names the path, and never a wrong result."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax
from safetensors.numpy import load_file, save_file

import jaxft
from jaxft import InputError
from jaxft.checkpoints.saved_model import save_model
from jaxft.comparison.trials import TrialStore
from jaxft.gtl import GTLClassifier
from jaxft.storage import read_json
from jaxft.training.checkpointing import Checkpointer
from tests.checkpoints.test_format_v1 import resume_run
from tests.saved_work import (
    delete_key,
    edit_json,
    enter_fixture_copy,
    load_run,
    restore_step,
    save_step,
    upgrade_run,
)

RUN_METADATA = "regressor/model/_CHECKPOINT_METADATA"
FINGERPRINT = {"steps": 3}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    enter_fixture_copy(tmp_path / "copy", monkeypatch)


@pytest.fixture
def checkpointer():
    checkpointer = Checkpointer(Path("checkpoints"))
    with checkpointer.acquire_lock(), checkpointer.bind_fingerprint(FINGERPRINT):
        save_step(checkpointer, 1)
    return checkpointer


def rewrite_arrays(directory, change):
    """Change the arrays under the same metadata, as corruption that Orbax does not notice."""
    path = str(Path(directory).resolve())
    metadata = orbax.metadata(path).custom_metadata
    arrays = orbax.load(path)
    change(arrays)
    orbax.save(path, arrays, custom_metadata=metadata, overwrite=True)


def flip_bit(path, index):
    content = bytearray(path.read_bytes())
    content[index] ^= 1
    path.write_bytes(content)


def flip_lowest_bit(group):
    array = next(iter(group.values()))
    array.reshape(-1).view(np.uint8)[0] ^= 1


def set_nan(group):
    next(array for array in group.values() if array.dtype.kind == "f").flat[0] = np.nan


def test_flipped_bit_in_any_model_file_is_rejected_or_has_no_effect():
    expected = jaxft.load_model("models/tabpfn")
    save_model(expected, Path("model"))
    messages = []
    for path in (path for path in Path("model").rglob("*") if path.is_file()):
        if size := path.stat().st_size:
            flip_bit(path, size // 2)
            try:
                assert jaxft.load_model("model").compute_hash() == expected.compute_hash()
            except InputError as error:
                messages.append(str(error))
            flip_bit(path, size // 2)
    assert messages
    assert all(message.startswith("model is corrupt") for message in messages)


@pytest.mark.parametrize("group", ["weights", "offset_0", "context"])
def test_checksum_covers_each_array_group_of_a_run(group):
    upgrade_run("regressor")
    rewrite_arrays("regressor/model", lambda arrays: flip_lowest_bit(arrays[group]))
    with pytest.raises(InputError, match=r"regressor/model is corrupt.*checksum"):
        jaxft.load("regressor")


def test_checksum_covers_run_metadata_and_is_required():
    upgrade_run("regressor")
    with edit_json(RUN_METADATA) as stored:
        assert stored["custom_metadata"]["format_version"] == 2
        stored["custom_metadata"]["members"][0]["view"] = 1
    with pytest.raises(InputError, match="does not match its checksum"):
        jaxft.load("regressor")
    with edit_json(RUN_METADATA) as stored:
        delete_key(stored, "custom_metadata.checksum")
    with pytest.raises(InputError, match="'checksum' is missing"):
        jaxft.load("regressor")


@pytest.mark.parametrize("group", ["weights", "offset_0"])
def test_version_1_run_with_nan_weight_is_rejected(group):
    rewrite_arrays("regressor/model", lambda arrays: set_nan(arrays[group]))
    with pytest.raises(InputError, match=rf"regressor/model is corrupt.*{group}.*not finite"):
        jaxft.load("regressor")


@pytest.mark.parametrize(
    "key",
    [
        "format_version",
        "backbone",
        "config.heads",
        "schema",
        "schema.columns.0",
        "schema.target.name",
        "members",
        "members.0",
        "members.0.view",
        "metrics",
        "metrics.settings",
        "metrics.conditions",
        "metrics.verdict.kept",
    ],
)
def test_version_1_run_with_missing_key_is_rejected(key):
    with edit_json(RUN_METADATA) as stored:
        delete_key(stored["custom_metadata"], key)
    with pytest.raises(InputError, match="regressor/model is corrupt"):
        jaxft.load("regressor")


@pytest.mark.parametrize("text", ["", "[]", '{"custom_metadata": {"format'])
@pytest.mark.parametrize("path", [RUN_METADATA, "gtl_finished/model/jaxft.json"])
def test_unparsable_metadata_is_rejected(path, text):
    Path(path).write_text(text)
    with pytest.raises(InputError, match=f"{Path(path).parent}.* is corrupt"):
        load_run(Path(path).parts[0])


def test_missing_data_files_log_nothing(caplog):
    shutil.rmtree("regressor/model/state/ocdbt.process_0")
    with pytest.raises(InputError, match="regressor/model is corrupt") as raised:
        jaxft.load("regressor")
    assert "tensorstore_spec" not in str(raised.value)
    assert not caplog.records


def test_checksum_covers_checkpoint_arrays(checkpointer):
    assert restore_step(checkpointer) == 1
    rewrite_arrays("checkpoints/step_1", lambda arrays: flip_lowest_bit(arrays["train_state"]))
    with pytest.raises(InputError, match=r"step_1 is corrupt.*checksum"):
        restore_step(checkpointer)


def test_version_1_checkpoint_with_nan_is_rejected():
    rewrite_arrays("gtl_paused/checkpoints/step-10", set_nan)
    with pytest.raises(InputError, match=r"step-10 is corrupt.*not finite"):
        restore_step(Checkpointer("gtl_paused/checkpoints"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 4}, "is corrupt.*checksum"),
        ({"format_version": None}, "is corrupt.*format_version"),
        ({"format_version": 3}, "has format_version=3, which needs a newer jaxft"),
    ],
)
def test_changed_fingerprint_is_rejected(checkpointer, change, message):
    assert checkpointer.read_fingerprint() == FINGERPRINT | {"format_version": 2}
    with edit_json("checkpoints/conditions.json") as stored:
        stored.update(change)
    with (
        pytest.raises(InputError, match=f"conditions.json {message}"),
        checkpointer.bind_fingerprint(FINGERPRINT),
    ):
        pass


def test_version_1_fingerprint_is_accepted_and_left_unchanged():
    assert Checkpointer(Path("absent")).read_fingerprint() is None
    checkpointer = Checkpointer(Path("paused/checkpoints"))
    content = Path("paused/checkpoints/conditions.json").read_bytes()
    fingerprint = checkpointer.read_fingerprint()
    assert fingerprint.pop("format_version") == 1
    with checkpointer.bind_fingerprint(fingerprint):
        save_step(checkpointer, 11)
    assert [path.name for path in checkpointer.directory.glob("step*")] == ["step_11"]
    assert Path("paused/checkpoints/conditions.json").read_bytes() == content


def test_resume_names_finished_run_with_incomplete_metrics(capsys):
    with edit_json(RUN_METADATA) as stored:
        delete_key(stored["custom_metadata"], "metrics.history.1.step")
    with pytest.raises(SystemExit, match="2"):
        resume_run("regressor")
    assert "regressor/model is corrupt" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "jaxft.json"]
)
def test_checksums_cover_each_file_of_a_gtl_run(name):
    upgrade_run("gtl_finished")
    metadata = GTLClassifier.load("gtl_finished").meta_
    path = Path("gtl_finished/model", name)
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        GTLClassifier.load("gtl_finished")
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        GTLClassifier("gtl_finished/model", metadata).fit()


def test_version_1_gtl_run_with_nan_weight_is_rejected():
    tensors = load_file("gtl_finished/model/model.safetensors")
    set_nan(tensors)
    save_file(tensors, "gtl_finished/model/model.safetensors")
    with pytest.raises(InputError, match=r"gtl_finished/model is corrupt.*finite"):
        GTLClassifier.load("gtl_finished")


@pytest.mark.parametrize(
    "key",
    ["format_version", "metrics", "metrics.ended_by", "task.columns", "task.notation.decimal"],
)
def test_version_1_gtl_metadata_with_missing_key_is_rejected(key):
    with edit_json("gtl_finished/model/jaxft.json") as stored:
        delete_key(stored, key)
    with pytest.raises(InputError, match=r"jaxft\.json is corrupt"):
        GTLClassifier.load("gtl_finished")


@pytest.mark.parametrize("key", ["method", "predictions", "predictions.0", "predictions.0.0"])
def test_incomplete_comparison_trial_is_rejected(key):
    store = TrialStore(Path("comparison"), read_json(Path("comparison/contest.json")))
    with edit_json("comparison/cells/raw.0.json") as stored:
        row_count = len(stored["predictions"])
        assert store.read_finished("raw", 0, row_count).predictions == stored["predictions"]
        delete_key(stored, key)
    with pytest.raises(InputError, match=r"raw\.0\.json is corrupt"):
        store.read_finished("raw", 0, row_count)
