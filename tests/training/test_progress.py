from types import SimpleNamespace

import pytest

from jaxft.progress import track_progress
from jaxft.training import progress
from jaxft.training.progress import DeadlineExceededError, ProgressDisplay


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def run_nested_loops(clock, seconds_per_item):
    for _ in track_progress(range(10), "models"):
        for _ in track_progress(range(2), "views"):
            clock.seconds += seconds_per_item / 2


def test_long_phase_reports_its_outermost_loop_with_an_eta(clock, capsys):
    with ProgressDisplay(verbose=True).show_phase("Fitting"):
        run_nested_loops(clock, 3)
    assert capsys.readouterr().err.splitlines() == [
        "Fitting: models 2/10  ETA 0:00:24",
        "Fitting: models 6/10  ETA 0:00:12",
    ]


@pytest.mark.parametrize(("verbose", "seconds_per_item"), [(True, 0.1), (False, 3)])
def test_short_or_quiet_phase_prints_nothing(verbose, seconds_per_item, clock, capsys):
    with ProgressDisplay(verbose=verbose).show_phase("Fitting"):
        run_nested_loops(clock, seconds_per_item)
    assert capsys.readouterr().err == ""


def test_deadline_ends_loops_only_within_its_phase(clock):
    phase = ProgressDisplay(verbose=False).show_phase("Fitting", deadline=7)
    with pytest.raises(DeadlineExceededError), phase:
        run_nested_loops(clock, 4)
    assert clock.seconds == 8
    run_nested_loops(clock, 4)
    assert clock.seconds == 48
