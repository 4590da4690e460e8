"""`python -m experiments.recipe_benchmark`"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from convert.to_torch import write_checkpoint
from experiments.baselines import make_catboost, make_tabpfn
from experiments.public_tables import REGRESSION_TABLES, read_public_table
from jaxft import load_model, save_model
from jaxft.checkpoints.loading import get_tuning_defaults
from jaxft.cli import run_command
from jaxft.config import FinetuneConfig, Task
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.schema import Schema
from jaxft.estimators import ESTIMATORS
from jaxft.storage import read_json, write_json

MAX_FIT_ROWS = 400
MAX_TEST_ROWS = 600
NOISE_FIT_ROWS = 150
LARGE_TEST_ROWS = 4000
SYNTHETIC_FEATURE_COUNT = 8
# The defaults were chosen on the first half of the public tables.
TABLES = {
    "chosen": "auto-mpg blood car churn cmc concrete credit-g diabetes diamonds glass heart "
    "hpc-jobs penguins splice vehicle",
    "held-out": "abalone bank calhousing chile-plebiscite eucalyptus horse-colic house-votes "
    "income jungle mushroom nursery olive-oil orange-juice titanic vertebral-column "
    "wine-quality-white",
    "noise": "noise",
    "large": "interactions",
}

MethodName = Literal["tabpfn", "untuned", "default", "catboost", "boosting"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Test log-loss or RMSE of jaxft, of tabpfn on the same weights, and of boosted trees."""

    model: str = "mini"
    data: Path = Path("data")
    """A directory whose subdirectories have the tables as NAME.csv, with the target last."""
    out: Path
    """The output directory. Runs found there are not repeated, so empty it after a change."""
    tables: Literal["chosen", "held-out", "noise", "large"] = "held-out"
    """Half of the public tables, random labels, or a synthetic problem with interactions."""
    large_rows: int = 40_000
    """The rows to fit in that problem."""
    seeds: tuple[int, ...] = (0, 1, 2)
    methods: tuple[MethodName, ...] = ("tabpfn", "untuned", "default", "catboost")
    """The first is the reference. boosting is scikit-learn's histogram gradient boosting."""
    rate_factors: tuple[float, ...] = ()
    """Adds the default recipe, with the model's default learning rate times each of these."""
    folds: tuple[int, ...] = ()
    """Adds it with each of these numbers of folds."""
    peer_rates: tuple[float, ...] = ()
    """Adds tabpfn's fine-tuner at each of these rates. Its default is 1e-5."""


class Trial(NamedTuple):
    task: Task
    seed: int
    training: LabeledFrame
    test: LabeledFrame


# Returns the test rows' probabilities or means.
Method = Callable[[Trial], np.ndarray]


def run_benchmark(options: Options) -> None:
    with_jaxft = partial(_predict_with_jaxft, options.model)
    with_tabpfn = partial(_predict_with_tabpfn, options)
    available: dict[MethodName, Method] = {
        "tabpfn": partial(with_tabpfn, None),
        "untuned": partial(with_jaxft, {"steps": 0}),
        "default": partial(with_jaxft, {}),
        "catboost": lambda trial: _predict_encoded(
            lambda _: make_catboost(trial.task, trial.seed), trial
        ),
        "boosting": lambda trial: _predict_encoded(
            lambda _: HistGradientBoostingClassifier(random_state=trial.seed), trial
        ),
    }
    methods = (
        {name: available[name] for name in options.methods}
        | {
            f"rate x{factor:g}": partial(_predict_with_rate_factor, options, factor)
            for factor in options.rate_factors
        }
        | {f"{count} folds": partial(with_jaxft, {"folds": count}) for count in options.folds}
        | {f"fine-tuner {rate:g}": partial(with_tabpfn, rate) for rate in options.peer_rates}
    )
    results = [
        _score_method(options, table, seed, name, method)
        for table in TABLES[options.tables].split()
        for seed in options.seeds
        for name, method in methods.items()
    ]
    _print_summary(pd.DataFrame(results), options.methods[0])


def _score_method(
    options: Options, table: str, seed: int, name: str, method: Method
) -> dict[str, Any]:
    size = f" {options.large_rows}" if options.tables == "large" else ""
    file = options.out / f"{Path(options.model).stem} {table}{size} {seed} {name}.json"
    if not file.exists():
        trial = make_trial(options, table, seed)
        start_time = time.monotonic()
        predictions = method(trial)
        if trial.task == "regression":
            loss = root_mean_squared_error(trial.test.y.astype(float), predictions)
        else:
            loss = log_loss(trial.test.y, predictions, labels=np.unique(trial.training.y))
        result = {"table": table, "seed": seed, "method": name, "loss": loss}
        write_json(file, result | {"seconds": time.monotonic() - start_time})
        print(*read_json(file).values(), flush=True)
    return read_json(file)


def make_trial(options: Options, table: str, seed: int) -> Trial:
    """Split a public table, or draw a synthetic one."""
    task = "regression" if table in REGRESSION_TABLES else "classification"
    if options.tables == "noise":
        training_count, test_count = NOISE_FIT_ROWS, MAX_TEST_ROWS
        rows = _make_synthetic_rows(training_count + test_count, seed, signal=0)
    elif options.tables == "large":
        training_count, test_count = options.large_rows, LARGE_TEST_ROWS
        rows = _make_synthetic_rows(training_count + test_count, seed, signal=1)
    else:
        rows = read_public_table(options.data, table)
        training_count = min(MAX_FIT_ROWS, 3 * len(rows.y) // 4)
        test_count = min(MAX_TEST_ROWS, len(rows.y) - training_count)
    indices = train_test_split(
        np.arange(len(rows.y)),
        train_size=training_count,
        test_size=test_count,
        stratify=None if task == "regression" else rows.y,
        random_state=seed,
    )
    return Trial(task, seed, *(rows.take(np.array(part)) for part in indices))


def _make_synthetic_rows(row_count: int, seed: int, signal: float) -> LabeledFrame:
    """Draw labels from a logit with products, a threshold and a sine. One feature is unused."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, SYNTHETIC_FEATURE_COUNT))
    a, b, c, d, e, f, g, _ = x.T
    logits = 1.5 * a * b + np.where(c > 0, d, -d) + np.sin(2 * e) + 0.5 * f * g**2
    y = rng.random(row_count) < expit(signal * logits)
    return LabeledFrame(pd.DataFrame(x), pd.Series(y.astype(int)))


def _predict_with_jaxft(model: str, overrides: dict[str, Any], trial: Trial) -> np.ndarray:
    estimator = ESTIMATORS[trial.task](model, random_state=trial.seed, verbose=False, **overrides)
    return _predict(estimator.fit(trial.training.x, trial.training.y), trial.test.x)


def _predict_with_rate_factor(options: Options, factor: float, trial: Trial) -> np.ndarray:
    """A rate that is given as an option would not be corrected, so this saves it with the model."""
    model = load_model(options.model, trial.task)
    defaults = get_tuning_defaults(FinetuneConfig(options.model), model)
    defaults = replace(defaults, learning_rate=factor * defaults.learning_rate)
    with TemporaryDirectory() as directory:
        save_model(model.replace(defaults=defaults), f"{directory}/model")
        return _predict_with_jaxft(f"{directory}/model", {}, trial)


def _predict_with_tabpfn(options: Options, rate: float | None, trial: Trial) -> np.ndarray:
    checkpoint = options.out / f"{Path(options.model).stem}-{trial.task}.ckpt"
    if not checkpoint.exists():
        write_checkpoint(load_model(options.model, trial.task), checkpoint)
    make_estimator = partial(make_tabpfn, checkpoint, trial.task, trial.seed, learning_rate=rate)
    with warnings.catch_warnings(action="ignore"):
        return _predict_encoded(make_estimator, trial)


def _predict_encoded(make_estimator: Callable[[list[int]], Any], trial: Trial) -> np.ndarray:
    """Fit `make_estimator(categorical_indices)` on the same ordinal codes as jaxft's."""
    schema = Schema.infer(trial.training, FinetuneConfig(), trial.task)
    table = schema.encode(trial.training)
    estimator = make_estimator(np.flatnonzero(table.categorical).tolist())
    estimator.fit(table.x, table.y)
    return _predict(estimator, schema.encode_features(trial.test.x))


def _predict(estimator: Any, x: Any) -> np.ndarray:
    return getattr(estimator, "predict_proba", estimator.predict)(x)


def _print_summary(results: pd.DataFrame, reference: str) -> None:
    losses = results.pivot_table("loss", ["table", "seed"], "method", sort=False)
    changes = 100 * (losses.div(losses[reference], axis=0) - 1)
    table_losses = losses.groupby("table", sort=False).mean()
    table_changes = 100 * (table_losses.div(table_losses[reference], axis=0) - 1)
    summary = pd.DataFrame(
        {
            "mean": changes.mean(),
            "median": changes.median(),
            "worst table": table_changes.max(),
            "worst run": changes.max(),
            "runs 2% behind": (changes > 2).sum(),
            "seconds": results.groupby("method").seconds.mean(),
        }
    )
    print(f"\nChange in test loss from that of {reference}, in percent")
    print(table_changes.round(1).to_string(), summary.round(1).to_string(), sep="\n\n")


if __name__ == "__main__":
    run_command(Options, run_benchmark)
