"""Small tables for tests."""

import numpy as np
import pandas as pd

from jaxft.config import FinetuneConfig
from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.schema import Schema
from jaxft.data.table import Table
from jaxft.generators.base import TableSampler


def make_numeric_table(row_count=60, feature_count=5, class_count=3, seed=0):
    """Return normal features, whose class is the quantile of the first feature."""
    x = np.random.default_rng(seed).normal(size=(row_count, feature_count))
    y = x[:, 0].argsort().argsort() * class_count // row_count
    return Table(x, y, np.zeros(feature_count, bool))


def make_label_table(y, groups=None, times=None):
    """Return a table with the labels `y` and one constant feature."""
    x = np.zeros((len(y), 1))
    return Table(x, np.asarray(y), np.zeros(1, bool), groups=groups, times=times)


def infer_schema(x, y, task="classification", **options):
    config = FinetuneConfig(**options)
    return Schema.infer(LabeledFrame.from_xy(x, y, config), config, task)


def encode_table(x, y, task="classification", **options):
    config = FinetuneConfig(**options)
    rows = LabeledFrame.from_xy(x, y, config)
    return Schema.infer(rows, config, task).encode(rows)


def make_episodes(table, row_count=None, feature_count=None):
    """Return classification episodes of the rows of `table`, by default of its shape."""
    shape = EpisodeShape(
        row_count=row_count or len(table),
        feature_count=feature_count or table.x.shape[1],
        class_count=10,
    )
    return Episodes(TableSampler((table,)), shape, seed=0)


def make_churn_frame(row_count=120, seed=0):
    """Return numbers, categories and missing values. `churn` depends on `spend` and `plan`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "spend": rng.lognormal(3, 1, row_count).round(2),
            "visits": rng.integers(0, 60, row_count).astype(float),
            "plan": rng.choice(["basic", "None", "plus"], row_count),
        }
    )
    frame["churn"] = np.where((frame.spend > 20) ^ (frame.plan == "plus"), "yes", "no")
    frame.loc[rng.random(row_count) < 0.1, "visits"] = np.nan
    frame.loc[rng.random(row_count) < 0.05, "plan"] = None
    return frame


def make_price_data(row_count=120, seed=0):
    """Return the churn features, and a regression target that depends on `spend` and `plan`."""
    x = make_churn_frame(row_count, seed).drop(columns="churn")
    noise = np.random.default_rng(seed + 1).normal(0, 3, row_count)
    return x, (100 + 20 * np.log(x.spend) + 15 * (x.plan == "plus") + noise).rename("price")


def make_noise_frame(row_count=200, seed=0):
    """Return four normal features, and a label that is independent of them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 4)).round(2), columns=list("abcd"))
    return frame.assign(label=rng.choice(["no", "yes"], row_count))


def make_patient_frame(seed=0):
    """Return four similar rows for each of 60 patients, whose labels are random."""
    rng = np.random.default_rng(seed)
    frame = pd.concat([make_noise_frame(60, seed).assign(patient_id=range(60))] * 4)
    frame[list("abcd")] += rng.normal(0, 0.1, (len(frame), 4)).round(2)
    return frame.sample(frac=1, random_state=seed, ignore_index=True)


def make_random_walk_frame(row_count=200, seed=0):
    """Return noise features, a daily date, and a label that is a random walk along it."""
    steps = np.random.default_rng(seed + 1).normal(size=row_count)
    dates = pd.date_range("2023-01-01", periods=row_count)
    return make_noise_frame(row_count, seed).assign(date=dates, label=steps.cumsum())


def make_mortality_frame(row_count=400, seed=0):
    """Return an imbalanced table, in which `died` depends on `age` and `lactate` but not `ward`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 95, row_count),
            "lactate": rng.uniform(0.5, 6, row_count).round(2),
            "ward": rng.choice(["general", "icu", "surgery"], row_count),
        }
    )
    logits = 0.07 * frame.age + 0.5 * frame.lactate - 8.3 + rng.logistic(size=row_count)
    return frame.assign(died=np.where(logits > 0, "yes", "no"))
