"""Saving works under any path, and a failed write leaves earlier data intact."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from orbax.checkpoint import v1 as orbax

import jaxft
from jaxft.checkpoints.saved_model import save_model
from jaxft.data.output import write_table
from jaxft.gtl.language_model import LanguageModel
from jaxft.training.checkpointing import Checkpointer
from tests.checkpoints.test_format_v1 import EXPECTED, assert_close, compute_predictions, run_module
from tests.saved_work import (
    enter_fixture_copy,
    load_run,
    read_files,
    restore_step,
    save_step,
    upgrade_run,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Requires POSIX names and limits")

GLOB_NAMES = ["Project [2027]", "a*b?", "[**"]
TRAIN_REGRESSOR = f"{EXPECTED['arguments']['regressor']} --out regressor --overwrite"
PREDICT_MODULES = {"regressor": "jaxft.predict", "gtl_finished": "jaxft.gtl.__main__"}
NO_SPACE = os.strerror(errno.ENOSPC)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    enter_fixture_copy(tmp_path / "copy", monkeypatch)


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, NO_SPACE)


def run_predict(name, output_path):
    subcommand = "predict" if name.startswith("gtl") else ""
    arguments = f"{subcommand} {name} --data queries.csv --out {output_path}"
    run_module(PREDICT_MODULES[name], arguments)


@pytest.mark.parametrize("directory_name", GLOB_NAMES)
def test_models_and_checkpoints_round_trip_under_glob_characters(directory_name):
    model = jaxft.load_model("models/tabpfn")
    save_model(model, Path(directory_name, "converted"))
    assert (
        jaxft.load_model(Path(directory_name, "converted")).compute_hash() == model.compute_hash()
    )

    checkpointer = Checkpointer(Path(directory_name, "checkpoints"))
    with checkpointer.acquire_lock(), checkpointer.bind_fingerprint({}):
        for step in (1, 2):
            save_step(checkpointer, step)
    assert restore_step(checkpointer) == 2
    assert [path.name for path in checkpointer.directory.glob("step*")] == ["step_2"]


@pytest.mark.parametrize("name", ["regressor", "gtl_finished"])
def test_run_is_overwritten_in_working_directory_with_glob_characters(name, tmp_path, monkeypatch):
    enter_fixture_copy(tmp_path.joinpath(*GLOB_NAMES), monkeypatch)
    upgrade_run(name)
    assert_close(compute_predictions(name), EXPECTED["predictions"][name])


def test_model_that_version_1_saved_under_square_brackets_opens():
    source = str(Path("regressor/model").resolve())
    destination = Path("Project [2027]/regressor/model").resolve()
    metadata = orbax.metadata(source).custom_metadata
    orbax.save(str(destination), orbax.load(source), custom_metadata=metadata)
    assert not (destination / "state" / "manifest.ocdbt").exists()
    shutil.rmtree("regressor")
    destination.parent.rename("regressor")
    assert_close(compute_predictions("regressor"), EXPECTED["predictions"]["regressor"])


@pytest.mark.parametrize("name", ["regressor", "gtl_finished"])
def test_model_that_does_not_read_back_replaces_nothing(name, monkeypatch):
    save_tree = orbax.save
    write_language_model = LanguageModel.write

    def save_other_borders(path, tree, **options):
        save_tree(path, tree | {"borders": tree["borders"] + 1}, **options)

    def write_other_weights(model, directory):
        weights = {key: weight + 1 for key, weight in model.params.items()}
        write_language_model(replace(model, params=weights), directory)

    monkeypatch.setattr(orbax, "save", save_other_borders)
    monkeypatch.setattr(LanguageModel, "write", write_other_weights)
    expected_files = read_files(name)
    with pytest.raises(OSError, match=f"Cannot write {name}/model: the data cannot be read back"):
        load_run(name).save(name, overwrite=True)
    assert read_files(name) == expected_files


def test_write_failure_inside_orbax_prints_one_line():
    script = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); "
        "runpy.run_module('convert.to_flax', run_name='__main__', alter_sys=True)"
    )
    Path("output").mkdir()
    process = subprocess.run(
        [sys.executable, "-B", "-c", script, "mini", "output/model"],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert process.stderr == f"error: Cannot write output/model: {os.strerror(errno.EFBIG)}.\n"
    assert process.returncode == 2
    assert not list(Path("output").iterdir())


def test_full_disk_preserves_earlier_run_and_still_prints_scores(monkeypatch, capsys):
    expected_files = read_files("regressor/model")
    monkeypatch.setattr(orbax, "save", raise_disk_full)
    with pytest.raises(SystemExit, match="2"):
        run_module("jaxft.finetune", TRAIN_REGRESSOR)
    output, errors = capsys.readouterr()
    assert "validation rows" in output
    assert errors.count("Training continues") == 1
    assert errors.endswith(f"error: Cannot write regressor/model: {NO_SPACE}.\n")
    assert read_files("regressor/model") == expected_files


def test_training_finishes_when_no_checkpoint_can_be_written(monkeypatch, capsys):
    monkeypatch.setattr("jaxft.training.checkpointing.SAVE_INTERVAL_FACTOR", 0)
    for name in ("write_orbax_directory", "save_orbax_step"):
        monkeypatch.setattr(f"jaxft.training.checkpointing.{name}", raise_disk_full)
    run_module("jaxft.finetune", f"{TRAIN_REGRESSOR} --out new")
    assert capsys.readouterr().err.count(NO_SPACE) == 1
    assert jaxft.load("new").metrics_["ended_by"] == "steps"


def test_checkpointer_recovers_after_full_disk(monkeypatch):
    checkpointer = Checkpointer("checkpoints")
    with checkpointer.acquire_lock():
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_text", raise_disk_full)
            with checkpointer.bind_fingerprint({"steps": 3}):
                assert checkpointer.read_fingerprint() is None
        save_step(checkpointer, 1)
    assert checkpointer.read_fingerprint()["steps"] == 3
    assert restore_step(checkpointer) == 1


def test_failed_checkpoint_is_deleted_and_earlier_one_is_restored(capsys):
    import resource

    checkpointer = Checkpointer("checkpoints")
    save_step(checkpointer, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        save_step(checkpointer, 2, size=10**6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Training continues without this checkpoint" in capsys.readouterr().err
    assert [path.name for path in Path("checkpoints").iterdir()] == ["step_1"]
    assert restore_step(checkpointer) == 1


@pytest.mark.parametrize(
    "file_name", ["metrics.json", pytest.param("report.html", marks=pytest.mark.slow)]
)
def test_resume_rewrites_metrics_and_report_after_failed_write(file_name, monkeypatch, capsys):
    write_text = Path.write_text

    def write_other_files(path, *arguments, **options):
        if path.name == file_name:
            raise_disk_full()
        return write_text(path, *arguments, **options)

    arguments = f"{TRAIN_REGRESSOR} --out new"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", write_other_files)
        with pytest.raises(SystemExit, match="2"):
            run_module("jaxft.finetune", arguments)
    assert capsys.readouterr().err.endswith(f"Cannot write new/{file_name}: {NO_SPACE}.\n")
    assert not Path("new", file_name).exists()
    expected_verdict = jaxft.load("new").verdict_

    run_module("jaxft.finetune", arguments.replace("--overwrite", "--resume"))
    assert "had finished already" in capsys.readouterr().out
    assert json.loads(Path("new/metrics.json").read_text())["verdict"] == expected_verdict
    assert "RMSE" in Path("new/report.html").read_text()


@pytest.mark.parametrize("name", PREDICT_MODULES)
def test_failed_predict_keeps_earlier_output(name, monkeypatch, capsys):
    def write_partially(frame, path, **_):
        path.write_text("partial")
        raise_disk_full()

    Path("output").mkdir()
    Path("output/predictions.csv").write_text("earlier")
    monkeypatch.setattr(pd.DataFrame, "to_csv", write_partially)
    with pytest.raises(SystemExit, match="2"):
        run_predict(name, "output/predictions.csv")
    assert f"Cannot write output/predictions.csv: {NO_SPACE}." in capsys.readouterr().err
    assert read_files("output") == {Path("output/predictions.csv"): b"earlier"}


@pytest.mark.parametrize(
    ("name", "output_path"),
    [
        ("regressor", "regressor/model/predictions.csv"),
        ("regressor", "regressor/metrics.json"),
        ("regressor", "regressor/report.html"),
        ("regressor", "paused/checkpoints/new/predictions.csv"),
        ("regressor", "models/tabicl/predictions.csv"),
        ("regressor", "link/predictions.csv"),
        ("gtl_finished", "gtl_finished/model/config.json"),
    ],
)
def test_predict_rejects_output_inside_saved_work(name, output_path, capsys):
    Path("link").symlink_to("regressor/model/state")
    expected_files = read_files(".")
    with pytest.raises(SystemExit, match="2"):
        run_predict(name, output_path)
    assert "belongs to a saved run or model" in capsys.readouterr().err
    assert read_files(".") == expected_files


@pytest.mark.parametrize("output_path", ["regressor/predictions.csv", "model/predictions.csv"])
def test_predict_writes_beside_a_model_and_into_unrelated_model_directory(output_path):
    run_predict("regressor", output_path)
    assert_close(pd.read_csv(output_path), EXPECTED["predictions"]["regressor"])


def test_atomic_write_keeps_symlinks_permissions_and_pipes():
    frame = pd.DataFrame({"a": [1]})
    Path("private.csv").touch(mode=0o600)
    Path("link.csv").symlink_to("private.csv")
    write_table(frame, Path("link.csv"))
    assert Path("private.csv").read_text() == "a\n1\n"
    assert stat.S_IMODE(Path("private.csv").stat().st_mode) == 0o600

    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_table(frame, Path("pipe"))
        assert reader.read() == "a\n1\n"
