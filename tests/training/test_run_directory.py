"""The rules of --resume and --overwrite, with a stub run format and no training."""

import json

import pytest

from jaxft import Checkpointer, InputError, StopReason
from jaxft.training.run_directory import RunDirectory, RunFormat

FINGERPRINT = {"seed": 0}


def read_metrics(path):
    metrics_path = path / "metrics.json"
    return json.loads(metrics_path.read_text()) if metrics_path.exists() else None


def check_destination(path, *, overwrite):
    if read_metrics(path) and not overwrite:
        raise InputError("The run exists.")


def make_directory(path, *, resume=False, overwrite=False):
    run_format = RunFormat(check_destination, read_metrics)
    return RunDirectory(path=path, run_format=run_format, resume=resume, overwrite=overwrite)


def save_run(path, stop_reason):
    directory = make_directory(path)
    with directory.open(), directory.checkpointer.bind_fingerprint(FINGERPRINT):
        (directory.checkpointer.directory / "step_1").mkdir()
        metrics = {"conditions": FINGERPRINT, "ended_by": stop_reason}
        (path / "metrics.json").write_text(json.dumps(metrics))
        directory.finish(stop_reason)


@pytest.mark.parametrize("stop_reason", StopReason)
def test_only_paused_run_retains_checkpoints_and_resumes(stop_reason, tmp_path, capsys):
    save_run(tmp_path, stop_reason)
    is_paused = stop_reason in (StopReason.TIME_LIMIT, StopReason.INTERRUPTED)
    assert ("--resume" in capsys.readouterr().out) == is_paused
    directory = make_directory(tmp_path, resume=True)
    assert directory.read_fingerprint()["seed"] == 0
    with directory.open():
        assert directory.has_finished(FINGERPRINT) != is_paused
    assert (tmp_path / "checkpoints/step_1").exists() == is_paused


@pytest.mark.parametrize(
    ("stop_reason", "message"), [("steps", "run exists"), ("interrupted", "unfinished run")]
)
def test_existing_run_requires_resume_or_overwrite(stop_reason, message, tmp_path):
    save_run(tmp_path, stop_reason)
    with pytest.raises(InputError, match=message), make_directory(tmp_path).open():
        pass
    directory = make_directory(tmp_path, overwrite=True)
    assert directory.read_fingerprint() is None
    with directory.open():
        assert not directory.has_finished({"seed": 1})
        assert not (tmp_path / "checkpoints/step_1").exists()


def test_finished_run_with_other_fingerprint_is_rejected_unless_overwritten(tmp_path):
    save_run(tmp_path, "steps")
    with pytest.raises(InputError, match=r"'seed' \(0, now 1\)"):
        make_directory(tmp_path, resume=True).has_finished({"seed": 1})
    assert not make_directory(tmp_path, resume=True, overwrite=True).has_finished({"seed": 1})


def test_paused_run_without_checkpoints_restarts(tmp_path):
    save_run(tmp_path, "time limit")
    Checkpointer(tmp_path / "checkpoints").delete_all()
    assert not make_directory(tmp_path, resume=True).has_finished(FINGERPRINT)


def test_unrelated_checkpoint_directory_is_rejected_and_unchanged(tmp_path):
    path = tmp_path / "checkpoints/step_1"
    path.parent.mkdir()
    path.write_text("unrelated")
    directory = make_directory(tmp_path, overwrite=True)
    with pytest.raises(InputError, match="not a run's checkpoints"), directory.open():
        pass
    assert path.read_text() == "unrelated"


def test_locked_directory_is_rejected(tmp_path):
    with (
        make_directory(tmp_path).open(),
        pytest.raises(InputError, match="Another run"),
        make_directory(tmp_path, resume=True).open(),
    ):
        pass


def test_failed_run_removes_only_the_directories_that_it_created(tmp_path):
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError), make_directory(tmp_path / "runs/new/run").open():
        raise InputError("Invalid data.")
    assert list(tmp_path.rglob("*")) == [tmp_path / "runs"]
