from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxft import FinetunedClassifier, InputError, load
from jaxft.comparison.trials import make_folds
from jaxft.config import FinetuneConfig
from jaxft.data.episodes import Episodes, EpisodeShape
from jaxft.data.labeled_frame import LabeledFrame
from jaxft.data.splits import make_holdout_split, make_kfold_splits
from jaxft.generators.augment import Augment
from jaxft.generators.base import FitRequest, TableSampler, add_missing_classes
from jaxft.generators.teacher import Teacher
from tests.tables import encode_table, make_episodes, make_label_table, make_numeric_table

DETERMINISTIC = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@st.composite
def draw_table(draw):
    row_count = draw(st.integers(2, 60))

    def draw_column(max_value):
        # One draw for the column, which is far faster than one for each value.
        data = draw(st.binary(min_size=row_count, max_size=row_count))
        return np.frombuffer(data, np.uint8).astype(int) % (max_value + 1)

    y = draw_column(4).astype(draw(st.sampled_from([int, float])))
    groups = draw_column(draw(st.integers(0, 30))) if draw(st.booleans()) else None
    times = draw_column(draw(st.integers(0, 30))) * 1.0 if draw(st.booleans()) else None
    return make_label_table(y, groups=groups, times=times)


def assert_no_leakage(table, train_indices, test_indices):
    assert not set(train_indices) & set(test_indices)
    if table.groups is not None:
        assert not set(table.groups[train_indices]) & set(table.groups[test_indices])
    if table.times is not None:
        assert table.times[train_indices].max() < table.times[test_indices].min(initial=np.inf)


@DETERMINISTIC
@given(draw_table(), st.floats(0.05, 0.95), st.integers(2, 6), st.integers(0, 9))
def test_splits_respect_groups_times_and_classes(table, fraction, fold_count, seed):
    rng = np.random.default_rng(seed)
    kfold_splits = make_kfold_splits(table, fold_count, rng)
    for train_indices, test_indices in (make_holdout_split(table, fraction, rng), *kfold_splits):
        assert_no_leakage(table, train_indices, test_indices)
        assert set(table.strata[train_indices]) == set(table.strata)
        if table.times is None:
            assert len(train_indices) + len(test_indices) == len(table)
    all_test_indices = np.concatenate([split.test_indices for split in kfold_splits])
    assert len(set(all_test_indices)) == len(all_test_indices)


@DETERMINISTIC
@given(draw_table())
def test_comparison_folds_separate_training_validation_and_test_rows(table):
    for training, validation, test in make_folds(table, seed=0):
        assert_no_leakage(table, training, validation)
        assert_no_leakage(table, np.r_[training, validation], test)
        if not table.is_regression:
            assert set(table.y[training]) == set(table.y)


@pytest.mark.parametrize("structure", ["groups", "times"])
def test_holdout_split_selects_fraction_of_each_class(structure):
    patients = np.arange(600) // 3
    table = make_label_table((patients % 4 == 0).astype(int), **{structure: patients})
    _, test_indices = make_holdout_split(table, 0.25, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(table.y[test_indices]), [112, 38], atol=6)


def test_holdout_split_of_panel_data_retains_rows_on_both_sides():
    indices = np.arange(2000)
    table = make_label_table(indices // 7 % 2, groups=indices % 100, times=indices // 100 * 1.0)
    train_indices, test_indices = make_holdout_split(table, 0.25, np.random.default_rng(0))
    assert len(train_indices) > 900
    assert len(test_indices) > 60


def test_holdout_split_of_panel_data_with_few_groups_has_test_rows():
    indices = np.arange(200)
    table = make_label_table(indices // 7 % 2, groups=indices % 5, times=indices // 5 * 1.0)
    for seed in range(40):
        assert len(make_holdout_split(table, 0.2, np.random.default_rng(seed)).test_indices) > 0


def make_visit_table(structure):
    """Return 4 rows for each of 30 patients. Every feature, and `structure`, is the patient ID."""
    patients = np.arange(120) // 4
    table = make_numeric_table(120, feature_count=5)
    x = np.tile(patients[:, None] * 1.0, 3)
    return replace(table, x=x, categorical=np.zeros(3, bool), **{structure: patients})


@pytest.mark.parametrize("structure", ["groups", "times"])
@pytest.mark.parametrize("generator", ["raw", "augment"])
def test_episodes_of_real_rows_respect_groups_and_times(structure, generator):
    table = make_visit_table(structure)
    if generator == "raw":
        sampler = TableSampler((table,))
    else:
        augment = Augment(include_target="always", reuse_target="always")
        sampler = augment.fit(table, FitRequest(rows=80))
    episodes = Episodes(sampler, EpisodeShape(row_count=80, feature_count=3, class_count=10), 0)
    first_queries = set()
    for episode in map(episodes, range(30)):
        context = episode.x_context[: episode.context_rows, 0]
        queries = episode.x_query[episode.y_query.any(axis=1), 0]
        assert len(queries) >= 4
        assert not set(context) & set(queries)
        assert structure == "groups" or context.max() < queries.min()
        first_queries.add(queries.min())
    assert len(first_queries) > 5


def test_real_row_added_for_missing_class_is_never_a_query():
    real = make_visit_table("groups")
    synthetic = make_numeric_table(60, feature_count=3, class_count=2)
    episodes = make_episodes(add_missing_classes(synthetic, real))
    assert not any(episodes(index).y_query[:, 2].any() for index in range(20))


@pytest.mark.parametrize("structure", ["groups", "times"])
def test_teacher_cross_validation_respects_groups_and_times(structure):
    calls = []

    def predict(context, x):
        calls.append((set(context.x[:, 0]), set(x[:, 0])))
        return np.full((len(x), len(set(context.y))), 0.1)

    request = FitRequest(rows=40, backbone=predict, jobs=1)
    Teacher().fit(make_visit_table(structure), request)
    assert len(calls) >= 3
    for context, queries in calls[:3]:
        assert not context & queries
        assert structure == "groups" or max(context) < min(queries)


TABLE = make_visit_table("groups")
FEATURES = pd.DataFrame({"a": TABLE.x[:, 0], "b": make_numeric_table(120).x[:, 0]})
FRAME = FEATURES.assign(patient=TABLE.groups)
# Patient 0 is the latest.
DAYS = pd.Timestamp("2024-01-01") - pd.to_timedelta(FRAME.patient, unit="D")


def test_groups_argument_equals_groups_column():
    from_argument = LabeledFrame.from_xy(FEATURES, TABLE.y, FinetuneConfig(), FRAME.patient)
    from_column = encode_table(FRAME, TABLE.y, groups="patient")
    np.testing.assert_array_equal(from_column.groups, from_argument.groups)
    np.testing.assert_array_equal(from_column.x, FEATURES)
    assert len(set(from_column.groups)) == 30
    with pytest.raises(InputError, match="groups='patient', not both"):
        LabeledFrame.from_xy(FRAME, TABLE.y, FinetuneConfig(groups="patient"), FRAME.patient)


@pytest.mark.parametrize(("option", "message"), [("groups", "groups"), ("time_column", "earlier")])
def test_check_no_leakage_rejects_overlap_with_training_rows(option, message):
    rows = LabeledFrame.from_xy(FRAME, TABLE.y, FinetuneConfig(**{option: "PATIENT"}))
    training = rows.take(np.arange(100))
    rows.take(np.arange(100, 120)).check_no_leakage(training, "test")
    with pytest.raises(InputError, match=f"8 test rows are .*{message}"):
        rows.take(np.arange(8)).check_no_leakage(training, "test")


def test_labeled_frame_holds_out_latest_rows_and_rejects_missing_time():
    config = FinetuneConfig(time_column="day")
    rows = LabeledFrame.from_xy(FEATURES.assign(day=DAYS), TABLE.y, config)
    _, test = rows.split(0.2, config, "classification")
    assert set(test.x.a) == set(range(6))
    with pytest.raises(InputError, match=r"time 'NaT' \(row 3\) is missing"):
        LabeledFrame.from_xy(FEATURES.assign(day=DAYS.mask(DAYS.index == 3)), TABLE.y, config)


class SpyGenerator:
    def fit(self, table, request):
        self.patients = set(table.x[:, 0])
        return TableSampler((table,))


@pytest.mark.slow
def test_fit_accepts_groups_as_argument_or_column(tiny_checkpoint):
    def fit_classifier(x, column=None, **arguments):
        classifier = FinetunedClassifier(
            tiny_checkpoint, SpyGenerator(), steps=1, groups=column, include=["a"]
        )
        return classifier.fit(x, TABLE.y, **arguments)

    by_column = fit_classifier(FRAME, "patient")
    by_argument = fit_classifier(FEATURES, groups=FRAME.patient)
    assert 4 * len(by_column.generator.patients) == by_column.metrics_["rows"]["training"] < 100
    np.testing.assert_array_equal(by_column.predict(FEATURES), by_argument.predict(FEATURES))
    with pytest.raises(InputError, match="8 validation rows are in the groups of training rows"):
        fit_classifier(FRAME, "patient", X_val=FRAME[:8], y_val=TABLE.y[:8])
    with pytest.raises(InputError, match="8 test rows are in the groups"):
        by_column.evaluate(FRAME[:8], TABLE.y[:8])
    assert "120 rows in 1 groups" in fit_classifier(FEATURES, groups=[0] * 120).verdict_["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(("option", "message"), [("groups", "groups"), ("time_column", "earlier")])
def test_loaded_run_rejects_evaluation_on_training_rows(option, message, tiny_checkpoint, tmp_path):
    options = {option: "PATIENT", "ignore": FRAME.columns[:1], "steps": 0}
    FinetunedClassifier(tiny_checkpoint, **options).fit(FRAME, TABLE.y).save(tmp_path)
    assert load(tmp_path).ignore == ("a",)
    with pytest.raises(InputError, match=f"8 test rows are .*{message}"):
        load(tmp_path).evaluate(FRAME[:8], TABLE.y[:8])


@pytest.mark.slow
def test_fit_validates_on_latest_rows(tiny_checkpoint):
    classifier = FinetunedClassifier(tiny_checkpoint, SpyGenerator(), steps=1, time_column="day")
    classifier.fit(FEATURES.assign(day=DAYS), TABLE.y)
    assert classifier.generator.patients in (set(range(7, 30)), set(range(8, 30)))
