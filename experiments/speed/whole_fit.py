"""Time a whole process (import, fit, predict) of jaxft and of `tabpfn`, on the same weights."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from experiments.public_tables import find_public_file
from experiments.speed.processes import measure_seconds, run_in_subprocess
from jaxft.config import FinetuneConfig, Task

MAX_TEST_ROWS = 500


class TableSpec(NamedTuple):
    # Training and test rows together.
    row_count: int
    task: Task = "classification"


# The defaults were chosen on the first set, and only checked on the second.
TABLES = {
    "chosen": {
        "glass": TableSpec(200),
        "auto-mpg": TableSpec(398, "regression"),
        "diabetes": TableSpec(460),
        "splice": TableSpec(400),
        "blood": TableSpec(748),
        "vehicle": TableSpec(600),
        "heart": TableSpec(700),
        "concrete": TableSpec(800, "regression"),
        "car": TableSpec(1000),
        "abalone": TableSpec(1200, "regression"),
    },
    "unseen": {
        "vertebral-column": TableSpec(200),
        "horse-colic": TableSpec(368),
        "calhousing": TableSpec(600, "regression"),
        "jungle": TableSpec(5000),
    },
}

SCRIPT = """
import sys, numpy, pandas
x, y, x_test = pandas.read_pickle(sys.argv[1])
{}
model.fit(x, y)
numpy.save(sys.argv[2], getattr(model, "predict_proba", model.predict)(x_test))
"""
ESTIMATORS = {
    ("jaxft", True): "import jaxft; model = jaxft.Finetuned{kind}({model!r}, verbose=False)",
    ("jaxft", False): "import jaxft; model = jaxft.Finetuned{kind}({model!r}, steps=0)",
    ("tabpfn", True): (
        "import torch, tabpfn.finetuning; model = tabpfn.finetuning.FinetunedTabPFN{kind}("
        "device='cuda' if torch.cuda.is_available() else 'cpu', learning_rate={learning_rate}, "
        "extra_{lower_kind}_kwargs={arguments})"
    ),
    ("tabpfn", False): "import tabpfn; model = tabpfn.TabPFN{kind}(**{arguments})",
}


class Fit(NamedTuple):
    """The scripts of both tools for one table, whose files are in `directory`."""

    scripts: Mapping[str, str]
    directory: Path
    y_test: np.ndarray
    task: Task

    def measure(self, tool: str) -> tuple[float, float]:
        """Return the seconds of one process, and its test log-loss or RMSE."""
        files = self.directory / "table.pickle", self.directory / f"{tool}.npy"
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(self.directory / "cache")}
        command = [sys.executable, "-c", self.scripts[tool], *files]
        seconds, process = measure_seconds(
            lambda: subprocess.run(command, env=environment, capture_output=True, text=True)
        )
        if process.returncode:
            raise RuntimeError(f"{tool} exited with {process.returncode}: {process.stderr[-2000:]}")
        metric = root_mean_squared_error if self.task == "regression" else log_loss
        return seconds, float(metric(self.y_test, np.load(files[1])))


def prepare_fit(
    frame: pd.DataFrame, spec: TableSpec, model: str, directory: Path, *, is_tuned: bool
) -> Fit:
    """Split `frame`, whose last column is the target, and convert `model` for `tabpfn`."""
    x = frame.iloc[:, :-1]
    y = frame.iloc[:, -1]
    test_count = min(MAX_TEST_ROWS, spec.row_count // 4)
    x_train, x_test, y_train, y_test = train_test_split(
        x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category")),
        y,
        train_size=spec.row_count - test_count,
        test_size=test_count,
        stratify=None if spec.task == "regression" else y,
        random_state=0,
    )
    (directory / "table.pickle").write_bytes(pickle.dumps((x_train, y_train, x_test)))
    checkpoint = directory / "model.ckpt"
    kind = "Regressor" if spec.task == "regression" else "Classifier"
    fields = {
        "kind": kind,
        "lower_kind": kind.lower(),
        "model": model,
        "learning_rate": run_in_subprocess(_convert_model, model, spec.task, checkpoint),
        "arguments": {"model_path": str(checkpoint), "ignore_pretraining_limits": True},
    }
    scripts = {
        tool: SCRIPT.format(ESTIMATORS[tool, is_tuned].format_map(fields))
        for tool in ("jaxft", "tabpfn")
    }
    return Fit(scripts, directory, np.asarray(y_test), spec.task)


def benchmark_whole_fits(data: Path | None, tables: str, model: str, *, is_tuned: bool) -> None:
    """Print the seconds and the test loss of both tools, for each of `TABLES[tables]`."""
    if data is None:
        print("\nWhole fits are skipped without --data.")
        return
    print(f"\nA whole {'default' if is_tuned else 'untuned'} fit of {model}, {tables} tables")
    rows = {}
    for name, spec in TABLES[tables].items():
        frame = pd.read_csv(find_public_file(data, name))
        with TemporaryDirectory() as directory:
            fit = prepare_fit(frame, spec, model, Path(directory), is_tuned=is_tuned)
            cold_seconds, _ = fit.measure("jaxft")
            warm_seconds, loss = fit.measure("jaxft")
            peer_seconds, peer_loss = fit.measure("tabpfn")
        rows[name] = {
            "empty cache": peer_seconds / cold_seconds,
            "filled cache": peer_seconds / warm_seconds,
            "loss ratio": loss / peer_loss,
        }
        print(
            f"  {name} ({spec.row_count} x {frame.shape[1] - 1}): jaxft {cold_seconds:.1f} s, then "
            f"{warm_seconds:.1f} s, loss {loss:.4g}; tabpfn {peer_seconds:.1f} s, {peer_loss:.4g}",
            flush=True,
        )
    print(pd.DataFrame(rows).T.agg(["min", "median", "max"]).round(2).to_string())


def _convert_model(name: str, task: Task, checkpoint: Path) -> float:
    """Write the model as a file that `tabpfn` loads, and return its default learning rate."""
    from convert.to_torch import write_checkpoint
    from jaxft import load_model
    from jaxft.checkpoints.loading import get_tuning_defaults

    model = load_model(name, task)
    write_checkpoint(model, checkpoint)
    return get_tuning_defaults(FinetuneConfig(name), model).learning_rate
