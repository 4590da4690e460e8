"""Slow tests on public benchmark tables, whose last column is the target."""

import os
from pathlib import Path

import numpy as np
import pytest

from experiments.public_tables import REGRESSION_TABLES, read_public_table
from jaxft import FinetunedClassifier
from jaxft.config import FinetuneConfig
from jaxft.estimators import ESTIMATORS
from jaxft.generators.registry import GENERATORS, get_generator

DATA_DIRECTORY = Path(os.environ.get("JAXFT_DATA", "")).resolve()
TABLE_PATHS = (
    sorted(DATA_DIRECTORY.glob("*/*.csv")) if "JAXFT_DATA" in os.environ else [Path("no-data")]
)

pytestmark = pytest.mark.skipif(
    "JAXFT_DATA" not in os.environ, reason="JAXFT_DATA is not set to the tables' directory"
)


def split_public_table(path, fraction):
    task = "regression" if path.stem in REGRESSION_TABLES else "classification"
    rows = read_public_table(DATA_DIRECTORY, path.stem)
    return task, *rows.split(fraction, FinetuneConfig(), task)


class SpyGenerator:
    def __init__(self, name):
        self.name = name

    def fit(self, table, request):
        self.table = table
        return get_generator(self.name).fit(table, request)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("path", TABLE_PATHS, ids=lambda path: path.stem)
def test_generator_receives_only_training_rows_and_prints_nothing(
    path, name, tiny_checkpoint, tiny_regressor, capfd
):
    task, training, validation = split_public_table(path, 0.25)
    model = tiny_regressor if task == "regression" else tiny_checkpoint
    generator = SpyGenerator(name)
    estimator = ESTIMATORS[task](model, generator, steps=5, verbose=False)
    estimator.fit(training.x, training.y, X_val=validation.x, y_val=validation.y)

    assert estimator.metrics_["history"][-1]["step"] == 5
    np.testing.assert_array_equal(
        generator.table.x, estimator.run_.schema.encode_features(training.x)
    )
    assert capfd.readouterr() == ("", "")


def test_mixed_generator_significantly_decreases_test_loss_on_vehicle():
    _, training, test = split_public_table(DATA_DIRECTORY / "corpus" / "vehicle.csv", 0.2)
    classifier = FinetunedClassifier("mini", "mixed").fit(training.x, training.y)
    assert classifier.evaluate(test.x, test.y)["change"]["log_loss"]["high"] < 0
