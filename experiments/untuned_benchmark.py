"""`python -m experiments.untuned_benchmark`"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.baselines import make_catboost
from experiments.public_tables import read_public_table
from jaxft import Model, Table, configure_runtime, load_model
from jaxft.cli import run_command
from jaxft.config import FinetuneConfig, Task
from jaxft.data.preprocessing import PredictionOptions
from jaxft.data.schema import Schema
from jaxft.finetuning.ensemble import Predictor

MAX_ROWS = 1000
TEST_FRACTION = 0.2
TABLES = {
    "classification": "blood churn credit-g diabetes splice car heart cmc vehicle glass",
    "regression": "abalone auto-mpg concrete diamonds wine-quality-white",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Test log-loss or RMSE of an untuned model, beside three baselines at their defaults."""

    model: str
    task: Task | None = None
    """Which model of a name that has two; the default is the classifier."""
    data: Path = Path("data")
    """A directory whose subdirectories have the tables as NAME.csv, with the target last."""
    seeds: int = 5
    derived_columns: bool = False
    """Use the estimators' default views. Without them, the scores are the network's own."""


def run_benchmark(options: Options) -> None:
    configure_runtime()
    model = load_model(options.model, options.task)
    views = PredictionOptions(derived_columns=options.derived_columns)
    results = {}
    for name in TABLES[model.task].split():
        rows = read_public_table(options.data, name)
        # Only the columns' types and codes come from all the rows.
        table = Schema.infer(rows, FinetuneConfig(), model.task).encode(rows)
        scores = [_score_split(model, table, seed, views) for seed in range(options.seeds)]
        results[name] = pd.DataFrame(scores).mean()
    table = pd.DataFrame(results).T
    print(table.round(3).to_string())
    if model.task == "classification":
        print("Means:", table.mean().round(3).to_dict())
    win_counts = table.drop(columns="model").gt(table["model"], axis=0).sum()
    print(f"Of {len(table)} tables, the model wins against:", win_counts.to_dict())


def _score_split(
    model: Model, table: Table, seed: int, views: PredictionOptions
) -> dict[str, float]:
    row_count = min(len(table), MAX_ROWS)
    test_count = round(TEST_FRACTION * row_count)
    indices = train_test_split(
        np.arange(len(table)),
        train_size=row_count - test_count,
        test_size=test_count,
        stratify=table.strata,
        random_state=seed,
    )
    training, test = (table.take(np.array(split)) for split in indices)
    if table.is_regression:
        estimators = {"linear": Ridge(), "forest": RandomForestRegressor(random_state=seed)}
    else:
        estimators = {
            "linear": LogisticRegression(max_iter=1000),
            "forest": RandomForestClassifier(random_state=seed),
        }
    baselines = {
        name: make_pipeline(SimpleImputer(), StandardScaler(), estimator)
        for name, estimator in estimators.items()
    }
    baselines["catboost"] = make_catboost(model.task, seed)
    predictor = Predictor.from_base_model(model, training, views)
    predictions = {"model": predictor.predict_points(test.x)}
    for name, baseline in baselines.items():
        baseline.fit(training.x, training.y)
        predict = baseline.predict if table.is_regression else baseline.predict_proba
        predictions[name] = np.asarray(predict(test.x))
    metric = root_mean_squared_error if table.is_regression else log_loss
    return {name: float(metric(test.y, values)) for name, values in predictions.items()}


if __name__ == "__main__":
    run_command(Options, run_benchmark)
