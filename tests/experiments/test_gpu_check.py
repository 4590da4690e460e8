import os
import time
from functools import partial

import pytest

from experiments.speed.gpu import run_jobs
from jaxft import runtime


def test_run_jobs_reports_figures_exceptions_exits_and_timeouts():
    jobs = {
        "succeeds": partial(partial, dict, value=1),
        "raises": partial(int, "one"),
        "exits": partial(os._exit, 1),
        "hangs": partial(partial, time.sleep, 600),
    }
    results = {}
    run_jobs(jobs, 60, results.__setitem__, measure_timeout=2)
    assert results["succeeds"]["value"] == 1
    assert "ValueError" in results["raises"]["error"]
    assert results["exits"]["error"] == "the process exited"
    assert results["hangs"]["error"] == "timeout"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, None),
    ],
)
def test_configure_disables_preallocation_unless_requested(environment, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment := dict(environment))
        runtime.configure_runtime()
    assert environment.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected
