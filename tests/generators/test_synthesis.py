"""Blends, custom generators, and synthetic DataFrames."""

from itertools import islice

import joblib
import numpy as np
import pandas as pd
import pytest

from jaxft import InputError, Table, fit_generator
from jaxft.data.episodes import Episodes, EpisodeShape, iterate_dataset
from jaxft.generators.augment import Augment
from jaxft.generators.base import FitRequest
from jaxft.generators.blend import Blend
from jaxft.generators.raw import Raw
from jaxft.generators.registry import get_generator
from jaxft.generators.teacher import Teacher
from tests import small_generators
from tests.tables import make_churn_frame, make_numeric_table

SYNTHETIC_GENERATORS = {
    "mixed": small_generators.mixed(),
    "scm": small_generators.scm(),
    "teacher": Teacher(),
}
TABLE = make_numeric_table()


class Jitter:
    """The example in docs/generators.md."""

    def fit(self, table, request):
        self.table = table
        self.noise = 0.1 * np.nanstd(table.x, axis=0) * ~table.categorical
        return self

    def sample(self, rng, rows):
        subset = self.table.take(rng.permutation(len(self.table))[:rows])
        return Table(rng.normal(subset.x, self.noise), subset.y, subset.categorical)


@pytest.mark.parametrize("name", ["mixed", "teacher", pytest.param("scm", marks=pytest.mark.slow)])
def test_sample_matches_dtypes_ranges_and_missing_fractions(name):
    real = make_churn_frame(200).assign(
        age=np.arange(200) % 60 + 18,
        member=np.arange(200) % 3 == 0,
        size=pd.Categorical.from_codes(np.arange(200) % 2, ["small", "large"], ordered=True),
        joined=pd.date_range("2020-01-01", periods=200),
        country="NZ",
    )
    real["churn"] = real.pop("churn")
    # Worker processes would take longer to start than the fit takes.
    with joblib.parallel_config(backend="sequential"):
        fitted = fit_generator(SYNTHETIC_GENERATORS[name], real.drop(columns="churn"), real.churn)
    sample = fitted.sample(1000, random_state=0)

    assert len(sample) == 1000
    pd.testing.assert_series_equal(sample.dtypes, real.dtypes)
    pd.testing.assert_frame_equal(sample, fitted.sample(1000, random_state=0))
    for column in ("plan", "member", "size", "country", "churn"):
        assert set(sample[column].dropna()) == set(real[column].dropna())
    for column in ("spend", "visits", "age", "joined"):
        assert sample[column].dropna().between(real[column].min(), real[column].max()).all()
    np.testing.assert_allclose(sample.isna().mean(), real.isna().mean(), atol=0.04)
    assert sample.merge(real).empty


class RelabelingJitter(Jitter):
    """Labels the fraction `positive_fraction` of the rows 1, whatever the table's classes."""

    def __init__(self, positive_fraction):
        self.positive_fraction = positive_fraction

    def sample(self, rng, rows):
        sample = super().sample(rng, rows)
        y = rng.random(len(sample)) < self.positive_fraction
        return Table(sample.x, y.astype(int), sample.categorical)


@pytest.mark.parametrize(("positive_fraction", "expected"), [(0.03, 120), (0.6, 120), (0, 0)])
def test_sample_has_the_real_class_proportions_unless_a_class_is_never_drawn(
    positive_fraction, expected
):
    y = pd.Series(np.arange(60) < 8, name="died")
    sample = fit_generator(RelabelingJitter(positive_fraction), TABLE.x, y).sample(900, 0)
    assert (len(sample), sample.died.sum()) == (900, expected)


def test_fit_generator_lists_columns_that_it_leaves_out(capsys):
    x = make_churn_frame()
    y = x.pop("churn")
    sample = fit_generator("raw", x.assign(outcome=y == "yes"), y).sample(5)
    assert sample.outcome.isna().all()
    assert "'outcome'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("generator", "arguments", "message"),
    [
        ("raw", {"task": "Classification"}, "task must"),
        ("raw", {"ignore": "id"}, "Invalid ignore"),
        ("raw+augment", {}, "cannot use augment"),
    ],
)
def test_fit_generator_rejects_invalid_arguments(generator, arguments, message):
    with pytest.raises(InputError, match=message):
        fit_generator(generator, TABLE.x, TABLE.y, **arguments)


@pytest.mark.slow
def test_episodes_of_every_generator_do_not_depend_on_worker_count():
    blend = Blend([Raw(), Augment(), Jitter(), *SYNTHETIC_GENERATORS.values()])
    shape = EpisodeShape(row_count=40, feature_count=5, class_count=10)

    def make_batches(worker_count):
        sampler = blend.fit(TABLE, FitRequest(rows=40))
        dataset = Episodes(sampler, shape, seed=0).to_dataset(4)
        return list(islice(iterate_dataset(dataset, 0, worker_count), 15))

    np.testing.assert_equal(make_batches(2), make_batches(0))


def test_blend_samples_in_proportion_to_weights():
    rng = np.random.default_rng(0)
    sampler = get_generator(f"raw:3 + {__name__}.Jitter").fit(TABLE, FitRequest(rows=10))
    is_real = [sampler.sample(rng, 10).x[0, 0] in TABLE.x for _ in range(1000)]
    assert np.mean(is_real) == pytest.approx(0.75, abs=0.04)
    frame = fit_generator(Blend([Raw(), Jitter()], [3, 1]), TABLE.x, TABLE.y).sample(400, 0)
    assert frame[0].isin(TABLE.x[:, 0]).mean() == pytest.approx(0.75, abs=0.07)


@pytest.mark.parametrize(
    ("generator", "message"),
    [
        ("raw+", "'' is not one of"),
        ("raw:x+scm", "must be numbers"),
        ("raw:0+scm", "positive weight"),
        ("absent.Generator", "cannot be created"),
        ("raw:-1", "positive weight"),
        ("jaxft.generators.blend.Blend", "cannot be created"),
        ("sklearn.mixture.GaussianMixture", "an object with fit"),
        (Jitter, "an object with fit"),
    ],
)
def test_get_generator_rejects_invalid_generator(generator, message):
    with pytest.raises(InputError, match=message):
        get_generator(generator)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: (t.x, t.y), "jaxft.Table"),
        (lambda t: Table(np.c_[t.x, t.x], t.y, np.tile(t.categorical, 2)), "6 features"),
        (lambda t: Table(t.x, t.y, t.categorical[1:]), "whether it is categorical"),
        (lambda t: Table(t.x, t.y + 99, t.categorical), "from 0 to 99"),
        (lambda t: Table(t.x, t.y, t.categorical, t.x * np.nan), "probabilities"),
    ],
)
def test_episodes_reject_invalid_sample_of_custom_generator(corrupt, message):
    class CorruptJitter(Jitter):
        def sample(self, rng, rows):
            return corrupt(super().sample(rng, rows))

    sampler = CorruptJitter().fit(TABLE, FitRequest(rows=40))
    shape = EpisodeShape(row_count=40, feature_count=6, class_count=10)
    with pytest.raises(InputError, match=message):
        Episodes(sampler, shape, seed=0)(0)
