"""Detection of leaking rows and columns, without a model."""

import numpy as np
import pandas as pd
import pytest

from jaxft.config import FinetuneConfig
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.leakage.columns import encode_without_leaks
from jaxft.data.leakage.duplicates import count_leaked_rows, has_copies
from jaxft.data.leakage.rows import RowStructure, detect_row_structure
from jaxft.data.table import Table
from tests.tables import make_episodes, make_noise_frame, make_patient_frame, make_random_walk_frame

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


def detect_structure(frame, task="classification", **options):
    config = FinetuneConfig(**options)
    rows = LabeledFrame.from_xy(frame.drop(columns="label"), frame.label, config)
    return detect_row_structure(rows, config, task)


def get_column_types(frame, task="classification", **options):
    rows, structure = detect_structure(frame, task, **options)
    schema, table = encode_without_leaks(rows, structure.apply(FinetuneConfig(**options)), task)
    np.testing.assert_array_equal(table.x, schema.encode(rows).x)
    return {column.name: column.kind for column in schema.columns}


def make_vote_frame(row_count=400, seed=0):
    """Return twelve votes that follow the party, so that many rows repeat."""
    rng = np.random.default_rng(seed)
    party = rng.random(row_count) < 0.6
    votes = party[:, None] ^ (rng.random((row_count, 12)) < np.linspace(0.03, 0.3, 12))
    return pd.DataFrame(np.where(votes, "y", "n")).add_prefix("vote_").assign(label=party)


def make_survey_frame(row_count=500, seed=0):
    """Return a few categories and a rounded age, with a noisy label."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "cabin": rng.choice(list("abc"), row_count, p=[0.2, 0.2, 0.6]),
            "port": rng.choice(list("pqrs"), row_count),
            "sex": rng.choice(["f", "m"], row_count),
            "age": rng.normal(30, 8, row_count).round(),
        }
    )
    return frame.assign(label=(frame.sex == "f") ^ (rng.random(row_count) < 0.2))


def make_one_hot_frame(seed):
    frame = make_survey_frame(seed=seed).drop(columns="age")
    return pd.get_dummies(frame, columns=["cabin", "port", "sex"], dtype=int)


def make_recoded_frame(seed):
    frame = make_survey_frame(seed=seed)
    return frame.assign(months=12 * frame.age, deck=frame.cabin + "-deck", town=frame.port + "ton")


def encode_frame(frame):
    x = np.column_stack([pd.factorize(frame[name], sort=True)[0] for name in frame])
    is_label = frame.columns == "label"
    features = x[:, ~is_label].astype(float)
    return Table(features, x[:, is_label][:, 0], np.zeros(features.shape[1], bool))


NATURAL_REPEATS = [make_vote_frame, make_survey_frame, make_one_hot_frame, make_recoded_frame]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make_frame", NATURAL_REPEATS)
def test_natural_repeats_are_neither_grouped_nor_rejected(make_frame, seed):
    frame = make_frame(seed=seed)
    assert frame.duplicated().mean() > 0.1
    rows, structure = detect_structure(frame)
    assert (rows.groups, structure) == (None, RowStructure())
    training, test = map(encode_frame(frame).take, np.split(np.arange(len(frame)), [300]))
    assert count_leaked_rows(test, training) == 0


@pytest.mark.parametrize("make_frame", [make_vote_frame, make_survey_frame, make_noise_frame])
def test_appended_table_and_reused_training_rows_are_detected(make_frame):
    table = encode_frame(make_frame())
    assert has_copies(table.concatenate_rows(table))
    assert count_leaked_rows(table.take(np.arange(80)), table) == 80


def test_training_table_is_rejected_even_if_every_row_repeats_naturally():
    table = encode_frame(make_one_hot_frame(seed=0))
    assert count_leaked_rows(table.take(np.arange(len(table))[::-1]), table) == len(table)


def test_count_leaked_rows_detects_few_continuous_rows():
    table = encode_frame(make_noise_frame(300))
    assert count_leaked_rows(table.take(np.arange(197, 300)), table.take(np.arange(200))) == 3


COPY_PATTERNS = {
    "each row four times": lambda frame: pd.concat([frame[:60]] * 4),
    "a few rows twice": lambda frame: pd.concat([frame, frame[:5]]),
    "bootstrap": lambda frame: frame.sample(frac=1, replace=True, random_state=0),
    "new row numbers": lambda frame: pd.concat([frame[:60]] * 2).assign(record=range(120)),
    "new text ids": lambda frame: pd.concat([frame[:60]] * 2).assign(
        code=[f"r{index}" for index in range(120)]
    ),
    "missing values": lambda frame: pd.concat([frame.assign(a=frame.a.mask(frame.b > 0))] * 2),
}


@pytest.mark.parametrize("pattern", COPY_PATTERNS)
def test_copies_stay_on_one_side_of_splits_and_episodes(pattern):
    frame = COPY_PATTERNS[pattern](make_noise_frame())
    rows, structure = detect_structure(frame)
    assert structure.copy_count == frame.duplicated(["b", "c", "d"]).sum()
    training, test = rows.split(0.2, FinetuneConfig(), "classification")
    assert training.x.merge(test.x, on=["b", "c", "d"]).empty

    episode = make_episodes(encode_without_leaks(rows, FinetuneConfig(), "classification")[1])(0)
    context = episode.x_context[: episode.context_rows, 1:4]
    queries = episode.x_query[episode.y_query.any(axis=1), 1:4]
    assert len(queries) > 10
    assert not set(map(bytes, context)) & set(map(bytes, queries))


def test_groups_with_a_common_copy_merge():
    frame = make_noise_frame(60).assign(ward=np.arange(60) // 3)
    frame = pd.concat([frame, frame[:6].assign(ward=19)])
    rows, structure = detect_structure(frame, groups="ward")
    assert structure.copy_count == 6
    assert len(set(rows.groups[frame.ward.isin([0, 1, 19])])) == 1
    assert len(set(rows.groups)) == 18


IDENTIFIERS = {
    "patient_id": lambda index: f"P{index:03}",
    "customerID": lambda index: 1000 + 17 * index,
    "Subject": lambda index: index,
    "specimen": lambda index: f"S-{index}",
    "token": lambda index: f"{hash((index, 1)) % 16**12:012x}a",
    "who": lambda index: f"{'ABCDEFGH'[index % 8]}x {'ijklmnop'[index // 8]}son",
    "unit": lambda index: index,
}


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_repeated_identifier_becomes_the_groups(name):
    frame = make_patient_frame()
    frame[name] = frame.pop("patient_id").map(IDENTIFIERS[name])
    rows, structure = detect_structure(frame)
    assert structure == RowStructure(groups=name)
    assert get_column_types(frame)[name] == "groups"
    training, test = rows.split(0.2, FinetuneConfig(), "classification")
    assert not set(training.x[name]) & set(test.x[name])
    for override in ({"include": [name]}, {"categorical": [name]}, {"detect_leakage": False}):
        assert detect_structure(frame, **override)[1] == RowStructure()


def test_rows_without_an_identifier_are_separate_groups():
    frame = make_patient_frame()
    frame["patient_id"] = frame.patient_id.mask(frame.patient_id < 5)
    assert len(set(detect_structure(frame)[0].groups)) == 55 + 5 * 4


@pytest.mark.parametrize("seed", SEEDS)
def test_ordinary_columns_stay_features(seed):
    rng = np.random.default_rng(seed)
    frame = make_noise_frame(600, seed)
    frame = frame.assign(
        state=rng.choice([first + second for first in "ABCDEFG" for second in "HIJKLMN"], 600),
        store_id=rng.integers(12, size=600),
        humid=rng.integers(20, 90, 600),
        age=(40 + 8 * frame.a).round(),
        salary=np.sort(rng.choice(10**6, 600, replace=False)),
        flag=(frame.label == "yes") ^ (rng.random(600) < 0.04),
        score=rng.random(600) + (frame.label == "yes"),
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(600), "D"),
    )
    assert detect_structure(frame)[1] == RowStructure()
    assert set(get_column_types(frame).values()) == {"number", "category", "date"}


def test_integer_that_correlates_with_every_feature_is_not_an_identifier():
    rng = np.random.default_rng(0)
    size = rng.integers(60, size=400)
    frame = make_noise_frame(400)
    frame[list("abcd")] += size[:, None]
    assert detect_structure(frame.assign(size=size))[1] == RowStructure()


@pytest.mark.parametrize("seed", SEEDS)
def test_drifting_target_is_split_in_time(seed):
    frame = make_random_walk_frame(seed=seed).sample(frac=1, random_state=0)
    rows, structure = detect_structure(frame, "regression")
    assert structure == RowStructure(time_column="date")
    training, test = rows.split(0.2, FinetuneConfig(), "regression")
    assert training.x.date.max() < test.x.date.min()


def test_drift_is_detected_in_classes_behind_features_and_with_missing_dates():
    frame = make_random_walk_frame()
    above_median = frame.assign(label=frame.label > frame.label.median())
    assert detect_structure(above_median)[1].time_column == "date"
    trend = np.linspace(0, 3, len(frame))
    hidden = frame.assign(label=10 * frame.a.rank(pct=True) ** 1.1 * 5 + trend)
    assert detect_structure(hidden, "regression")[1].time_column == "date"
    rows, _ = detect_structure(frame.assign(date=frame.date.mask(frame.a > 1)), "regression")
    assert rows.split(0.2, FinetuneConfig(), "regression")[1].x.date.notna().all()


def test_birth_date_and_included_date_are_not_time_columns():
    frame = make_random_walk_frame()
    renamed = frame.rename(columns={"date": "date_of_birth"})
    assert detect_structure(renamed, "regression")[1] == RowStructure()
    assert detect_structure(frame, "regression", include=["date"])[1] == RowStructure()


COUNTERS = {
    "from one": lambda frame: frame.assign(n=frame.index + 1),
    "in tens, descending": lambda frame: frame.assign(n=90_000 - 10 * frame.index),
    "as floats": lambda frame: frame.assign(n=frame.index * 1.0),
    "two runs": lambda frame: frame.assign(n=frame.index + 10**6 * (frame.label == "yes")),
    "with a missing value": lambda frame: frame.assign(n=frame.index.where(frame.index != 7)),
    "shuffled subset": lambda frame: (
        frame.assign(n=frame.index).sample(frac=0.5, random_state=0).reset_index(drop=True)
    ),
    "sparse sample": lambda frame: frame.set_axis(frame.index**2).assign(n=frame.index**2 + 1),
    "copied with its row": lambda frame: pd.concat(
        [frame.assign(n=frame.index)] * 2, ignore_index=True
    ),
}


@pytest.mark.parametrize("pattern", COUNTERS)
def test_row_counter_is_dropped(pattern):
    frame = COUNTERS[pattern](make_noise_frame().sort_values("label", ignore_index=True))
    assert get_column_types(frame)["n"] in ("counter", "groups")
    assert get_column_types(frame, include=["n"])["n"] == "number"


def test_row_counter_is_retained_as_only_feature():
    frame = pd.DataFrame({"dose": range(50), "label": np.sin(np.arange(50) / 9)})
    assert get_column_types(frame, "regression") == {"dose": "number"}


CLASS_COPIES = {
    "codes": lambda label: label.map({"yes": 1, "no": 0}),
    "words": lambda label: label.map({"yes": "left", "no": "stayed"}),
    "with missing values": lambda label: label.mask(label.index % 5 == 0),
    "missing as a code": lambda label: label.where(label == "yes"),
}
NUMBER_COPIES = {
    "other unit": lambda label: (label / 1000).round(2),
    "logarithm": np.log,
    "negated": lambda label: -label.mask(label.index % 5 == 0),
}


@pytest.mark.parametrize("pattern", [*CLASS_COPIES, *NUMBER_COPIES])
def test_relabeling_of_the_target_is_dropped(pattern):
    frame = make_noise_frame()
    task = "classification" if pattern in CLASS_COPIES else "regression"
    if task == "regression":
        frame["label"] = 1000 * np.exp(frame.a + frame.b)
    name = "log_label" if pattern == "logarithm" else "copy"
    frame[name] = (CLASS_COPIES | NUMBER_COPIES)[pattern](frame.label)
    assert get_column_types(frame, task)[name] == "target copy"
    assert get_column_types(frame, task, include=[name])[name] != "target copy"


def test_nonlinear_cause_of_a_noiseless_target_is_not_a_relabeling():
    frame = make_noise_frame()
    assert get_column_types(frame.assign(label=np.exp(frame.a)), "regression")["a"] == "number"


def test_unnamed_column_is_a_copy_of_a_number_only_if_it_is_equal():
    x = make_noise_frame().drop(columns="label").to_numpy()
    for y, expected_type in ((2 * x[:, 0], "number"), (x[:, 0], "target copy")):
        rows = LabeledFrame.from_xy(x, y, FinetuneConfig())
        schema, _ = encode_without_leaks(rows, FinetuneConfig(), "regression")
        assert schema.columns[0].kind == expected_type


def test_category_with_a_large_effect_is_not_a_relabeling():
    frame = make_noise_frame()
    frame = frame.assign(premium=frame.a > 0, label=100 * (frame.a > 0) + frame.b)
    assert get_column_types(frame, "regression")["premium"] == "category"


def test_include_option_retains_identifiers():
    frame = make_noise_frame().assign(id=range(200), text=[f"t{index}" for index in range(200)])
    column_types = get_column_types(frame, include=["id", "text"])
    assert (column_types["id"], column_types["text"]) == ("number", "category")
