"""Edge-case tables, through every generator and through fine-tuning."""

import numpy as np
import pandas as pd
import pytest

from jaxft import FinetunedClassifier, finetune, predict
from jaxft.cli import run_command
from jaxft.config import FinetuneConfig
from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.preprocessing import DEFAULT_OPTIONS
from jaxft.data.splits import Folds
from jaxft.generators.augment import Augment
from jaxft.generators.base import FitRequest
from jaxft.generators.mixed import Mixed
from jaxft.generators.raw import Raw
from jaxft.generators.scm import SCM
from jaxft.generators.teacher import Teacher
from tests.tables import make_numeric_table

GENERATORS = {
    "raw": Raw(),
    "augment": Augment(),
    "mixed": Mixed(mixtures=1, classifiers=2),
    "teacher": Teacher(),
    "scm": SCM(discovery_runs=1, graphs=1, qualities=("GOOD",)),
}
BASE = make_numeric_table(100, feature_count=4)
X = pd.DataFrame(BASE.x).add_prefix("x")
RANKS = BASE.x[:, 0].argsort().argsort()

TABLES = {
    "nonconsecutive labels": (X, np.array([0, 1, 2, 4, 5, 6])[RANKS * 6 // 100]),
    "classes of 60, 38 and 2": (X, np.repeat(["a", "b", "c"], [60, 38, 2])[RANKS]),
    "classes of 60, 39 and 1": (X, np.repeat(["a", "b", "c"], [60, 39, 1])[RANKS]),
    "missing, constant and infinite values": (
        X.assign(x1=X.x1.mask(X.index == 3, np.inf), empty=np.nan, constant=7),
        RANKS > 40,
    ),
    "only strings": (X.map(lambda value: "abcde"[int(np.clip(value + 2, 0, 4))]), BASE.y),
    "float16": (X.astype("float16"), BASE.y),
    "25 classes": (X, RANKS // 4),
}
# All tables compile to the same shapes, so the quick suite fits only this one.
QUICK_TABLE = "missing, constant and infinite values"


def mark_slow_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


# Generators that fit models take seconds for each table, and SCM also starts a subprocess.
GENERATOR_CASES = [
    mark_slow_unless(
        generator in ("raw", "augment") or (generator != "scm" and name == QUICK_TABLE),
        name,
        generator,
    )
    for name in TABLES
    for generator in GENERATORS
]
# A random network does not learn 25 classes from 3 rows each. A test below uses a pretrained one.
FIT_CASES = [mark_slow_unless(name == QUICK_TABLE, name) for name in TABLES if name != "25 classes"]


def encode_hard_table(name):
    config = FinetuneConfig()
    rows = LabeledFrame.from_xy(*TABLES[name], config)
    return encode_without_leaks(rows, config, "classification")


def predict_uniform(context, x):
    class_count = len(np.unique(context.y))
    return np.full((len(x), class_count), 1 / class_count)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TABLES)
def test_schema_preserves_labels_and_their_type(name):
    schema, table = encode_hard_table(name)
    _, y = TABLES[name]
    assert table.x.shape == (100, 4)
    np.testing.assert_array_equal(schema.target.classes, np.unique(y))
    assert repr(schema.target.decode(table.y).tolist()) == repr(y.tolist())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "generator"), GENERATOR_CASES)
def test_generator_yields_valid_episodes_with_every_class(name, generator):
    _, table = encode_hard_table(name)
    [split] = Folds.from_table(table, 1, np.random.default_rng(0)).splits
    training = table.take(split.train_indices)
    shape = EpisodeShape(row_count=len(training), feature_count=4, class_count=10)
    request = FitRequest(rows=shape.row_count, jobs=1, backbone=predict_uniform)
    sampler = GENERATORS[generator].fit(training, request)

    # Augmentation predicts other columns, so it has other classes.
    if generator != "augment":
        assert set(sampler.sample(np.random.default_rng(0), shape.row_count).y) == set(table.y)
    for index in range(8):
        episode = Episodes(sampler, shape, seed=0, view=DEFAULT_OPTIONS.get_plain_view(index))(
            index
        )
        codes = np.unique(episode.y_context[: episode.context_rows])
        assert 2 <= len(codes) <= shape.class_count
        np.testing.assert_array_equal(codes, np.arange(len(codes)))
        assert np.isfinite(episode.x_context[: episode.context_rows]).mean() > 0.95
        y_query = episode.y_query[episode.y_query.any(axis=1)]
        if generator == "augment":
            # It samples between half of the rows and all of them.
            assert shape.query_row_count / 2 < len(y_query) <= shape.query_row_count
        else:
            assert len(y_query) == shape.query_row_count
        np.testing.assert_allclose(y_query[:, codes].sum(axis=1), 1, rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FIT_CASES)
def test_fit_decreases_loss_and_predicts_every_class(name, tiny_checkpoint):
    x, y = TABLES[name]
    options = {"steps": 20, "learning_rate": 3e-3, "fallback": False}
    classifier = FinetunedClassifier(tiny_checkpoint, "raw", **options).fit(x, y)

    history = classifier.metrics_["history"]
    assert classifier.metrics_["ended_by"] == "steps"
    assert history[-1]["validation_loss"] < 0.8 * history[0]["validation_loss"]
    np.testing.assert_array_equal(classifier.classes_, np.unique(y))
    probabilities = classifier.predict_proba(x[:9])
    assert probabilities.shape == (9, len(np.unique(y)))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert type(classifier.predict(x[:1]).tolist()[0]) is type(y.tolist()[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_commands_match_estimator(name, tiny_checkpoint, tmp_path, monkeypatch):
    x, y = TABLES[name]
    if name == "float16":
        x = x.astype(float)
    monkeypatch.chdir(tmp_path)
    x.assign(y=y).to_csv("table.csv", index=False)
    flags = f"--data table.csv --target y --model {tiny_checkpoint} --generator raw --steps 5"
    run_command(finetune.Options, finetune.finetune, [*flags.split(), "--no-fallback"])
    run_command(predict.Options, predict.predict, ["run", "--data", "table.csv"])

    classifier = FinetunedClassifier(tiny_checkpoint, "raw", steps=5, fallback=False).fit(x, y)
    predictions = pd.read_csv("predictions.csv")
    assert list(predictions) == ["prediction", *(f"proba_{label}" for label in np.unique(y))]
    np.testing.assert_allclose(predictions.iloc[:, 1:], classifier.predict_proba(x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [11, 25])
def test_classifier_separates_more_classes_than_network_outputs(class_count):
    rng = np.random.default_rng(0)
    y = np.arange(400) % class_count
    x = rng.normal(size=(class_count, 4))[y] + rng.normal(0, 0.1, (400, 4))
    classifier = FinetunedClassifier("mini", "raw", steps=10).fit(x[:300], y[:300])
    assert classifier.score(x[300:], y[300:]) > 0.7
    assert classifier.metrics_["history"][-1]["validation_loss"] < 0.6 * np.log(class_count)


@pytest.mark.slow
def test_fit_on_random_labels_at_high_learning_rate_selects_base_model():
    table = make_numeric_table(120)
    y = np.random.default_rng(1).integers(2, size=120)
    tuned = FinetunedClassifier("mini", "raw", steps=30, learning_rate=1e-2).fit(table.x, y)
    base = FinetunedClassifier("mini", steps=0).fit(table.x, y)
    np.testing.assert_array_equal(tuned.predict_proba(table.x), base.predict_proba(table.x))


@pytest.mark.slow
def test_fit_accepts_one_row_more_than_largest_episode(tiny_checkpoint):
    table = make_numeric_table(533)
    classifier = FinetunedClassifier(tiny_checkpoint, "raw", steps=2)
    classifier.fit(table.x[:513], table.y[:513], X_val=table.x[513:], y_val=table.y[513:])
    assert sum(classifier.metrics_["episode"].values()) == 512
    assert classifier.metrics_["ended_by"] == "steps"


def test_fit_drops_and_reports_rows_with_missing_target(tiny_checkpoint, capsys):
    y = pd.Series(BASE.y, dtype="Int64", name="grade").mask(X.index < 3)
    classifier = FinetunedClassifier(tiny_checkpoint, steps=0).fit(X, y)
    assert "Left out 3 rows that have no 'grade'" in capsys.readouterr().err
    assert classifier.metrics_["rows"]["without_target"] == 3
    assert classifier.classes_.tolist() == [0, 1, 2]
